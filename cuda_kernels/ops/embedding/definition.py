import numpy as np

from ...core.cases import Arguments, Axes, Data
from ...core.contract import Call
from ...core.definition import Definition
from ...core.plan import Plan, Target
from ...engines.rows.arrays import RowArray
from ...engines.rows.cases import ROWS, WIDTH, row_cases
from ...engines.rows.job import Job
from ...engines.rows.planner import plan_rows
from ...fusion.arrays import Traced
from ...fusion.gathers import gather
from . import reference


def _plan(call: Call, target: Target) -> Plan:
    job = Job.of(call, "y")
    job.arrays += [RowArray.for_each_row(call, "ids"), RowArray("table", call["table"], "table")]
    return plan_rows(call, target, job)


def _fused(table: Traced, ids: Traced) -> Traced:
    return Traced(gather(table._traced, [ids._traced], wraps=False))


@row_cases(moved=lambda given: 2 * given["ids"].size * given["table"][0].nbytes)
def _cases(data: Data, rows: Axes = ROWS, n: int = WIDTH) -> Arguments:
    """No id repeats, and one may be out of range."""
    count = int(np.prod(rows))
    ids = data.rng.permutation(count + 4)[:count].reshape(rows).astype(np.int32)
    return {"table": data.normal(count + 3, n), "ids": ids}


embedding = Definition(_plan, reference.embedding, _cases, fused=_fused)
