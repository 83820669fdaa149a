"""Choose a regime for a GEMM, and describe its launch."""

from collections.abc import Collection, Iterator
from dataclasses import astuple, replace

from ...core.contract import Call
from ...core.gpus import Card
from ...core.plan import Launch, Plan, Target
from ...core.symbols import below, least
from ...runtime import sizes
from ..regimes import Need, Regime, Steps, plan_regime
from ..simple import spell
from . import dequantizing, launches, packed, repacking, tiles
from .matrices import LARGEST_TILED, Matrices
from .schedules import MOST_SPLITS

TUNING: dict[str, Collection[int]] = {
    "rows": range(8, 257),
    "columns": range(16, 257),
    "warps": (4, 8),
    "ahead": range(1 << 16),
    "splits": range(1, MOST_SPLITS + 1),
    "repack": (0, 1),
}
# On Hopper, TMA reads larger weights than this faster, but takes longer to start.
SMALL_WEIGHTS = 24 << 20
# But under PDL `few_rows` starts beside the kernel ahead, for which TMA's ring leaves no room.
CHAINED_ROWS = 4
# One group may have them all, and would then read its weights again for every few.
MOST_GROUPED_ROWS = 512
_VALUES = "x of 16 bits, and room for a copy of the weight's values"
_OPERANDS = ("x", "weight")
_WHOLE_LINES = 2  # kRowsAlong, and not kInWords


def _hopper_copies(call: Matrices) -> dict[str, int]:
    """The operands that must be repacked. wgmma transposes only 16 bits, and only as they come."""
    terms = {} if call.suits_tensor_cores else repacking.float_terms(call)
    transposes = {
        "x": call["x"].itemsize == 2 and not call.normalizes and call.cut != "rows",
        "weight": call["weight"].itemsize == 2 and not (call.gated and call.n % 8),
    }
    unread = (
        n for n in _OPERANDS if not (call.pitch(n) or (transposes[n] and call.column_pitch(n)))
    )
    return dict.fromkeys(unread, 1) | terms


def _hopper(call: Matrices, target: Target) -> Steps:
    call, values = dequantizing.dequantize(call) if call.has_nibbles else (call, [])
    call, copying = repacking.repack(call, _hopper_copies(call))
    tile, schedule = tiles.hopper(call, target)
    depth, across = 128 // call["x"].itemsize, [not call.pitch(name) for name in _OPERANDS]
    boxes: dict[str, tuple[int, int]] = {}
    for name, box in (("x", tile.rows // tile.across), ("weight", tile.columns // 2)):
        heights = launches.heights(call, name, box) if call.pitch(name) else {name: 64}
        boxes |= {role: (depth, height) for role, height in heights.items()}
    boxes |= {name: (64, tile.rows) for name in ("gate", "residual") if tile.boxed(call, name)}
    results = (tile.columns >> call.gated) * call.stores_boxes
    for name in ("y", *(call.function.boxed if call.function else ())):
        widths = {name: 64 * (results >= 64), f"{name}_rest": results % 64}
        boxes |= {role: (width, 16) for role, width in widths.items() if width}
    shape = spell(tile.rows, tile.columns, tile.down, tile.across, tile.stages, tile.buffers)
    splits = tiles.can_split(call, tile)
    shape += ", " + spell(tile.held, "gate" in boxes, "residual" in boxes, splits, *across)
    shape += ", true" * call.stores_lines
    shared, band = tile.shared_memory(call), tiles.BAND_ROWS // (tile.rows * tile.down)
    clusters = least(schedule.items, target.card.multiprocessors // tile.cluster)
    ahead = tiles.prefetched(call, tile, target, schedule.splits)
    launch = Launch(
        f"ck::kernels::linear_hopper<ck::linear::HopperTile<{call.problem}, {shape}>, {shared}>",
        (clusters * tile.cluster, 1, 1),
        32 * (8 if call.upcasts else 4) + 32 * sizes.hopper_warps(tile.rows),
        tile.cluster,
        shared,
        maps=tuple(launches.box_map(call, name, box) for name, box in boxes.items()),
        early=launches.early(call),
        **launches.arguments(call, tile, schedule, band, ahead=ahead, once=call.m <= tile.rows),
    )
    workspaces = schedule.workspaces(tile.rows * tile.columns * tile.cluster)
    return [*values, *copying, launch, *workspaces]


def _read_in_place(call: Matrices, name: str) -> bool:
    """By the mma regime, sooner than it could be repacked."""
    if call.access(name) == "kPacked" or call.copied(name) == _WHOLE_LINES:
        return True
    others = call.weight_rows if name == "x" else call.m  # rows that meet each of its own
    if call.copied(name):
        return others <= 192 or call.m <= 64
    return call.steps <= 2 and call.count * (call.m + 32) * (call.weight_rows + 32) <= 1 << 21


def _mma(call: Matrices, target: Target) -> Steps:
    call, values = dequantizing.dequantize(call) if call.dequantizes else (call, [])
    gathered = (name for name in _OPERANDS if not _read_in_place(call, name))
    copies = {name: 1 for name in gathered if repacking.fits(call, {name: 1})}
    call, copying = repacking.repack(call, copies)
    tile, gpu = tiles.mma(call, target), target.card
    slots = gpu.multiprocessors * (gpu.shared_memory // tile.shared_memory)
    schedule = tiles.schedule(call, tile, call.steps, slots, target)
    copied = [call.copied(name) for name in _OPERANDS]
    shape = spell(*astuple(tile), tiles.can_split(call, tile), *copied * any(copied))
    launch = Launch(
        f"ck::kernels::linear_mma<{call.problem}, {shape}>",
        (schedule.items, 1, 1),
        32 * tile.down * tile.across,
        shared_memory=tile.shared_memory,
        **launches.arguments(call, tile, schedule, tiles.BAND_ROWS // tile.rows),
    )
    return [*values, *copying, launch, *schedule.workspaces(tile.rows * tile.columns)]


def _few_rows(call: Matrices, target: Target) -> Steps:
    tile = tiles.few_rows(call, target)
    schedule = tiles.schedule(call, tile, 0, 1, target)
    looks_ahead = call.chains and tile.rows <= 16  # taller tiles have no registers for it
    shape = spell(*astuple(tile), call.is_ragged, looks_ahead)
    launch = Launch(
        f"ck::kernels::linear_few_rows<{call.problem}, {shape}>",
        (schedule.items, 1, 1),
        32 * tile.warps,
        shared_memory=tile.shared_memory,
        early=launches.early(call, prefetches=target.card.capability == 90)
        if looks_ahead
        else None,
        **launches.arguments(call, tile, schedule, ahead=tiles.prefetched(call, tile, target)),
    )
    return [launch]


def _general(call: Matrices, target: Target) -> Steps:
    tile = tiles.general(call, target)
    steps = -(-call.k * tile.rows // 1024)
    schedule = tiles.schedule(call, tile, steps, 2 * target.card.multiprocessors, target)
    shape = spell(tile.rows, tiles.can_split(call, tile))
    launch = Launch(
        f"ck::kernels::linear_general<{call.problem}, {shape}>",
        (min(schedule.items, LARGEST_TILED), 1, 1),
        256,
        **launches.arguments(call, tile, schedule),
    )
    return [launch, *schedule.workspaces(tile.rows * tile.columns)]


def _few_rows_needs(call: Matrices, gpu: Card) -> Iterator[Need]:
    yield launches.tiled(call)
    yield all(call.arrays[name].is_dense for name in _OPERANDS), "contiguous rows of x and weight"
    yield call.cut != "depth", "groups of rows, if any"
    if any(call.along_k):
        able = gpu.capability >= 80 and call["x"].itemsize < 4 and not call.is_ragged
        yield able, "for scales along k: sm_80 or later, and aligned rows of 8 or 16 bits"
        parts = call.arrays.keys() & {"weight_scale", "weight_zero"}
        yield all(abs(call.arrays[n].step) < 1 << 31 for n in parts), "scales under 2 GiB apart"


def _mma_needs(call: Matrices, gpu: Card) -> Iterator[Need]:
    yield gpu.capability >= 80, "sm_80 or later"
    yield launches.tiled(call)
    yield call.suits_tensor_cores, "weights of 8 or 16 bits, or fast=True"
    yield not call.dequantizes or dequantizing.fits(call), _VALUES


def _hopper_needs(call: Matrices, gpu: Card) -> Iterator[Need]:
    yield gpu.capability == 90, "sm_90"
    yield launches.tiled(call)
    yield len(call.batches) <= 2, "at most two batch axes, once those that can be are merged"
    yield call.suits_tensor_cores or not call.normalizes, "no normalize with float32 weights"
    yield not call.has_nibbles or dequantizing.fits(call), _VALUES
    if call.scales_blocks and call.along_k[1]:
        whole = call.has_block_rows and not (call.gated and call.n % 64)
        yield whole, "weight scales for blocks of 128 rows, and gated halves in multiples of 64"
    if call.cut == "depth":
        yield not any(map(call.pitch, _OPERANDS)), "contiguous rows"
    call = dequantizing.on_values(call) if call.has_nibbles else call
    yield repacking.fits(call, _hopper_copies(call)), "operands that TMA can read, or a repack"


def _has_few_rows(call: Matrices, gpu: Card) -> bool:
    read = call["weight"].nbytes
    if call.groups:
        read = read // call.batches[0] * call.count
    small = SMALL_WEIGHTS // (3 - 2 * below(call.m, 9))
    if call.groups and call.rows > MOST_GROUPED_ROWS:
        return False
    if call.has_nibbles and not REGIMES["packed"].lacks(call, gpu):
        small = SMALL_WEIGHTS * (1 + call.chains * below(call.m, 3)) // ((call.m + 11) // 8)
        return not call.groups and call.m <= 16 and read <= small
    if not call.suits_tensor_cores:
        return call.m <= (16 if call["x"].dtype != "bfloat16" else 8)
    if REGIMES["hopper"].lacks(call, gpu):
        return call.m <= (32 if call.is_ragged else tiles.FEW_ROWS)
    if copies := _hopper_copies(call):
        return call.m <= (24 if all(map(call.copied, copies)) else 32)
    if call.upcasts:
        return call.m <= 32
    if call.chains and (call.m <= CHAINED_ROWS or tiles.is_tiny(call)):
        return True
    return call.m <= 16 and read <= small


def _repays_its_copies(call: Matrices, gpu: Card) -> bool:
    """Repacking, or splitting float32 into terms, takes a pass over an operand and a launch."""
    if call.has_nibbles:
        return True
    if call.suits_tensor_cores and (copies := _hopper_copies(call)):
        nbytes = {name: call[name].nbytes for name in copies}
        if sum(nbytes.values()) >= 4 << 20:
            large = (name for name in copies if nbytes[name] >= 1 << 20)
            return call.m > 96 or not all(_read_in_place(call, name) for name in large)
        waves = tiles.MMA[-1].count(call) // gpu.multiprocessors
        quick = call.m <= 96 and call.steps <= 2 and waves < 5
        return not (quick and all(_read_in_place(call, name) for name in copies))
    smallest, rows = (5e7, 8) if call["x"].dtype == "bfloat16" else (2e8, 64)
    size = call.count * call.m * call.weight_rows * call.k
    return call.suits_tensor_cores or (size > smallest and call.m > rows)


def _repays_no_copy(call: Matrices, gpu: Card) -> bool:
    return call.m < packed.MANY_ROWS or not dequantizing.fits(call)


# In order of preference.
REGIMES: dict[str, Regime[Matrices]] = {
    "few_rows": Regime("gemm/few_rows.cu", _few_rows, _few_rows_needs, _has_few_rows),
    "packed": Regime("gemm/packed.cu", packed.steps, packed.needs, _repays_no_copy),
    "hopper": Regime("gemm/hopper.cu", _hopper, _hopper_needs, _repays_its_copies),
    "mma": Regime("gemm/mma.cu", _mma, _mma_needs),
    "general": Regime("gemm/general.cu", _general),
}


def plan_matrices(matrices: Matrices, target: Target) -> Plan:
    target.check_tuning(matrices.call.contract.name, **TUNING)
    may_repack = matrices.may_repack and bool(target.tuning.get("repack", 1))
    matrices, first = dequantizing.reorder(
        replace(matrices, may_repack=may_repack, overlaps=target.overlaps)
    )
    regimes = {n: each for n, each in REGIMES.items() if n != "packed" or matrices.has_nibbles}
    return plan_regime(matrices.call, target, matrices, regimes, first)


def plan_gemm(call: Call, target: Target) -> Plan:
    return plan_matrices(Matrices.of(call), target)
