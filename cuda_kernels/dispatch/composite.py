"""A plan made of other ops' calls, whose intermediate arrays lie in a workspace."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..core import dtypes
from ..core.contract import Call
from ..core.layout import Layout, Shape
from ..core.plan import Launch, Plan, Target, Workspace
from ..runtime import ops
from .deferred import Deferred
from .launching import sources_of
from .operation import Operation

TEMPORARIES = "temporaries"
_ALIGNMENT = 256


def _aligned(size: int) -> int:
    return size + -size % _ALIGNMENT


@dataclass(frozen=True)
class Buffer:
    """A view of an operand, or of the temporaries."""

    source: str
    layout: Layout
    offset: int = 0

    @property
    def shape(self) -> Shape:
        return self.layout.shape

    @property
    def dtype(self) -> str:
        return self.layout.dtype

    @property
    def T(self) -> "Buffer":
        return self.derive(lambda ghost: ghost.swapaxes(-1, -2))

    def at(self, layout: Layout, offset: int) -> "Buffer":
        return Buffer(self.source, layout, self.offset + offset)

    def derive(self, make_view: Callable[[np.ndarray], np.ndarray]) -> "Buffer":
        offset, shape, strides = self.layout.derive(make_view)
        misalignment = (self.layout.misalignment + offset) % 16
        return self.at(Layout(self.dtype, shape, strides, misalignment), offset)

    def __getitem__(self, key: Any) -> "Buffer":
        return self.derive(lambda ghost: ghost[key])

    def transposed(self, order: Sequence[int]) -> "Buffer":
        return self.derive(lambda ghost: ghost.transpose(order))

    def broadcast_to(self, shape: Shape) -> "Buffer":
        return self.at(self.layout.broadcast_to(shape), 0)

    def reshaped(self, shape: Shape) -> "Buffer | None":
        """None if the strides allow no such view."""
        with suppress(ValueError):
            return self.derive(lambda ghost: ghost.reshape(shape, copy=False))
        return None


@dataclass(frozen=True)
class Step:
    operation: Operation
    call: Call
    values: Sequence[Any]  # its scalars
    buffers: Mapping[str, Buffer]  # by the names of its contract's operands
    returned: Sequence[Buffer]

    def plan(self, target: Target) -> Plan:
        return self.operation.plan_for(self.call, target)

    def launches(self, plan: Plan) -> Iterator[Launch]:
        """With their scalars filled in, and their other sources all named."""
        contract = self.call.contract
        scalars = dict(zip((each.name for each in contract.scalars), self.values, strict=True))
        for launch in plan.launches:
            sources = sources_of(launch, self.call, plan.workspaces)
            given = {field: scalars[name] for field, name in sources.items() if name in scalars}
            params, struct = {**launch.params, **given}, launch.struct or contract.struct
            yield replace(launch, struct=struct, params=params, sources=sources)


@dataclass(frozen=True)
class Kernels:
    """A step that is no op's call, and so cannot run on the host. Its launches name all sources."""

    plan: Callable[[Target], Plan]
    buffers: Mapping[str, Buffer]


class Composite:
    """Collects the calls, and then plans them as one or runs them on the host."""

    def __init__(self) -> None:
        self.steps: list[Step | Kernels] = []
        self.size = 0
        self.lead = 0  # the step that names the regime

    def temporary(self, dtype: str, shape: Shape) -> Buffer:
        made = Buffer(TEMPORARIES, Layout.contiguous(dtype, shape), self.size)
        self.size += _aligned(made.layout.nbytes)
        return made

    def results(
        self, op: Callable[..., Any], /, *args: Any, out: Buffer | None = None, **kwargs: Any
    ) -> Sequence[Buffer]:
        """Add a call of an op, as its caller would write it."""
        deferred = Deferred(op, *args, **kwargs)
        return self.add(deferred.operation, deferred.inputs, deferred.values, out)

    def call(self, op: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Buffer:
        """The same, for an op with one result."""
        return self.results(op, *args, **kwargs)[0]

    def add(
        self,
        operation: Operation,
        inputs: Mapping[str, Buffer | None],
        values: Sequence[Any],
        out: Buffer | tuple[Buffer | None, ...] | None,
    ) -> Sequence[Buffer]:
        """A result that has no `out` gets a temporary. Return them all."""
        given = [inputs.get(name) for name in operation.input_names]
        outs = out if isinstance(out, tuple) else (out,)
        layouts = tuple(each and each.layout for each in outs)
        call = operation.bind(
            [each.layout if each else None for each in given],
            layouts if isinstance(out, tuple) else layouts[0],
            operation.options(values),
        )
        returned = []
        for index, result in enumerate(call.contract.outputs):
            own, layout = outs[index] if out else None, call.given[result.name]
            assert layout is not None
            returned.append(own or self.temporary(layout.dtype, layout.shape))
        pairs = zip(call.contract.operands, [*given, *returned], strict=True)
        buffers = {operand.name: each for operand, each in pairs if each}
        self.steps.append(Step(operation, call, values, buffers, returned))
        return returned

    def copy(self, source: Buffer, out: Buffer) -> Buffer:
        return self.call(ops.cast, source.broadcast_to(out.shape), out.dtype, out=out)

    def reshape(self, buffer: Buffer, shape: Shape) -> Buffer:
        """A view, or else a copy."""
        if buffer.layout.is_contiguous and min(shape, default=0) >= 0:  # symbols stay symbols
            plain = Layout.contiguous(buffer.dtype, shape)
            return buffer.at(replace(plain, misalignment=buffer.layout.misalignment), 0)
        if found := buffer.reshaped(shape):
            return found
        return self.reshape(self.copy(buffer, self.temporary(buffer.dtype, buffer.shape)), shape)

    def _plans(self, target: Target) -> list[Plan]:
        """What is forced goes to each call that can take it."""
        overlap = {name: each for name, each in target.tuning.items() if name == "overlap"}
        plain, plans, errors = replace(target, regime=None, tuning=overlap), [], []
        for step in self.steps:
            try:
                plans.append(step.plan(target))
            except ValueError as error:
                errors.append(error)
                plans.append(step.plan(plain))
        if errors and len(errors) == len(plans):
            raise errors[self.lead]
        return plans

    def plan(self, op: str, target: Target) -> Plan:
        """The calls take turns with one scratch workspace and one of counters."""
        launches: list[Launch] = []
        sizes = dict.fromkeys(("scratch", "cleared", "counters"), 0)
        plans = self._plans(target)
        for step, plan in zip(self.steps, plans, strict=True):
            places = {name: (each.source, each.offset) for name, each in step.buffers.items()}
            used = {"scratch": 0, "cleared": sizes["cleared"], "counters": 0}
            for each in plan.workspaces:
                places[each.name] = f"{each.kind} of steps", used[each.kind]
                used[each.kind] += _aligned(each.size)
            sizes = {kind: max(size, used[kind]) for kind, size in sizes.items()}
            for launch in step.launches(plan) if isinstance(step, Step) else plan.launches:
                found = {f: places[name] for f, name in launch.sources.items() if name in places}
                moved = replace(
                    launch,
                    sources={field: name for field, (name, _) in found.items()},
                    shifts={f: at + launch.shifts.get(f, 0) for f, (_, at) in found.items()},
                )
                launches.append(moved)
        workspaces = [Workspace(f"{k} of steps", size, k) for k, size in sizes.items()]  # type: ignore[arg-type]
        if any(TEMPORARIES in each.sources.values() for each in launches):
            workspaces.append(Workspace(TEMPORARIES, max(self.size, _ALIGNMENT)))
        regimes = dict.fromkeys(each.regime for each in plans[self.lead :] + plans if each.launches)
        regime = target.regime or next(iter(regimes), "empty")
        return Plan(op, regime, launches=launches, workspaces=workspaces)

    def run_on_host(self, call: Call, arguments: Mapping[str, Any]) -> tuple[np.ndarray, ...]:
        """Each call's reference in turn, rounding as the kernels do. Return the results."""
        memory, results = [np.zeros(self.size, np.uint8)], []
        starts = {
            name: each.ctypes.data
            for name, each in arguments.items()
            if isinstance(each, np.ndarray)
        }
        starts[TEMPORARIES] = memory[0].ctypes.data

        def array(buffer: Buffer) -> Any:
            layout, dtype = buffer.layout, dtypes.numpy_dtype(buffer.dtype)
            if layout.is_number:
                return arguments[buffer.source]
            if not layout.nbytes:
                return np.empty(layout.shape, dtype)
            return layout.at(starts[buffer.source] + buffer.offset, owner=memory).view(dtype)

        for each in call.contract.outputs:
            layout = call.given[each.name]
            assert layout is not None
            begin, end = layout.extent
            memory.append(np.zeros(end - begin, np.uint8))
            starts[each.name] = memory[-1].ctypes.data - begin
            results.append(array(Buffer(each.name, layout)))
        for step in self.steps:
            assert isinstance(step, Step)
            contract = step.call.contract
            if not any(each.layout.nbytes for each in step.returned):
                continue
            given = {
                s.name: s.decode(v) for s, v in zip(contract.scalars, step.values, strict=True)
            }
            for each in contract.inputs:
                given[each.name] = array(own) if (own := step.buffers.get(each.name)) else None
            exact = step.operation.reference(step.call, given)
            made = exact if contract.returns_tuple else [exact]
            rounded = [
                dtypes.convert(np.array(e), b.dtype)
                for e, b in zip(made, step.returned, strict=True)
            ]
            for values, buffer in zip(rounded, step.returned, strict=True):
                array(buffer)[...] = values
        return tuple(results)


def operands_of(call: Call) -> dict[str, Buffer]:
    """Those that are given, in their own shapes."""
    return {name: Buffer(name, layout) for name, layout in call.given.items() if layout}
