from ...contract import Call
from ...plan import Plan, Target
from ...rows.job import Job
from ...rows.planner import plan_rows


def silu(call: Call, target: Target) -> Plan:
    constants = tuple(call.options.values())
    return plan_rows(call, target, Job.of(call, joinable=True, constants=constants))


swiglu = gelu = geglu = silu
