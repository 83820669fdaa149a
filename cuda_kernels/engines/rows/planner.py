"""Turn a job for the row engine into a plan."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from ...core.contract import Call
from ...core.plan import Plan, Target
from ...core.units import Unit
from . import regimes
from .arrays import MAX_AXES, RowArray, access, divisor, merge_axes, operand_type
from .job import Job
from .regimes import Demand, Geometry, ceil_div

MAX_GRID_X = 1 << 30
MAX_GRID_Y = 65535

_RAGGED, _DEEP, _PAIRED, _FRUGAL, _PREFETCH, _FEW, _FULL = (
    1,
    2,
    4,
    8,
    16,
    32,
    64,
)  # the Traits of tile.cuh


@dataclass(frozen=True)
class Packing:
    """How a job's rows are cut into vectors, whichever regime then shares them out."""

    arrays: list[RowArray]
    leading: tuple[int, ...]
    width: int
    vector: int
    ragged: bool
    phase_mask: int
    accesses: Mapping[str, str]

    @classmethod
    def of(cls, op: str, job: Job, ragged: bool) -> "Packing":
        arrays = merge_axes(job.arrays, columns_too=job.joinable)
        leading = arrays[0].layout.shape[:-1]
        width = arrays[0].layout.shape[-1] if job.joinable else job.width
        if len(leading) > MAX_AXES:
            raise ValueError(
                f"{op}: these strides leave {len(leading)} leading axes that cannot be merged, "
                f"and {MAX_AXES} is the limit; copy an array in parts, or drop an axis"
            )
        streamed = [a for a in arrays if a.role == "row" and a.step and not a.shared]
        widest = max((array.layout.itemsize for array in streamed), default=4)
        vector = job.vector or (8 if job.lane_columns > 128 else max(4, min(8, 16 // widest)))

        anchor = find_anchor(arrays)
        follows = anchor.role == "row" and anchor.is_dense and not job.aligned
        period = anchor.period(vector) if follows else 1
        edges = (width, job.width, job.half or 0, *job.edges)
        ragged = ragged or any(edge % vector for edge in edges) or any(anchor.phases(period))
        phase_mask = period - 1 if ragged else 0
        accesses = {a.name: access(a, vector, anchor if phase_mask else None) for a in arrays}
        if (job.half or 0) % vector:
            accesses = {name: how.replace("kPacked", "kLoose") for name, how in accesses.items()}
        return cls(arrays, leading, width, vector, ragged, phase_mask, accesses)

    @property
    def streams(self) -> int:
        read = (each for each in self.arrays if each.role == "row" and not each.written)
        return sum(each.is_dense and not (each.shared or each.weight) for each in read)

    def words(self, weights: bool) -> int:
        """The registers that one vector of each input takes, with or without the weights."""
        copies = {"kPacked": 1, "kUniform": 0, "kNumber": 0}
        sizes = (
            array.share * array.layout.itemsize * copies.get(self.accesses[array.name], 2)
            for array in self.arrays
            if not array.written and (weights or not array.weight)
        )
        return math.ceil(self.vector * sum(sizes) / 4)


def find_anchor(arrays: list[RowArray]) -> RowArray:
    """The array whose alignment vectors follow: the first result, if it has the rows' width."""
    return min(arrays, key=lambda array: (array.role != "row", not array.written, array.shared))


def plan_rows(call: Call, target: Target, job: Job) -> Plan:
    """Plan the kernel named after the op in its family's `kernels.cu`."""
    contract = call.contract
    unit = partial(contract.family.unit, "kernels.cu", contract.struct)
    return plan_kernel(call, target, job, contract.name, unit)


def plan_kernel(
    call: Call,
    target: Target,
    job: Job,
    template: str,
    unit: Callable[[tuple[str, ...]], Unit],
    values: Mapping[str, Any] | None = None,
) -> Plan:
    """Plan a kernel whose template takes a Shape, a type for each operand, then the constants.

    `values` fills further fields of its parameter.
    """
    op = call.contract.name
    packing = Packing.of(op, job, ragged=(target.regime or "").endswith("_ragged"))
    vector, width, leading = packing.vector, packing.width, packing.leading
    count, paired = math.prod(leading), job.half is not None
    half = job.half or 0
    rest = vector * ceil_div(width - 2 * half, 2 * vector) if paired else 0
    length = ceil_div(width + packing.phase_mask, vector)
    demand = Demand(
        op,
        2 * ceil_div(half + rest, vector) if paired else length,
        max(packing.words(weights=True), job.floats * vector),
        max(packing.words(weights=False), job.floats * vector),
        packing.streams,
        packing.ragged,
        job.reduces,
        paired,
        ceil_div(job.lane_columns, vector),
        vector * job.exchanges,
        job.whole_packs,
    )

    types = {each.name: operand_type("float32", "kAbsent") for each in call.contract.operands}
    for array in packing.arrays:
        how = packing.accesses[array.name]
        types[array.name] = operand_type(array.layout.dtype, how, array.shared)
    deep = len(leading) > 3 or (len(leading) > 1 and count >= 1 << 32)
    traits = _RAGGED * packing.ragged | _DEEP * deep | _PAIRED * paired

    def kernel(each: Geometry) -> str:
        # A transform's kernel is made for one width anyway, and is short of instructions.
        full = job.exchanges and not traits and each.threads * each.packs == demand.length
        sizes = (
            vector,
            each.packs,
            each.thread_bound,
            each.registers(demand, target),
            traits
            | _FRUGAL * each.frugal
            | _PREFETCH * bool(each.ahead)
            | _FEW * each.few
            | _FULL * (full and each.team == "kBlock"),
        )
        shape = f"ck::Shape<ck::Team::{each.team}, {', '.join(map(str, sizes))}>"
        constants = [str(constant).lower() for constant in job.constants]
        if job.exchanges:
            constants.append("1" if each.regime == "general" else "4")  # floats exchanged at once
        return f"ck::kernels::{template}<{', '.join([shape, *types.values(), *constants])}>"

    # The kernels for few and for many rows are compiled together, so no row count compiles anew.
    both = [regimes.choose(demand, few, target) for few in (False, True)]
    geometry = both[regimes.has_few_rows(count, target)]

    span = geometry.team_size * geometry.packs
    segments = geometry.cluster if geometry.cluster > 1 else ceil_div(demand.length, span)
    teams = count * (1 if geometry.team == "kLoop" else segments)
    rows: dict[str, Any] = {
        "teams": teams,
        "width": width,
        "inverse_width": 1 / width,
        "span": span * vector >> paired,
        "lanes": geometry.lanes,
        "phase_mask": packing.phase_mask,
        "axes": len(leading),
        "half": half,
        "rest": rest,
        "ahead": ceil_div(geometry.ahead, 16 * demand.length),
        "segments": divisor(segments),
        "sizes": [divisor(size) for size in leading[:0:-1]],
    }
    return Plan(
        op,
        geometry.regime + "_ragged" * packing.ragged,
        kernel(geometry),
        _grid(op, ceil_div(teams * geometry.team_size, geometry.threads)),
        geometry.threads,
        geometry.cluster,
        geometry.shared_memory,
        overlap=target.overlaps,
        unit=unit(tuple(dict.fromkeys(map(kernel, both)))),
        params={"rows": rows, **(values or {})}
        | {array.name: array.params() for array in packing.arrays},
    )


def _grid(op: str, blocks: int) -> tuple[int, int, int]:
    if blocks > MAX_GRID_X * MAX_GRID_Y:
        raise ValueError(f"{op}: this call needs {blocks} blocks, far more than any GPU can hold")
    return min(blocks, MAX_GRID_X), ceil_div(blocks, MAX_GRID_X), 1
