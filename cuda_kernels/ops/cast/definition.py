from dataclasses import replace

from ...core.cases import Arguments, Axes, Data
from ...core.contract import Call
from ...core.definition import Definition
from ...core.plan import Plan, Target
from ...engines.rows.cases import ROWS, WIDTH, row_cases
from ...engines.rows.job import Job
from ...engines.rows.planner import plan_rows
from . import reference


def _plan(call: Call, target: Target) -> Plan:
    job = Job.of(call, joinable=True)
    if call["x"].dtype == call["y"].dtype:
        # A plain copy keeps every bit, and dtypes of one size share its kernel.
        bits = f"uint{8 * call['x'].itemsize}"
        job.arrays = [replace(each, layout=replace(each.layout, dtype=bits)) for each in job.arrays]
    return plan_rows(call, target, job)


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
    fused=lambda x, dtype: x.astype(dtype),
    precompiled={"to": 2},
)
