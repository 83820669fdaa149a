from ...contract import Call
from ...plan import Plan, Target
from ...rows.arrays import RowArray
from ...rows.regimes import ceil_div
from ..simple import LeadingAxes, plan_simple

THREADS = 128


def merge_attention(call: Call, target: Target) -> Plan:
    rows = [RowArray(name, call[name]) for name in ("out_a", "out_b", "y")]
    columns = [RowArray.for_each_row(call, name) for name in ("lse_a", "lse_b", "lse")]
    axes = LeadingAxes.of("merge_attention", [*rows, *columns])
    lanes = 8 if call.sizes["d"] * call["y"].itemsize <= 256 else 32
    blocks = ceil_div(axes.count * lanes, THREADS)
    if blocks >= 1 << 31:
        raise ValueError(f"merge_attention: there are {axes.count} rows; 2^33 is the limit")
    regime = target.choose("merge_attention", ["general"], "general")
    return plan_simple(call, target, regime, axes.arrays, blocks, THREADS, axes.params(), [lanes])
