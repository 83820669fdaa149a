"""What happens when a call has no plan yet: check the contract, plan, compile, load."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from importlib import import_module
from typing import Any

from . import runtime
from .build import helper
from .build.units import Unit
from .cards import Card, typical
from .contract import Call, Contract
from .dtypes import NAMES
from .layout import Layout
from .overrides import Request
from .plan import Plan, Target
from .runtime import devices, launch
from .runtime.views import View

_REMEMBERED_DISTANCES = 256


class Operation:
    """An op as Python sees it. Its family's folder has a plan and a reference under its name."""

    def __init__(self, contract: Contract) -> None:
        self.contract = contract

    def _find(self, module: str, suffix: str = "") -> Any:
        found = import_module(f".ops.{self.contract.family}.{module}", __package__)
        return getattr(found, self.contract.name + suffix, None)

    def bind(self, given: Sequence[Layout | None], options: Mapping[str, Any]) -> Call:
        return self.contract.bind(given, options)

    def plan(self, call: Call, target: Target) -> Plan:
        planner: Callable[[Call, Target], Plan] = self._find("plan")
        return planner(call, target)

    def reference(self, arguments: Mapping[str, Any]) -> Any:
        """Compute the results before rounding, from NumPy arrays and scalars by name."""
        return self._find("reference")(**arguments)

    def check(self, views: Sequence[View | None], values: Sequence[Any]) -> Call:
        scalars = zip(self.contract.scalars, values, strict=True)
        options = {
            scalar.name: scalar.decode(value) for scalar, value in scalars if scalar.is_option
        }
        return self.bind([Layout.of(view) if view else None for view in views], options)

    def explain(self, views: Sequence[Any], values: Sequence[Any], request: Request) -> Plan:
        call = self.check(views, values)
        if views[0].device >= 0:
            return self.plan_for(call, target_of(devices.get(views[0].device).card, request))
        if request.like is None:
            return Plan(self.contract.name, "host")
        return self.plan_for(call, target_of(typical(request.like), request))

    def plan_for(self, call: Call, target: Target) -> Plan:
        if not any(call[output.name].nbytes for output in self.contract.outputs):
            return Plan(self.contract.name, "empty")
        return self.plan(call, target)

    def prepare(
        self, views: Sequence[Any], values: Sequence[Any], request: Request | None
    ) -> "Prepared":
        call = self.check(views, values)
        if views[0].device < 0:
            return Prepared(self, call, None)
        device = devices.get(views[0].device)
        target = target_of(device.card, request)
        while (plan := self.plan_for(call, target)).unit is not None:
            module, symbols = _load(device, plan.unit, target.card.capability)
            ready = launch.Launch(
                module,
                symbols[plan.kernel],
                call.contract.struct.pack(plan.params),
                plan.grid,
                plan.block,
                cluster=plan.cluster,
                shared=plan.shared_memory,
                overlap=plan.overlap,
            )
            if plan.cluster == 1 or ready.cluster_fits():
                return Prepared(self, call, ready)
            target = replace(target, largest_cluster=plan.cluster // 2)
        return Prepared(self, call, None)


def target_of(card: Card, request: Request | None) -> Target:
    if request is None:
        return Target(card)
    acting = card.acting_as(typical(request.like)) if request.like else card
    return Target(acting, request.regime, dict(request.tuning))


@cache
def _load(device: devices.Device, unit: Unit, capability: int) -> tuple[Any, Mapping[str, str]]:
    if capability != device.card.capability:
        unit = replace(unit, options=(*unit.options, f"-DCK_ARCH={10 * capability}"))
    binary = helper.build(unit, device.card.arch)
    return launch.Module(device, binary.cubin), binary.symbols


class Prepared:
    """A checked call with its loaded kernel, in the terms that `runtime/call.pyx` reads."""

    def __init__(self, operation: Operation, call: Call, ready: launch.Launch | None) -> None:
        contract = call.contract
        self.operation, self.call, self.launch = operation, call, ready
        self.results = tuple(
            (layout.shape, layout.dtype, NAMES.index(layout.dtype), layout.nbytes)
            for layout in (call[output.name] for output in contract.outputs)
        )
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
        if ours and theirs and ours.overlaps(theirs, distance):
            itself = f"be {' or '.join(operand.may_be)} itself, or " if operand.may_be else ""
            raise ValueError(
                f"{contract.labels[result]} overlaps {contract.names[other]}; "
                f"it must {itself}share no memory with the other arrays"
            )
        if len(self._apart) >= _REMEMBERED_DISTANCES:
            self._apart.clear()
        self._apart.add((result, other, distance))


def _same_elements(call: Call, one: str, other: str) -> bool:
    a, b = call.arrays[one], call.arrays[other]
    return bool(a and b and (a.itemsize, a.shape, a.strides) == (b.itemsize, b.shape, b.strides))


@cache
def named(name: str) -> Operation:
    return Operation(runtime.generated("contracts").CONTRACTS[name])
