"""A fused function as the runtime sees it: an op whose contract comes from tracing it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from .. import runtime
from ..core.contract import Bound, Call, Contract, Operand, check_result, check_writable
from ..core.families import Family
from ..core.layout import NUMBER, Layout
from ..core.params import Struct
from ..core.plan import Plan, Target
from ..dispatch.composite import Buffer, Composite
from ..dispatch.operation import Operation, spread_out
from .errors import refuse
from .kernels import Kernel, RowKernel
from .trace import Trace, evaluate, trace
from .values import Value, ancestors, layout_of


@dataclass(frozen=True)
class FusedCall(Call):
    trace: Trace
    lowering: Kernel | None  # None if there is nothing to write


def signature_of(layouts: Sequence[Layout | None]) -> tuple[Layout | None, ...]:
    """Without strides. A number is an integer or a float64, however it is passed."""
    exact = replace(NUMBER, dtype="float64")
    return tuple(
        exact if each == NUMBER else each and layout_of(each.dtype, each.shape, each.is_number)
        for each in layouts
    )


def merged_bounds(
    bounds: Sequence[tuple[str, Bound]], names: Mapping[str, str]
) -> dict[str, Bound]:
    found: dict[str, Bound] = {}
    for name, new in bounds:
        old = found.get(names[name], new)
        limits = max(old.least, new.least), min(old.most, new.most)
        found[names[name]] = Bound(*limits, old.whole or new.whole)
    return found


class FusedOperation(Operation):
    def __init__(
        self, name: str, inputs: Sequence[str], function: Callable[[dict[str, Any]], Any]
    ) -> None:
        self.name, self.input_names, self.function = name, tuple(inputs), function
        self.scalars = ()
        self.numbers = self.exact = (1 << len(inputs)) - 1
        self.fields = {name: f"in{index}" for index, name in enumerate(inputs)}
        self._traces: dict[tuple[Layout | None, ...], Trace] = {}

    def traced(self, layouts: Sequence[Layout | None]) -> Trace:
        signature = signature_of(layouts)
        arguments = dict(zip(self.input_names, signature, strict=True))
        if any(type(size) is not int for each in signature if each for size in each.shape):
            return trace(self.name, self.function, arguments)
        found = self._traces.get(signature)
        if found is None:
            if len(self._traces) >= runtime.call.MAX_PLANS:
                self._traces.clear()
            found = self._traces[signature] = trace(self.name, self.function, arguments)
        return found

    def _layouts(self, traced: Trace, inputs: Sequence[Layout | None], out: Any) -> dict[str, Any]:
        """Of all operands. What the function changes in place goes to further results."""
        names = [f"out{index}" for index in range(len(traced.results))]
        count = len(names) - len(traced.updates)
        outs = [*spread_out(self.name, names[:count], traced.returns_tuple, out)]
        labels = self.labels(traced.returns_tuple, count)[len(inputs) :]
        for index, result in enumerate(traced.results[:count]):
            if result.layout.is_number:
                refuse("a result that is only a number", "return arrays", result.line)
            outs[index] = check_result(labels[index], outs[index], result.layout)
        for name in traced.updates:
            outs.append(changed := inputs[self.input_names.index(name)])
            assert changed is not None
            check_writable(f"{self.name}: {name}", changed)
        return dict(zip([*self.fields.values(), *names], [*inputs, *outs], strict=True))

    def _kernel(self, traced: Trace, given: Mapping[str, Any]) -> Kernel | None:
        results = {f"out{i}": each for i, each in enumerate(traced.results) if each.layout.nbytes}
        if not results:
            return None
        products: list[Value] = [each for each in ancestors(results.values()) if each.stage.kernel]
        if products and (make := products[0].stage.kernel):
            return make(results, self.fields, given)  # type: ignore[no-any-return]
        return RowKernel(results, self.fields, given, traced.novel)

    def bind(self, inputs: Sequence[Layout | None], out: Any, options: Mapping[str, Any]) -> Call:
        traced = self.traced(inputs)
        given = self._layouts(traced, inputs, out)
        kernel, names = self._kernel(traced, given), [*given][len(inputs) :]
        written = [n for n, each in zip(names, traced.results, strict=True) if each.layout.nbytes]
        places = {
            name: tuple(
                field
                for field in self.fields.values()
                if kernel is None or name not in written or kernel.may_overwrite(name, field)
            )
            for name in names
        }
        count, updates = len(names) - len(traced.updates), [self.fields[n] for n in traced.updates]
        for name, changed, value in zip(
            names[count:], traced.updates, traced.results[count:], strict=True
        ):
            if self.fields[changed] not in places[name]:
                advice = "other threads still read it, so return the new value instead"
                refuse(f"this change of {changed} in place", advice, value.line)
            equal = zip(names[:count], traced.results, strict=False)
            places[name] += tuple(other for other, each in equal if each is value)
        contract = Contract(
            self.name,
            Family("fusion"),
            tuple(Operand(field, (), (), label=name) for name, field in self.fields.items()),
            tuple(Operand(name, (), (), may_be=places[name]) for name in names),
            (),
            error=0,
            error_of="row",
            struct=kernel.struct if kernel else Struct("", 0, ()),
            always_tuple=traced.returns_tuple,
            updates=tuple(updates),
        )
        bounds = merged_bounds(traced.bounds, self.fields)
        call = FusedCall(contract, given, given, (), {}, {}, bounds, traced, kernel)
        return replace(call, warnings=traced.warnings)

    def plan(self, call: Call, target: Target) -> Plan:
        assert isinstance(call, FusedCall) and call.lowering is not None
        return call.lowering.plan(call, target)

    def reference(self, call: Call, arguments: Mapping[str, Any]) -> Any:
        assert isinstance(call, FusedCall)
        named = {name: arguments[field] for name, field in self.fields.items()}
        results = tuple(evaluate(call.trace.results, named))
        return results if call.trace.returns_tuple or call.trace.updates else results[0]


class TracedOperation(FusedOperation):
    """Of a graph that is already there, and so only for its arguments' shapes."""

    def __init__(self, name: str, inputs: Sequence[str], found: Trace) -> None:
        super().__init__(name, inputs, lambda arguments: None)
        self.found = found

    def traced(self, layouts: Sequence[Layout | None]) -> Trace:
        return self.found

    def trace(self, *given: Any) -> None:
        return None


def add_fused(
    composite: Composite, function: Callable[..., Any], *out: Buffer, **inputs: Any
) -> None:
    """Add a call of it, fused, with the inputs that are buffers traced."""
    arrays = {name: each for name, each in inputs.items() if isinstance(each, Buffer)}
    operation = FusedOperation(
        function.__name__.strip("_"), [*arrays], lambda own: function(**inputs | own)
    )
    composite.add(operation, arrays, (), out if len(out) > 1 else out[0])
