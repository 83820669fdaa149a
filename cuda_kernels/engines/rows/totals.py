"""With reductions across rows a block takes many rows in turn; see totals.cuh and pipeline.cuh."""

from dataclasses import dataclass

from ...core.plan import Target
from ...core.symbols import least, most
from .job import Job
from .packing import Packing
from .regimes import Demand, Geometry, ceil_div

LEAST_RUN = 2  # rows that a team adds up, before its part would cost as much as they do
STAGES = 3
RESERVED = 6 << 10  # bytes of shared memory that a block usually needs beside its pipeline


@dataclass(frozen=True)
class Pipeline:
    stages: int
    mask: int
    shared_memory: int
    resident: int  # blocks on each SM

    @property
    def spelled(self) -> str:
        return f"ck::Pipeline<{self.stages}, {self.mask}u>"


def pipeline(job: Job, packing: Packing, each: Geometry, row: Demand, target: Target) -> Pipeline:
    """As many stages as leave room for the blocks that the registers allow, or for half of them."""
    card, arrays = target.card, {array.name: array for array in packing.arrays}
    resident = min(65536 // (each.registers(row, target) * each.threads), 2048 // each.threads)
    resident = min(resident, target.tuning.get("resident", resident))
    whole = not (row.ragged or row.paired or row.exchanged)
    sizes = {
        index: size
        for index, name in enumerate(job.streams[:32])
        if packing.accesses[name] == "kPacked" and not arrays[name].shared
        if (size := packing.vector * arrays[name].layout.itemsize) <= 16
    }
    if whole and sizes and card.capability >= 80 and each.team != "kLoop":
        stage = each.threads * each.packs * sum(sizes.values())
        for stages in range(target.tuning.get("stages", STAGES), 1, -1):
            fitting = min(resident, card.shared_memory // (stages * stage + RESERVED))
            if 2 * fitting >= resident and stages * stage <= card.dynamic_shared_memory:
                return Pipeline(stages, sum(1 << index for index in sizes), stages * stage, fitting)
    return Pipeline(0, 0, 0, resident)


def parts(
    job: Job, each: Geometry, own: Pipeline, target: Target, count: int, segments: int, blocks: int
) -> tuple[int, tuple[int, int]]:
    """The blocks, and for each group the parts of one total and of each column's."""
    count //= job.groups
    if each.team == "kLoop":
        return blocks, (count * segments, count)
    slots = own.resident * target.card.multiprocessors
    if not job.in_order and each.team == "kLanes":
        return least(blocks, slots), (least(blocks, slots), 0)
    taken = each.threads // each.team_size * target.tuning.get("run", LEAST_RUN)
    found = least(ceil_div(count, taken), most(slots // (segments * job.groups), 1))
    return found * segments, (found * segments, found)
