"""Choose a regime for a GEMM, and describe its launch."""

import math
from collections.abc import Collection, Iterator
from dataclasses import astuple

from ...core.contract import Call
from ...core.gpus import Card
from ...core.plan import Launch, Plan, Target, TensorMap
from ..regimes import Need, Regime, Steps, plan_regime, tensor_map
from ..simple import spell
from . import tiles
from .matrices import LARGEST_TILED, Matrices

TUNING: dict[str, Collection[int]] = {
    "rows": range(8, 257),
    "columns": range(16, 257),
    "warps": (4, 8),
    "ahead": range(1 << 16),
}
# On Hopper, TMA reads larger weights than this faster, but takes longer to start.
SMALL_WEIGHTS = 24 << 20
_ALIGNED = "contiguous rows of x and weight that start at multiples of 16 bytes"


def _tensor_map(call: Matrices, role: str, box: tuple[int, int]) -> TensorMap:
    name = role.removesuffix("_rest")
    layout, pitch = call[name], call.pitch(name)
    assert pitch is not None
    return tensor_map(f"{role}_map", name, layout, [(math.prod(layout.shape[:-1]), pitch)], box)


def _hopper(call: Matrices, target: Target) -> Steps:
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
    launch = Launch(
        f"ck::kernels::linear_hopper<ck::linear::HopperTile<{call.problem}, {shape}>, {shared}>",
        (clusters * tile.cluster, 1, 1),
        512 if call.upcasts else 384,
        tile.cluster,
        shared,
        params=call.params(*tile.counts(call), band, x_box=x_box, ahead=ahead),
        maps=tuple(_tensor_map(call, name, box) for name, box in boxes.items()),
    )
    return [launch]


def _mma(call: Matrices, target: Target) -> Steps:
    tile = tiles.mma(call, target)
    launch = Launch(
        f"ck::kernels::linear_mma<{call.problem}, {spell(*astuple(tile))}>",
        (tile.count(call), 1, 1),
        32 * tile.down * tile.across,
        shared_memory=tile.shared_memory,
        params=call.params(*tile.counts(call), tiles.BAND_ROWS // tile.rows),
    )
    return [launch]


def _few_rows(call: Matrices, target: Target) -> Steps:
    tile = tiles.few_rows(call, target)
    launch = Launch(
        f"ck::kernels::linear_few_rows<{call.problem}, {spell(*astuple(tile))}>",
        (tile.count(call), 1, 1),
        32 * tile.warps,
        shared_memory=tile.shared_memory,
        params=call.params(*tile.counts(call), ahead=tiles.prefetched(call, tile, target)),
    )
    return [launch]


def _general(call: Matrices, target: Target) -> Steps:
    tile = tiles.general(call, target)
    launch = Launch(
        f"ck::kernels::linear_general<{call.problem}, {tile.rows}>",
        (min(tile.count(call), LARGEST_TILED), 1, 1),
        256,
        params=call.params(*tile.counts(call)),
    )
    return [launch]


def _tiled(call: Matrices) -> Need:
    sizes = (call.m, call.weight_rows, call.k, (call.m + 8) * (call.weight_rows + 16) // 128)
    return call.k > 0 and max(sizes) <= LARGEST_TILED, "k above 0, and sizes within 2^30"


def _few_rows_needs(call: Matrices, gpu: Card) -> Iterator[Need]:
    yield _tiled(call)
    packed = all(call.access(name) == "kPacked" for name in ("x", "weight"))
    yield packed and call.k * call["weight"].itemsize % 16 == 0, f"{_ALIGNED} and end at one"


def _mma_needs(call: Matrices, gpu: Card) -> Iterator[Need]:
    yield gpu.capability >= 80, "sm_80 or later"
    yield _tiled(call)
    yield call.suits_tensor_cores, "weights of 8 or 16 bits, or fast=True"


def _hopper_needs(call: Matrices, gpu: Card) -> Iterator[Need]:
    yield gpu.capability == 90, "sm_90"
    yield from _mma_needs(call, gpu)
    yield bool(call.pitch("x") and call.pitch("weight")), f"evenly spaced, {_ALIGNED}"


def _has_few_rows(call: Matrices, gpu: Card) -> bool:
    if REGIMES["hopper"].lacks(call, gpu):
        return call.m <= tiles.FEW_ROWS
    if call.upcasts:
        return call.m <= 32
    return call.m <= 16 and call["weight"].nbytes <= SMALL_WEIGHTS


# In order of preference.
REGIMES: dict[str, Regime[Matrices]] = {
    "few_rows": Regime("gemm/few_rows.cu", _few_rows, _few_rows_needs, _has_few_rows),
    "hopper": Regime("gemm/hopper.cu", _hopper, _hopper_needs),
    "mma": Regime("gemm/mma.cu", _mma, _mma_needs),
    "general": Regime("gemm/general.cu", _general),
}


def plan_gemm(call: Call, target: Target) -> Plan:
    matrices = Matrices.of(call)
    target.check_tuning(call.contract.name, **TUNING)
    return plan_regime(call, target, matrices, REGIMES)
