"""Choose a regime for an op of attention, and describe its launch."""

import math
from collections.abc import Iterator
from dataclasses import astuple, replace

from ...core.contract import Call
from ...core.dtypes import DEVICE_TYPES
from ...core.gpus import Card
from ...core.plan import Early, Launch, Plan, Target, TensorMap, Workspace
from ...core.symbols import least
from ...runtime import sizes
from ..regimes import Need, Regime, Steps, plan_regime, tensor_map
from ..rows.regimes import ceil_div
from ..simple import spell, unit_of
from . import splitting, tiles
from .heads import SLICE, Heads, Mods
from .surveys import Survey

MOST_BLOCKS = (1 << 31) - 1
WIDE_TILE = 64  # rows, and keys of a step; see wide.cu
MOST_PARTS = 128  # of one sequence, in any tile of decoding
CACHED_BYTES = 24 << 20  # that stay in the L2 cache
REREAD_BYTES = 64 << 20  # that decoding may risk reading, to save a launch


def rows_map(call: Heads, role: str, box: tuple[int, ...], by_heads: bool = False) -> TensorMap:
    """A box has tokens of one head, or `by_heads` several heads of each."""
    layout = call.layout(role)
    # An axis of size 1 may have any stride, so it gets one that TMA takes.
    *outer, tokens, heads = (
        (n, s or 16) for n, s in zip(layout.shape[:-1], layout.strides, strict=False)
    )
    last, offset = outer[0] if outer else (1, 16), 0
    axes = [heads, tokens, last] if by_heads else [tokens, heads, last]
    if call.packed and not by_heads:  # hopper_loads.cuh explains
        ends, offset = (tokens[0] + 1, tokens[1]), -tokens[0] * tokens[1]
        axes = [tokens, ends, heads, last] if call.paged else [tokens, heads, ends]
    box = (128 // layout.itemsize, *box, *[1] * (len(axes) - len(box)))
    name = role if role in call.call.arrays else f"{role}_cache"
    return tensor_map(f"{role}_map", name, layout, axes, box, offset)


def _snakes(call: Heads, pairs: int, target: Target) -> bool:
    multiprocessors = target.card.multiprocessors
    idle = -pairs % multiprocessors
    usual = 12 * idle > pairs and call.layout("k").nbytes <= CACHED_BYTES
    return bool(target.tuning.get("snakes", usual))


def _hopper(call: Heads, target: Target) -> Steps:
    tile, multiprocessors = tiles.hopper(call, target), target.card.multiprocessors
    pack, span, dim = tiles.packing(call), tile.span(call), tiles.hopper_dim(call)
    count, heads = call.tiles(span, 1), call.sizes["heads"] // pack
    busy = tile.busy(call)
    splits = splitting.choose(call, busy, multiprocessors, tile.keys, tile.step(call), target)
    box = math.gcd(call.sizes["page_size"], tile.keys // 2, 64) if call.paged else tile.keys
    survey = Survey.of(call, span, 1, pack, tile.keys, box if call.paged else 1)
    call = survey.call
    draws = call.packed or call.listed
    paired = call.causal and not draws and splits == 1 and busy > multiprocessors
    # Pairs of tiles cost alike and keep a head in the L2 cache, but may leave a wave half empty.
    snakes = paired and _snakes(call, heads * call.batch * ceil_div(count, 2), target)
    paired = paired and not snakes
    items = heads * (1 if call.packed else call.batch) * ceil_div(count, 1 + paired) * splits
    boxes = {"q": (pack, span)} | ({} if call.gathers else {"k": (box,), "v": (box,)})
    order = {"tiles": count, "paired": paired, "snakes": snakes}
    if call.packed:
        key_bytes = call.sizes["kv_heads"] * call.sizes["dim"] * call.layout("k").itemsize
        order["cached_keys"] = CACHED_BYTES // (2 * key_bytes)
    shared = tile.shared_memory(call)
    v_dim = tiles.hopper_v_dim(call)
    flags = pack > 1, *([False, v_dim] if v_dim != dim else [True] * call.gathers)
    problem, params = (
        call.problem(pack > 1, splits),
        call.params(splits, span=span, box=box, **order),
    )
    shape = spell(problem, dim, *astuple(tile), *flags)
    launch = Launch(
        f"ck::kernels::attention_hopper<ck::attention::HopperTile<{shape}>, {shared}>",
        (least(items, multiprocessors) if items <= MOST_BLOCKS else items, 1, 1),
        128 * (tile.groups + 1),
        shared_memory=shared,
        params=params,
        maps=tuple(rows_map(call, role, box, role == "q") for role, box in boxes.items()),
    )
    # Offsets that decrease can make more tiles than `count`, so it is there even for a few.
    tickets = [Workspace("tickets", 4, "counters")] * draws
    return [*survey.steps(problem, params), launch, *tickets, *splitting.merging(call, splits)]


def half_type(call: Heads) -> str:
    """The type that mma.sync multiplies in."""
    return DEVICE_TYPES["bfloat16" if call.layout("q").dtype == "bfloat16" else "float16"]


def _tiled(call: Heads, target: Target, regime: str, tile: tiles.Tile) -> Steps:
    count, gpu = call.tiles(tile.rows, call.group), target.card
    tf32 = regime == "mma" and call.fast
    element, itemsize = (half_type(call), 2) if regime == "mma" and not tf32 else ("float", 4)
    shared, heads = tile.shared_memory(call, itemsize), call.sizes["kv_heads"]
    slices = ceil_div(call.v_dim, SLICE)
    busy = max(heads * call.batch * ceil_div(call.queries * call.group, tile.rows), 1) * slices
    slots = gpu.multiprocessors * min(gpu.shared_memory // shared, 2)
    step = (
        tile.rows * tile.keys * (call.dim + 64) / (2e5 if tf32 else 7e5 if regime == "mma" else 2e4)
    )
    splits = splitting.choose(call, busy, slots, tile.keys, step, target)
    survey = Survey.of(call, tile.rows, call.group, call.group, tile.keys)
    problem, params = (
        survey.call.problem(True, splits, tf32),
        call.params(splits, tiles=count, slices=slices),
    )
    shape = spell(problem, element, call.dim, *astuple(tile))
    launch = Launch(
        f"ck::kernels::attention_tiled<{shape}>",
        (count * heads * (1 if call.packed else call.batch) * splits * slices, 1, 1),
        32 * tile.warps,
        shared_memory=shared,
        params=params,
    )
    return [*survey.steps(problem, params), launch, *splitting.merging(call, splits)]


def _wide(call: Heads, target: Target) -> Steps:
    count, heads = call.tiles(WIDE_TILE, call.group), call.sizes["kv_heads"]
    each = ceil_div(call.queries * call.group, WIDE_TILE)
    busy = max(heads * call.batch * each, 1)
    step = 2.0 if each > 1 else 3.0  # memory limits a tile that shares its keys with none
    splits = splitting.choose(call, busy, target.card.multiprocessors, WIDE_TILE, step, target)
    survey = Survey.of(call, WIDE_TILE, call.group, call.group, WIDE_TILE)
    problem, params = survey.call.problem(True, splits), call.params(splits, tiles=count)
    launch = Launch(
        f"ck::kernels::attention_wide<{problem}, {call.dim}, {1 if each > 1 else 2}>",
        (count * heads * (1 if call.packed else call.batch) * splits, 1, 1),
        384,
        shared_memory=sizes.wide_attention_bytes(call.dim),
        params=params,
    )
    return [*survey.steps(problem, params), launch, *splitting.merging(call, splits)]


def _wide_needs(call: Heads, gpu: Card) -> Iterator[Need]:
    yield gpu.capability == 90, "sm_90"
    yield call.is_wide and call.v_dim <= 2 * SLICE, "heads above 256, with values up to 512"
    yield call.layout("q").itemsize == call.layout("k").itemsize == 2, "16 bits"
    yield all(map(call.is_packed, "qkv")), "aligned heads"


def _decode(call: Heads, target: Target) -> Steps:
    if "splits" in target.tuning and not call.few:
        raise ValueError("the regime decode shares its keys out on the device; it takes no splits")
    tile, resident = tiles.decode(call, target)
    count, unit = tile.count(call), tile.unit
    lanes = call.sizes["kv_heads"] * count
    queries = call.few or call.sizes["queries"] if call.packed else 1  # the most of one sequence
    seen, passes = max(min(call.keys, call.window + queries - 1), 1), _most_passes(call)
    while passes * ceil_div(seen, unit) >= 1 << 30:
        unit *= 2
    parts = min(ceil_div(seen, unit), tile.most_parts(call), MOST_PARTS)
    ranges = max(min(resident * target.card.multiprocessors // lanes, call.batch * parts), 1)
    problem = call.problem(mixes_heads=True)
    shape = spell(problem, half_type(call), call.dim, tile.warps, tile.keys, tile.slabs)
    kernel = f"ck::kernels::attention_decode<{shape}>"
    launch = Launch(
        kernel,
        (ranges * lanes, 1, 1),
        32 * tile.warps,
        shared_memory=tile.shared_memory(call),
        unit=unit_of(call.call, "attention/decode.cu", kernel),
        params=call.params(
            ranges=ranges, unit_bits=unit.bit_length() - 1, tile_bits=count.bit_length() - 1
        ),
        sources={"parts": "decoded"},
        early=Early(("block_table", "seq_lens", *["query_start"] * call.packed)),
    )
    if min(parts, ranges) == 1:
        return [replace(launch, sources={})]
    kept = ranges * lanes * tile.slabs * sizes.decode_part_bytes(call.dim)
    return [
        launch,
        Workspace("counters", 4 * ranges * lanes, "counters"),
        Workspace("decoded", kept),
    ]


def _most_passes(call: Heads) -> int:
    """Of all sequences together, whatever the offsets hold; see shares.cuh."""
    if call.few or not call.packed:
        return call.batch
    return (call.batch + 2) * ceil_div(call.sizes["queries"] * call.group, 16)


def _mixed(call: Heads, target: Target) -> Steps:
    """The device gives each sequence to one of two launches, by its queries."""
    tile = tiles.decode(call, target)[0]
    call = replace(call, few=16 * tile.slabs * tile.count(call) // call.group)
    other = REGIMES["mma" if REGIMES["hopper"].lacks(call, target.card) else "hopper"]
    first = [
        replace(each, unit=each.unit or unit_of(call.call, other.file, each.kernel))
        if isinstance(each, Launch)
        else each
        for each in other.steps(call, target)
    ]
    return [*first, *_decode(call, target)]  # last, as a merge writes all rows


def mma_needs(call: Heads, gpu: Card) -> Iterator[Need]:
    yield gpu.capability >= 80, "sm_80 or later"
    yield call.layout("q").itemsize < 4 or call.fast, "8 or 16 bits, or fast=True"


def _half_needs(call: Heads, gpu: Card) -> Iterator[Need]:
    yield gpu.capability >= 80, "sm_80 or later"
    yield call.layout("q").itemsize < 4, "8 or 16 bits"
    yield not call.is_wide, "heads up to 256"


def _decode_needs(call: Heads, gpu: Card) -> Iterator[Need]:
    yield from _half_needs(call, gpu)
    yield call.paged, "a paged cache"
    yield _most_passes(call) < 1 << 30, "fewer queries"


def _mixed_needs(call: Heads, gpu: Card) -> Iterator[Need]:
    yield from _half_needs(call, gpu)
    yield call.paged and call.packed, "a paged cache and query_start"


def _only_decodes(call: Heads, gpu: Card) -> bool:
    """Even if one sequence had all the queries, it would not repay another launch."""
    if not call.packed:
        return True
    passes = call.sizes["queries"] * call.group // (16 * tiles.decode_slabs(call))
    reread = passes * call.seen * call.sizes["kv_heads"] * call.sizes["dim"] * 4
    return _mostly_decodes(call, gpu) and (call.sizes["queries"] <= 128 or reread <= REREAD_BYTES)


def _mostly_decodes(call: Heads, gpu: Card) -> bool:
    return call.queries * call.group <= max(64, call.group) and call.queries * 4 <= call.seen


def _may_decode(call: Heads, gpu: Card) -> bool:
    """Beside prefill, a long sequence with few queries would keep a few blocks busy for long."""
    return _mostly_decodes(call, gpu) or (call.batch > 4 and call.seen >= 4096)


def hopper_needs(call: Heads, gpu: Card) -> Iterator[Need]:
    yield from _half_needs(call, gpu)
    yield gpu.capability == 90, "sm_90"
    yield call.keys > 0, "keys"
    if call.paged:
        yield call.packed, "query_start, for a paged cache"
        yield 0 < call.sizes["pages"] < 1 << 31, "from 1 to 2^31 pages"
    for role in ("q", "k", "v", *["dy"] * ("dy" in call.call.arrays)):
        strides = all(0 < stride < 1 << 40 for _, stride in call.layout(role).axes)
        yield call.is_packed(role) and strides, "aligned heads with positive strides"


def _fills_a_hopper_tile(call: Heads, gpu: Card) -> bool:
    """Short sequences are quicker in the mma regime, whose small blocks share an SM."""
    if call.dim > 128:
        return call.seen > 32 or call.queries * call.group > 64
    if call.queries * call.group > 64:
        return not call.paged or call.keys > (96 if call.dim <= 64 else 64)
    return call.seen > (192 if call.paged else 64)


# In order of preference.
REGIMES: dict[str, Regime[Heads]] = {
    "decode": Regime("attention/decode.cu", _decode, _decode_needs, _only_decodes),
    "mixed": Regime("attention/decode.cu", _mixed, _mixed_needs, _may_decode),
    "hopper": Regime("attention/hopper.cu", _hopper, hopper_needs, _fills_a_hopper_tile),
    "wide": Regime("attention/wide.cu", _wide, _wide_needs),
    "mma": Regime(
        "attention/tiled.cu",
        lambda call, target: _tiled(call, target, "mma", tiles.mma(call, target)),
        mma_needs,
    ),
    "general": Regime(
        "attention/tiled.cu",
        lambda call, target: _tiled(call, target, "general", tiles.GENERAL[call.dim]),
    ),
}


def plan_attention(call: Call, target: Target, mods: Mods | None = None) -> Plan:
    op = call.contract.name
    target.check_tuning(
        op,
        snakes=(0, 1),
        warps=(1, 2, 4, 8),
        stages=(2, 3, 4),
        groups=(2, 3),
        splits=range(1, splitting.MOST_SPLITS + 1),
    )
    plan = plan_regime(call, target, Heads(call, mods=mods), REGIMES)
    if "warps" in target.tuning and plan.regime not in ("decode", "mixed"):
        raise ValueError(f"{op}: warps is for the regimes decode and mixed")
    if any(each.grid[0] > MOST_BLOCKS for each in plan.launches):
        raise ValueError(f"{op}: this call has 2^31 tiles of queries or more; split its batch")
    return plan
