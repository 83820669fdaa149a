"""The tiles of each regime of attention, by the size of a head.

They were chosen by timing on an H100; other GPUs use them unmeasured.
"""

from dataclasses import dataclass, replace

from ...core.plan import Target
from ...core.symbols import cheapest, most
from ...runtime import sizes
from .heads import Heads


@dataclass(frozen=True)
class HopperTile:
    """`HopperTile` in hopper_tile.cuh explains the fields."""

    groups: int
    keys: int
    stages: int

    @property
    def rows(self) -> int:
        return 64 * self.groups

    def span(self, call: Heads) -> int:
        return self.rows // packing(call)

    def busy(self, call: Heads) -> int:
        """The tiles that have queries, if sequences are of one length."""
        heads = call.batch * call.sizes["heads"] // packing(call)
        return max(heads * -(-call.queries // self.span(call)), 1)

    def step(self, call: Heads) -> float:
        """Microseconds."""
        return (0.3 + 0.4 * self.groups) * self.keys * (hopper_dim(call) + 96) / (128 * 160)

    def shared_memory(self, call: Heads) -> int:
        size = call.layout("q").itemsize
        return sizes.hopper_attention_bytes(
            self.rows, self.keys, self.stages, hopper_dim(call), size
        )


@dataclass(frozen=True)
class Tile:
    """Of the regimes `mma` and `general`."""

    warps: int
    slabs: int  # of 16 rows, for each warp
    keys: int

    @property
    def rows(self) -> int:
        return 16 * self.slabs * self.warps

    def shared_memory(self, call: Heads, itemsize: int) -> int:
        upcasts = (call.layout("k").itemsize, itemsize) == (1, 2)
        return sizes.tiled_bytes(self.rows, self.keys, call.dim, itemsize, upcasts)


@dataclass(frozen=True)
class DecodeTile:
    warps: int
    keys: int  # that a warp takes at a time
    stages: int
    unit: int  # keys that are never split between blocks

    def shared_memory(self, call: Heads) -> int:
        upcasts = [call.layout(role).itemsize == 1 and call.is_packed(role) for role in "kv"]
        ring = sizes.decode_ring_bytes(self.keys, self.stages, call.dim, *upcasts)
        return 16 * sizes.row_pitch(call.dim, 2) + self.warps * ring


HOPPER = {
    32: HopperTile(3, 128, 2),
    64: HopperTile(3, 128, 2),
    80: HopperTile(3, 96, 2),
    96: HopperTile(3, 96, 2),
    128: HopperTile(2, 128, 2),
    192: HopperTile(2, 96, 2),
    256: HopperTile(2, 64, 2),
}
HOPPER_8_BITS, WIDE_8_BITS = HopperTile(3, 128, 3), HopperTile(2, 128, 2)
MMA = {32: Tile(4, 2, 128), 64: Tile(4, 2, 128), 128: Tile(4, 2, 64), 256: Tile(4, 1, 32)}
TF32 = {32: Tile(4, 2, 64), 64: Tile(4, 2, 32), 128: Tile(4, 1, 32), 256: Tile(4, 1, 16)}
GENERAL = {32: Tile(4, 1, 32), 64: Tile(4, 1, 32), 128: Tile(4, 1, 16), 256: Tile(2, 1, 8)}
DECODE = {
    32: DecodeTile(8, 32, 2, 512),
    64: DecodeTile(8, 32, 2, 512),
    128: DecodeTile(8, 16, 2, 256),
    256: DecodeTile(4, 16, 2, 256),
}


def hopper_dim(call: Heads) -> int:
    """The size of head that the Hopper kernel is made for."""
    if call.layout("q").itemsize == 1:
        return call.dim
    return next(size for size in HOPPER if call.sizes["dim"] <= size)


def packing(call: Heads) -> int:
    """The heads in a Hopper tile: all that share a key head, unless few rows would be used."""
    wasteful = call.group > 64 or (call.group > 16 and 64 % call.group and call.queries > 8)
    return 1 if wasteful else call.group


def _microseconds(call: Heads, tile: HopperTile, multiprocessors: int) -> float:
    """A rough fit on an H100, with heads of 64."""
    waves = -(-tile.busy(call) // multiprocessors)
    steps = -(-call.seen // tile.keys) / (1 + (call.causal and call.queries > call.seen / 2))
    return waves * (0.7 + 0.5 * tile.groups + most(steps, 1.0) * tile.step(call))


def hopper(call: Heads, target: Target) -> HopperTile:
    eight_bits, mask = call.layout("q").itemsize == 1, call.mask_kind(packing(call) > 1)
    tile = HOPPER[hopper_dim(call)]
    if eight_bits:
        tile = HOPPER_8_BITS if call.dim <= 128 else WIDE_8_BITS
    if call.paged and tile.groups == 3:  # the warps that look pages up take more registers
        tile = replace(tile, keys=tile.keys - 32)
    choices = [tile, *[replace(tile, groups=2, keys=128)] * (tile.groups == 3)]
    # Three warpgroups leave no registers for a tile of the mask.
    if mask in ("tiles", "elements"):
        choices = choices[-1:]
    if forced := target.tuning.get("groups"):
        choices = [each for each in choices if each.groups == forced]
        if not choices:
            raise ValueError(f"attention cannot be forced to groups={forced} for this call")
    times = (_microseconds(call, each, target.card.multiprocessors) for each in choices)
    tile = choices[cheapest((time, index) for index, time in enumerate(times))]
    if mask == "tiles" and call.layout("mask").itemsize == 4 and call.dim > 64 and not eight_bits:
        tile = replace(tile, keys=64)
    tile = replace(tile, stages=target.tuning.get("stages", tile.stages))
    if tile.shared_memory(call) > target.card.shared_memory:
        raise ValueError(f"{tile.stages} stages of attention do not fit in shared memory")
    return tile


def mma(call: Heads, target: Target) -> Tile:
    if call.fast:
        return TF32[call.dim]
    tile, whole = MMA[call.dim], all(map(call.is_packed, "qkv")) and call.layout("k").itemsize == 2
    # Paged sequences often have few queries, and masks and gathered rows need the registers.
    if not whole or call.paged or call.call.arrays.get("mask") or call.queries * call.group <= 64:
        return Tile(tile.warps, 1, min(tile.keys, 64))
    # The compilers of later GPUs need more registers for the same code.
    return tile if target.card.capability <= 90 else replace(tile, keys=tile.keys // 2)


def decode(call: Heads, target: Target, lanes: int) -> tuple[DecodeTile, int]:
    """The tile, and how many blocks of it an SM holds. A sequence has `lanes` blocks at a time."""
    tile, gpu = DECODE[call.dim], target.card
    while tile.shared_memory(call) > gpu.shared_memory:
        tile = replace(tile, warps=tile.warps // 2)
    # A block loads nothing between two sequences. Where they are many, small blocks take turns.
    crowd = call.batch * lanes // gpu.multiprocessors
    warps = 1 if crowd >= 4 and call.seen <= 256 else 2 if crowd >= 2 and call.seen <= 2048 else 8
    warps = min(target.tuning.get("warps", warps), tile.warps)
    if warps == tile.warps:
        return tile, 1
    small = replace(tile, warps=warps, unit=tile.unit * warps // DECODE[call.dim].warps)
    return small, min(gpu.shared_memory // (small.shared_memory(call) + 1024), 8 // warps)
