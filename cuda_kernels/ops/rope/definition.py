from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np

from ...core.cases import Arguments, Axes, Data
from ...core.contract import Binding, Call
from ...core.definition import Definition
from ...core.dtypes import convert
from ...core.plan import Plan, Target
from ...engines.rows.arrays import RowArray
from ...engines.rows.cases import ROWS, WIDTH, row_cases
from ...engines.rows.job import MAX_PAIRED_WIDTH, Job
from ...engines.rows.planner import plan_rows
from ...engines.simple import spell
from ...fusion.arrays import Traced
from ...fusion.errors import refuse
from ...fusion.gathers import gather
from ...fusion.lowering import Lowering, literal, spell_operand
from ...fusion.terms import Term
from ...fusion.values import Stage, Value
from ..norm.definition import FACTORS
from ..norm.fused import rms_norm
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
    job = Job.of(call, "x", "weight", "y", weights=FACTORS, reduces="weight" in call.arrays)
    interleaved, picked = call.options["interleaved"], call.arrays["positions"] is not None
    if picked:
        job.arrays.append(RowArray.for_each_row(call, "positions"))
    tables = [RowArray.of(call, name) for name in ("cos", "sin")]
    job.constants = (interleaved, add_rotation(job, tables, interleaved, picked))
    return plan_rows(call, target, job)


def _spell(lowering: Lowering, value: Value, x: Term) -> Term:
    job, interleaved = lowering.job, value.options["interleaved"]
    picked, half = value.inputs["positions"] is not None, job.half
    operands = []
    for name in ("cos", "sin"):
        operand, key, layout, offset = lowering.viewed(value[name])
        table = RowArray(operand, layout if picked else lowering.by_row(layout))
        per_channel = add_rotation(job, [table], interleaved, picked)
        table = job.arrays.pop()
        how = {"role": table.role, "share": table.share, "halved": table.halved}
        operands.append(lowering.array(operand, (key, *how.values()), table.layout, offset, **how))
        lowering.tables.add(operand)
    if interleaved == lowering.paired or half not in (None, job.half):
        refuse("rope with two different pairings", "use a call for each", value.line)
    index = "Operand<i64, Access::kAbsent>{p.out0}"
    if picked:
        operand, key, layout, offset = lowering.viewed(value["positions"])
        field = lowering.array(
            operand, (key, "index"), lowering.by_row(layout), offset, role="side", share=0
        )
        index = spell_operand(field)
        lowering.tables.add(operand)
    arguments = ", ".join([*map(spell_operand, operands), index])
    load = literal(f"load_rotation<{spell(interleaved, per_channel)}>(row, {arguments})")
    text = "{0}.template operator()<true>({1})" if value.options["transposed"] else "{0}({1})"
    return lowering.step(text, lowering.term(load), lowering.tile(x))


def _rotated(positions: Any, **given: Any) -> np.ndarray:
    return reference.rope(**given, positions=None if positions is None else positions[..., 0])


def _derivative(
    g: Any, result: Any, x: Any, cos: Any, sin: Any, positions: Any, **options: bool
) -> dict[str, Any]:
    def of_table(table: Any, crossed: bool) -> Iterator[tuple[Any, Any]]:
        per_channel = table.shape[-1] == x.shape[-1]
        first, second = reference.partners(table.shape[-1] >> per_channel, options["interleaved"])
        if positions is not None:
            table = Traced(gather(table._traced, [positions[..., 0]._traced], wraps=False))
        for own, other, sign in ((first, second, -1), (second, first, 1)):
            factor = sign * x[..., other] if crossed else x[..., own]
            yield table[..., own] if per_channel else table, g[..., own] * factor

    stage, options["transposed"] = result._traced.stage, True
    return {
        "x": g._through(stage, options=options, cos=cos, sin=sin, positions=positions),
        "cos": partial(of_table, cos, False),
        "sin": partial(of_table, sin, True),
    }


@cache
def _stage(interleaved: bool, picked: bool) -> Stage:
    return Stage(
        "rope",
        _rotated,
        "rope/stages.cuh",
        spell=_spell,
        gathered=("cos", "sin", "positions"),
        tables=("cos", "sin") * picked,
        pairs=not interleaved,
        derivative=_derivative,
    )


def _fused(x: Traced, cos: Traced, sin: Traced, interleaved: bool, positions: Any) -> Traced:
    stage = _stage(interleaved, positions is not None)
    options = {"interleaved": interleaved, "transposed": False}
    column = None if positions is None else positions[..., None]
    return x._through(stage, options=options, cos=cos, sin=sin, positions=column)


def _normed(x: Traced, weight: Any, eps: Any, weight_offset: Any, **others: Any) -> Traced:
    return _fused(rms_norm(x, weight, eps, weight_offset), **others)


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
    weights = {"weight": data.normal(n), "weight_offset": float(picked)}
    return _rope.make(data, rows, n, interleaved, quarters, picked) | weights


rope = Definition(_plan, reference.rope, _rope, check=check_rope, fused=_fused)
rms_norm_rope = Definition(
    _plan, reference.rms_norm_rope, _rms_norm_rope, check=check_rope, fused=_normed
)
