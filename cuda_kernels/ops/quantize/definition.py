from dataclasses import replace

import numpy as np

from ...core.cases import Arguments, Axes, Data
from ...core.contract import Binding, Call
from ...core.definition import Definition, Unimported
from ...core.plan import Plan, Target
from ...engines.rows.arrays import RowArray
from ...engines.rows.cases import ROWS, WIDTH, row_cases
from ...engines.rows.job import Job
from ...engines.rows.planner import plan_rows
from . import reference

fused = Unimported(f"{__package__}.fused")


def check_quantize(binding: Binding) -> None:
    """Settle the number of groups in a row, from `group` or from the given scale."""
    rows, scale = binding.contract.inputs
    binding.take(rows)
    width, group, given = binding.sizes["n"], binding.options.get("group"), binding.given["scale"]
    if group is not None and width % group:
        name = binding.contract.name
        raise ValueError(f"{name}: group is {group}; it must divide the width, {width}")
    groups = width // group if group else min(width, 1)
    if given is not None and group is None:
        groups = given.shape[-1] if given.shape else 1
        if width and (not groups or width % groups):
            raise binding.wrong_shape("scale", f"its last axis must divide the width, {width}")
    binding.sizes["g"] = groups
    binding.take(scale)


def _with_given_scale(call: Call, target: Target, *rows: str) -> Plan:
    job, scale = Job.of(call, *rows, joinable=True), RowArray.of(call, "scale", weight=True)
    groups = call.sizes["g"]
    if groups not in (1, job.width):
        job, scale = job.split(job.width // groups), scale.split(groups)
    job.arrays.append(replace(scale, layout=scale.layout.broadcast_to(job.arrays[0].layout.shape)))
    return plan_rows(call, target, job)


def _plan_quantize(call: Call, target: Target) -> Plan:
    if call.arrays["scale"] is not None:
        return _with_given_scale(call, target, "x", "q")
    job = Job.of(call, "x", "q", reduces=True)
    job.arrays.append(replace(RowArray.of(call, "scales"), role="side", share=0))
    return plan_rows(call, target, job.split(job.width // call.sizes["g"]))


def _plan_dequantize(call: Call, target: Target) -> Plan:
    return _with_given_scale(call, target, "q", "y")


# The reference has rounded `q` already.
@row_cases(
    bound=lambda arguments, results: {"q": 0},
    variants={"given": {"given": 1}, "number": {"given": 2}},
)
def _quantize(data: Data, rows: Axes = ROWS, n: int = WIDTH, given: int = 0) -> Arguments:
    """`given` 1 passes a scale for each row, and 2 a number."""
    arguments = {"x": data.normal(rows, n), "dtype": "int8" if given else "float8_e4m3fn"}
    scale = np.abs(data.normal(rows, 1, dtype="float32")) / 50 if given == 1 else 0.02
    return arguments | ({"scale": scale} if given else {})


@row_cases(dtypes=("float8_e4m3fn", "int8", "float8_e5m2"))
def _dequantize(data: Data, rows: Axes = ROWS, n: int = WIDTH) -> Arguments:
    """Given a wider dtype than `q` can have, that is the result's."""
    wide = "8" not in data.dtype
    q = data.normal(rows, n, dtype="float8_e4m3fn", scale=100) if wide else data.normal(rows, n)
    scale = data.normal(rows, 1, dtype="float32")
    return {"q": q, "scale": scale, "dtype": data.dtype if wide else "bfloat16"}


quantize = Definition(
    _plan_quantize, reference.quantize, _quantize, check=check_quantize, fused=fused.quantize
)
dequantize = Definition(
    _plan_dequantize,
    reference.dequantize,
    _dequantize,
    check=check_quantize,
    fused=fused.dequantize,
)
