"""Split-KV: share a tile's keys among blocks when the tiles alone cannot fill the GPU."""

from ...core.plan import Launch, Target, Workspace
from ...core.symbols import below, cheapest, least, most
from ...runtime import sizes
from ..regimes import Steps
from ..rows.regimes import ceil_div
from ..simple import spell, unit_of
from .heads import Heads

MOST_SPLITS = 128  # that merge.cu takes
LARGEST_PARTS = 64 << 20  # bytes
# Rough costs in microseconds, on an H100.
TILE = 2.0  # to start and to end one
MERGE, MERGED_BYTE, MERGED_PART = 2.5, 1e-6, 0.06


def _part_bytes(call: Heads) -> int:
    return 4 * call.rows * sizes.part_floats(call.v_dim)


def choose(call: Heads, tiles: int, slots: int, keys: int, step: float, target: Target) -> int:
    """The number of parts, for `slots` blocks at once that take `keys` keys in `step` us."""
    limit = most(least(MOST_SPLITS, LARGEST_PARTS // _part_bytes(call)), 1)
    if forced := target.tuning.get("splits"):
        if forced > limit:
            raise ValueError(f"attention cannot be forced to splits={forced}; {limit} is the most")
        return forced
    steps = ceil_div(call.seen, keys)

    def microseconds(splits: int) -> float:
        merging = MERGE + splits * (MERGED_PART + MERGED_BYTE * _part_bytes(call))
        each = ceil_div(steps, splits) * step + TILE
        return ceil_div(tiles * splits, slots) * each + merging * below(1, splits)

    # Besides some round numbers, the most parts that make a given number of waves are worth a look.
    wanted = (1, 2, 4, 8, 16, 32, *(waves * slots // tiles for waves in (1, 2, 3, 4)))
    counts = (most(least(each, least(steps, limit)), 1) for each in wanted)
    return cheapest((microseconds(each), each) for each in counts)


def merging(call: Heads, splits: int) -> Steps:
    if splits == 1:
        return []
    types = spell(call.call.contract.struct.name, call.operand(("y",)), call.operand(("lse",)))
    kernel = f"ck::kernels::attention_merge<{spell(types, ceil_div(call.dim, 128), *call.sinks)}>"
    unit = unit_of(call.call, "attention/merge.cu", kernel)
    launch = Launch(
        kernel, (ceil_div(call.rows, 4), 1, 1), 128, unit=unit, params=call.params(splits)
    )
    return [launch, Workspace("parts", splits * _part_bytes(call))]
