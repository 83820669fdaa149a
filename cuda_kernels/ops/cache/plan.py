from collections.abc import Sequence

from ...contract import Binding, Call
from ...plan import Plan, Target
from ...rows.arrays import RowArray, divisor
from ..simple import plan_simple

THREADS = 256
MOST_BLOCKS = 1 << 20
LARGEST_TOKEN = 1 << 28  # elements in all its heads


def check_append_kv(binding: Binding) -> None:
    binding.take_inputs()
    sizes, first = binding.sizes, binding.contract.inputs[0].name
    if max(sizes.get("heads", 0), sizes["kv_heads"]) * sizes["dim"] > LARGEST_TOKEN:
        raise binding.wrong_shape(first, "a token's heads may have 2^28 elements at most")
    if 2 * sizes.get("pairs", 0) > sizes["dim"]:
        raise binding.wrong_shape("cos", f"its last axis must be at most {sizes['dim'] // 2}")


check_rope_append_kv = check_append_kv


def _plan(call: Call, target: Target, constants: Sequence[object]) -> Plan:
    arrays = [
        RowArray(name, layout.broadcast_to((1, *layout.shape)), "side")
        if len(layout.shape) == 1
        else RowArray(name, layout)
        for name, layout in call.arrays.items()
        if layout
    ]
    tokens, page_size = call.sizes["tokens"], call.sizes["page_size"]
    slots = call.sizes["pages"] * page_size
    sizes = {"tokens": tokens, "slots": slots, "page_size": divisor(page_size or 1)}
    regime = target.choose(call.contract.name, ["general"], "general")
    blocks = min(tokens, MOST_BLOCKS) if call.sizes["dim"] else 0
    return plan_simple(call, target, regime, arrays, blocks, THREADS, {"sizes": sizes}, constants)


def append_kv(call: Call, target: Target) -> Plan:
    return _plan(call, target, ())


def rope_append_kv(call: Call, target: Target) -> Plan:
    return _plan(call, target, (1 if call.sizes["pairs"] % 4 else 4, call.options["interleaved"]))
