"""The regime of 4-bit weights on Hopper: its tiles, their costs, and its launch. See packed.cu."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from ...core.gpus import Card
from ...core.plan import Launch, Target
from ...core.symbols import below, cheapest, least, most, norm
from ...runtime import sizes
from ..regimes import Need, Steps
from ..rows.regimes import ceil_div
from ..simple import spell
from . import costs, launches, repacking, tiles
from .matrices import Matrices
from .schedules import Schedule

DEPTH = 128  # of k, in a pipeline stage
MOST_STAGES = 12
# From so many rows, a copy of the weight's values repays its pass over memory.
MANY_ROWS = 12288


@dataclass(frozen=True)
class PackedTile(tiles.Tile):
    step: float  # microseconds for a pipeline stage, as timed on an H100

    def microseconds(self, call: Matrices, slots: int, splits: int) -> float:
        count = call.count * ceil_div(call.m, self.rows) * ceil_div(call.weight_rows, self.columns)
        steps, (waves, rest) = ceil_div(call.k, DEPTH), divmod(count, slots)
        main = (waves * steps + below(0, rest) * ceil_div(steps, splits)) * self.step
        results = least(call.m, self.rows) * self.columns / 32768
        ends = (waves + below(0, rest)) * (0.5 + 2 * costs.TILE_END * results)
        parts = costs.SPLIT + (splits - 1) * (costs.PART + costs.PART_RESULTS * results)
        memory = costs.MEMORY_LINE * call.count * call.weight_rows * steps / 2
        return norm(main, memory) + ends + below(1, splits) * parts


TILES = (
    *(PackedTile(16, 128, 0.41), PackedTile(16, 256, 0.69), PackedTile(32, 128, 0.45)),
    *(PackedTile(32, 256, 0.72), PackedTile(64, 128, 0.53), PackedTile(64, 256, 0.91)),
    *(PackedTile(128, 128, 0.8), PackedTile(128, 256, 1.45), PackedTile(256, 128, 1.46)),
)


def _copies(call: Matrices) -> dict[str, int]:
    return {} if call.pitch("x") else {"x": 1}


def _has_whole_lines(call: Matrices, name: str) -> bool:
    """Whether TMA can copy a group's scales or zero points for a tile."""
    layout = call[name]
    starts = (
        layout.misalignment,
        *layout.strides[:-2],
        layout.strides[-1] * (layout.shape[-1] > 1),
    )
    return layout.strides[-2] == layout.itemsize and not any(each % 16 for each in starts)


def needs(call: Matrices, gpu: Card) -> Iterator[Need]:
    yield gpu.capability == 90, "sm_90"
    yield call.has_nibbles and call["x"].itemsize == 2, "4-bit weights, and x of 16 bits"
    yield launches.tiled(call)
    yield not call.normalizes, "no normalize"
    yield call.n % 16 == 0, "a multiple of 16 columns in the result"
    parts = (name for name in ("weight_scale", "weight_zero") if name in call.arrays)
    whole = all(_has_whole_lines(call, name) for name in parts)
    yield whole and bool(call.pitch("weight")), "a weight whose arrays are contiguous"
    yield repacking.fits(call, _copies(call)), "an x that TMA can read, or a repack"


def _choose(call: Matrices, target: Target) -> tuple[PackedTile, int]:
    known = TILES[:-1] if call.gated else TILES  # the last has no registers for a gated epilogue
    forced, slots = tiles.forced_tile(known, target), target.card.multiprocessors
    fitting = [forced] if forced else [t for t in known if t.rows < 2 * max(call.m, 16)]
    wanted, choices = target.tuning.get("splits"), []
    for index, tile in enumerate(fitting):
        steps = ceil_div(call.k, DEPTH) * (not call.groups)
        limit = Schedule.most_splits(tile.count(call), slots, steps)
        counts = (
            [wanted] * (wanted <= limit)
            if wanted
            else [most(least(n, limit), 1) for n in (1, 2, 4, 8)]
        )
        choices += [(tile.microseconds(call, slots, n), n * len(fitting) + index) for n in counts]
    if not choices:
        raise tiles.unsplittable(target)
    splits, index = divmod(cheapest(choices), len(fitting))
    return fitting[index], splits


def steps(call: Matrices, target: Target) -> Steps:
    call, copying = repacking.repack(call, _copies(call))
    (tile, splits), gpu = _choose(call, target), target.card
    schedule = Schedule.of(tile.count(call), gpu.multiprocessors, splits)
    groups = 1 if call.group % DEPTH == 0 or call.group == call.k else 4
    each = sizes.packed_stage_bytes(tile.rows, tile.columns, groups, call["weight_scale"].itemsize)
    stages = min(gpu.shared_memory // each, MOST_STAGES)
    shape = spell(call.problem, tile.rows, tile.columns, stages, groups, not call.groups)
    weight = launches.box_map(call, "weight", (DEPTH // 2, tile.columns >> call.gated))
    heights = launches.heights(call, "x", tile.rows)
    launch = Launch(
        f"ck::kernels::linear_packed<ck::linear::PackedTile<{shape}>, {stages * each}>",
        (least(schedule.items, gpu.multiprocessors), 1, 1),
        384,
        shared_memory=stages * each,
        maps=(
            replace(weight, swizzle=DEPTH // 2),
            *(launches.box_map(call, role, (64, height)) for role, height in heights.items()),
        ),
        **launches.arguments(call, tile, schedule, tiles.BAND_ROWS // tile.rows),
    )
    return [*copying, launch, *schedule.workspaces(tile.rows * tile.columns)]
