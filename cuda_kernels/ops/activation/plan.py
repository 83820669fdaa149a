from ...contract import Call
from ...plan import Plan, Target
from ...rows.planner import plan_rows


def swiglu(call: Call, target: Target) -> Plan:
    return plan_rows(call, target, reduces=False)
