"""The tiles of each regime of attention, by the size of a head.

They were chosen by timing on an H100; other GPUs use them unmeasured.
"""

from dataclasses import dataclass, replace

from ...core.plan import Target
from ...core.symbols import cheapest, most
from ...runtime import sizes
from .heads import SLICE, Heads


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
            self.rows, self.keys, self.stages, hopper_dim(call), hopper_v_dim(call), size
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
        return sizes.tiled_bytes(
            self.rows, self.keys, call.dim, min(call.dim, SLICE), itemsize, upcasts
        )


@dataclass(frozen=True)
class DecodeTile:
    warps: int
    keys: int  # that a warp loads at a time
    slabs: int = 1  # of 16 rows
    steps: int = 2  # that are never split between blocks

    @property
    def unit(self) -> int:
        return self.steps * self.warps * self.keys

    def count(self, call: Heads) -> int:
        """For each key head. Each reads the keys again, so they are just enough for one query."""
        return 1 << ((call.group - 1) // (16 * self.slabs)).bit_length()

    def most_parts(self, call: Heads) -> int:
        """Of one sequence, since a single block adds them."""
        return 8 * self.warps // self.slabs * max(128 // call.dim, 1)

    def shared_memory(self, call: Heads) -> int:
        upcasts = [call.layout(role).itemsize == 1 and call.is_packed(role) for role in "kv"]
        ring = sizes.decode_ring_bytes(self.keys, call.dim, *upcasts)
        return 16 * self.slabs * sizes.row_pitch(call.dim, 2) + self.warps * ring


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
GATHERING = HopperTile(2, 128, 3)  # the loading warps need a third warpgroup's registers
MMA = {32: Tile(4, 2, 128), 64: Tile(4, 2, 128), 128: Tile(4, 2, 64), 256: Tile(4, 1, 32)}
TF32 = {32: Tile(4, 2, 64), 64: Tile(4, 2, 32), 128: Tile(4, 1, 32), 256: Tile(4, 1, 16)}
GENERAL = {32: Tile(4, 1, 32), 64: Tile(4, 1, 32), 128: Tile(4, 1, 16), 256: Tile(2, 1, 8)}
_WIDE = (512, 576)
MMA |= dict.fromkeys(_WIDE, Tile(4, 1, 32))
TF32 |= dict.fromkeys(_WIDE, Tile(1, 1, 16))
GENERAL |= dict.fromkeys(_WIDE, Tile(1, 1, 8))
DECODE = {
    32: DecodeTile(8, 32),
    64: DecodeTile(8, 32),
    128: DecodeTile(8, 16),
    256: DecodeTile(4, 16),
}


def hopper_dim(call: Heads) -> int:
    """The size of head that the Hopper kernel is made for."""
    if call.layout("q").itemsize == 1 or call.gathers:
        return call.dim
    return next(size for size in HOPPER if call.sizes["dim"] <= size)


def hopper_v_dim(call: Heads) -> int:
    """The same for the values. Each of their panels must have some of them."""
    if call.gathers:
        return call.dim
    known = (32, 64, 128, 256) if call.layout("q").itemsize == 1 else HOPPER
    return next(size for size in known if call.v_dim <= size)


def packing(call: Heads) -> int:
    """The heads in a Hopper tile: all that share a key head, unless few rows would be used."""
    wasteful = call.group > 64 or (call.group > 16 and 64 % call.group and call.queries > 8)
    return 1 if wasteful else call.group


def _microseconds(call: Heads, tile: HopperTile, multiprocessors: int) -> float:
    """A rough fit on an H100, with heads of 64."""
    ends, steps = 0.7 + 0.5 * tile.groups, -(-call.seen // tile.keys)
    longest = ends + steps * tile.step(call)
    if not (call.causal and call.queries > call.seen / 2):
        return -(-tile.busy(call) // multiprocessors) * longest
    mean = ends + (steps + 1) / 2 * tile.step(call)
    return most(longest, (tile.busy(call) / multiprocessors + 0.4) * mean)


def hopper(call: Heads, target: Target) -> HopperTile:
    eight_bits, mask = call.layout("q").itemsize == 1, call.mask_kind(packing(call) > 1)
    tile = HOPPER[hopper_dim(call)]
    if eight_bits:
        tile = HOPPER_8_BITS if call.dim <= 128 else WIDE_8_BITS
    elif (hopper_dim(call), hopper_v_dim(call)) == (192, 128):
        tile = HOPPER[128]
    if call.gathers and call.dim <= 128:
        tile = GATHERING
    choices = [tile, *[replace(tile, groups=2, keys=128)] * (tile.groups == 3)]
    # Three warpgroups leave no registers for a tile of the mask, or for a score function.
    if mask in ("tiles", "elements") or (call.mods and call.mods.scores):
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
    if call.is_wide:
        return tile if tile.shared_memory(call, 2) <= target.card.shared_memory else Tile(2, 1, 16)
    # Paged sequences often have few queries, and masks and gathered rows need the registers.
    masked = call.call.arrays.get("mask") or call.mods
    if not whole or call.paged or masked or call.queries * call.group <= 64:
        return Tile(tile.warps, 1, min(tile.keys, 64))
    # The compilers of later GPUs need more registers for the same code.
    return tile if target.card.capability <= 90 else replace(tile, keys=tile.keys // 2)


def decode_slabs(call: Heads) -> int:
    """Enough for a sequence with the mean number of queries, unless that is more than any tile."""
    rows = call.queries * call.group
    rows = rows if rows <= 64 else call.group
    return 1 if rows <= 16 else 2 if rows <= 32 else 4


def decode(call: Heads, target: Target) -> tuple[DecodeTile, int]:
    """The tile, and how many blocks of it an SM holds."""
    tile, gpu = replace(DECODE[call.dim], slabs=decode_slabs(call)), target.card

    def with_warps(warps: int) -> DecodeTile:
        return replace(tile, warps=warps, slabs=min(tile.slabs, warps))

    while tile.shared_memory(call) > gpu.shared_memory:
        tile = with_warps(tile.warps // 2)
    # A block loads little between two sequences. Where they are many, small blocks take turns.
    crowd = call.batch * call.sizes["kv_heads"] * tile.count(call) / gpu.multiprocessors
    teams = 1 if crowd >= 4 and call.seen <= 192 else 2 if crowd >= 2 and call.seen <= 2048 else 8
    if tile.slabs == 1 and 1.5 < crowd < 2 and call.seen <= 1024:
        teams = 4  # two sequences side by side, not one after the other
    # A sequence that is split anyway is cut finer, while its parts are few and have an SM each.
    if tile.slabs == 1 and call.seen > tile.unit:
        for finer in (
            replace(tile, steps=1),
            replace(tile, steps=1, keys=16 if call.dim > 32 else tile.keys),
        ):
            parts = -(-call.seen // finer.unit)
            tile = finer if parts <= 8 and crowd * parts <= 1 else tile
    if tile.slabs == 4 and crowd >= 0.25:  # joining teams costs more than adding a few more parts
        teams = 1
    warps = min(target.tuning.get("warps", teams * tile.slabs), tile.warps)
    if warps == tile.warps:
        return tile, 1
    small = with_warps(warps)
    return small, min(gpu.shared_memory // (small.shared_memory(call) + 1024), 8 // warps)
