from ...core.cases import Arguments, Axes, Data
from ...core.contract import Binding, Call
from ...core.definition import Definition, Unimported
from ...core.plan import Plan, Target
from ...engines.rows.arrays import RowArray
from ...engines.rows.cases import ROWS, WIDTH, row_cases
from ...engines.rows.job import Job
from ...engines.rows.planner import plan_rows
from . import reference

fused = Unimported(f"{__package__}.fused")


def _plan_softmax(call: Call, target: Target) -> Plan:
    return plan_rows(call, target, Job.of(call, reduces=True, floats=1))


def _plan_log(call: Call, target: Target) -> Plan:
    return plan_rows(call, target, Job.of(call, reduces=True))


def check_cross_entropy(binding: Binding) -> None:
    binding.take_inputs()
    if not binding.sizes["n"] and all(binding.leading):
        raise binding.wrong_shape("logits", "each row needs at least one column")


def _plan_loss(call: Call, target: Target) -> Plan:
    job = Job.of(call, "logits", reduces=True)
    job.arrays += [RowArray.for_each_row(call, name) for name in ("targets", "loss")]
    return plan_rows(call, target, job)


@row_cases()
def _softmax(data: Data, rows: Axes = ROWS, n: int = WIDTH) -> Arguments:
    return {"x": data.normal(rows, n, scale=3), "scale": 0.75}


@row_cases()
def _log(data: Data, rows: Axes = ROWS, n: int = WIDTH) -> Arguments:
    return {"x": data.normal(rows, n, scale=3), "scale": -1.5}


@row_cases()
def _loss(data: Data, rows: Axes = ROWS, n: int = WIDTH) -> Arguments:
    return {"logits": data.normal(rows, n, scale=3), "targets": data.integers(n, rows)}


softmax = Definition(
    _plan_softmax, reference.softmax, _softmax, fused=fused.softmax, precompiled={}
)
log_softmax = Definition(_plan_log, reference.log_softmax, _log, fused=fused.log_softmax)
cross_entropy = Definition(
    _plan_loss, reference.cross_entropy, _loss, check=check_cross_entropy, fused=fused.cross_entropy
)
