from collections.abc import Mapping

import numpy as np

from ...core.cases import Arguments, Axes, Data, cases
from ...core.contract import Call
from ...core.definition import Definition, Work
from ...core.dtypes import exact
from ...core.plan import Plan, Target
from ...engines.rows.arrays import RowArray
from ...engines.rows.cases import ROWS, WIDTH, row_cases
from ...engines.rows.job import Job
from ...engines.rows.planner import plan_rows
from ...fusion.arrays import Traced
from ...fusion.gathers import gather
from . import backward, reference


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


def _bound(arguments: Arguments, results: Mapping[str, np.ndarray]) -> Arguments:
    """Each addition may lose a last place of the sum of the terms' sizes."""
    dy = np.abs(exact(arguments["dy"]))
    sizes, counts = (
        reference.embedding_backward(**arguments | {"dy": each}) for each in (dy, np.ones_like(dy))
    )
    return {"dtable": 2.0**-23 * np.maximum(counts - 1, 0) * sizes}


@cases(
    edges={"rows": (300, 1, 33, 5000), "v": (20, 1, 255, 256, 70000), "n": (24, 1, 7, 264)},
    bound=_bound,
    moved=lambda given: given["table"].nbytes + given["dy"].nbytes,
)
def _gradients(data: Data, rows: int = 16384, v: int = 32000, n: int = 4096) -> Arguments:
    """A quarter of the ids are the same, as padding is, and some may be out of range."""
    ids = np.where(data.integers(4, rows), data.integers(v + 2, rows) - 1, 0).astype(np.int32)
    table = np.broadcast_to(data.normal(n), (v, n))
    return {"table": table, "ids": ids, "dy": data.normal(rows, n)}


embedding = Definition(
    _plan,
    reference.embedding,
    _cases,
    fused=_fused,
    backward="embedding_backward",
    work=lambda call, read: Work({"table": call["y"].nbytes}),
)
embedding_backward = Definition(
    backward.plan, reference.embedding_backward, _gradients, check=backward.check
)
