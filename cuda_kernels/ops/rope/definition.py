from dataclasses import replace

import numpy as np

from ...core.cases import Arguments, Axes, Data
from ...core.contract import Binding, Call
from ...core.definition import Definition
from ...core.dtypes import convert
from ...core.layout import Layout
from ...core.plan import Plan, Target
from ...engines.rows.arrays import RowArray
from ...engines.rows.cases import ROWS, WIDTH, row_cases
from ...engines.rows.job import MAX_PAIRED_WIDTH, Job
from ...engines.rows.planner import plan_rows
from ...engines.simple import spell
from ...fusion.lowering import Lowering, spell_operand
from ...fusion.values import Inputs, Options, Stage, Value, refuse, traced
from ..norm.definition import RMS
from . import reference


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


def _plan(call: Call, target: Target) -> Plan:
    job = Job.of(call, "x", "weight", "y", weights=RMS.weights, reduces="weight" in call.arrays)
    interleaved, picked = call.options["interleaved"], call.arrays["positions"] is not None
    if picked:
        job.arrays.append(RowArray.for_each_row(call, "positions"))
    tables = [RowArray.of(call, name) for name in ("cos", "sin")]
    job.constants = (interleaved, add_rotation(job, tables, interleaved, picked))
    return plan_rows(call, target, job)


def _spell(lowering: Lowering, value: Value) -> str:
    job, interleaved, positions = (
        lowering.job,
        value.options["interleaved"],
        value.inputs["positions"],
    )
    picked, half, tables = positions is not None, job.half, []
    for name in ("cos", "sin"):
        table = traced(value.inputs[name], value.op)
        field, _ = lowering.claim(table, ("rope", interleaved, picked), value.op)
        layout = lowering.given[field]
        layout = layout if picked else layout.broadcast_to((*lowering.leading, layout.shape[-1]))
        tables.append(RowArray(field, layout))
    per_channel = add_rotation(job, tables, interleaved, picked)
    job.arrays = list({array.name: array for array in job.arrays}.values())
    if interleaved == lowering.paired or half not in (None, job.half):
        refuse("rope with two different pairings", "use a call for each")
    operands = [*(spell_operand(each.name) for each in tables), lowering.index(positions, value.op)]
    load = f"load_rotation<{spell(interleaved, per_channel)}>(row, {', '.join(operands)})"
    return f"{lowering.preload('rotate', load)}({lowering.names(value)[0]})"


_ROPE = Stage(
    "rope",
    reference.rope,
    "rope/stages.cuh",
    spell=_spell,
    gathered=("cos", "sin", "positions"),
    pairs=lambda options: not options["interleaved"],
)


def _normed(inputs: Inputs, options: Options, layout: Layout) -> Value:
    norm = {key: inputs.pop(key) for key in ("x", "weight", "eps")}
    x = RMS(norm | {"weight_offset": traced(0.0, "rms_norm_rope")}, {}, layout)
    return _ROPE(inputs | {"x": x}, options, layout)


@row_cases(variants={"part": {"interleaved": 1, "quarters": 1, "picked": 1}})
def _rope(
    data: Data,
    rows: Axes = ROWS,
    n: int = WIDTH,
    interleaved: int = 0,
    quarters: int = 2,
    picked: int = 0,
) -> Arguments:
    """True rotations, in tables that are so many `quarters` of the rows' width."""
    pairs = n * min(quarters, 2) // 4
    angles = data.normal(7 if picked else rows, pairs, dtype="float32", scale=3)
    if quarters == 4:
        angles = angles.repeat(2, -1) if interleaved else np.concatenate([angles] * 2, -1)
    cos, sin = (convert(f(angles), "float32" if picked else data.dtype) for f in (np.cos, np.sin))
    arguments = {
        "x": data.normal(rows, n),
        "cos": cos,
        "sin": sin,
        "interleaved": bool(interleaved),
    }
    return arguments | ({"positions": data.integers(7, rows, dtype="int64")} if picked else {})


@row_cases(variants={"picked": {"picked": 1}, "full": {"interleaved": 1, "quarters": 4}})
def _rms_norm_rope(
    data: Data,
    rows: Axes = ROWS,
    n: int = WIDTH,
    interleaved: int = 0,
    quarters: int = 2,
    picked: int = 0,
) -> Arguments:
    return _rope.make(data, rows, n, interleaved, quarters, picked) | {"weight": data.normal(n)}


rope = Definition(_plan, reference.rope, _rope, check=check_rope, fused=_ROPE)
rms_norm_rope = Definition(
    _plan, reference.rms_norm_rope, _rms_norm_rope, check=check_rope, fused=_normed
)
