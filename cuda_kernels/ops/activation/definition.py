from functools import partial

from ...core.cases import Arguments, Axes, Data
from ...core.contract import Call
from ...core.definition import Definition
from ...core.layout import Layout
from ...core.plan import Plan, Target
from ...engines.rows.cases import ROWS, WIDTH, row_cases
from ...engines.rows.job import Job
from ...engines.rows.planner import plan_rows
from ...fusion.values import Inputs, Options, Stage, Value, arithmetic, traced
from . import reference

_HEADER = "activation/stages.cuh"
_SILU = Stage("silu", reference.silu, _HEADER, "element")
_GELU = Stage(
    "gelu",
    reference.gelu,
    _HEADER,
    "element",
    lambda lowering, value: lowering.call(value, template=[value.options["approximate"]]),
)


def _gated(stage: Stage, inputs: Inputs, options: Options, layout: Layout) -> Value:
    gate = traced(inputs["gate"], stage.name)
    return arithmetic("*", stage({"x": gate}, options, gate.layout), inputs["up"])


def _plan(call: Call, target: Target) -> Plan:
    constants = tuple(call.options.values())
    return plan_rows(call, target, Job.of(call, joinable=True, constants=constants))


@row_cases()
def _plain(data: Data, rows: Axes = ROWS, n: int = WIDTH) -> Arguments:
    return {"x": data.normal(rows, n, scale=3)}


@row_cases()
def _swiglu(data: Data, rows: Axes = ROWS, n: int = WIDTH) -> Arguments:
    return {"gate": data.normal(rows, n, scale=3), "up": data.normal(rows, n)}


@row_cases(variants={"tanh": {"tanh": 1}})
def _geglu(data: Data, rows: Axes = ROWS, n: int = WIDTH, tanh: int = 0) -> Arguments:
    return _swiglu.make(data, rows, n) | {"approximate": bool(tanh)}


silu = Definition(_plan, reference.silu, _plain, fused=_SILU)
gelu = Definition(_plan, reference.gelu, _plain, fused=_GELU)
swiglu = Definition(_plan, reference.swiglu, _swiglu, fused=partial(_gated, _SILU), precompiled={})
geglu = Definition(_plan, reference.geglu, _geglu, fused=partial(_gated, _GELU))
