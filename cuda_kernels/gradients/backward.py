"""Two ops for a differentiated call: its forward pass, which may save values, and its backward."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from ..core.contract import Call, Contract, Operand, check_result
from ..core.families import Family
from ..core.layout import Layout
from ..core.params import Struct
from ..core.plan import Plan, Target
from ..dispatch.composite import Buffer, Composite
from ..dispatch.instances import MOST_KEPT, Instance
from ..dispatch.operation import Operation, spread_out
from ..dispatch.requests import Request, asking
from ..fusion.errors import NoGradient, NoGraph
from ..fusion.indexing import Index
from ..fusion.operation import FusedOperation, TracedOperation, signature_of
from ..fusion.primitives import cast
from ..fusion.products import PRODUCT
from ..fusion.trace import Trace, Tracer, trace_with
from ..fusion.values import ARGUMENT, Value, ancestors, layout_of
from . import declared
from .derived import Derived
from .schedule import Schedule, bare

Flags = tuple[bool, ...]  # for each input, or for each result


@lru_cache(MOST_KEPT)
def trace_of(instance: Instance) -> Trace | None:
    """The graph of a fused function, or of an op's `fused`."""
    operation, tracer = instance.operation, Tracer()
    if isinstance(operation, FusedOperation):
        return operation.traced(instance.signature)
    if not hasattr(operation, "definition") or not operation.definition.fused or operation.changed:
        return None

    def function(arguments: dict[str, Any]) -> Any:
        made = tracer.record(operation, [*arguments.values()], instance.values, False)
        outputs = zip(
            instance.call.contract.outputs, made if isinstance(made, tuple) else [made], strict=True
        )
        return tuple(array for each, array in outputs if each.name in instance.results)

    layouts = dict(zip(operation.input_names, signature_of(instance.signature), strict=True))
    with suppress(NoGraph):
        return trace_with(tracer, instance.name, function, layouts)
    return None


def with_trace(
    instance: Instance, found: Trace, signature: Any = None, more: Sequence[str] = ()
) -> Instance:
    """Like `instance`, but it computes this graph, which may have `more` inputs."""
    names = (*instance.operation.input_names, *more)
    operation = TracedOperation(instance.name, names, replace(found, returns_tuple=True))
    return Instance(operation, (), signature_of(signature or instance.signature))


def is_float(layout: Layout | None) -> bool:
    return layout is not None and "float" in layout.dtype and not layout.is_number


@lru_cache(MOST_KEPT)
def saving(instance: Instance, wanted: Flags) -> Instance:
    """The same call, with further results if the gradients of the `wanted` inputs need any."""
    if declared.backward_of(instance):
        return declared.saving(instance)
    found = trace_of(instance)
    if found is None or found.saved:
        return instance
    values = ancestors(found.results)
    dtypes = {
        e: e.options.get("saved", e.held)
        for e in values
        if e.stage is PRODUCT or "saved" in e.options
    }
    # If the forward kernel cannot store them, the backward pass computes the product again.
    with suppress(TypeError):
        if dtypes:
            count = len(found.results)
            every = _with_saved(instance, found, dtypes)
            present = (*map(is_float, instance.results.values()), *[False] * len(dtypes))
            read = Backward(every, wanted, present, False).reads
            places = enumerate(dtypes.items(), len(wanted) + count)
            if needed := dict(item for place, item in places if place in read):
                made = _with_saved(instance, found, needed)
                return made if made.call else instance
    return instance


def _with_saved(instance: Instance, found: Trace, dtypes: Mapping[Value, str]) -> Instance:
    results = (*found.results, *(cast(*each) for each in dtypes.items()))
    return with_trace(instance, replace(found, results=results, saved=len(dtypes)))


@dataclass(frozen=True)
class BackwardCall(Call):
    composite: Composite


class Backward(Operation):
    """The gradients of a call's `wanted` inputs, given those of the results that are `present`.

    The call's inputs, its results and then their gradients are numbered in one row. This op's
    inputs are those that it `reads`. Each wanted gradient is at one of the `places` of that row,
    continued by this op's own results. Unless it `shares`, they are just those results.
    """

    def __init__(self, forward: Instance, wanted: Flags, present: Flags, shares: bool) -> None:
        self.forward, self.wanted, self.present, self.shares = forward, wanted, present, shares
        self.name, self.scalars = f"{forward.name}_backward", ()
        found = None if declared.backward_of(forward) else trace_of(forward)
        made = [*forward.results.values()] if found is None else [e.layout for e in found.results]
        self.found, self.count = found, len(made)
        self.layouts = [*forward.signature, *made, *made]
        self.names = [
            *forward.operation.input_names,
            *(f"result {index}" for index in range(self.count)),
            *(f"the gradient of result {index}" for index in range(self.count)),
        ]
        self.made: list[int] = []  # the input whose gradient each result is
        self.places: list[int] = []
        composite = self._compose(dict(enumerate(self.layouts)), None)
        sources = {each.source for step in composite.steps for each in step.buffers.values()}
        self.reads = [place for place in range(len(self.names)) if f"in{place}" in sources]
        self.reads = self.reads or [len(self.names) - self.count + present.index(True)]
        self.input_names = tuple(self.names[place] for place in self.reads)
        for index, place in enumerate(self.reads):
            own = place < len(wanted)
            self.numbers |= (own and forward.operation.numbers >> place & 1) << index
            self.exact |= (own and forward.operation.exact >> place & 1) << index
        self.instance = Instance(self, (), tuple(self.layouts[place] for place in self.reads))

    def _compose(
        self, layouts: Mapping[int, Layout | None], outs: Sequence[Layout] | None
    ) -> Composite:
        """Without `outs`, settle which results there are."""
        composite, inputs = Composite(), len(self.wanted)
        given = [layouts.get(place) for place in range(len(self.names))]
        buffers = [Buffer(f"in{i}", each) if each else None for i, each in enumerate(given)]
        schedule = Schedule(
            self.name, composite, {n: b for n, b in zip(self.names, buffers, strict=True) if b}
        )
        asked = [place for place, wanted in enumerate(self.wanted) if wanted]
        with asking(Request(tracer=Tracer())):
            derived = self._derive(schedule, self.found, asked) if self.found else None
            if outs is None:
                self._settle(derived, asked)
                outs = [layout for place in self.made if (layout := self.layouts[place])]
            gradients = {
                self.names[place]: Buffer(f"out{index}", layout)
                for index, (place, layout) in enumerate(zip(self.made, outs, strict=True))
            }
            if derived:
                derived.write(gradients)
            else:
                later = buffers[inputs + self.count :]
                known = [
                    each if there else None for each, there in zip(later, self.present, strict=True)
                ]
                declared.write(
                    schedule, self.forward, [*buffers[: inputs + self.count], *known], gradients
                )
        return composite

    def _argument(self, place: int) -> Value:
        layout = self.layouts[place]
        assert layout is not None
        return ARGUMENT({}, {"name": self.names[place]}, layout_of(layout.dtype, layout.shape))

    def _derive(self, schedule: Schedule, found: Trace, asked: Sequence[int]) -> Derived:
        if found.updates:
            raise NoGradient(
                f"{self.forward.name} changes {found.updates[0]} in place, and so has no gradient; "
                "return the new value"
            )
        first = len(self.wanted)
        places = [*enumerate(found.results, first)]
        saved = {v["x"]: self._argument(place) for place, v in places[self.count - found.saved :]}
        derived = Derived(schedule, self.forward.name, [self.names[e] for e in asked], saved)
        derived.differentiate(
            (value, self._argument(place + self.count))
            for (place, value), there in zip(places, self.present, strict=True)
            if there
        )
        return derived

    def _settle(self, derived: Derived | None, asked: Sequence[int]) -> None:
        """A gradient that is a result's, or the same as another, needs no memory of its own."""
        known: dict[tuple[Value | str, str], int] = {}
        for place in range(len(self.names) - self.count, len(self.names)):
            known[self.names[place], self._argument(place).dtype] = place
        for place in asked:
            own, found = self._argument(place), len(self.names) + len(self.made)
            views = derived.views(self.names[place], own.shape) if derived and self.shares else []
            if (
                len(views) == 1
                and views[0][0].is_whole(own.shape)
                and views[0][1].shape == own.shape
            ):
                g = bare(views[0][1])
                index = g.options.get("index") or Index.whole(own.shape)
                whole = (
                    g.stage is ARGUMENT and index.is_whole(own.shape) and "index" not in g.options
                )
                found = known.setdefault((g.options["name"] if whole else g, own.dtype), found)
            self.made += [place] * (found == len(self.names) + len(self.made))
            self.places.append(found)

    def bind(self, inputs: Sequence[Layout | None], out: Any, options: Mapping[str, Any]) -> Call:
        names = [f"out{index}" for index in range(len(self.made))]
        given: dict[str, Any] = {}
        for place, layout in zip(self.reads, inputs, strict=True):
            wanted, label = self.layouts[place], f"{self.name}: {self.names[place]}"
            assert wanted is not None
            if layout is None or layout.is_number != wanted.is_number:
                raise TypeError(f"{label} must be an array of shape {wanted.shape}")
            if not wanted.is_number:
                check_result(label, Layout.contiguous(layout.dtype, layout.shape), wanted)
            given[f"in{place}"] = layout
        fields = [*given]
        for name, place, own in zip(
            names, self.made, spread_out(self.name, names, True, out), strict=True
        ):
            label, wanted = f"{self.name}: the out for {self.names[place]}", self.layouts[place]
            assert wanted is not None
            given[name] = check_result(label, own, wanted)
        layouts = dict(enumerate(self.layouts)) | dict(zip(self.reads, inputs, strict=True))
        composite = self._compose(layouts, [given[name] for name in names])
        contract = Contract(
            self.name,
            Family("gradients"),
            tuple(
                Operand(f, (), (), label=n) for f, n in zip(fields, self.input_names, strict=True)
            ),
            tuple(Operand(name, (), ()) for name in names),
            (),
            error=None,
            error_of="row",
            struct=Struct("", 0, ()),
            always_tuple=True,
        )
        return BackwardCall(contract, given, given, (), {}, {}, {}, composite)

    def plan(self, call: Call, target: Target) -> Plan:
        assert isinstance(call, BackwardCall)
        return call.composite.plan(self.name, target)

    def trace(self, *given: Any) -> None:
        return None

    def reference(self, call: Call, arguments: Mapping[str, Any]) -> Any:
        assert isinstance(call, BackwardCall)
        return call.composite.run_on_host(call, arguments)

    def like(self, forward: Instance) -> "Backward":
        """For the same call at other sizes, which may have further inputs."""
        wanted = self.wanted + (False,) * (len(forward.signature) - len(self.wanted))
        return backward_of(forward, wanted, self.present, self.shares)

    def gradients(self, row: Sequence[Any], made: Sequence[Any]) -> list[Any]:
        """For each input, given the row of arrays and this op's results."""
        found, every = iter(self.places), [*row, *made]
        return [every[next(found)] if wanted else None for wanted in self.wanted]


backward_of = lru_cache(MOST_KEPT)(Backward)
