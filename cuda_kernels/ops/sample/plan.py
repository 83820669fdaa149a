from ...contract import Binding, Call
from ...plan import Plan, Target
from ...rows.arrays import RowArray
from ..simple import LeadingAxes, plan_simple

LARGEST_VOCABULARY = 1 << 24
THREADS = {"short": 128, "long": 1024}  # in the block that takes a row
SHORT_ROW = 4096
MOST_BLOCKS = 1 << 16


def check_sample(binding: Binding) -> None:
    if binding.given["temperature"] is None:
        raise TypeError("sample: temperature is None; it must be a number or an array")
    binding.take_inputs()
    if binding.sizes["n"] > LARGEST_VOCABULARY:
        raise binding.wrong_shape("logits", "a row may have 2^24 entries at most")


def sample(call: Call, target: Target) -> Plan:
    names = ("temperature", "top_k", "top_p", "min_p", "ids")
    columns = [RowArray.for_each_row(call, name) for name in names if call.arrays[name]]
    axes = LeadingAxes.of("sample", [RowArray("logits", call["logits"]), *columns])
    regime = target.choose("sample", THREADS, "short" if call.sizes["n"] <= SHORT_ROW else "long")
    blocks = min(axes.count, MOST_BLOCKS)
    return plan_simple(call, target, regime, axes.arrays, blocks, THREADS[regime], axes.params())
