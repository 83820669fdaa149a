"""What happens when a call has no plan yet: check the contract, plan, compile, load."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..build import workload
from ..core.contract import Binding, Call, Contract, Scalar, labels
from ..core.definition import Definition, Estimate
from ..core.families import Family
from ..core.gpus import TYPICAL, Card, typical
from ..core.layout import Layout
from ..core.plan import Plan, Target
from ..core.units import Unit
from ..runtime import devices
from ..runtime.programs import Program
from ..runtime.views import View
from . import templates, tuning
from .launching import acting_as, fillings, make_launch
from .prepared import Prepared
from .requests import Request


class Operation:
    """An op as Python sees it: its contract and its definition."""

    # A bit for each input that may be a number, that is written, or that is a generator's state.
    numbers = changed = generators = 0
    exact = 0  # and for each whose number is not rounded to float32

    def __init__(
        self,
        contract: Contract,
        definition: Definition,
        siblings: Callable[[str], "Operation"] | None = None,
    ) -> None:
        self.siblings = siblings
        self.contract, self.definition, self.name = contract, definition, contract.name
        self.scalars: Sequence[Scalar] = contract.scalars
        self.input_names = tuple(each.name for each in contract.inputs)
        for index, each in enumerate(contract.inputs):
            self.numbers |= each.number << index
            self.changed |= each.changed << index
            self.generators |= each.generator << index

    @property
    def work(self) -> Estimate | None:
        """See `Definition`. A fused function has none."""
        return self.definition.work if hasattr(self, "definition") else None

    def bind(self, inputs: Sequence[Layout | None], out: Any, options: Mapping[str, Any]) -> Call:
        """Check a call. `out` is None, a layout, or a tuple of either."""
        contract = self.contract.under(options)
        names = [each.name for each in contract.outputs]
        outs = spread_out(self.name, names, contract.returns_tuple, out)
        binding = Binding(contract, [*inputs, *outs], options)
        self.definition.check(binding)
        return binding.finish()

    def plan(self, call: Call, target: Target) -> Plan:
        return self.definition.plan(call, target)

    def sibling(self, name: str) -> "Operation":
        """Another op of the same contract."""
        assert self.siblings is not None
        return self.siblings(name)

    def parallel(self, call: Call) -> tuple[str, ...]:
        """See `Definition`."""
        axes = self.definition.parallel or ()
        return axes(call.options) if callable(axes) else axes

    def compute(self, **arguments: Any) -> Any:
        """Run the reference: the results before rounding, from NumPy arrays and scalars."""
        return self.definition.reference(**arguments)

    def reference(self, call: Call, arguments: Mapping[str, Any]) -> Any:
        return self.compute(**arguments)

    def options(self, values: Sequence[Any]) -> dict[str, Any]:
        scalars = zip(self.scalars, values, strict=True)
        return {scalar.name: scalar.decode(value) for scalar, value in scalars if scalar.is_option}

    def labels(self, many: bool, results: int) -> tuple[str, ...]:
        return labels(self.name, self.input_names, many, results)

    def _check(self, views: Sequence[View | None], many: bool, values: Sequence[Any]) -> Call:
        """`views` are the inputs and then `out`, or its items if there are `many`."""
        return self.bind_all(_layouts(views), many, values)

    def bind_all(self, layouts: Sequence[Layout | None], many: bool, values: Sequence[Any]) -> Call:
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
        call.review(values)
        return self.plan_on(call, ordinal, request)

    def plan_on(self, call: Call, ordinal: int, request: Request) -> Plan:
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
    ) -> Prepared:
        return self.load(self._check(views, many, values), ordinal, request)

    def checked(self, views: Sequence[Any], many: bool, values: Sequence[Any]) -> Prepared:
        return Prepared(self, self._check(views, many, values), None)

    def trace(
        self, plain: Prepared, views: Sequence[Any], many: bool, values: Sequence[Any]
    ) -> templates.Traced | None:
        """Plan what `prepare` just did on symbols. A project's plan may not take those."""
        if plain.target is None or type(plain.call.contract.family) is not Family:
            return None
        tape, layouts = templates.symbolic(_layouts(views))
        try:
            call = self.bind_all(layouts, many, values)
            plan = self.plan_for(call, plain.target)
            return templates.finish(tape, plan, Prepared(self, call, None), plain)
        except Exception:  # a fused function does with a size what only an int allows
            return None

    def load(self, call: Call, ordinal: int, request: Request | None) -> Prepared:
        """Plan a checked call for a GPU, and load its kernels there."""
        if path := os.environ.get("CUDA_KERNELS_RECORD"):
            self._record(Path(path).expanduser(), call, ordinal, request)
        if ordinal < 0:
            return Prepared(self, call, None)
        device = devices.get(ordinal)
        target = asked = target_of(device.card, request)
        if request and request.precompiled:
            for unit in self.plan_for(call, target).units:
                request.precompiled.add(acting_as(unit, device, target.card.capability), device)
            return Prepared(self, call, None)
        while (plan := self.plan_for(call, target)).launches:
            loaded = [make_launch(device, e, call, target.card.capability) for e in plan.launches]
            pairs = zip(plan.launches, loaded, strict=True)
            unplaced = [
                e.cluster for e, ready in pairs if e.cluster > 1 and not ready.cluster_fits()
            ]
            if not unplaced:
                fields = [fillings(each, call, plan.workspaces) for each in plan.launches]
                program = Program(loaded, fields, call.contract, plan.workspaces)
                general = target is asked and not path  # a workload must see every call
                return Prepared(self, call, program, plan, target if general else None)
            target = replace(target, largest_cluster=min(unplaced) // 2)
        return Prepared(self, call, None)

    def _record(self, path: Path, call: Call, ordinal: int, request: Request | None) -> None:
        """Note what the call needs on its GPU, tuned or not, and on one of each architecture."""
        archs: dict[Unit, list[str]] = {}
        for gpu in (*TYPICAL.values(), *([devices.get(ordinal).card] if ordinal >= 0 else [])):
            with suppress(ValueError):
                target = target_of(gpu, request)
                plan = self.plan_for(call, target)
                untuned = plan if plan.tuned is None else self.plan(call, target)
                for unit in (*plan.units, *untuned.units):
                    if gpu.arch not in archs.setdefault(unit, []):
                        archs[unit].append(gpu.arch)
        for unit, names in archs.items():
            workload.note(path, unit, names)


def _layouts(views: Sequence[View | None]) -> list[Layout | None]:
    return [Layout.of(view) if view else None for view in views]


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


def target_of(gpu: Card, request: Request | None) -> Target:
    if request is None:
        return Target(gpu)
    acting = gpu.acting_as(typical(request.like)) if request.like else gpu
    return Target(acting, request.regime, dict(request.tuning))
