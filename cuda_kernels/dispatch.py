"""What happens when a call has no plan yet: check the contract, plan, compile, load."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from . import runtime, tuning
from .build import workload
from .build.units import Unit
from .cards import TYPICAL, Card, typical
from .contract import Binding, Call, Contract, Scalar, labels
from .dtypes import NAMES
from .launching import make_launch
from .layout import Layout
from .overrides import Request
from .plan import Plan, Scratch, Target
from .runtime import devices, launch
from .runtime.views import View

_REMEMBERED_DISTANCES = 256
ADOPTED: dict[str, dict[str, "Operation"]] = {}  # of built packages, by their wrappers' module


class Operation:
    """An op as Python sees it.

    Its family's `plan.py` and `reference.py` have functions of its name, and `plan.py` may have
    `check_<name>` for what the contract cannot say.
    """

    # A bit for each input that may be a number, that is written, or that is a generator's state.
    numbers = changed = generators = 0

    def __init__(self, contract: Contract) -> None:
        self.contract, self.name = contract, contract.name
        self.scalars: Sequence[Scalar] = contract.scalars
        self.input_names = tuple(each.name for each in contract.inputs)
        for index, each in enumerate(contract.inputs):
            self.numbers |= each.number << index
            self.changed |= each.changed << index
            self.generators |= each.generator << index

    def _find(self, module: str, prefix: str = "") -> Any:
        return getattr(self.contract.family.module(module), prefix + self.name, None)

    def bind(self, inputs: Sequence[Layout | None], out: Any, options: Mapping[str, Any]) -> Call:
        """Check a call. `out` is None, a layout, or a tuple of either."""
        contract = self.contract.under(options)
        names = [each.name for each in contract.outputs]
        outs = spread_out(self.name, names, contract.returns_tuple, out)
        binding = Binding(contract, [*inputs, *outs], options)
        (self._find("plan", "check_") or Binding.take_inputs)(binding)
        return binding.finish()

    def plan(self, call: Call, target: Target) -> Plan:
        planner: Callable[[Call, Target], Plan] = self._find("plan")
        return planner(call, target)

    def compute(self, **arguments: Any) -> Any:
        """Run the reference: the results before rounding, from NumPy arrays and scalars."""
        return self._find("reference")(**arguments)

    def reference(self, call: Call, arguments: Mapping[str, Any]) -> Any:
        return self.compute(**arguments)

    def options(self, values: Sequence[Any]) -> dict[str, Any]:
        scalars = zip(self.scalars, values, strict=True)
        return {scalar.name: scalar.decode(value) for scalar, value in scalars if scalar.is_option}

    def labels(self, many: bool, results: int) -> tuple[str, ...]:
        return labels(self.name, self.input_names, many, results)

    def _check(self, views: Sequence[View | None], many: bool, values: Sequence[Any]) -> Call:
        """`views` are the inputs and then `out`, or its items if there are `many`."""
        layouts = [Layout.of(view) if view else None for view in views]
        inputs, outs = layouts[: len(self.input_names)], layouts[len(self.input_names) :]
        return self.bind(inputs, tuple(outs) if many else outs[0], self.options(values))

    def explain(
        self,
        ordinal: int,
        views: Sequence[Any],
        many: bool,
        values: Sequence[Any],
        request: Request,
    ) -> Plan:
        call = self._check(views, many, values)
        if ordinal >= 0:
            return self.plan_for(call, target_of(devices.get(ordinal).card, request))
        if request.like is None:
            return Plan(self.name, "host")
        return self.plan_for(call, target_of(typical(request.like), request))

    def plan_for(self, call: Call, target: Target) -> Plan:
        results = (call.arrays[output.name] for output in call.contract.outputs)
        if not self.changed and not any(layout and layout.nbytes for layout in results):
            return Plan(self.name, "empty")
        plan = self.plan(call, target)
        if target.regime or target.tuning:
            return plan
        return tuning.improve(plan, call, target, self.plan)

    def prepare(
        self,
        ordinal: int,
        views: Sequence[Any],
        many: bool,
        values: Sequence[Any],
        request: Request | None,
    ) -> "Prepared":
        return self.load(self._check(views, many, values), ordinal, request)

    def load(self, call: Call, ordinal: int, request: Request | None) -> "Prepared":
        """Plan a checked call for a card, and load its kernel there."""
        if path := os.environ.get("CUDA_KERNELS_RECORD"):
            self._record(Path(path).expanduser(), call, ordinal, request)
        if ordinal < 0:
            return Prepared(self, call, None)
        device = devices.get(ordinal)
        target = target_of(device.card, request)
        while (plan := self.plan_for(call, target)).kernel:
            ready = make_launch(device, plan, call, target.card.capability)
            if plan.cluster == 1 or ready.cluster_fits():
                return Prepared(self, call, ready, plan.scratch)
            target = replace(target, largest_cluster=plan.cluster // 2)
        return Prepared(self, call, None)

    def _record(self, path: Path, call: Call, ordinal: int, request: Request | None) -> None:
        """Note what the call needs on its card, tuned or not, and on one of each architecture."""
        archs: dict[Unit, list[str]] = {}
        for card in (*TYPICAL.values(), *([devices.get(ordinal).card] if ordinal >= 0 else [])):
            with suppress(ValueError):
                target = target_of(card, request)
                plan = self.plan_for(call, target)
                for each in [plan] if plan.tuned is None else [plan, self.plan(call, target)]:
                    if each.unit and card.arch not in archs.setdefault(each.unit, []):
                        archs[each.unit].append(card.arch)
        for unit, names in archs.items():
            workload.note(path, unit, names)


def spread_out(op: str, results: Sequence[str], many: bool, out: Any) -> Sequence[Layout | None]:
    """Read `out` as one item for each result."""
    if out is not None and not results:
        raise TypeError(f"{op}: out must be None, as there is no result")
    if out is None or not (many or isinstance(out, tuple)):
        return [out] * len(results)
    if not many:
        raise TypeError(f"{op}: out is a sequence; it must be one array")
    if not isinstance(out, tuple) or len(out) != len(results):
        was = f"has {len(out)} items" if isinstance(out, tuple) else "is not a tuple"
        raise TypeError(
            f"{op}: out {was}; it must be ({', '.join(results)}), each an array or None"
        )
    return out


def target_of(card: Card, request: Request | None) -> Target:
    if request is None:
        return Target(card)
    acting = card.acting_as(typical(request.like)) if request.like else card
    return Target(acting, request.regime, dict(request.tuning))


class Prepared:
    """A checked call with its loaded kernel, in the terms that `runtime/call.pyx` reads."""

    def __init__(
        self,
        operation: Operation,
        call: Call,
        ready: launch.Launch | None,
        scratch: Scratch | None = None,
    ) -> None:
        contract = call.contract
        self.operation, self.call, self.launch = operation, call, ready
        names = [each.name for each in contract.operands]
        # What to allocate for each result, or the index of the input that stands in for it.
        self.results = tuple(
            (layout.shape, layout.dtype, NAMES.index(layout.dtype), layout.nbytes)
            if (layout := call.arrays[output.name])
            else names.index(output.given or "")
            for output in contract.outputs
        )
        self.bounds = tuple((names.index(name), bound) for name, bound in call.bounds.items())
        self.scratch = scratch and (contract.struct.field("scratch").offset, *scratch)
        self.scalar_slots = [contract.struct.field(each.name).offset for each in contract.scalars]
        self.operands = []
        for operand in contract.operands:
            layout = call.given[operand.name]
            in_place = sum(
                1 << index
                for index, other in enumerate(contract.inputs)
                if other.name in operand.may_be and _same_elements(call, operand.name, other.name)
            )
            begin, end = layout.extent if layout else (0, 0)
            self.operands.append((contract.struct.field(operand.name).offset, begin, end, in_place))
        self._apart: set[tuple[int, int, int]] = set()

    def check_overlap(self, result: int, other: int, distance: int) -> None:
        """Refuse two operands, whose ranges of bytes meet, unless they only interleave."""
        if (result, other, distance) in self._apart:
            return
        contract = self.call.contract
        operand = contract.operands[result]
        ours, theirs = (self.call.given[contract.operands[i].name] for i in (result, other))
        if ours and theirs and not theirs.is_number and ours.overlaps(theirs, distance):
            names = {each.name: each.label or each.name for each in contract.inputs}
            allowed = " or ".join(names[name] for name in operand.may_be)
            itself = f"be {allowed} itself, or " if allowed else ""
            raise ValueError(
                f"{contract.labels[result]} overlaps {contract.labels[other].partition(': ')[2]}; "
                f"it must {itself}share no memory with the other arrays"
            )
        if len(self._apart) >= _REMEMBERED_DISTANCES:
            self._apart.clear()
        self._apart.add((result, other, distance))


def _same_elements(call: Call, one: str, other: str) -> bool:
    a, b = call.arrays[one], call.arrays[other]
    return bool(a and b and (a.itemsize, a.shape, a.axes) == (b.itemsize, b.shape, b.axes))


@cache
def _built_in(name: str) -> Operation:
    return Operation(runtime.generated("contracts").CONTRACTS[name])


def named(name: str, module: str = "") -> Operation:
    """The op whose generated wrapper is in `module`; by default one of ours."""
    return ADOPTED[module][name] if module in ADOPTED else _built_in(name)
