"""An op of attention with a score function and a mask function built in."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from ...core.contract import Call, Operand
from ...core.layout import Layout
from ...core.plan import Launch, Plan, Target
from ...dispatch.operation import Operation
from ...engines.attention.backward import plan_backward
from ...engines.attention.planner import plan_attention
from ...fusion.operation import merged_bounds
from ...fusion.scores import ScoreFunctions


@dataclass(frozen=True)
class ModifiedCall(Call):
    plain: Call
    functions: ScoreFunctions


class Modified(Operation):
    """Its inputs are those of the `plain` op, and then the functions' `count` arguments."""

    def __init__(self, plain: Operation, functions: Sequence[Any], count: int) -> None:
        self.plain, self.functions = (
            plain,
            dict(zip(("score_mod", "mask_mod"), functions, strict=True)),
        )
        for name, each in self.functions.items():
            if each is not None and not callable(each):
                kind = type(each).__name__
                raise TypeError(f"{plain.name}: {name} is of type {kind}; it must be a function")
        if all(each is None for each in functions):
            raise ValueError(f"{plain.name}: mod_args has no effect without score_mod or mask_mod")
        self.added = tuple(Operand(f"mod_args[{i}]", (), (), number=True) for i in range(count))
        contract = replace(plain.contract, inputs=plain.contract.inputs + self.added)
        super().__init__(contract, plain.definition)
        self.exact = (1 << count) - 1 << len(plain.input_names)

    def bind(self, inputs: Sequence[Layout | None], out: Any, options: Mapping[str, Any]) -> Call:
        count = len(self.plain.input_names)
        plain = self.plain.bind(inputs[:count], out, options)
        added = dict(zip(self.input_names[count:], inputs[count:], strict=True))
        quick = plain["q"].itemsize < 4
        functions = ScoreFunctions(
            self.name, self.functions, added, plain.contract.struct, quick, "dy" in plain.arrays
        )
        bounds = merged_bounds(functions.bounds, {name: name for name in added})
        return ModifiedCall(
            replace(plain.contract, inputs=plain.contract.inputs + self.added),
            {**plain.given, **added},
            {**plain.arrays, **added},
            plain.leading,
            plain.sizes,
            plain.options,
            {**plain.bounds, **bounds},
            plain,
            functions,
            warnings=plain.warnings,
        )

    def sibling(self, name: str) -> Operation:
        return Modified(self.plain.sibling(name), [*self.functions.values()], len(self.added))

    def parallel(self, call: Call) -> tuple[str, ...]:
        """A function that reads an index would see another one in each part."""
        assert isinstance(call, ModifiedCall)
        read = {"batch": "batch", "head": "heads kv_heads"}
        fixed = {read.get(name) for name in call.functions.reads} | {"queries"}
        return tuple(each for each in super().parallel(call) if each not in fixed)

    def plan(self, call: Call, target: Target) -> Plan:
        assert isinstance(call, ModifiedCall)
        contract, functions = call.plain.contract, call.functions
        planner = plan_backward if "dy" in call.arrays else plan_attention
        plan = planner(call.plain, target, functions.mods)
        passed = [each.name for each in contract.operands]
        passed += [each.name for each in contract.scalars if not each.is_option]
        sources = {name: name for name in passed} | functions.fields.sources

        def modified(launch: Launch) -> Launch:
            if "Mods<" not in launch.kernel:
                return launch
            assert launch.unit is not None
            file = launch.unit.name
            together = (e.kernel for e in plan.launches if e.unit and e.unit.name == file)
            unit = functions.unit(file, tuple(together))
            launch = replace(launch, unit=unit, params={**launch.params, **functions.fields.values})
            return launch.borrowed(functions.struct, sources)

        return replace(plan, launches=tuple(map(modified, plan.launches)))

    def reference(self, call: Call, arguments: Mapping[str, Any]) -> Any:
        assert isinstance(call, ModifiedCall)
        plain = dict(arguments)
        added = {each.name: plain.pop(each.name) for each in self.added}
        return self.compute(**plain, modify=partial(call.functions.evaluate, added))
