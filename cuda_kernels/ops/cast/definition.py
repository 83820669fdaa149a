from dataclasses import replace

from ...core.cases import Arguments, Axes, Data
from ...core.contract import Call
from ...core.definition import Definition
from ...core.dtypes import DEVICE_TYPES
from ...core.plan import Plan, Target
from ...engines.rows.cases import ROWS, WIDTH, row_cases
from ...engines.rows.job import Job
from ...engines.rows.planner import plan_rows
from ...fusion.lowering import EXACT_IN_FLOAT32, Lowering
from ...fusion.values import Stage, Value, refuse
from . import reference


def _plan(call: Call, target: Target) -> Plan:
    job = Job.of(call, joinable=True)
    if call["x"].dtype == call["y"].dtype:
        # A plain copy keeps every bit, and dtypes of one size share its kernel.
        bits = f"uint{8 * call['x'].itemsize}"
        job.arrays = [replace(each, layout=replace(each.layout, dtype=bits)) for each in job.arrays]
    return plan_rows(call, target, job)


def _spell(lowering: Lowering, value: Value) -> str:
    dtype = value.options["dtype"]
    if dtype not in EXACT_IN_FLOAT32:
        refuse(f"a cast to {dtype}", "cast the result outside the function")
    return f"rounded_to<{DEVICE_TYPES[dtype]}>({lowering.names(value)[0]})"


@row_cases(
    dtypes=("bfloat16", "float32", "float8_e4m3fn", "int32"),
    variants={"fp8": {"to": 1}, "copy": {"to": 2}},
)
def _cases(data: Data, rows: Axes = ROWS, n: int = WIDTH, to: int = 0) -> Arguments:
    return {"x": data.normal(rows, n, scale=3), "dtype": ("float16", "float8_e5m2", data.dtype)[to]}


cast = Definition(
    _plan,
    reference.cast,
    _cases,
    fused=Stage("cast", reference.cast, reach="element", spell=_spell),
    precompiled={"to": 2},
)
