from ...contract import Binding, Call
from ...plan import Plan, Target
from ...rows.job import LANE_COLUMNS, Job
from ...rows.planner import plan_rows

MAX_ORDER = 32768


def factors(order: int) -> tuple[int, int] | None:
    """Split a matrix's order into 1, 12, 20 or 28, and a power of two."""
    for odd in (1, 12, 20, 28):
        if order % odd == 0 and (order // odd).bit_count() == 1 and order <= MAX_ORDER:
            return odd, order // odd
    return None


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


def hadamard(call: Call, target: Target) -> Plan:
    job = Job.of(call, joinable=True)
    order = call.options["block"] or job.width
    odd, power, exchange = add_transform(job, order)
    job.constants = (odd, power) if exchange else (odd, power, 0)
    return plan_rows(call, target, job.split(order) if exchange else job)
