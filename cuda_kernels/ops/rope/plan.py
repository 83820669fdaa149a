from dataclasses import replace

from ...contract import Binding, Call
from ...plan import Plan, Target
from ...rows.arrays import RowArray
from ...rows.job import MAX_PAIRED_WIDTH, Job
from ...rows.planner import plan_rows


def check_rope(binding: Binding) -> None:
    picked = binding.given["positions"] is not None
    for operand in binding.contract.inputs:
        if picked and operand.name in ("cos", "sin"):
            operand = replace(operand, shape=("positions", "t"))
        binding.take(operand)
    width, columns = binding.sizes["n"], binding.sizes["t"]
    if 2 * columns > width and (columns != width or width % 2):
        whole = "" if width % 2 else f", or {width} for a value for each channel"
        raise binding.wrong_shape("cos", f"its last axis must be at most {width // 2}{whole}")
    if width > MAX_PAIRED_WIDTH and not binding.options["interleaved"]:
        raise binding.wrong_shape("x", "half-split rows may be at most 2^26 wide")


check_rms_norm_rope = check_rope


def add_rotation(job: Job, tables: list[RowArray], interleaved: bool, picked: bool) -> bool:
    """Give `job` a rotation's tables and needs, and say whether they hold a value per channel."""
    columns = tables[0].layout.shape[-1]
    per_channel = columns == job.width
    pairs = columns // 2 if per_channel else columns
    job.aligned = True
    job.edges.append(2 * pairs)
    if not interleaved:
        job.half = pairs
    job.arrays += [
        replace(
            table,
            role="table" if picked else "side",
            share=1 if per_channel else 0.5,
            halved=interleaved and not per_channel,
        )
        for table in tables
    ]
    return per_channel


def rope(call: Call, target: Target) -> Plan:
    job = Job.of(call, "x", "weight", "y", reduces="weight" in call.arrays)
    interleaved, picked = call.options["interleaved"], call.arrays["positions"] is not None
    if picked:
        job.arrays.append(RowArray.for_each_row(call, "positions"))
    tables = [RowArray.of(call, name) for name in ("cos", "sin")]
    job.constants = (interleaved, add_rotation(job, tables, interleaved, picked))
    return plan_rows(call, target, job)


rms_norm_rope = rope
