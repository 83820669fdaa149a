"""With reductions across rows a block takes many rows in turn; see totals.cuh and pipeline.cuh."""

from dataclasses import dataclass

from ...core.plan import Target
from ...core.symbols import least, most
from .job import Job
from .packing import Packing
from .regimes import Demand, Geometry, ceil_div

LEAST_RUN = 2  # rows that a team adds up, before its part would cost as much as they do
STAGES = 2
# Rows of so many bytes on an SM keep memory busy. More in flight was slower on an H100.
ENOUGH_BYTES = 40 << 10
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
    """It has no stages where an SM holds enough rows, or where they would displace most blocks."""
    card, arrays = target.card, {array.name: array for array in packing.arrays}
    resident = each.resident(each.registers(row, target))
    sizes = {
        index: size
        for index, name in enumerate(job.streams[:32])
        if packing.accesses[name] == "kPacked" and not arrays[name].shared
        if (size := packing.vector * arrays[name].layout.itemsize) <= 16
    }
    stage = each.threads * each.packs * sum(sizes.values())
    scarce = resident * stage < ENOUGH_BYTES or each.regime == "narrow"
    stages = target.tuning.get("stages", STAGES * scarce)
    fitting = min(resident, card.shared_memory // (stages * stage + RESERVED))
    whole = not (row.ragged or row.paired or row.exchanged or each.team == "kLoop")
    fits = 2 * fitting >= resident and 0 < stages * stage <= card.dynamic_shared_memory
    if whole and fits and card.capability >= 80:
        return Pipeline(stages, sum(1 << index for index in sizes), stages * stage, fitting)
    if target.tuning.get("stages"):
        raise ValueError(f"{row.op}: these rows cannot pass through {stages} pipeline stages")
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
