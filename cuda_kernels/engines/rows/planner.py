"""Turn a job for the row engine into a plan."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Literal

from ...core.contract import Call
from ...core.plan import Plan, Target, Workspace
from ...core.symbols import least, most
from ...core.units import Unit
from . import regimes, totals
from .arrays import divisor, operand_type
from .job import Job
from .packing import Packing, find_anchor
from .regimes import Demand, Geometry, ceil_div

__all__ = ["Packing", "find_anchor", "plan_kernel", "plan_rows"]

MAX_GRID_X = 1 << 30
MAX_GRID_Y = 65535
TINY_RUN, TINY_BLOCKS = 8, 32  # a thread's rows at most, while an SM gets so many blocks
FEW_IN_A_BAND = 48  # rows, up to which bands are low
# The Traits of tile.cuh.
_RAGGED, _DEEP, _PAIRED, _FRUGAL, _PREFETCH, _FEW, _FULL = (1 << bit for bit in range(7))


def plan_rows(call: Call, target: Target, job: Job) -> Plan:
    """Plan the kernel named after the op in its family's `kernels.cu`."""
    contract = call.contract
    unit = partial(contract.family.unit, "kernels.cu", contract.struct)
    return plan_kernel(call, target, job, contract.name, unit)


def _rest(job: Job, packing: Packing) -> int:
    """Under paired slots, half the columns that follow the pairs, in whole vectors."""
    if job.half is None:
        return 0
    return packing.vector * ceil_div(packing.width - 2 * job.half, 2 * packing.vector)


def _demand(call: Call, job: Job, packing: Packing) -> Demand:
    vector, staged = packing.vector, packing.staged
    pairs = job.half is not None and ceil_div(job.half + _rest(job, packing), vector)
    return Demand(
        call.contract.name,
        packing.length if job.half is None else 2 * pairs,
        max(packing.words(weights=True), job.floats * vector) + job.kept * vector,
        max(packing.words(weights=False), job.floats * vector) + job.kept * vector,
        packing.streams,
        packing.ragged,
        job.reduces,
        job.half is not None,
        ceil_div(job.lane_columns, vector),
        vector * job.exchanges,
        job.whole_packs,
        packing.kind,
        (max((each.layout.itemsize for each in staged), default=0), vector),
        # A wheel that release 0.1 built has that release's engine.
        "rows.runs" in call.contract.struct.offsets,
        packing.gathered,
        bool(job.totals),
        job.waits,
        job.looks_up,
    )


def _choose(call: Call, target: Target, job: Job) -> tuple[Packing, Demand, list[Geometry]]:
    """The layouts are for many rows and for few. They compile together, so no count does anew."""
    ragged = (target.regime or "").endswith("_ragged")
    packing = Packing.of(call.contract.name, job, ragged)
    stages = job.stages and not (job.exchanges or job.totals) and target.tuning.get("staged", 1)
    if staged := stages and packing.staging(job):
        demand = _demand(call, job, staged)
        many, few = (regimes.choose_staged(demand, each, target) for each in (False, True))
        if many:
            return staged, demand, [many, few or many]
    if "lanes" in target.tuning or target.tuning.get("staged"):
        raise ValueError(f"{call.contract.name}: these rows cannot pass through shared memory so")
    demand = _demand(call, job, packing)
    return packing, demand, [regimes.choose(demand, few, target) for few in (False, True)]


def _sweeps(geometry: Geometry, units: int, segments: int, target: Target) -> tuple[int, int, int]:
    """The blocks that share each of so many rows or bands, the segments in a run, and the runs.

    Many blocks on few rows leave those in the L2 cache for the next sweep. But a second row fills
    the pause between sweeps, and neighbouring bands share sectors.
    """
    slots = 1024 // geometry.threads * target.card.multiprocessors
    limit = max(slots // min(units, 4 if geometry.band else 2), 1)
    helpers = target.tuning.get("helpers") or min(ceil_div(segments, 4), limit)
    run = target.tuning.get("run") or min(max(ceil_div(segments, 4 * helpers), 2), 256)
    return helpers, run, ceil_div(segments, run)


def _known(each: Geometry, packing: Packing, row: Demand, joinable: bool, wanted: bool) -> str:
    axes, by_lanes = len(packing.leading), each.team == "kLanes"
    if not wanted or axes > 3 or each.team == "kLoop" or each.band or packing.tiny:
        return "ck::Known<0, 0, 0, false, false>"
    one_row = joinable and axes == 1 and packing.leading[0] == 1
    lanes = each.lanes if by_lanes else 32
    span = (lanes * each.packs * packing.vector >> row.paired) * by_lanes
    one_segment = not joinable and each.cluster == 1 and row.length <= each.team_size * each.packs
    flags = ", ".join("true" if flag else "false" for flag in (one_segment, one_row))
    return f"ck::Known<{axes}, {lanes}, {span}, {flags}>"


def plan_kernel(
    call: Call,
    target: Target,
    job: Job,
    template: str,
    unit: Callable[[tuple[str, ...]], Unit],
    values: Mapping[str, Any] | None = None,
    knows: Literal["all", "nothing"] | None = None,
) -> Plan:
    """Plan a kernel whose template takes a Shape, a type for each operand, then the constants.

    Any other arrays of the job follow the operands. `values` fills further fields of its parameter.
    Unless `knows` is None, the last template argument is a `Known` of windows.cuh.
    """
    op = call.contract.name
    packing, demand, both = _choose(call, target, job)
    vector, width, leading = packing.vector, packing.width, packing.leading
    count, paired = math.prod(leading), demand.paired

    names = [each.name for each in call.contract.operands] + [each.name for each in job.arrays]
    types = dict.fromkeys(names, operand_type("float32", "kAbsent"))
    for array in packing.arrays:
        how = packing.accesses[array.name]
        types[array.name] = operand_type(array.layout.dtype, how, array.shared)
    deep = len(leading) > 3 or (len(leading) > 1 and count >= 1 << 32)
    traits = _RAGGED * packing.ragged | _DEEP * deep | _PAIRED * paired

    def kernel(each: Geometry) -> str:
        # Transforms and loops over rows are short of instructions.
        full = job.exchanges or bool(job.totals)
        full = full and not traits and each.threads * each.packs == demand.length
        sizes = (
            vector,
            each.packs,
            each.thread_bound,
            each.registers(demand, target),
            traits
            | _FRUGAL * each.frugal
            | _PREFETCH * bool(each.ahead or packing.tiny)
            | _FEW * each.few
            | _FULL * (full and each.team == "kBlock"),
            *[each.lanes] * each.band,
            *[0, width] * packing.tiny,
        )
        shape = f"ck::Shape<ck::Team::{each.team}, {', '.join(map(str, sizes))}>"
        constants = [str(constant).lower() for constant in job.constants]
        if job.exchanges:
            constants.append("1" if each.regime == "general" else "4")  # floats exchanged at once
        if job.totals:
            constants.append(totals.pipeline(job, packing, each, demand, target).spelled)
        if knows:
            constants.append(_known(each, packing, demand, job.joinable, knows == "all"))
        return f"ck::kernels::{template}<{', '.join([shape, *types.values(), *constants])}>"

    few = leading[-1] <= FEW_IN_A_BAND if both[0].band else regimes.has_few_rows(count, target)
    geometry = both[bool(few)]
    span = geometry.team_size * geometry.packs
    segments = geometry.cluster if geometry.cluster > 1 else ceil_div(demand.length, span)
    more: dict[str, Any] = {}
    units, each_unit, workspaces = count, segments, []
    if geometry.band:
        bands = ceil_div(leading[-1], geometry.threads // geometry.lanes)
        units = math.prod(leading[:-1]) * bands
        down_first = (bands > 1) & (bands < segments)
        more |= {"inner": leading[-1], "bands": divisor(bands), "down_first": down_first}
    if geometry.team == "kLoop" and demand.shares_rows:
        each_unit, run, runs = _sweeps(geometry, units, segments, target)
        more |= {"count": count, "helpers": divisor(each_unit), "run": run, "runs": runs}
        workspaces = [
            Workspace("rows.counters", 16 * units, "counters"),
            Workspace("rows.parts", 8 * count * (runs + job.reductions) * job.reduces),
        ]
    elif "helpers" in target.tuning or ("run" in target.tuning and not job.totals):
        raise ValueError(f"{op}: helpers and run are for the regime general")
    elif geometry.team == "kLoop":
        each_unit = 1
    teams = units * each_unit
    blocks = teams if geometry.band else ceil_div(teams * geometry.team_size, geometry.threads)
    if packing.tiny:
        full = TINY_BLOCKS * target.card.multiprocessors
        more |= {"count": count, "run": most(least(blocks // full, TINY_RUN), 1)}
        blocks = ceil_div(blocks, more["run"])
    values, groups, shared = dict(values or {}), 1, geometry.shared_memory
    if "stages" in target.tuning and not job.totals:
        raise ValueError(f"{op}: stages is for reductions across rows")
    if job.totals:
        pipeline = totals.pipeline(job, packing, geometry, demand, target)
        shared += pipeline.shared_memory
        blocks, parts = totals.parts(job, geometry, pipeline, target, count, segments, blocks)
        more["count"], values["parts"], values["column_parts"] = count, *parts
        more |= {"inner": count // job.groups} if job.groups > 1 else {}
        groups = 1 if geometry.team == "kLoop" else job.groups
        workspaces += [
            Workspace(
                name, job.groups * size * (parts[1] * 8 * ceil_div(width, 8) if own else parts[0])
            )
            for name, (size, own) in job.totals.items()
        ]
    rows: dict[str, Any] = {
        "teams": teams,
        "width": width,
        "inverse_width": 1 / width,
        "span": span * vector >> paired,
        "lanes": geometry.lanes,
        "phase_mask": packing.phase_mask,
        "axes": len(leading),
        "half": job.half or 0,
        "rest": _rest(job, packing),
        "ahead": ceil_div(geometry.ahead, 16 * demand.length),
        "segments": divisor(segments),
        "sizes": [divisor(size) for size in leading[:0:-1]],
    }
    return Plan(
        op,
        geometry.regime + "_ragged" * packing.ragged,
        kernel(geometry),
        (blocks, groups, 1) if groups > 1 else _grid(op, blocks, geometry.cluster),
        geometry.threads,
        geometry.cluster,
        shared,
        overlap=target.overlaps,
        unit=unit(tuple(dict.fromkeys(map(kernel, both)))),
        workspaces=workspaces,
        params={"rows": rows | more, **values}
        | {array.name: array.params() for array in packing.arrays},
    )


def _grid(op: str, blocks: int, cluster: int) -> tuple[int, int, int]:
    across = MAX_GRID_X // cluster * cluster
    if blocks > across * MAX_GRID_Y:
        raise ValueError(f"{op}: this call needs {blocks} blocks, far more than any GPU can hold")
    return min(blocks, across), ceil_div(blocks, across), 1
