"""Record the ops that a function calls, as a graph of stages."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..dispatch import Operation
from ..families import Family
from ..layout import Layout
from ..overrides import Request, asking
from .values import Value, arithmetic, refuse, traced

Inputs = dict[str, Value | None]
NOT_BY_ROWS = ("linear", "attention", "cache", "merge", "sample")  # families of ops


@dataclass(eq=False)
class Tracer:
    inlines = True  # the fused functions that the traced one calls
    scalars: dict[str, tuple[Value, float]] = field(default_factory=dict)  # of the op being called
    bounds: list[tuple[str, float]] = field(default_factory=list)  # the least for some arguments

    def record(
        self, operation: Operation, arrays: Sequence[Any], values: Sequence[Any], passes_out: bool
    ) -> Value | tuple[Value, ...]:
        """Check a call of an op as usual, and return its results' stand-ins."""
        name = operation.name
        family = operation.contract.family
        if type(family) is not Family or family.name == "exported":
            refuse(name, "it is not built in, so call it before or after the fused function")
        if family.name in NOT_BY_ROWS:
            refuse(name, "it is no row op, so call it before or after the fused function")
        if passes_out:
            refuse(f"{name} with out= or stream=", "give those to the fused function's own call")
        contract = operation.contract
        inputs: Inputs = {
            operand.name: None if array is None else traced(array, name)
            for operand, array in zip(contract.inputs, arrays, strict=True)
        }
        given = [None if each is None else each.layout for each in inputs.values()]
        call = operation.bind(given, None, operation.options(values))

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
        return _stages(name, inputs, options, *layouts)


def _stages(
    name: str, inputs: Inputs, options: dict[str, Any], first: Any, second: Any = None
) -> Value | tuple[Value, ...]:
    """Express an op by the stages that it is made of. `first` and `second` lay out its results."""
    if name in ("add_rms_norm", "add_layer_norm"):
        h = arithmetic("+", inputs["x"], inputs.pop("residual"), second.dtype)
        return Value(name.removeprefix("add_"), first, inputs | {"x": h}), h
    if name in ("swiglu", "geglu"):
        gate = traced(inputs["gate"], name)
        active = Value("silu" if name == "swiglu" else "gelu", gate.layout, {"x": gate}, options)
        return arithmetic("*", active, inputs["up"])
    if name == "rms_norm_rope":
        norm = {key: inputs.pop(key) for key in ("x", "weight", "eps")}
        normed = Value("rms_norm", first, norm | {"weight_offset": traced(0.0, name)})
        return Value("rope", first, inputs | {"x": normed}, options)
    if name == "quantize":
        scale = inputs["scale"]
        if scale is None:
            scale = Value("scales", second, {"x": inputs["x"]}, options)
        return Value(name, first, inputs | {"scale": scale}, options), scale
    return Value(name, first, inputs, options)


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
        key: None if layout is None else Value("argument", layout, options={"name": key})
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
