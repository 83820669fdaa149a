"""The tiles of each regime of `linear`, and which of them a call gets.

The figures come from timing every tile on an H100; other GPUs use them unmeasured.
Only these tiles are ever compiled, whatever the number of rows.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TypeVar

from ...core.plan import Target
from ...core.symbols import cheapest, least, remembered
from ...runtime import sizes
from ..rows.regimes import ceil_div
from .costs import Costs, Shape
from .matrices import Function, Matrices
from .schedules import Schedule

FEW_ROWS = 64
FORCED = ("rows", "columns", "warps")  # what `force` may choose a tile by
MOST_STAGES = 16
BAND_ROWS = 2048  # of x, that the tiles running at one time share
TINY_BYTES = 4 << 20
PREFETCHED_BYTES = 32 << 10  # of weights, for each block of a call with few rows


def _is_heavy(call: Matrices) -> bool:
    return call.function is not None and call.function.is_heavy


@dataclass(frozen=True)
class Tile:
    rows: int
    columns: int  # rows of the weight

    def counts(self, call: Matrices) -> tuple[int, int]:
        return call.row_tiles(self.rows), ceil_div(call.weight_rows, self.columns)

    def count(self, call: Matrices) -> int:
        return (1 if call.cut == "rows" else call.count) * math.prod(self.counts(call))


@dataclass(frozen=True)
class HopperTile(Tile):
    """`HopperTile` in hopper_tile.cuh explains the fields."""

    step: float  # the tensor cores' microseconds for 128 bytes of k; see costs.py
    down: int = 1
    across: int = 1
    buffers: int = 2
    held: int = 0
    stages: int = MOST_STAGES
    splits: bool = True  # it has registers to spare for split-K

    @property
    def cluster(self) -> int:
        return self.down * self.across

    def counts(self, call: Matrices) -> tuple[int, int]:
        columns = ceil_div(call.weight_rows, self.columns * self.across)
        return call.row_tiles(self.rows * self.down), columns

    def shared_memory(self, call: Matrices) -> int:
        shape = self.rows, self.columns, self.stages, self.buffers
        function = call.function or Function()
        words = max(function.row_words, 1), max(function.column_words, 2)
        extra = call.upcasts * sizes.narrow_bytes(self.columns)
        extra += call.scales_blocks * sizes.factor_bytes(self.rows)
        return sizes.hopper_gemm_bytes(*shape, extra, *words)

    def fitted(self, call: Matrices, shared_memory: int) -> "HopperTile":
        """With as many pipeline stages as there is room for."""
        tile = self
        while tile.shared_memory(call) > shared_memory:
            tile = replace(tile, stages=tile.stages - 1)
        return tile

    def boxed(self, call: Matrices, name: str) -> bool:
        """Whether the gate or the residual comes by TMA."""
        prepared = call.upcasts or call.scales_blocks
        able = self.rows > 64 and not (prepared or call.batches) and name in call.arrays
        return able and call[name].itemsize == 2 and call.pitch(name) is not None

    def is_worth_a_kernel(self, call: Matrices) -> bool:
        """Not if half its rows would be idle. 112 columns are only for spreading out weights."""
        if self.rows == 192 and ({"gate", "residual"} & call.arrays.keys() or _is_heavy(call)):
            return False  # three warpgroups have no registers for those
        if call.cut == "rows" and self.rows > 128 and not call.promotes:
            return False  # groups are uneven, and would fill few of them
        if call.cut == "depth":
            return self.rows * self.down < 2 * max(call.m, 128)
        if self.rows == 64 and self.columns in (112, 192):
            return (call.m <= 64) == (self.columns == 112)
        return self.rows * self.down < 2 * max(call.m, 64) and (self.rows != 192 or call.m > 128)

    @cached_property
    def shape(self) -> Shape:
        return Shape(self.rows, self.columns, self.down, self.across, self.step)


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


_short = partial(HopperTile, 64, buffers=1)
HOPPER = (
    HopperTile(256, 192, 0.91, across=2, buffers=3, splits=False),
    HopperTile(256, 176, 0.86, across=2, buffers=3, splits=False),
    HopperTile(128, 256, 0.6, down=2, held=2),
    HopperTile(192, 192, 0.655),
    HopperTile(128, 192, 0.423),
    HopperTile(128, 160, 0.343),
    HopperTile(128, 144, 0.316),
    HopperTile(128, 128, 0.294),
    HopperTile(128, 64, 0.174),
    *(_short(64, 0.108), _short(32, 0.113), _short(112, 0.136), _short(128, 0.145)),
    _short(192, 0.229),
)
# These need room for a second set of accumulators, or for weights before they are upcast.
HOPPER_TIGHT = (
    HopperTile(256, 128, 0.789, across=2, splits=False),
    HopperTile(128, 176, 0.557, down=2),
    HopperTile(128, 128, 0.42),
    HopperTile(128, 64, 0.287),
    *(_short(64, 0.214), _short(32, 0.171), _short(112, 0.305), _short(128, 0.308)),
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
# Under scales along k. A step of 4-bit weights has four times as much of x.
FEW_SCALED_TILES = {
    2: (FewRowsTile(2, 16, 8, 2), FewRowsTile(2, 16, 4, 2)),
    8: (FewRowsTile(8, 16, 8, 2), FewRowsTile(8, 32, 4, 2)),
    16: (FewRowsTile(16, 16, 8, 2), FewRowsTile(16, 32, 4, 2)),
}

T = TypeVar("T", bound=Tile)


def forced_tile(tiles: Sequence[T], target: Target) -> T | None:
    """Return the first tile that `force` asks for, if it asks for any."""
    wanted = {k: v for k, v in target.tuning.items() if k in FORCED}
    suits = (t for t in tiles if all(getattr(t, k, None) == v for k, v in wanted.items()))
    tile = next(suits, None)
    if tile is None:
        known = ", ".join(f"{each.rows}x{each.columns}" for each in tiles)
        raise ValueError(f"linear cannot be forced to {wanted}; its tiles here are {known}")
    return tile if wanted else None


def unsplittable(target: Target) -> ValueError:
    return ValueError(
        f"linear cannot be forced to splits={target.tuning['splits']}; the tile must allow it, "
        "each part needs a step of k, and all parts must fit in one wave"
    )


def hopper_tiles(call: Matrices) -> list[HopperTile]:
    # The largest tiles leave no registers for a gate or a residual that threads load.
    tails = [name for name in ("gate", "residual") if name in call.arrays]
    unit = 16 if call.pitch("weight") else 64  # N-major weights come in panels

    def suits(tile: HopperTile) -> bool:
        needy = _is_heavy(call) or not all(tile.boxed(call, name) for name in tails)
        crowded = tile.rows * tile.columns > 32768 and needy
        if call.cut == "depth" and tile.rows == 64:
            return False  # warpgroups that take turns must know each other's steps
        return (tile.columns >> call.gated) % unit == 0 and not crowded

    found = list(filter(suits, HOPPER_TIGHT if call.promotes or call.upcasts else HOPPER))
    if call.cut == "rows":  # a group's last tile would often leave half a cluster idle
        found = [replace(each, down=1) for each in found]
    return found


def hopper(call: Matrices, target: Target) -> tuple[HopperTile, Schedule]:
    tiles, gpu = hopper_tiles(call), target.card
    forced = forced_tile(tiles, target)
    fitting = [t for t in tiles if t.cluster <= target.largest_cluster]
    fitting = [forced] if forced else [t for t in fitting if t.is_worth_a_kernel(call)]

    costs, wanted = Costs(call, gpu.multiprocessors), target.tuning.get("splits")

    def best() -> int:
        """A tile and its splits, as one number."""
        choices: list[tuple[float, int]] = []
        for index, each in enumerate(fitting):
            shape, count, able = each.shape, costs.tiles(each.shape), can_split(call, each)
            counts = [1, costs.best_splits(shape, count)] if able else [1]
            if wanted:
                most = Schedule.most_splits(count, costs.slots(shape), costs.steps * able)
                counts = [wanted] if wanted <= most else []
            choices += [
                (costs.microseconds(shape, count, n), n * len(fitting) + index) for n in counts
            ]
        if not choices:
            raise unsplittable(target)
        return cheapest(choices)

    splits, index = divmod(remembered(costs.sixteens, best), len(fitting))
    tile = fitting[index]
    if not call.stores_boxes:
        tile = replace(tile, buffers=int(call.stores_lines), held=0)
    if call.gated:
        tile = replace(tile, held=0)
    if call.function and tile.buffers > 1 and tile.fitted(call, gpu.shared_memory).stages < 4:
        tile = replace(tile, buffers=tile.buffers - 1)  # its words should not cost a pipeline stage
    if call.scales_blocks and tile.buffers > 1:
        tile = replace(tile, buffers=1)  # nor should its scales
    tile = tile.fitted(call, gpu.shared_memory)
    return tile, Schedule.of(tile.count(call), gpu.multiprocessors // tile.cluster, splits)


def schedule(call: Matrices, tile: Tile, steps: int, slots: int, target: Target) -> Schedule:
    """For the regimes with a block for each item: split k where a wave has room for the parts."""
    count = tile.count(call)
    able = can_split(call, tile) and count < 4 * slots
    most, wanted = Schedule.most_splits(count, slots, steps * able), target.tuning.get("splits")
    if wanted and wanted > most:
        raise unsplittable(target)
    # A part costs the block that sums them about as much as a step.
    return Schedule.of(
        count, slots, wanted or (least(math.isqrt(steps), most) if steps >= 16 else 1)
    )


def can_split(call: Matrices, tile: Tile) -> bool:
    roomy = tile.splits if isinstance(tile, HopperTile) else tile.rows * tile.columns <= 128 * 128
    return roomy and not call.normalizes and not call.groups


def _largest_that_fills(tiles: Sequence[T], call: Matrices, blocks: float) -> T:
    return next((t for t in tiles if t.count(call) >= blocks and call.m > t.rows // 2), tiles[-1])


def mma(call: Matrices, target: Target) -> MmaTile:
    copied = call.access("x") == call.access("weight") == "kPacked" and not call.upcasts
    # The largest leaves no registers for elements on their way, or for upcasting fp8.
    tiles = MMA[not copied or "float8" in call["x"].dtype or _is_heavy(call) :]
    tiles = tuple(each for each in tiles if each.shared_memory <= target.card.shared_memory)
    return forced_tile(tiles, target) or _largest_that_fills(
        tiles, call, 0.8 * target.card.multiprocessors
    )


def is_tiny(call: Matrices) -> bool:
    """Whether reading the weights again for each 16 rows costs less than starting TMA's ring."""
    return call.m <= FEW_ROWS and call["weight"].nbytes * ceil_div(call.m, 16) <= TINY_BYTES


def _for_a_chain(
    call: Matrices, tile: FewRowsTile, fills: bool, multiprocessors: int
) -> tuple[FewRowsTile, bool]:
    """More loads on their way bring more of a block's weights by the end of its wait."""
    row_bytes, blocks = call.k * call["weight"].itemsize, call.weight_rows // tile.columns
    if (
        5 * blocks <= 4 * multiprocessors
        and row_bytes > 2048
        and call["x"].itemsize == 2
        and not call.is_ragged
    ):
        return replace(tile, steps=2 * tile.steps), False
    # With long rows, a second wave that is mostly empty costs more than that gains.
    spills_over = row_bytes > 8192 and 2 * multiprocessors < blocks <= 4 * multiprocessors
    return tile, spills_over or (fills and row_bytes < 4096)


def few_rows(call: Matrices, target: Target) -> FewRowsTile:
    on_cores = call.suits_tensor_cores and target.card.capability >= 80
    highest = (32 if call.is_ragged else 64) if on_cores else 16  # that the registers allow
    again = target.card.capability == 90 and call.chains and is_tiny(call)
    m = min(call.m, 16) if again else call.m
    table = FEW_SCALED_TILES if any(call.along_k) else FEW_ROWS_TILES
    lowest = 2 if call.has_nibbles and not call.normalizes and not call.groups else 8
    choices = {rows: pair for rows, pair in table.items() if lowest <= rows <= highest}
    small, large = choices[next((rows for rows in choices if m <= rows), max(choices))]
    fills = call.count * call.weight_rows // large.columns >= 3 * target.card.multiprocessors
    if call.chains and not call.upcasts and call.m <= 8 and table is FEW_ROWS_TILES:
        small, fills = _for_a_chain(call, small, fills, target.card.multiprocessors)
    short = call.k * call["weight"].itemsize <= 512 and large.columns == small.columns
    every = [each for pair in choices.values() for each in pair]
    tile = forced_tile(every, target) or (large if short or fills else small)
    return replace(tile, steps=tile.steps // 2) if call.is_ragged else tile


def general(call: Matrices, target: Target) -> Tile:
    return forced_tile(GENERAL, target) or _largest_that_fills(
        GENERAL, call, 2 * target.card.multiprocessors
    )


def prefetched(call: Matrices, tile: Tile, target: Target, splits: int = 1) -> int:
    """How many bytes of each weight row to ask for while the kernel ahead is ending."""
    if call.batches or "weight" in call.copies or not call.arrays["weight"].is_dense:
        return 0
    at_once = call.m <= FEW_ROWS and tile.count(call) <= 2 * target.card.multiprocessors
    wanted = PREFETCHED_BYTES // tile.columns
    if isinstance(tile, FewRowsTile) and call["weight"].nbytes > 4 << 20:
        wanted = 256  # its own loads are soon on their way, and more would hold them up
    wanted = target.tuning.get("ahead", at_once * wanted)
    return min(wanted, call.k * call["weight"].itemsize // splits) * target.card.overlaps_launches
