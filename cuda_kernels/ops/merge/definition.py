from collections.abc import Mapping
from typing import Any

import numpy as np

from ...core.cases import Arguments, Data, cases
from ...core.contract import Call
from ...core.definition import Definition
from ...core.dtypes import exact
from ...core.plan import Plan, Target
from ...engines.rows.arrays import RowArray
from ...engines.rows.cases import NOISE
from ...engines.rows.regimes import ceil_div
from ...engines.simple import LeadingAxes, plan_simple
from ...fusion.special import sigmoid
from . import reference

THREADS = 128


def _plan(call: Call, target: Target) -> Plan:
    rows = [RowArray(name, call[name]) for name in ("out_a", "out_b", "y")]
    columns = [RowArray.for_each_row(call, name) for name in ("lse_a", "lse_b", "lse")]
    axes = LeadingAxes.of("merge_attention", [*rows, *columns])
    lanes = 8 if call.sizes["d"] * call["y"].itemsize <= 256 else 32
    blocks = ceil_div(axes.count * lanes, THREADS)
    if blocks >= 1 << 31:
        raise ValueError(f"merge_attention: there are {axes.count} rows; 2^33 is the limit")
    regime = target.choose("merge_attention", ["general"], "general")
    return plan_simple(call, target, regime, axes.arrays, blocks, THREADS, axes.params(), [lanes])


def _bound(arguments: Arguments, results: Mapping[str, np.ndarray]) -> Arguments:
    sizes = {name: np.abs(exact(arguments[name])) for name in ("out_a", "out_b")}
    weighted, _ = reference.merge_attention(**arguments | sizes)
    return {"y": 1e-5 * weighted, "lse": 1e-5 * np.maximum(np.abs(results["lse"]), 1)}


@cases(edges={"rows": (70, 1, 16, 17), "d": (64, 1, 7, 128, 129, 1000)}, bound=_bound, noise=NOISE)
def _cases(data: Data, rows: int = 1 << 18, d: int = 128) -> Arguments:
    parts = {f"out_{part}": data.normal(rows, d) for part in "ab"}
    return parts | {f"lse_{part}": data.normal(rows, dtype="float32", scale=3) for part in "ab"}


def _fused(out_a: Any, lse_a: Any, out_b: Any, lse_b: Any) -> tuple[Any, Any]:
    a, b = lse_a[..., None], lse_b[..., None]

    def part(out: Any, own: Any, other: Any) -> Any:
        unseen = own == -np.inf
        return np.where(unseen, 0, out) * sigmoid(np.where(unseen, -np.inf, own - other))

    return part(out_a, a, b) + part(out_b, b, a), np.logaddexp(a, b)[..., 0]


merge_attention = Definition(_plan, reference.merge_attention, _cases, fused=_fused)
