from dataclasses import replace

from ...contract import Binding, Call
from ...plan import Plan, Target
from ...rows.arrays import RowArray
from ...rows.job import Job
from ...rows.planner import plan_rows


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


check_dequantize = check_quantize


def _with_given_scale(call: Call, target: Target, *rows: str) -> Plan:
    job, scale = Job.of(call, *rows, joinable=True), RowArray.of(call, "scale")
    groups = call.sizes["g"]
    if groups not in (1, job.width):
        job, scale = job.split(job.width // groups), scale.split(groups)
    job.arrays.append(replace(scale, layout=scale.layout.broadcast_to(job.arrays[0].layout.shape)))
    return plan_rows(call, target, job)


def quantize(call: Call, target: Target) -> Plan:
    if call.arrays["scale"] is not None:
        return _with_given_scale(call, target, "x", "q")
    job = Job.of(call, "x", "q", reduces=True)
    job.arrays.append(replace(RowArray.of(call, "scales"), role="side", share=0))
    return plan_rows(call, target, job.split(job.width // call.sizes["g"]))


def dequantize(call: Call, target: Target) -> Plan:
    return _with_given_scale(call, target, "q", "y")
