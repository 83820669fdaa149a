from dataclasses import replace

from ...contract import Call
from ...plan import Plan, Target
from ...rows.planner import plan_rows, row_arrays


def cast(call: Call, target: Target) -> Plan:
    arrays = row_arrays(call)
    if call["x"].dtype == call["y"].dtype:
        # A plain copy keeps every bit, and dtypes of one size share its kernel.
        bits = f"uint{8 * call['x'].itemsize}"
        arrays = [replace(array, layout=replace(array.layout, dtype=bits)) for array in arrays]
    return plan_rows(call, target, reduces=False, arrays=arrays)
