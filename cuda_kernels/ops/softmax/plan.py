from ...contract import Binding, Call
from ...plan import Plan, Target
from ...rows.arrays import RowArray
from ...rows.job import Job
from ...rows.planner import plan_rows


def softmax(call: Call, target: Target) -> Plan:
    return plan_rows(call, target, Job.of(call, reduces=True, floats=1))


def log_softmax(call: Call, target: Target) -> Plan:
    return plan_rows(call, target, Job.of(call, reduces=True))


def check_cross_entropy(binding: Binding) -> None:
    binding.take_inputs()
    if not binding.sizes["n"] and all(binding.leading):
        raise binding.wrong_shape("logits", "each row needs at least one column")


def cross_entropy(call: Call, target: Target) -> Plan:
    job = Job.of(call, "logits", reduces=True)
    job.arrays += [RowArray.for_each_row(call, name) for name in ("targets", "loss")]
    return plan_rows(call, target, job)
