"""What the regimes of a GEMM share in describing a launch."""

import math
from dataclasses import replace
from typing import Any

from ...core.plan import Early, TensorMap
from ...core.symbols import least
from ..regimes import Need, tensor_map
from . import tiles
from .matrices import LARGEST_TILED, Matrices
from .schedules import Schedule

FEW_GROUP_ROWS = 16  # kFewRows in groups.cuh


def tiled(call: Matrices) -> Need:
    count = call.count * (call.m + 8) * (call.weight_rows + 16) // 128
    largest = max(call.rows, call.weight_rows, call.k, count)
    return call.k > 0 and largest <= LARGEST_TILED, "k above 0, and sizes within 2^30"


def arguments(
    call: Matrices, tile: tiles.Tile, schedule: Schedule, band: int = 1, **more: int
) -> dict[str, Any]:
    """The fields of a `Launch` that fill the kernel's parameter."""
    rows, columns = tile.counts(call)
    shape = {"row_tiles": rows, "column_tiles": columns, "band": least(band, rows)}
    return {
        "params": call.params(**shape, **vars(schedule), **more),
        "sources": {name: f"{name}_copy" for name in call.copies},
        "flops": lambda: (
            2 * (1 if call.groups else call.count) * call.rows * call.weight_rows * call.k
        ),
    }


def early(call: Matrices, prefetches: bool = False) -> Early | None:
    parts = ("weight", *("weight_scale", "weight_zero") * call.along_k[1])
    fields = tuple(name for name in parts if name in call.arrays)
    return None if call.batches else Early(fields, "weight", prefetches)


def box_map(call: Matrices, role: str, box: tuple[int, int]) -> TensorMap:
    name = role.removesuffix("_rest")
    layout, count = call[name], len(call.batches)
    rows, pitch = math.prod(layout.shape[count:-1]), call.pitch(name)
    axes = [(rows, pitch or 0)]
    if pitch is None:
        axes, box = [(call.k, layout.strides[-1])], (64, 64)
        layout = replace(layout, shape=(rows,))
    offset = 0
    if call.cut == "depth" and pitch is None:  # by each group's end; see hopper_loads.cuh
        axes, offset = [*axes, (call.k + 1, axes[0][1]), (1, 16)], -call.k * axes[0][1]
    elif count:  # always two such axes, of which a broadcast one has size 1
        batches = [(1, 0), *zip(call.batches, call[name].strides, strict=False)][::-1]
        axes += [(size, stride) if stride else (1, 16) for size, stride in batches[:2]]
    return tensor_map(f"{role}_map", name, layout, axes, box + (1, 1) * bool(count), offset)


def heights(call: Matrices, name: str, box: int) -> dict[str, int]:
    """The rows in the boxes of a K-major operand's tensor maps; see `Boxed`."""
    count = call.m if name == "x" else call.n
    found = {name: box * (count >= box), f"{name}_rest": count % box}
    if name == "x" and call.cut == "rows":
        found = {name: box, f"{name}_rest": FEW_GROUP_ROWS}
    return {role: height for role, height in found.items() if height}
