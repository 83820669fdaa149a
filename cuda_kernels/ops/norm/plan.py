from ...contract import Call
from ...plan import Plan, Target
from ...rows.planner import plan_rows


def rms_norm(call: Call, target: Target) -> Plan:
    return plan_rows(call, target, reduces=True)


add_rms_norm = rms_norm
