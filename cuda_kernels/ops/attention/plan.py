"""Choose a regime for an op of attention, and describe its launch."""

from collections.abc import Callable
from dataclasses import astuple, replace

from ...cards import Card
from ...contract import Call
from ...dtypes import DEVICE_TYPES
from ...plan import Plan, Scratch, Target, TensorMap
from ...rows.regimes import ceil_div
from ..simple import spell, unit_of
from . import tiles
from .checks import check_attention, check_paged_attention, check_varlen_attention
from .heads import Heads

__all__ = [
    "attention",
    "check_attention",
    "check_paged_attention",
    "check_varlen_attention",
    "paged_attention",
    "varlen_attention",
]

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
    sizes, strides = zip(tokens, heads, last, strict=True)
    element, box = f"uint{8 * layout.itemsize}", (128 // layout.itemsize, rows, 1, 1)
    return TensorMap(
        f"{role}_map", role, element, (layout.shape[-1], *sizes), strides, box, 128, offset
    )


def _hopper(call: Heads, target: Target) -> Plan:
    tile, multiprocessors = tiles.hopper(call, target), target.card.multiprocessors
    count = call.tiles(tile.rows, 1)
    heads = call.sizes["heads"] * (1 if call.packed else call.batch)
    paired = call.causal and not call.packed and count * heads > multiprocessors
    items = heads * ceil_div(count, 1 + paired)
    shared = tile.shared_memory(call)
    shape = spell(call.problem(mixes_heads=False), call.dim, *astuple(tile))
    return Plan(
        "",
        "hopper",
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


def _half(call: Heads) -> str:
    """The type that mma.sync multiplies in."""
    return DEVICE_TYPES["bfloat16" if call.layout("q").dtype == "bfloat16" else "float16"]


def _tiled(call: Heads, regime: str, tile: tiles.Tile) -> Plan:
    count = call.tiles(tile.rows, call.group)
    element, itemsize = (_half(call), 2) if regime == "mma" else ("float", 4)
    shape = spell(call.problem(mixes_heads=True), element, call.dim, *astuple(tile))
    return Plan(
        "",
        regime,
        f"ck::kernels::attention_tiled<{shape}>",
        (count * call.sizes["kv_heads"] * (1 if call.packed else call.batch), 1, 1),
        32 * tile.warps,
        shared_memory=tile.shared_memory(call, itemsize),
        params=call.params(tiles=count),
    )


def _decode(call: Heads, target: Target) -> Plan:
    tile = tiles.decode(call, target)
    shared, count = tile.shared_memory(call), ceil_div(call.group, 16)
    lanes = call.sizes["kv_heads"] * count
    seen, unit = max(min(call.keys, call.window), 1), tile.unit
    while call.batch * ceil_div(seen, unit) >= 1 << 30:
        unit *= 2
    parts = min(ceil_div(seen, unit), MOST_PARTS)
    ranges = max(min(target.card.multiprocessors // lanes, call.batch * parts), 1)
    counters = 16 * ceil_div(ranges * lanes, 4)
    kept = 2 * ranges * lanes * min(call.group, 16) * (4 * call.dim + 16)
    shape = spell(call.problem(mixes_heads=True), _half(call), call.dim, *astuple(tile)[:3])
    return Plan(
        "",
        "decode",
        f"ck::kernels::attention_decode<{shape}>",
        (ranges * lanes, 1, 1),
        32 * tile.warps,
        shared_memory=shared,
        scratch=Scratch(counters + kept, counters) if min(parts, ranges) > 1 else None,
        params=call.params(tiles=count, ranges=ranges, unit=unit),
    )


# In order of preference, each with its source file.
REGIMES: dict[str, tuple[str, Callable[[Heads, Target], Plan]]] = {
    "decode": ("decode.cu", _decode),
    "hopper": ("hopper.cu", _hopper),
    "mma": ("tiled.cu", lambda call, target: _tiled(call, "mma", tiles.mma(call, target))),
    "general": ("tiled.cu", lambda call, _: _tiled(call, "general", tiles.GENERAL[call.dim])),
}


def _suits_tma(call: Heads, role: str) -> bool:
    layout = call.layout(role)
    return call.is_packed(role) and all(0 < stride < 1 << 40 for _, stride in layout.axes)


def _lacks(regime: str, call: Heads, card: Card) -> str | None:
    """Say what a regime needs that the call or the card does not have."""
    q = call.layout("q")
    cores = [(card.capability >= 80, "sm_80 or later"), (q.itemsize < 4, "8 or 16 bits")]
    needs = {
        "decode": [*cores, (call.paged and not call.packed, "a paged cache and no query_start")],
        "hopper": [
            *cores,
            (card.capability == 90, "sm_90"),
            (not call.paged and call.keys > 0, "keys, and no paged cache"),
            (q.itemsize == 2 or call.dim <= 128, "8-bit heads of 128 at most"),
            (all(_suits_tma(call, role) for role in "qkv"), "aligned heads with positive strides"),
        ],
        "mma": cores,
        "general": [],
    }
    return next((what for met, what in needs[regime] if not met), None)


def attention(call: Call, target: Target) -> Plan:
    op, heads = call.contract.name, Heads(call)
    target.check_tuning(op, stages=(2, 3, 4))
    usual = next(regime for regime in REGIMES if not _lacks(regime, heads, target.card))
    regime = target.choose(op, REGIMES, usual)
    if lacking := _lacks(regime, heads, target.card):
        raise ValueError(f"{op}: the regime {regime} needs {lacking}")
    file, make = REGIMES[regime]
    plan = make(heads, target)
    if plan.grid[0] > MOST_BLOCKS:
        raise ValueError(f"{op}: this call has 2^31 tiles of queries or more; split its batch")
    return replace(plan, op=op, overlap=target.overlaps, unit=unit_of(call, file, plan.kernel))


paged_attention = varlen_attention = attention
