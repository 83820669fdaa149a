"""Choose a regime for an op of attention, and describe its launch."""

from collections.abc import Iterator
from dataclasses import astuple

from ...core.contract import Call
from ...core.dtypes import DEVICE_TYPES
from ...core.gpus import Card
from ...core.plan import Launch, Plan, Target, TensorMap, Workspace
from ..regimes import Need, Regime, Steps, plan_regime, tensor_map
from ..rows.regimes import ceil_div
from ..simple import spell
from . import tiles
from .heads import Heads

MOST_BLOCKS = (1 << 31) - 1
MOST_PARTS = 48  # of one sequence, which a single block merges


def _tensor_map(call: Heads, role: str, rows: int) -> TensorMap:
    layout = call.layout(role)
    # An axis of size 1 may have any stride, so it gets one that TMA takes.
    *outer, tokens, heads = (
        (n, s or 16) for n, s in zip(layout.shape[:-1], layout.strides, strict=False)
    )
    last, offset = outer[0] if outer else (1, 16), 0
    if call.packed and role != "q":  # `load_operands` explains
        last, offset = (tokens[0] + 1, tokens[1]), -tokens[0] * tokens[1]
    box = (128 // layout.itemsize, rows, 1, 1)
    return tensor_map(f"{role}_map", role, layout, [tokens, heads, last], box, offset)


def _hopper(call: Heads, target: Target) -> Steps:
    tile, multiprocessors = tiles.hopper(call, target), target.card.multiprocessors
    count = call.tiles(tile.rows, 1)
    heads = call.sizes["heads"] * (1 if call.packed else call.batch)
    paired = call.causal and not call.packed and count * heads > multiprocessors
    items = heads * ceil_div(count, 1 + paired)
    shared = tile.shared_memory(call)
    shape = spell(call.problem(mixes_heads=False), call.dim, *astuple(tile))
    launch = Launch(
        f"ck::kernels::attention_hopper<ck::attention::HopperTile<{shape}>, {shared}>",
        # Packed tiles differ in cost, so the hardware shares them out.
        (items if call.packed or items > MOST_BLOCKS else min(items, multiprocessors), 1, 1),
        128 * (tile.groups + 1),
        shared_memory=shared,
        params=call.params(tiles=count, paired=paired),
        maps=tuple(
            _tensor_map(call, role, tile.rows if role == "q" else tile.keys) for role in "qkv"
        ),
    )
    return [launch]


def _half(call: Heads) -> str:
    """The type that mma.sync multiplies in."""
    return DEVICE_TYPES["bfloat16" if call.layout("q").dtype == "bfloat16" else "float16"]


def _tiled(call: Heads, regime: str, tile: tiles.Tile) -> Steps:
    count = call.tiles(tile.rows, call.group)
    element, itemsize = (_half(call), 2) if regime == "mma" else ("float", 4)
    shape = spell(call.problem(mixes_heads=True), element, call.dim, *astuple(tile))
    launch = Launch(
        f"ck::kernels::attention_tiled<{shape}>",
        (count * call.sizes["kv_heads"] * (1 if call.packed else call.batch), 1, 1),
        32 * tile.warps,
        shared_memory=tile.shared_memory(call, itemsize),
        params=call.params(tiles=count),
    )
    return [launch]


def _decode(call: Heads, target: Target) -> Steps:
    tile = tiles.decode(call, target)
    shared, count = tile.shared_memory(call), ceil_div(call.group, 16)
    lanes = call.sizes["kv_heads"] * count
    seen, unit = max(min(call.keys, call.window), 1), tile.unit
    while call.batch * ceil_div(seen, unit) >= 1 << 30:
        unit *= 2
    parts = min(ceil_div(seen, unit), MOST_PARTS)
    ranges = max(min(target.card.multiprocessors // lanes, call.batch * parts), 1)
    kept = 2 * ranges * lanes * min(call.group, 16) * (4 * call.dim + 16)
    shape = spell(call.problem(mixes_heads=True), _half(call), call.dim, *astuple(tile)[:3])
    launch = Launch(
        f"ck::kernels::attention_decode<{shape}>",
        (ranges * lanes, 1, 1),
        32 * tile.warps,
        shared_memory=shared,
        params=call.params(tiles=count, ranges=ranges, unit=unit),
    )
    if min(parts, ranges) == 1:
        return [launch]
    return [launch, Workspace("counters", 4 * ranges * lanes, "counters"), Workspace("parts", kept)]


def _mma_needs(call: Heads, gpu: Card) -> Iterator[Need]:
    yield gpu.capability >= 80, "sm_80 or later"
    yield call.layout("q").itemsize < 4, "8 or 16 bits"


def _decode_needs(call: Heads, gpu: Card) -> Iterator[Need]:
    yield from _mma_needs(call, gpu)
    yield call.paged and not call.packed, "a paged cache and no query_start"


def _hopper_needs(call: Heads, gpu: Card) -> Iterator[Need]:
    yield from _mma_needs(call, gpu)
    yield gpu.capability == 90, "sm_90"
    yield not call.paged and call.keys > 0, "keys, and no paged cache"
    yield call.layout("q").itemsize == 2 or call.dim <= 128, "8-bit heads of 128 at most"
    for role in "qkv":
        strides = all(0 < stride < 1 << 40 for _, stride in call.layout(role).axes)
        yield call.is_packed(role) and strides, "aligned heads with positive strides"


# In order of preference.
REGIMES: dict[str, Regime[Heads]] = {
    "decode": Regime("attention/decode.cu", _decode, _decode_needs),
    "hopper": Regime("attention/hopper.cu", _hopper, _hopper_needs),
    "mma": Regime(
        "attention/tiled.cu",
        lambda call, target: _tiled(call, "mma", tiles.mma(call, target)),
        _mma_needs,
    ),
    "general": Regime(
        "attention/tiled.cu", lambda call, _: _tiled(call, "general", tiles.GENERAL[call.dim])
    ),
}


def plan_attention(call: Call, target: Target) -> Plan:
    op = call.contract.name
    target.check_tuning(op, stages=(2, 3, 4))
    plan = plan_regime(call, target, Heads(call), REGIMES)
    if plan.grid[0] > MOST_BLOCKS:
        raise ValueError(f"{op}: this call has 2^31 tiles of queries or more; split its batch")
    return plan
