"""What a trace is lowered to, and the row kernel, which is the usual case."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from string import Template
from typing import Literal, Protocol

from ..core.contract import Call
from ..core.layout import Layout
from ..core.params import Struct
from ..core.plan import Plan, Target
from ..core.units import Unit
from ..engines.rows.job import MOST_REDUCTIONS
from ..engines.rows.packing import find_anchor
from ..engines.rows.planner import plan_kernel
from .body import Body
from .errors import refuse
from .lowering import Lowering, spell_operand
from .shaping import Shaping
from .terms import in_order
from .totals import Totals
from .values import Value


class Kernel(Protocol):
    struct: Struct

    def may_overwrite(self, result: str, operand: str) -> bool:
        """Whether the two may be one array, given that they have the same elements."""

    def plan(self, call: Call, target: Target) -> Plan: ...


def kernel_name(function: str) -> str:
    return "fused_" + re.sub(r"\W", "", function, flags=re.ASCII)


def fill(frame: str, struct: Struct, headers: Sequence[str], **parts: object) -> str:
    """The text of a unit, from one of the frames in this folder."""
    template = Template(Path(__file__).with_name(frame).read_text("utf-8"))
    includes = "\n".join(f'#include "{each}"' for each in headers)
    return f"{template.substitute(parts, includes=includes)}\n{struct.proof()}"


class RowKernel:
    def __init__(
        self,
        results: Mapping[str, Value],
        operands: Mapping[str, str],
        given: Mapping[str, Layout],
        novel: bool,
    ) -> None:
        self.lowering = lowering = Lowering(Shaping(results, novel), operands, given)
        self.totals = Totals(lowering) if lowering.shaping.late else None
        self.body = Body(lowering.sinks, lowering.job)
        if (count := lowering.job.reductions) > MOST_REDUCTIONS:
            line = lowering.shaping.stages[-1].line
            refuse(f"a chain of {count} reductions", f"the limit is {MOST_REDUCTIONS}", line)
        self.job = lowering.finish()
        # The stages' `forget` needs a number that the compiler cannot know. A loop over rows is
        # short of instructions, not of registers.
        plain = lowering.shaping.is_plain or self.totals
        self.knows: Literal["all", "nothing"] = "all" if plain else "nothing"
        self.struct = lowering.fields.struct("ck::kernels::Params")

    def may_overwrite(self, result: str, operand: str) -> bool:
        lowering, totals = self.lowering, self.totals
        if totals and result in totals.stores:
            return totals.may_overwrite(result, operand)
        later = totals and {
            *totals.tables,
            *(name for name, _ in totals.reads([*totals.stores.values()])),
        }
        if operand in (*lowering.foreign, *lowering.tables, *(later or ())):
            return False
        if all(each.more["full"] for each in lowering.sinks if each.more.get("result") == result):
            return True
        # All threads of a row read what stands for it, and its first thread may have moved on.
        varying = [each for each in in_order(lowering.sinks) if each.axes or each.kind == "fold"]
        varying += [each for each in lowering.sinks if each.more.get("full", True)]
        shared = any(each.more.get("operand") == operand for each in in_order(varying))
        return lowering.shaping.stored[result].columns == 1 and not shared

    def plan(self, call: Call, target: Target) -> Plan:
        job, fields, totals = self.job, self.lowering.fields, self.totals
        name = kernel_name(call.contract.name)
        arrays = [each.name for each in call.contract.operands] + [e.name for e in job.arrays]
        types = [f"class {each.capitalize()}" for each in dict.fromkeys(arrays)]
        types += ["int Unit"] * job.exchanges + ["class Pipe"] * bool(totals)
        text = fill(
            "totals.cu" if totals else "rows.cu",
            self.struct,
            self.lowering.headers,
            name=name,
            fields=fields.declarations(),
            parameters=", ".join(["class S", *types, "class Plan"]),
            anchor=spell_operand(find_anchor(job.arrays).name),
            body="\n    ".join(self.body.lines),
            **(totals.text() if totals else {}),
        )
        last = (f"ck::kernels::{name}_totals<512>",) * bool(totals)

        def unit(made: tuple[str, ...]) -> Unit:
            return Unit(f"{name}.cu", text, made + last)

        plan = plan_kernel(call, target, job, name, unit, fields.values, self.knows)
        first = replace(plan.launches[0], sources=fields.sources)
        return replace(
            plan, launches=(first, totals.launch(first, last[0], target)) if totals else (first,)
        )
