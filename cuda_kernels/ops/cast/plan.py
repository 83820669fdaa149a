from dataclasses import replace

from ...contract import Call
from ...plan import Plan, Target
from ...rows.job import Job
from ...rows.planner import plan_rows


def cast(call: Call, target: Target) -> Plan:
    job = Job.of(call, joinable=True)
    if call["x"].dtype == call["y"].dtype:
        # A plain copy keeps every bit, and dtypes of one size share its kernel.
        bits = f"uint{8 * call['x'].itemsize}"
        job.arrays = [replace(each, layout=replace(each.layout, dtype=bits)) for each in job.arrays]
    return plan_rows(call, target, job)
