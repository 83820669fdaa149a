"""Run a function on traced values, and keep the graph that it builds."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..core import dtypes
from ..core.contract import Bound, Call
from ..core.layout import Layout
from ..dispatch.operation import Operation
from ..dispatch.requests import Request, asking
from . import functions
from .arrays import Traced
from .errors import refuse
from .primitives import converted
from .values import ARGUMENT, CONSTANT, Inputs, Value, ancestors, relabelled, traced

__all__ = ["Inputs", "Trace", "Tracer", "ancestors", "evaluate", "trace"]

LARGEST_WHOLE = (1 << 53) - 1  # that a number argument holds exactly


@dataclass(eq=False)
class Tracer:
    inlines = True  # the fused functions that the traced one calls
    numpy = functions  # which traced values pass NumPy's calls on to
    as_released: bool = False  # do + - * on small integers in float32, as release 0.1 did
    widened: str | None = None  # a dtype that was taken so
    novel: bool = False  # the function has done what that release refused
    scalars: dict[str, tuple[Value, float]] = field(default_factory=dict)  # of the op being called
    bounds: list[tuple[str, Bound]] = field(default_factory=list)  # of some arguments

    def record(
        self, operation: Operation, arrays: Sequence[Any], values: Sequence[Any], passes_out: bool
    ) -> Any:
        """Check a call of an op as usual, and trace its definition's `fused` function."""
        name = operation.name
        fused = getattr(getattr(operation, "definition", None), "fused", None)
        if fused is None or operation.changed:
            refuse(name, "call it before or after the fused function")
        if passes_out:
            refuse(f"{name} with out= or stream=", "give those to the fused function's own call")
        given: Inputs = {
            operand.name: None if array is None else traced(array, name)
            for operand, array in zip(operation.contract.inputs, arrays, strict=True)
        }
        layouts = [_as_operand(each.layout) if each else None for each in given.values()]
        call = operation.bind(layouts, None, operation.options(values))
        call.review(values)
        arguments = self._arguments(call, given, values)

        kept = self.as_released, self.novel
        self.as_released = False
        returned = fused(**arguments)
        self.as_released, self.novel = kept
        made = returned if isinstance(returned, tuple) else (returned,)
        if len(made) != len(outputs := call.contract.outputs):
            raise TypeError(f"{name} has {len(outputs)} results, but fused it gave {len(made)}")
        results = [
            _as_result(name, traced(each, name), call.arrays[output.name])
            for each, output in zip(made, outputs, strict=True)
        ]
        return tuple(results) if call.contract.returns_tuple else results[0]

    def _arguments(self, call: Call, given: Inputs, values: Sequence[Any]) -> dict[str, Any]:
        """Numbers are floats here, as they are for the op's own kernel."""
        arguments: dict[str, Any] = dict(call.options)
        bounds = dict(call.bounds)
        for scalar, value in zip(call.contract.scalars, values, strict=True):
            if scalar.name in self.scalars:
                given[scalar.name], least = self.scalars.pop(scalar.name)
                bounds[scalar.name] = Bound(least)
            elif not scalar.is_option:
                arguments[scalar.name] = scalar.decode(value)
        for name, each in given.items():
            if each and (bound := bounds.get(name)):
                if each.stage is ARGUMENT:
                    self.bounds.append((each.options["name"], bound))
                elif each.stage is CONSTANT:
                    bound.check(f"{call.contract.name}: {name}", each.options["value"])
            if each and each.layout.is_number:
                each = converted(each, "float64")
                layout = Layout("float64", (), (), is_number=True)
                each = Value(each.stage, layout, each.inputs, each.options, each.line)
            arguments[name] = each and Traced(each)
        return arguments


def _as_operand(layout: Layout) -> Layout:
    return Layout("float32", (), (), is_number=True) if layout.is_number else layout


def _as_result(op: str, value: Value, wanted: Layout | None) -> Traced:
    """It has the dtype that it would have unfused, but is not rounded to it."""
    if wanted is None:  # an input stands in for it
        return Traced(value)
    count = len(value.shape)
    fits = zip(value.shape, wanted.shape[len(wanted.shape) - count :], strict=False)
    if count > len(wanted.shape) or any(ours != 1 and ours != theirs for ours, theirs in fits):
        raise ValueError(f"{op} gives shape {wanted.shape}, but fused it gave {value.shape}")
    return Traced(relabelled(converted(value, wanted.dtype), wanted.dtype, wanted.shape))


@dataclass(frozen=True)
class Trace:
    results: tuple[Value, ...]  # those returned, then the new values of `updates`
    returns_tuple: bool
    bounds: Sequence[tuple[str, Bound]]
    updates: tuple[str, ...] = ()  # the arguments that the function changes in place
    warnings: tuple[str, ...] = ()
    novel: bool = True
    saved: int = 0  # of the last results, which are only for a backward pass


def trace(
    name: str, function: Callable[[dict[str, Any]], Any], layouts: Mapping[str, Layout | None]
) -> Trace:
    """A function that release 0.1 could fuse keeps the meaning that it had there."""
    first = Tracer(as_released=True)
    try:
        found = trace_with(first, name, function, layouts)
    except (TypeError, ValueError):
        if not first.widened:
            raise
    else:
        if not (first.widened and first.novel):
            return found
    return trace_with(Tracer(), name, function, layouts)


def trace_with(
    tracer: Tracer,
    name: str,
    function: Callable[[dict[str, Any]], Any],
    layouts: Mapping[str, Layout | None],
) -> Trace:
    before = {key: e and ARGUMENT({}, {"name": key}, e) for key, e in layouts.items()}
    arguments: dict[str, Any] = {key: each and Traced(each) for key, each in before.items()}
    with asking(Request(tracer=tracer)):
        returned = function(dict(arguments))
        changed = {
            k: e._traced
            for k, e in arguments.items()
            if e is not None and e._traced is not before[k]
        }
        many = isinstance(returned, tuple | list)
        made = tuple(returned) if many else () if returned is None and changed else (returned,)
        if not (made or changed) or not all(isinstance(each, Traced) for each in made):
            raise TypeError(
                f"{name} returned {returned!r}; it must return an array or a tuple of them"
            )
        results = (*(each._traced for each in made), *changed.values())
    warning = (
        f"{name} does + - or * on {tracer.widened} in float32, where NumPy would keep the dtype; "
        "write .astype('float32') if that is meant, and otherwise .astype('int32')"
    )
    bounds = [*tracer.bounds, *_whole_bounds(results)]
    warnings = (warning,) * bool(tracer.widened)
    return Trace(results, many, bounds, tuple(changed), warnings, tracer.novel)


def _whole_bounds(results: Sequence[Value]) -> list[tuple[str, Bound]]:
    """An integer argument must fit the dtype of the array that it meets, as in NumPy."""
    found = []
    for value in ancestors(results):
        x = value.inputs.get("x")
        if value.op == "cast" and "int" in value.dtype and x and x.layout.is_number:
            limits = np.iinfo(value.dtype)
            bound = Bound(max(limits.min, -LARGEST_WHOLE), min(limits.max, LARGEST_WHOLE), True)
            found += [(x.options["name"], bound)] if x.stage is ARGUMENT else []
    return found


def evaluate(
    results: Sequence[Value], arguments: Mapping[str, Any], spread: bool = False
) -> list[np.ndarray]:
    """Compute with NumPy. Floats are in float64, and only casts round.

    With `spread`, arrays stand for the arguments that have no axes, and broadcast.
    """
    known: dict[Value | None, Any] = {None: None}
    for value in ancestors(results):
        if not value.layout.nbytes:
            found = np.empty(value.shape)
        elif value.stage is not ARGUMENT:
            inputs = {name: known[each] for name, each in value.inputs.items()}
            found = np.asarray(value.stage.reference(**value.options, **inputs))
        elif index := value.options.get("index"):
            found = index.take(arguments[value.options["name"]])
        else:
            found = np.asarray(arguments[value.options["name"]])
        found = found.astype("float64" if "float" in value.held else value.held, copy=False)
        if spread:
            known[value] = found
            continue
        fills = found.size * dtypes.ITEMSIZES[value.dtype] == value.layout.nbytes
        known[value] = found.reshape(value.shape) if fills else np.broadcast_to(found, value.shape)
    return [known[each] for each in results]
