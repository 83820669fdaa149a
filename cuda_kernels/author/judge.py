"""The one judge of results, for the tests, `check`, `replay` and `tune`.

An elementwise bound must allow for the worst case, which in a long sum or at 8 bits can exceed the
result itself. So the norm of the error must also be that of right arithmetic at that precision.
"""

from collections.abc import Mapping
from typing import Any

import ml_dtypes
import numpy as np

from ..core.cases import Arguments
from ..core.dtypes import convert, exact, is_float
from ..core.layout import Layout
from ..dispatch.operation import Operation
from . import bounds

MARGIN = 2.0  # times the typical error


class Judge:
    """For one result. `slack` bounds each element's error, and `noise` is its typical size."""

    def __init__(
        self, value: Any, slack: Any, noise: Any, dtype: str, shape: tuple[int, ...]
    ) -> None:
        self.interval = bounds.Interval(value, slack, dtype, shape)
        self.noise = np.broadcast_to(np.fmin(noise, slack), shape)

    def fault(self, got: np.ndarray) -> str | None:
        if text := self.interval.fault(got):
            return text
        errors, counted = self.errors(got)
        # A fault in one row would be lost in the norm of all. But a row's errors may go together.
        for axis, where, margin in ((None, "", MARGIN), (-1, " in a row", 2 * MARGIN)):
            counts = np.maximum(counted.sum(axis), 1)
            ratios = np.ravel(np.sqrt(np.square(errors).sum(axis) / counts))
            limits = np.ravel(margin * (1 + 2 / np.sqrt(counts)))  # a few errors stray further
            if (ratios > limits).any():
                worst = (ratios / limits).argmax()
                return (
                    f"each element is within its bound, but the norm of the error{where} is "
                    f"{ratios[worst]:.3g} times that of right arithmetic, and "
                    f"{limits[worst]:.3g} is allowed"
                )
        return None

    def errors(self, got: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each element's error over its noise, and whether it counts.

        An error is the least that the element can have had before it was rounded.
        """
        with np.errstate(all="ignore"):
            value, got, noise = np.atleast_1d(self.interval.value, got, self.noise)
            found, errors = exact(got), np.zeros(got.shape)
            counted = np.isfinite(found) & np.isfinite(exact(value)) & (noise > 0)
            off = counted & (found != exact(convert(value, got.dtype.name)))
            beyond = np.abs(found[off] - exact(value[off])) - _rounding(got, found[off])
            errors[off] = np.clip(beyond / (noise[off] + bounds.SMALLEST), 0, 1e100)
        return errors, counted


def _rounding(like: np.ndarray, values: np.ndarray) -> Any:
    """How far a number can have moved in becoming each of these."""
    if not is_float(like):
        return 1.0
    facts = ml_dtypes.finfo(like.dtype)  # type: ignore[no-untyped-call]
    power = np.exp2(np.floor(np.log2(np.maximum(np.abs(values), float(facts.smallest_normal)))))
    return power * float(facts.eps) / 2


def judges(
    operation: Operation, arguments: Arguments, layouts: Mapping[str, Layout]
) -> dict[str, Judge]:
    """Run the reference, and make a judge for each array of `layouts` that the op writes."""
    results = bounds.exact_results(operation, arguments)
    slack = bounds.allowed(operation, arguments, results)
    noise = bounds.typical(operation, arguments, results, slack)
    found = {}
    for name in (name for name in results if name in layouts):
        layout, result = layouts[name], results[name]
        if result.shape != layout.shape:
            raise ValueError(
                f"the reference gives {name} the shape {result.shape}, not {layout.shape}"
            )
        found[name] = Judge(result, slack[name], noise[name], layout.dtype, layout.shape)
    return found
