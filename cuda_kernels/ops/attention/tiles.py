"""The tiles of each regime of attention, by the size of a head.

They were chosen by timing on an H100; other cards use them unmeasured. None depends on a length.
"""

from dataclasses import dataclass, replace

from ...plan import Target
from .heads import Heads


@dataclass(frozen=True)
class HopperTile:
    """`HopperTile` in hopper_tile.cuh explains the fields."""

    groups: int
    keys: int
    stages: int = 2
    options: int = 1

    @property
    def rows(self) -> int:
        return 64 * self.groups

    def shared_memory(self, call: Heads) -> int:
        itemsize = call.layout("q").itemsize
        rows = self.rows + self.stages * self.keys * (3 if itemsize == 1 else 2)
        return rows * max(call.dim * itemsize, 128) + 16 + 48 * self.stages


@dataclass(frozen=True)
class Tile:
    """Of the regimes `mma` and `general`."""

    warps: int
    slabs: int  # of 16 rows, for each warp
    keys: int
    lazy: int = 0

    @property
    def rows(self) -> int:
        return 16 * self.slabs * self.warps

    def shared_memory(self, call: Heads, itemsize: int) -> int:
        landing = 2 * self.keys * call.dim if (call.layout("k").itemsize, itemsize) == (1, 2) else 0
        return (self.rows + 2 * self.keys) * (call.dim * itemsize + 16) + landing


@dataclass(frozen=True)
class DecodeTile:
    warps: int
    keys: int  # that a warp takes at a time
    stages: int
    unit: int  # keys that are never split between blocks

    def shared_memory(self, call: Heads) -> int:
        pitch = 2 * call.dim + 16
        widened = [call.layout(role).itemsize == 1 and call.is_packed(role) for role in "kv"]
        stage = sum(call.dim if each else pitch for each in widened)
        return 16 * pitch + self.warps * self.keys * (self.stages * stage + any(widened) * pitch)


HOPPER = {32: HopperTile(3, 128), 64: HopperTile(3, 128), 128: HopperTile(2, 128), 256: HopperTile(2, 80)}
HOPPER_8_BITS = HopperTile(2, 128)
MMA = {32: Tile(4, 2, 64), 64: Tile(4, 2, 64), 128: Tile(4, 2, 64), 256: Tile(4, 1, 32)}
GENERAL = {32: Tile(4, 1, 32), 64: Tile(4, 1, 32), 128: Tile(4, 1, 16), 256: Tile(2, 1, 8)}
DECODE = {
    32: DecodeTile(4, 32, 4, 512),
    64: DecodeTile(4, 32, 3, 512),
    128: DecodeTile(4, 16, 3, 256),
    256: DecodeTile(4, 16, 3, 256),
}


def tuned(tile, target):
    return replace(tile, **{k: v for k, v in target.tuning.items() if k in vars(tile)})


def hopper(call: Heads, target: Target) -> HopperTile:
    return tuned(HOPPER_8_BITS if call.layout("q").itemsize == 1 else HOPPER[call.dim], target)


def mma(call: Heads, target: Target) -> Tile:
    # Paged sequences often have few queries, and masks and gathered rows need the registers.
    plain = not call.paged and not call.call.arrays.get("mask") and all(map(call.is_packed, "qkv"))
    tile = MMA[call.dim]
    return tuned(tile if plain and call.layout("k").itemsize == 2 else replace(tile, slabs=1), target)


def decode(call: Heads, target: Target) -> DecodeTile:
    tile = tuned(DECODE[call.dim], target)
    while tile.shared_memory(call) > target.card.shared_memory:
        tile = replace(tile, stages=2) if tile.stages > 2 else replace(tile, warps=tile.warps // 2)
    return tile
