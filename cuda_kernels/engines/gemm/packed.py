"""The regime of 4-bit weights on Hopper: its tiles, their costs, and its launch. See packed.cu."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from ...core.gpus import Card
from ...core.layout import Layout
from ...core.plan import Launch, Target, TensorMap
from ...core.symbols import below, cheapest, least, most, norm
from ...runtime import sizes
from ..regimes import Need, Steps, tensor_map
from ..rows.regimes import ceil_div
from ..simple import spell
from . import costs, launches, repacking, tiles
from .matrices import Matrices
from .schedules import Schedule

DEPTH = 128  # of k, that a team takes in each pipeline stage
MOST_STAGES = 6  # with more on their way, the first lands later
# From so many rows, a copy of the weight's values repays its pass over memory.
MANY_ROWS = 4096
MXFP4_STEP = 0.04  # the further microseconds that 128 columns of it take to dequantise


@dataclass(frozen=True)
class PackedTile(tiles.Tile):
    step: float  # microseconds for a pipeline stage
    teams: int = 1

    def steps(self, call: Matrices) -> int:
        return ceil_div(call.k, DEPTH * self.teams)

    def microseconds(self, call: Matrices, slots: int, splits: int) -> float:
        count = call.count * ceil_div(call.m, self.rows) * ceil_div(call.weight_rows, self.columns)
        steps, (waves, rest) = self.steps(call), divmod(count, slots)
        step = self.step + MXFP4_STEP * (call["weight_scale"].itemsize == 1) * self.columns / 128
        main = (waves * steps + below(0, rest) * ceil_div(steps, splits)) * step
        results = least(call.m, self.rows) * self.columns / 32768
        ends = (waves + below(0, rest)) * (0.5 + 2 * costs.TILE_END * results)
        parts = costs.SPLIT + (splits - 1) * (costs.PART + costs.PART_RESULTS * results)
        memory = costs.MEMORY_LINE * call.count * call.weight_rows * call.k / 256
        return norm(main, memory) + ends + below(1, splits) * parts


TILES = (
    *(PackedTile(16, 128, 0.66, 2), PackedTile(32, 128, 0.74, 2), PackedTile(64, 128, 0.92, 2)),
    *(PackedTile(64, 256, 0.91), PackedTile(128, 128, 0.8), PackedTile(128, 256, 1.45)),
    *(PackedTile(144, 256, 1.6), PackedTile(160, 128, 0.97), PackedTile(192, 128, 1.12)),
    PackedTile(256, 128, 1.46),
)


def _copies(call: Matrices) -> dict[str, int]:
    return {} if call.pitch("x") else {"x": 1}


def _has_whole_lines(call: Matrices, name: str) -> bool:
    """Whether TMA can copy a group's scales or zero points for a tile."""
    layout = call[name]
    pitch = layout.strides[-1] if layout.shape[-1] > 1 else 16
    starts = layout.misalignment, *layout.strides[:-2], pitch
    aligned = all(each % 16 == 0 and 0 <= each < 1 << 40 for each in starts)
    return layout.strides[-2] == layout.itemsize and pitch > 0 and aligned


def needs(call: Matrices, gpu: Card) -> Iterator[Need]:
    yield gpu.capability == 90, "sm_90"
    yield call.has_nibbles and call["x"].itemsize == 2, "4-bit weights, and x of 16 bits"
    yield launches.tiled(call)
    yield not call.normalizes, "no normalize"
    fits = 256 % call.group == 0 or call.group % 256 == 0 or call.group == call.k
    yield fits, "groups of 32, 64, 128, a multiple of 256, or a whole row"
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
        steps = tile.steps(call) * (not call.groups)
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


def _lines_map(call: Matrices, field: str, name: str, box: tuple[int, int]) -> TensorMap:
    """Of scales or zero points. TMA would round float32, so it takes those as pairs of 16 bits."""
    layout = call[name]
    (*batches, n, groups), each = layout.shape, max(layout.itemsize // 2, 1)
    axes = [(groups, layout.strides[-1] if groups > 1 else 16)]
    if batches:
        axes += [(batches[0], layout.strides[0]) if layout.strides[0] else (1, 16), (1, 16)]
    line = Layout.contiguous("uint16" if layout.itemsize > 1 else "uint8", (each * n,))
    whole = (each * box[0], box[1], *[1, 1] * len(batches))
    return replace(tensor_map(field, name, line, axes, whole), swizzle=0)


def steps(call: Matrices, target: Target) -> Steps:
    call, copying = repacking.repack(call, _copies(call))
    (tile, splits), gpu = _choose(call, target), target.card
    schedule = Schedule.of(tile.count(call), gpu.multiprocessors, splits)
    depth, sides = DEPTH * tile.teams, (tile.rows, tile.columns, tile.teams)
    groups = 1 if call.group == call.k else max(depth // int(call.group), 1)
    each = sizes.packed_stage_bytes(*sides, groups, call["weight_scale"].itemsize)
    rest = sizes.packed_handed_bytes(*sides)
    stages = min((gpu.shared_memory - rest) // each, MOST_STAGES)
    shared, run = stages * each + rest, tile.columns // 2 if call.gated else 128
    flat = len(call["y"].shape) - len(call.batches) <= 2
    shape = spell(call.problem, *sides, stages, groups, not call.groups, flat)
    weight = launches.box_map(call, "weight", (depth // 2, run))
    lines = {"gate_map": "weight_scale", "residual_map": "weight_zero"}
    heights = launches.heights(call, "x", tile.rows)
    launch = Launch(
        f"ck::kernels::linear_packed<ck::linear::PackedTile<{shape}>, {shared}>",
        (least(schedule.items, gpu.multiprocessors), 1, 1),
        128 + 256 * tile.teams,
        shared_memory=shared,
        maps=(
            replace(weight, swizzle=depth // 2),
            *(_lines_map(call, f, n, (run, groups)) for f, n in lines.items() if n in call.arrays),
            *(launches.box_map(call, role, (64, height)) for role, height in heights.items()),
        ),
        early=launches.early(call),
        **launches.arguments(call, tile, schedule, tiles.BAND_ROWS // tile.rows),
    )
    return [*copying, launch, *schedule.workspaces(tile.rows * tile.columns)]
