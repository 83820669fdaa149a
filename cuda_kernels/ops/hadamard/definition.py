from typing import Any

from ...core.cases import Arguments, Axes, Data
from ...core.contract import Binding, Call
from ...core.definition import Definition
from ...core.plan import Plan, Target
from ...engines.rows.cases import EDGES, ROWS, WIDTH, row_cases
from ...engines.rows.job import LANE_COLUMNS, Job
from ...engines.rows.planner import plan_rows
from ...fusion.arrays import Traced
from ...fusion.lowering import Lowering
from ...fusion.terms import Term
from ...fusion.values import Stage, Value
from . import reference
from .reference import MAX_ORDER, factors


def check_hadamard(binding: Binding) -> None:
    binding.take_inputs()
    width, block = binding.sizes["n"], binding.options["block"]
    accepted = f"2^k, or 12, 20 or 28 times 2^k, and at most {MAX_ORDER}"
    if block is not None and (width % block or not factors(block)):
        raise ValueError(f"hadamard: block is {block}; it must divide {width} and be {accepted}")
    if block is None and width and not factors(width):
        raise binding.wrong_shape("x", f"its last axis must be {accepted}; or pass block=")


def add_transform(job: Job, order: int, exchange: bool = False) -> tuple[int, int, bool]:
    """Give `job` a transform's needs. Return its factors, and whether it uses shared memory."""
    odd, power = factors(order) or (0, 0)
    exchange = exchange or odd > 1 or power > LANE_COLUMNS
    job.aligned, job.floats = True, max(job.floats, 1)
    if exchange:
        job.exchanges, job.joinable = True, False
        job.whole_packs |= power < 4
        job.vector = min(job.vector or 8, 8 if power >= 8 else 4)
    else:
        job.lane_columns = max(job.lane_columns, power)
    return odd, power, exchange


def _plan(call: Call, target: Target) -> Plan:
    job = Job.of(call, joinable=True)
    order = call.options["block"] or job.width
    odd, power, exchange = add_transform(job, order)
    job.constants = (odd, power) if exchange else (odd, power, 0)
    return plan_rows(call, target, job.split(order) if exchange else job)


def _spell(lowering: Lowering, value: Value, x: Term, *scale: Term) -> Term:
    order = value.options["block"] or lowering.width
    odd, power, exchange = add_transform(lowering.job, order, lowering.paired)
    call = f"ck::hadamard<{odd}, {power}, {'Unit' if exchange else 0}>"
    arguments = "(row, {0}, {1})" if scale else "(row, {0}, not_a_number())"
    return lowering.step(call + arguments, lowering.tile(x), *scale)


_STAGE = Stage(
    "hadamard",
    reference.hadamard,
    "hadamard/stages.cuh",
    spell=_spell,
    span="block",
    derivative=lambda g, result, x, **others: {"x": _fused(g, **others)},  # it is symmetric
)


def _fused(x: Traced, scale: Any, block: int | None) -> Traced:
    return x._through(_STAGE, options={"block": block}, scale=scale)


@row_cases(
    edges=EDGES | {"n": (1024, 1, 2, 12, 64, 256, 320, 3584, 6144, 32768)},
    variants={"block": {"block": 2}},
)
def _cases(data: Data, rows: Axes = ROWS, n: int = WIDTH, block: int = 0) -> Arguments:
    return {"x": data.normal(rows, n)} | ({"block": block, "scale": 0.5} if block else {})


hadamard = Definition(
    _plan,
    reference.hadamard,
    _cases,
    check=check_hadamard,
    fused=_fused,
    static=("n",),
)
