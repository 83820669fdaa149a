"""A fused function as the runtime sees it: an op whose contract comes from tracing it."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from string import Template
from typing import Any

import numpy as np

from .. import runtime
from ..core.contract import Bound, Call, Contract, Operand, check_result
from ..core.families import Family
from ..core.layout import NUMBER, Layout
from ..core.params import Field, Struct
from ..core.plan import Plan, Target
from ..core.symbols import Symbol
from ..core.units import Unit
from ..dispatch.operation import Operation, spread_out
from ..engines.rows.planner import plan_kernel
from .lowering import Lowering
from .trace import Trace, ancestors, trace
from .values import Value, refuse


@dataclass(frozen=True)
class FusedCall(Call):
    trace: Trace
    lowering: Lowering | None  # None if there is nothing to write


class FusedOperation(Operation):
    def __init__(
        self, name: str, inputs: Sequence[str], function: Callable[[dict[str, Any]], Any]
    ) -> None:
        self.name, self.input_names, self.function = name, tuple(inputs), function
        self.scalars = ()
        self.numbers = (1 << len(inputs)) - 1
        self.fields = {name: f"in{index}" for index, name in enumerate(inputs)}
        self._traces: dict[tuple[Layout | None, ...], Trace] = {}

    def _trace(self, layouts: Sequence[Layout | None]) -> Trace:
        signature = tuple(
            each and (NUMBER if each.is_number else Layout.contiguous(each.dtype, each.shape))
            for each in layouts
        )
        arguments = dict(zip(self.input_names, signature, strict=True))
        if any(isinstance(size, Symbol) for each in signature if each for size in each.shape):
            return trace(self.name, self.function, arguments)
        found = self._traces.get(signature)
        if found is None:
            if len(self._traces) >= runtime.call.MAX_PLANS:
                self._traces.clear()
            found = self._traces[signature] = trace(self.name, self.function, arguments)
        return found

    def bind(self, inputs: Sequence[Layout | None], out: Any, options: Mapping[str, Any]) -> Call:
        traced = self._trace(inputs)
        names = [f"out{index}" for index in range(len(traced.results))]
        outs = spread_out(self.name, names, traced.returns_tuple, out)
        given = dict(zip([*self.fields.values(), *names], [*inputs, *outs], strict=True))
        labels = self.labels(traced.returns_tuple, len(names))
        for name, label, result in zip(names, labels[len(inputs) :], traced.results, strict=True):
            if result.layout.is_number:
                refuse("a result that is only a number", "return arrays")
            wanted = Layout.contiguous(result.layout.dtype, result.shape)
            given[name] = check_result(label, given[name], wanted)

        written = [each if each.layout.nbytes else None for each in traced.results]
        present = {name: layout for name, layout in given.items() if layout}
        lowering = None
        if any(each is not None for each in written):
            lowering = Lowering(written, self.fields, present)
        roles = lowering.roles if lowering else {}
        in_place = tuple(f for f in self.fields.values() if roles.get(f, "tile") == "tile")
        # Many threads read a value that stands for a row or a group, so none may overwrite it.
        full = lowering.full_results if lowering else ()
        constants = lowering.constants if lowering else {}
        contract = Contract(
            self.name,
            Family("fusion"),
            tuple(Operand(field, (), (), label=name) for name, field in self.fields.items()),
            tuple(Operand(name, (), (), may_be=in_place * (name in full)) for name in names),
            (),
            error=0,
            error_of="row",
            struct=_struct(list(given), constants),
            always_tuple=traced.returns_tuple,
        )
        bounds = {self.fields[name]: Bound(least) for name, least in traced.bounds}
        return FusedCall(contract, given, given, (), {}, {}, bounds, traced, lowering)

    def plan(self, call: Call, target: Target) -> Plan:
        assert isinstance(call, FusedCall) and call.lowering is not None
        lowering, struct = call.lowering, call.contract.struct
        name = "fused_" + re.sub(r"\W", "", self.name, flags=re.ASCII)
        types = [f"class {each.name.capitalize()}" for each in call.contract.operands]
        text = Template(Path(__file__).with_name("kernel.cu").read_text()).substitute(
            name=name,
            includes="\n".join(f'#include "{each}"' for each in lowering.headers),
            fields="\n  ".join(f"{_type_name(each)} {each.name};" for each in struct.fields),
            parameters=", ".join(["class S", *types, *["int Unit"] * lowering.job.exchanges]),
            anchor=lowering.anchor,
            body="\n    ".join([*lowering.loads, *lowering.steps, *lowering.stores]),
        )
        text += "\n" + struct.proof()
        return plan_kernel(
            call,
            target,
            lowering.job,
            name,
            lambda made: Unit(f"{name}.cu", text, made),
            lowering.constants,
        )

    def reference(self, call: Call, arguments: Mapping[str, Any]) -> Any:
        assert isinstance(call, FusedCall)
        known: dict[int, Any] = {id(None): None}
        for value in ancestors(call.trace.results):
            inputs = {name: known[id(each)] for name, each in value.inputs.items()}
            if value.op == "argument":
                known[id(value)] = arguments[self.fields[value.options["name"]]]
            else:
                known[id(value)] = _evaluate(value, inputs)
        results = tuple(known[id(each)] for each in call.trace.results)
        return results if call.trace.returns_tuple else results[0]


def _evaluate(value: Value, inputs: dict[str, Any]) -> Any:
    if not value.layout.nbytes:
        return np.empty(value.shape)
    return np.broadcast_to(value.stage.reference(**{**value.options, **inputs}), value.shape)


def _type_name(field: Field) -> str:
    if isinstance(field.kind, Struct):
        return field.kind.name
    return "float" if field.kind == "f" else "long long"


def _struct(arrays: Sequence[str], constants: Mapping[str, float | int]) -> Struct:
    known = runtime.generated("contracts").STRUCTS
    kinds: dict[str, Any] = {"rows": known["ck::Rows"]} | dict.fromkeys(arrays, known["ck::Array"])
    kinds |= {name: "q" for name, value in constants.items() if isinstance(value, int)}
    kinds |= {name: "f" for name in constants if name not in kinds}
    fields, offset = [], 0
    for name, kind in kinds.items():
        fields.append(Field(name, offset, kind, None))
        offset += kind.size if isinstance(kind, Struct) else {"q": 8, "f": 4}[kind]
    return Struct("ck::kernels::Params", -(-offset // 8) * 8, tuple(fields))
