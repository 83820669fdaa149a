from ...contract import Call
from ...plan import Plan, Target
from ...rows.job import Job
from ...rows.planner import plan_rows


def rms_norm(call: Call, target: Target) -> Plan:
    return plan_rows(call, target, Job.of(call, reduces=True))


add_rms_norm = layer_norm = add_layer_norm = rms_norm


def adaln(call: Call, target: Target) -> Plan:
    layer = call.options["norm"] == "layer"
    return plan_rows(call, target, Job.of(call, reduces=True, constants=(layer,)))
