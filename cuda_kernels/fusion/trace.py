"""Record the ops that a function calls, as a graph of stages."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..core.layout import Layout
from ..dispatch.operation import Operation
from ..dispatch.requests import Request, asking
from .values import ARGUMENT, Inputs, Value, refuse, traced


@dataclass(eq=False)
class Tracer:
    inlines = True  # the fused functions that the traced one calls
    scalars: dict[str, tuple[Value, float]] = field(default_factory=dict)  # of the op being called
    bounds: list[tuple[str, float]] = field(default_factory=list)  # the least for some arguments

    def record(
        self, operation: Operation, arrays: Sequence[Any], values: Sequence[Any], passes_out: bool
    ) -> Value | tuple[Value, ...]:
        """Check a call of an op as usual, and return its results' stand-ins."""
        name, fused = operation.name, operation.definition.fused
        if fused is None:
            refuse(name, "it is no built-in row op, so call it before or after the fused function")
        if passes_out:
            refuse(f"{name} with out= or stream=", "give those to the fused function's own call")
        contract = operation.contract
        inputs: Inputs = {
            operand.name: None if array is None else traced(array, name)
            for operand, array in zip(contract.inputs, arrays, strict=True)
        }
        given = [None if each is None else each.layout for each in inputs.values()]
        call = operation.bind(given, None, operation.options(values))
        call.review(values)

        options = dict(call.options)
        for scalar, value in zip(contract.scalars, values, strict=True):
            if scalar.name in self.scalars:
                number, least = self.scalars.pop(scalar.name)
                inputs[scalar.name] = number
                if number.op == "argument":
                    self.bounds.append((number.options["name"], least))
            elif scalar.kind == "real" and scalar.decode(value) is not None:
                inputs[scalar.name] = traced(value, name)
            elif not scalar.is_option:
                options[scalar.name] = scalar.decode(value)
        layouts = [call.arrays[output.name] for output in contract.outputs]
        results: Value | tuple[Value, ...] = fused(inputs, options, *layouts)
        return results


def ancestors(values: Iterable[Value]) -> list[Value]:
    """List the values and all that they need, each after its inputs."""
    done: dict[int, Value] = {}
    pending = list(values)[::-1]
    while pending:
        inputs = (each for each in pending[-1].inputs.values() if each is not None)
        if missing := [each for each in inputs if id(each) not in done]:
            pending += missing[::-1]
        else:
            value = pending.pop()
            done[id(value)] = value
    return list(done.values())


@dataclass(frozen=True)
class Trace:
    results: tuple[Value, ...]
    returns_tuple: bool
    bounds: Sequence[tuple[str, float]]


def trace(
    name: str, function: Callable[[dict[str, Any]], Any], layouts: Mapping[str, Layout | None]
) -> Trace:
    arguments = {
        key: None if layout is None else Value(ARGUMENT, layout, options={"name": key})
        for key, layout in layouts.items()
    }
    tracer = Tracer()
    with asking(Request(tracer=tracer)):
        returned = function(arguments)
    many = isinstance(returned, tuple | list)
    results = tuple(returned) if many else (returned,)
    if not results or not all(isinstance(each, Value) for each in results):
        raise TypeError(f"{name} returned {returned!r}; it must return an array or a tuple of them")
    return Trace(results, many, tracer.bounds)
