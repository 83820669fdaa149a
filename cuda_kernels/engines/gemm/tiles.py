"""The tiles of each regime of `linear`, and which of them a call gets.

The figures come from timing every tile on an H100; other GPUs use them unmeasured.
Only these tiles are ever compiled, whatever the number of rows.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from ...core.plan import Target
from ...runtime import sizes
from ..rows.regimes import ceil_div
from .matrices import Matrices

FEW_ROWS = 64
FORCED = ("rows", "columns", "warps")  # what `force` may choose a tile by
MOST_STAGES = 16
BAND_ROWS = 2048  # of x, that the tiles running at one time share
PREFETCHED_BYTES = 32 << 10  # of weights, for each block of a call with few rows


@dataclass(frozen=True)
class Tile:
    rows: int
    columns: int  # rows of the weight

    def counts(self, call: Matrices) -> tuple[int, int]:
        return ceil_div(call.m, self.rows), ceil_div(call.weight_rows, self.columns)

    def count(self, call: Matrices) -> int:
        return math.prod(self.counts(call))


@dataclass(frozen=True)
class HopperTile(Tile):
    """`HopperTile` in hopper_tile.cuh explains the fields."""

    step: float  # microseconds for 128 bytes of k, with every multiprocessor busy
    down: int = 1
    across: int = 1
    buffers: int = 2
    held: int = 0
    stages: int = MOST_STAGES

    @property
    def cluster(self) -> int:
        return self.down * self.across

    def counts(self, call: Matrices) -> tuple[int, int]:
        rows, columns = super().counts(call)
        return ceil_div(rows, self.down), ceil_div(columns, self.across)

    def shared_memory(self, call: Matrices) -> int:
        shape = self.rows, self.columns, self.stages, self.buffers
        return sizes.hopper_gemm_bytes(*shape, call.upcasts)

    def boxed(self, call: Matrices, name: str) -> bool:
        """Whether the gate or the residual comes by TMA."""
        able = self.rows > 64 and not call.upcasts and name in call.arrays
        return able and call[name].itemsize == 2 and call.pitch(name) is not None

    def microseconds(self, call: Matrices, multiprocessors: int) -> float:
        waves = self.count(call) / max(multiprocessors // self.cluster, 1)
        # Power limits the clock, so a last wave that is not full runs a little faster.
        waves = 0.7 * math.ceil(waves) + 0.3 * max(waves, 1)
        results = self.rows * self.columns / 32768
        steps = ceil_div(call.k * call["x"].itemsize, 128)
        return waves * (steps * self.step + 0.6 * results) + 2 * results


@dataclass(frozen=True)
class MmaTile(Tile):
    down: int  # warps
    across: int
    stages: int = 3

    @property
    def shared_memory(self) -> int:
        return self.stages * sizes.stage_bytes(self.rows, self.columns)


@dataclass(frozen=True)
class FewRowsTile(Tile):
    warps: int
    steps: int

    @property
    def shared_memory(self) -> int:
        return self.warps * self.rows * sizes.partial_row_bytes(self.columns)


_SMALL = (HopperTile(128, 128, 0.39), HopperTile(128, 64, 0.25), HopperTile(64, 64, 0.2, buffers=1))
_NARROW = (HopperTile(64, 32, 0.17, buffers=1), HopperTile(64, 112, 0.29, buffers=1))
HOPPER = (
    HopperTile(256, 192, 0.968, across=2, buffers=3),
    HopperTile(256, 176, 0.9, across=2, buffers=3),
    HopperTile(128, 256, 0.669, down=2, held=2),
    *_SMALL,
    *_NARROW,
)
# These need room for a second set of accumulators, or for weights before they are upcast.
HOPPER_TIGHT = (
    HopperTile(256, 128, 0.753, across=2),
    HopperTile(128, 176, 0.525, down=2),
    *_SMALL,
    *_NARROW,
)
MMA = (MmaTile(128, 256, 2, 4), MmaTile(128, 128, 2, 4), MmaTile(64, 64, 2, 2, stages=4))
GENERAL = (Tile(128, 128), Tile(64, 64))
# For each number of rows: a tile for weights with few rows, and one for those that fill the GPU.
FEW_ROWS_TILES = {
    8: (FewRowsTile(8, 16, 8, 4), FewRowsTile(8, 16, 4, 4)),
    16: (FewRowsTile(16, 16, 8, 4), FewRowsTile(16, 16, 4, 4)),
    32: (FewRowsTile(32, 16, 8, 2), FewRowsTile(32, 32, 4, 2)),
    64: (FewRowsTile(32, 16, 8, 2), FewRowsTile(64, 32, 4, 2)),
}

T = TypeVar("T", bound=Tile)


def _forced(tiles: Sequence[T], target: Target) -> T | None:
    """Return the first tile that `force` asks for, if it asks for any."""
    wanted = {k: v for k, v in target.tuning.items() if k in FORCED}
    suits = (t for t in tiles if all(getattr(t, k, None) == v for k, v in wanted.items()))
    tile = next(suits, None)
    if tile is None:
        known = ", ".join(f"{each.rows}x{each.columns}" for each in tiles)
        raise ValueError(f"linear cannot be forced to {wanted}; its tiles here are {known}")
    return tile if wanted else None


def hopper_tiles(call: Matrices) -> list[HopperTile]:
    def suits(tile: HopperTile) -> bool:
        # The largest tiles leave no registers for a gate or a residual that threads load.
        loaded = any(n in call.arrays and not tile.boxed(call, n) for n in ("gate", "residual"))
        crowded = loaded and tile.rows * tile.columns > 32768
        return (tile.columns >> call.gated) % 16 == 0 and not crowded

    return list(filter(suits, HOPPER_TIGHT if call.promotes or call.upcasts else HOPPER))


def hopper(call: Matrices, target: Target) -> HopperTile:
    tiles, gpu = hopper_tiles(call), target.card
    if forced := _forced(tiles, target):
        tile = forced
    elif call.m <= FEW_ROWS:  # as many multiprocessors as can share the weights evenly
        short = sorted((each for each in tiles if each.rows == 64), key=lambda each: each.columns)
        tile = next((each for each in short if each.count(call) <= gpu.multiprocessors), short[1])
    else:
        fitting = (t for t in tiles if t not in _NARROW and t.cluster <= target.largest_cluster)
        tile = min(fitting, key=lambda each: each.microseconds(call, gpu.multiprocessors))
    if call["y"].itemsize != 2 or call.pitch("y") is None or call.n % 8:  # see store_box
        tile = replace(tile, buffers=0, held=0)
    if call.gated:
        tile = replace(tile, held=0)
    while tile.shared_memory(call) > gpu.shared_memory:
        tile = replace(tile, stages=tile.stages - 1)
    return tile


def _largest_that_fills(tiles: Sequence[T], call: Matrices, blocks: float) -> T:
    return next((t for t in tiles if t.count(call) >= blocks and call.m > t.rows // 2), tiles[-1])


def mma(call: Matrices, target: Target) -> MmaTile:
    copied = call.access("x") == call.access("weight") == "kPacked" and not call.upcasts
    # The largest leaves no registers for elements on their way, or for upcasting fp8.
    tiles = MMA[not copied or "float8" in call["x"].dtype :]
    tiles = tuple(each for each in tiles if each.shared_memory <= target.card.shared_memory)
    return _forced(tiles, target) or _largest_that_fills(
        tiles, call, 0.8 * target.card.multiprocessors
    )


def few_rows(call: Matrices, target: Target) -> FewRowsTile:
    on_cores = call.suits_tensor_cores and target.card.capability >= 80
    choices = FEW_ROWS_TILES if on_cores else {8: FEW_ROWS_TILES[8]}
    small, large = choices[next((rows for rows in choices if call.m <= rows), max(choices))]
    fills = call.weight_rows // large.columns >= 3 * target.card.multiprocessors
    every = [each for pair in choices.values() for each in pair]
    return _forced(every, target) or (large if fills else small)


def general(call: Matrices, target: Target) -> Tile:
    return _forced(GENERAL, target) or _largest_that_fills(
        GENERAL, call, 2 * target.card.multiprocessors
    )


def prefetched(call: Matrices, tile: Tile, target: Target) -> int:
    """How many bytes of each weight row to ask for while the kernel ahead is ending."""
    at_once = call.m <= FEW_ROWS and tile.count(call) <= 2 * target.card.multiprocessors
    wanted = PREFETCHED_BYTES // tile.columns
    if isinstance(tile, FewRowsTile) and call["weight"].nbytes > 4 << 20:
        wanted = 256  # its own loads are soon on their way, and more would hold them up
    wanted = target.tuning.get("ahead", at_once * wanted)
    return min(wanted, call.k * call["weight"].itemsize) * target.card.overlaps_launches
