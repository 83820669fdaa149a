from ...core.cases import Arguments, Axes, Data
from ...core.contract import Call
from ...core.definition import Definition, Unimported
from ...core.plan import Plan, Target
from ...engines.rows.cases import ROWS, WIDTH, row_cases
from ...engines.rows.job import Job
from ...engines.rows.planner import plan_rows
from . import reference

fused = Unimported(f"{__package__}.fused")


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


silu = Definition(_plan, reference.silu, _plain, fused=fused.silu)
gelu = Definition(_plan, reference.gelu, _plain, fused=fused.gelu)
swiglu = Definition(_plan, reference.swiglu, _swiglu, fused=fused.swiglu, precompiled={})
geglu = Definition(_plan, reference.geglu, _geglu, fused=fused.geglu)
