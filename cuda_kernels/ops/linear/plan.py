"""Choose a regime for `linear`, and describe its launch."""

import math
from collections.abc import Callable, Collection
from dataclasses import astuple, replace

from ...cards import Card
from ...contract import Call
from ...plan import Plan, Target, TensorMap
from ..simple import spell, unit_of
from . import tiles
from .checks import check_linear
from .matrices import LARGEST_TILED, Matrices

__all__ = ["check_linear", "linear"]


TUNING: dict[str, Collection[int]] = {
    "rows": range(8, 257),
    "columns": range(16, 257),
    "warps": (4, 8),
    "ahead": range(1 << 16),
}
# On Hopper, TMA reads larger weights than this faster, but takes longer to start.
SMALL_WEIGHTS = 24 << 20


def _tensor_map(call: Matrices, role: str, box: tuple[int, int]) -> TensorMap:
    name = role.removesuffix("_rest")
    layout, pitch = call[name], call.pitch(name)
    assert pitch is not None
    element = {1: "uint8", 2: "uint16", 4: "tfloat32"}[layout.itemsize]
    sizes = (layout.shape[-1], math.prod(layout.shape[:-1]))
    swizzle = 128 * (box[0] * layout.itemsize == 128)
    return TensorMap(f"{role}_map", name, element, sizes, (pitch,), box, swizzle)


def _hopper(call: Matrices, target: Target, problem: str) -> Plan:
    tile = tiles.hopper(call, target)
    depth = 128 // call["x"].itemsize
    x_box = tile.rows if tile.across > 1 else min(tile.rows, call.m + -call.m % 8)
    boxes = {"x": (depth, x_box // tile.across), "weight": (depth, tile.columns // 2)}
    boxes |= {name: (64, tile.rows) for name in ("gate", "residual") if tile.boxed(call, name)}
    results = (tile.columns >> call.gated) * bool(tile.buffers)
    widths = {"y": 64 * (results >= 64), "y_rest": results % 64}
    boxes |= {name: (width, 16) for name, width in widths.items() if width}
    shape = spell(tile.rows, tile.columns, tile.down, tile.across, tile.stages, tile.buffers)
    shape += ", " + spell(tile.held, "gate" in boxes, "residual" in boxes)
    shared, band = tile.shared_memory(call), tiles.BAND_ROWS // (tile.rows * tile.down)
    clusters = min(tile.count(call), target.card.multiprocessors // tile.cluster)
    ahead = tiles.prefetched(call, tile, target)
    return Plan(
        "linear",
        "hopper",
        f"ck::kernels::linear_hopper<ck::linear::HopperTile<{problem}, {shape}>, {shared}>",
        (clusters * tile.cluster, 1, 1),
        512 if call.widens else 384,
        tile.cluster,
        shared,
        params=call.params(*tile.counts(call), band, x_box=x_box, ahead=ahead),
        maps=tuple(_tensor_map(call, name, box) for name, box in boxes.items()),
    )


def _mma(call: Matrices, target: Target, problem: str) -> Plan:
    tile = tiles.mma(call, target)
    return Plan(
        "linear",
        "mma",
        f"ck::kernels::linear_mma<{problem}, {spell(*astuple(tile))}>",
        (tile.count(call), 1, 1),
        32 * tile.down * tile.across,
        shared_memory=tile.shared_memory,
        params=call.params(*tile.counts(call), tiles.BAND_ROWS // tile.rows),
    )


def _few_rows(call: Matrices, target: Target, problem: str) -> Plan:
    tile = tiles.few_rows(call, target)
    return Plan(
        "linear",
        "few_rows",
        f"ck::kernels::linear_few_rows<{problem}, {spell(*astuple(tile))}>",
        (tile.count(call), 1, 1),
        32 * tile.warps,
        shared_memory=tile.shared_memory,
        params=call.params(*tile.counts(call), ahead=tiles.prefetched(call, tile, target)),
    )


def _general(call: Matrices, target: Target, problem: str) -> Plan:
    tile = tiles.general(call, target)
    return Plan(
        "linear",
        "general",
        f"ck::kernels::linear_general<{problem}, {tile.rows}>",
        (min(tile.count(call), LARGEST_TILED), 1, 1),
        256,
        params=call.params(*tile.counts(call)),
    )


REGIMES: dict[str, Callable[[Matrices, Target, str], Plan]] = {
    "few_rows": _few_rows,
    "hopper": _hopper,
    "mma": _mma,
    "general": _general,
}


def _lacks(regime: str, call: Matrices, card: Card) -> str | None:
    """Say what a regime needs that the call or the card does not have."""
    sizes = (call.m, call.weight_rows, call.k, (call.m + 8) * (call.weight_rows + 16) // 128)
    tiled = (call.k > 0 and max(sizes) <= LARGEST_TILED, "k above 0, and sizes within 2^30")
    cores = (call.suits_tensor_cores, "weights of 8 or 16 bits, or fast=True")
    packed = all(call.access(name) == "kPacked" for name in ("x", "weight"))
    aligned = "contiguous rows of x and weight that start at multiples of 16 bytes"
    needs = {
        "few_rows": [
            tiled,
            (packed and call.k * call["weight"].itemsize % 16 == 0, f"{aligned} and end at one"),
        ],
        "hopper": [
            (card.capability == 90, "sm_90"),
            tiled,
            cores,
            (bool(call.pitch("x") and call.pitch("weight")), f"evenly spaced, {aligned}"),
        ],
        "mma": [(card.capability >= 80, "sm_80 or later"), tiled, cores],
        "general": [],
    }
    return next((what for met, what in needs[regime] if not met), None)


def _has_few_rows(call: Matrices, card: Card) -> bool:
    """Whether the regime of that name is the quickest."""
    if _lacks("hopper", call, card):
        return call.m <= tiles.FEW_ROWS
    if call.widens:
        return call.m <= 32
    return call.m <= 16 and call["weight"].nbytes <= SMALL_WEIGHTS


def _choose(call: Matrices, target: Target) -> str:
    target.check_tuning("linear", **TUNING)
    if target.regime is None:
        wanted = list(REGIMES)[not _has_few_rows(call, target.card) :]
        return next(each for each in wanted if not _lacks(each, call, target.card))
    target.choose("linear", REGIMES, "")
    if lacking := _lacks(target.regime, call, target.card):
        raise ValueError(f"linear: the regime {target.regime} needs {lacking}")
    return target.regime


def linear(call: Call, target: Target) -> Plan:
    matrices = Matrices.of(call)
    regime = _choose(matrices, target)
    plan = REGIMES[regime](matrices, target, matrices.problem(call))
    return replace(plan, overlap=target.overlaps, unit=unit_of(call, f"{regime}.cu", plan.kernel))
