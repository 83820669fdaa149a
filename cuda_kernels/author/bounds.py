"""The numerical contract: an op's exact results, and how far a kernel's may be from them."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ..core.cases import Arguments
from ..core.dtypes import convert, exact, is_float
from ..dispatch.operation import Operation
from ..runtime.generator import Generator
from .subjects import cases_of

SMALLEST = 2.0**-126  # the bounds hold in float32's normal range


def generators(operation: Operation) -> dict[str, Generator]:
    """A fresh one for each that the op takes, so that every run draws the same numbers."""
    return {each.name: Generator(0) for each in operation.contract.inputs if each.generator}


def exact_results(operation: Operation, arguments: Arguments) -> dict[str, np.ndarray]:
    """Run the reference on all the op's arguments. Return what it makes and changes, unrounded."""
    contract = operation.contract.under(arguments)
    changed = {
        each.name: np.array(value, np.float64 if is_float(value) else None)
        for each in contract.inputs
        if each.changed and (value := arguments[each.name]) is not None
    }
    states = {name: each._state(-1) for name, each in generators(operation).items()}
    with np.errstate(all="ignore"):
        returned = operation.compute(**arguments | changed | states)
    results = returned if contract.returns_tuple else [returned] * len(contract.outputs)
    made = zip(contract.outputs, results, strict=True)
    return {each.name: np.asarray(result) for each, result in made} | changed


def _summed_terms(operation: Operation, arguments: Arguments) -> int:
    """The length of the longest axis that no result has."""
    contract = operation.contract
    kept = {axis for each in contract.outputs for axis in each.axes}
    shapes = ((each.axes, np.shape(arguments[each.name])) for each in contract.inputs)
    pairs = (pair for axes, shape in shapes for pair in zip(axes[::-1], shape[::-1], strict=False))
    return max((size for axis, size in pairs if axis not in kept), default=1)


def by_contract(operation: Operation, arguments: Arguments, name: str, size: np.ndarray) -> Any:
    """The error that the contract's `error` and `of` allow in elements of this `size`."""
    contract = operation.contract
    if contract.error is None:
        raise ValueError(
            f"{contract.name} has no numerical contract for {name}; "
            "give CK_OP an error= and an of=, or its cases a bound="
        )
    if contract.error_of == "unit":
        size = np.maximum(size, 1)
    elif contract.error_of == "row" and size.ndim:
        size = np.where(np.isfinite(size), size, 0).max(axis=-1, keepdims=True, initial=0)
    elif contract.error_of == "terms":
        sizes = {key: np.abs(exact(each)) for key, each in arguments.items() if is_float(each)}
        size = np.abs(exact_results(operation, arguments | sizes)[name])
        size = size * max(1, _summed_terms(operation, arguments) / 256)
    return contract.error * size


def allowed(
    operation: Operation, arguments: Arguments, results: Mapping[str, np.ndarray]
) -> dict[str, Any]:
    """For each result, how far from its exact value an element may be before it is rounded."""
    bound = cases_of(operation).bound
    with np.errstate(all="ignore"):
        slack = dict(bound(arguments, results)) if bound else {}
        for name in results.keys() - slack.keys():
            result = results[name]
            whole = not is_float(result)
            slack[name] = (
                0 if whole else by_contract(operation, arguments, name, np.abs(exact(result)))
            )
    return slack


def typical(
    operation: Operation,
    arguments: Arguments,
    results: Mapping[str, np.ndarray],
    slack: Mapping[str, Any],
) -> dict[str, Any]:
    """For each result, the root mean square error of right arithmetic in an element, unrounded."""
    cases, contract = cases_of(operation), operation.contract
    with np.errstate(all="ignore"):
        if callable(cases.noise):
            return {**slack, **cases.noise(arguments, results)}
        noise = {name: cases.noise * each for name, each in slack.items()}
        if contract.error_of == "terms" and contract.error and not cases.bound:
            # Errors of either sign partly cancel, and those of one sign follow the result.
            terms = _summed_terms(operation, arguments)
            for name, each in noise.items():
                biased = contract.error * max(1, terms / 256) * np.abs(exact(results[name]))
                noise[name] = each / max(terms, 1) ** 0.5 + cases.noise * biased
        return noise


class Interval:
    """What each element of a result may be: the rounding of a number within `slack` of `value`."""

    def __init__(self, value: Any, slack: Any, dtype: str, shape: tuple[int, ...]) -> None:
        self.value, self.slack = np.broadcast_to(value, shape), np.broadcast_to(slack, shape)
        if is_float(self.value) or self.slack.any():
            middle, slack = exact(self.value), exact(self.slack)
            slack = np.where(np.isfinite(middle), slack + SMALLEST * (slack > 0), 0)
            ends = [np.asarray(middle - slack), np.asarray(middle + slack)]
        else:
            ends = [self.value, self.value]
        self.low, self.high = (self._comparable(convert(end, dtype)) for end in ends)

    @staticmethod
    def _comparable(values: np.ndarray) -> np.ndarray:
        return values.astype(np.float32) if is_float(values) and values.itemsize < 4 else values

    def fault(self, got: np.ndarray) -> str | None:
        got = self._comparable(got)
        wrong = ~np.where(self.low != self.low, got != got, (self.low <= got) & (got <= self.high))
        if not wrong.any():
            return None
        at = tuple(map(int, np.unravel_index(wrong.argmax(), wrong.shape)))
        return (
            f"{wrong.sum()} of {wrong.size} elements are wrong; at {at} got {got[at]:.9g}, "
            f"expected {float(self.value[at]):.9g} within {self.slack[at]:.3g} before rounding"
        )
