"""The softmax ops within `fuse`. Their primitive finds a row's max and sum in one reduction."""

from typing import Any

import numpy as np

from ...fusion.arrays import Traced
from ...fusion.gathers import take_along
from ...fusion.lowering import Lowering
from ...fusion.terms import Term
from ...fusion.values import SAME, Stage, Value
from . import reference


def _log_sum(x: np.ndarray, scale: np.ndarray, member: str) -> Any:
    sign, size = np.where(scale < 0, -1.0, 1.0), np.maximum(np.abs(scale), 2.0**-149)
    row_max = (x * sign).max(-1, keepdims=True)
    row_max = np.where(row_max == -np.inf, 0, row_max)
    total = np.exp((x * sign - row_max) * size).sum(-1, keepdims=True)
    log_sum = np.log(np.where(total == 0, 1, total))
    return {"sign": sign, "row_max": row_max, "size": size, "log_sum": log_sum}[member]


def _spell_log_sum(lowering: Lowering, value: Value, x: Term, scale: Term) -> Term:
    call = "log_sum_of(row, {0}, {1})"
    whole = lowering.step(call, lowering.tile(x), scale, varies=False, reductions=1)
    return lowering.member(whole, f".{value.options['member']}")


def _spell_softmax(lowering: Lowering, value: Value, x: Term, scale: Term) -> Term:
    return lowering.step("ck::softmax(row, {0}, {1})", lowering.tile(x), scale, reductions=1)


def _from_logs(value: Value) -> Value:
    logs: Any = log_softmax(Traced(value["x"]), Traced(value["scale"]))
    return np.exp(logs)._traced  # type: ignore[no-any-return]


def _of_log_sum(g: Any, result: Any, x: Any, scale: Any, member: str) -> dict[str, Any]:
    """What is made of it does not depend on the row max, so that counts as a constant."""
    return {"x": g * scale * np.exp(log_softmax(x, scale))} if member == "log_sum" else {}


def _of_softmax(g: Any, result: Any, x: Any, scale: Any) -> dict[str, Any]:
    return {"x": result * scale * (g - (g * result).sum(-1, keepdims=True))}


_HEADER = "softmax/stages.cuh"
_LOG_SUM = Stage("log_softmax", _log_sum, _HEADER, spell=_spell_log_sum, derivative=_of_log_sum)
# The log sum again, given it and the row max. Those are saved, so its derivative has no reduction.
_KNOWN_LOG_SUM = Stage(
    "cross_entropy",
    lambda x, row_max, log_sum: log_sum,
    _HEADER,
    spell=lambda lowering, value, x, row_max, log_sum: log_sum,
    derivative=lambda g, result, x, row_max, log_sum: {"x": g * np.exp(x - row_max - log_sum)},
)
_SOFTMAX = Stage(
    "softmax",
    reference.softmax,
    _HEADER,
    spell=_spell_softmax,
    floats=1,
    sliceable=_from_logs,
    derivative=_of_softmax,
)


def _member(x: Traced, scale: Any, member: str) -> Any:
    return x._through(_LOG_SUM, 1, options={"member": member}, scale=scale)


def softmax(x: Traced, scale: Any) -> Any:
    return x._through(_SOFTMAX, scale=scale)


def log_softmax(x: Traced, scale: Any) -> Any:
    sign, top, size, log_sum = (
        _member(x, scale, e) for e in ("sign", "row_max", "size", "log_sum")
    )
    return (x * sign - top) * size - log_sum


def max_and_log_sum(x: Traced) -> tuple[Any, Any]:
    """Of each row. Their sum is its log-sum-exp."""
    return _member(x, 1.0, "row_max"), _member(x, 1.0, "log_sum")


def cross_entropy(logits: Traced, targets: Any, ignore_index: int) -> Any:
    column = targets[..., None]
    chosen = Traced(take_along(logits._traced, column._traced, wraps=False))
    row_max, log_sum = max_and_log_sum(logits)
    saved = [each._through(SAME, options={"saved": "float32"}) for each in (row_max, log_sum)]
    log_sum = logits._through(_KNOWN_LOG_SUM, 1, row_max=saved[0], log_sum=saved[1])
    return np.where(column == ignore_index, 0.0, log_sum + (row_max - chosen))[..., 0]
