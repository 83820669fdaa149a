from ...contract import Call
from ...plan import Plan, Target
from ...rows.arrays import RowArray
from ...rows.job import Job
from ...rows.planner import plan_rows


def embedding(call: Call, target: Target) -> Plan:
    job = Job.of(call, "y")
    job.arrays += [RowArray.for_each_row(call, "ids"), RowArray("table", call["table"], "table")]
    return plan_rows(call, target, job)
