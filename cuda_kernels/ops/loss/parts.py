"""Both passes of `linear_cross_entropy`, as GEMMs and row kernels over parts of the vocabulary."""

import math
from typing import Any

import numpy as np

from ...core.contract import Call
from ...core.plan import Target
from ...dispatch.composite import Buffer, Composite, operands_of
from ...fusion.arrays import Traced
from ...fusion.indexing import column_numbers
from ...fusion.operation import add_fused
from ...fusion.special import sigmoid
from ...runtime import ops
from ..softmax.fused import max_and_log_sum
from . import log_sums as in_epilogue

LARGEST_PART, SMALLEST_PART = 256 << 20, 16 << 20  # bytes of logits
TILE = 256  # columns


def _parts(rows: int, tokens: int, itemsize: int) -> list[slice]:
    size = min(max(rows * tokens // 2, SMALLEST_PART), LARGEST_PART)
    count = -(-tokens // max(size // (rows * itemsize), 4 * TILE))
    each = -(-tokens // (count * TILE)) * TILE
    return [slice(first, min(first + each, tokens)) for first in range(0, tokens, each)]


def _flattened(call: Call, composite: Composite) -> dict[str, Any]:
    """With one axis of rows, and a column for what has one value in each."""
    found: dict[str, Any] = dict.fromkeys(call.given) | operands_of(call)
    rows = math.prod(call.leading)
    for each in call.contract.inputs:
        if each.has_leading and found[each.name]:
            whole = found[each.name].broadcast_to(call[each.name].shape)
            found[each.name] = composite.reshape(whole, (rows, call.sizes["k"] if each.axes else 1))
    return found


def _logits(x: Any, weight: Any, softcap: Any) -> Any:
    z = ops.linear(x, weight, out_dtype="float32")
    # In an epilogue, tanh would be the hardware's quick one.
    return z if softcap is None else softcap * (2 * sigmoid(z * (2 / softcap)) - 1)


def _part_loss(logits: Any, targets: Any, first: int) -> Any:
    """A part's largest logit, its log-sum-exp beyond that, and the target's logit or zero."""
    column = targets.astype("int64") - first
    inside = (column >= 0) & (column < logits.shape[-1])
    chosen = np.take_along_axis(logits, np.where(inside, column, 0), -1)
    return *max_and_log_sum(logits), np.where(inside, chosen, 0)


def _loss(
    tops: Any, log_sums: Any, chosen: Any, targets: Any, ignored: Any, tokens: int, both: bool
) -> Any:
    top = tops.max(-1)
    log_sum = np.log(np.exp(tops - top[..., None] + log_sums).sum(-1))
    valid = (targets.astype("int64") >= 0) & (targets.astype("int64") < tokens)
    loss = np.where(targets == ignored, 0, np.where(valid, top - chosen.sum(-1) + log_sum, np.nan))
    return (loss, top + log_sum) if both else loss


def _add_parts(composite: Composite, own: dict[str, Any]) -> list[Buffer]:
    """Return the results of `_part_loss`, with a column for each part."""
    x, weight, rows = own["x"], own["weight"], own["x"].shape[0]
    parts = _parts(rows, weight.shape[0], 4)
    logits = composite.temporary("float32", (rows, parts[0].stop + -parts[0].stop % 8))
    found = [composite.temporary("float32", (rows, len(parts))) for _ in range(3)]
    for index, part in enumerate(parts):
        z = logits[:, : part.stop - part.start]
        if own["softcap"]:
            add_fused(composite, _logits, z, x=x, weight=weight[part], softcap=own["softcap"])
        else:
            composite.call(ops.linear, x, weight[part], out_dtype="float32", out=z)
        columns = (each[:, index : index + 1] for each in found)
        add_fused(
            composite, _part_loss, *columns, logits=z, targets=own["targets"], first=part.start
        )
    return found


def forward(call: Call, target: Target) -> Composite:
    composite = Composite()
    own, tokens = _flattened(call, composite), call.sizes["n"]
    given = own["x"], own["weight"], own["targets"]
    found = None if own["softcap"] else in_epilogue.add(composite, call, target, *given)
    found = found or _add_parts(composite, own)
    tops, log_sums, chosen = (composite.reshape(e, (*call.leading, e.shape[-1])) for e in found)
    outs = [own[each.name] for each in call.contract.outputs]
    add_fused(
        composite,
        _loss,
        *outs,
        tops=tops,
        log_sums=log_sums,
        chosen=chosen,
        targets=composite.reshape(own["targets"], call.leading),
        ignored=own["ignore_index"],
        tokens=tokens,
        both=len(outs) > 1,
    )
    return composite


def _factors(targets: Any, dloss: Any, dlse: Any, ignored: Any, tokens: int) -> Any:
    """Of each row's probabilities and of its target, and the target's column."""
    column = targets.astype("int64")
    of_target = np.where(
        targets == ignored, 0, np.where((column >= 0) & (column < tokens), dloss, np.nan)
    )
    return of_target if dlse is None else of_target + dlse, of_target, column.astype("int32")


def _unit(of_all: Any, of_target: Any) -> Any:
    """A power of two by which the largest gradient of a logit is about 2^13 in float16."""
    size = np.fmax(np.fmax(np.abs(of_all), np.abs(of_target)), 2.0**-100).max()
    return np.exp2(np.ceil(np.log2(size)) - 13)


def _zeros(like: Any) -> Any:
    return np.zeros_like(like)


def _numbers(count: int) -> Any:
    return Traced(column_numbers(count))


def _slopes(
    x: Any,
    weight: Any,
    softcap: Any,
    lse: Any,
    of_all: Any,
    of_target: Any,
    column: Any,
    numbers: Any,
    unit: Any,
) -> Any:
    z = _logits(x, weight, softcap)
    if unit is not None:
        of_all, of_target = of_all / unit, of_target / unit
    g = np.exp(z - lse) * of_all - np.where(column == numbers, of_target, 0)
    g = g if softcap is None else g * (1 - np.square(z * (1 / softcap)))
    return g.astype(x.dtype)


def backward(call: Call) -> Composite:
    """Each part's weight gradient is complete at once. Those of `x` add up in float32."""
    composite = Composite()
    own, tokens = _flattened(call, composite), call.sizes["n"]
    x, weight, rows = own["x"], own["weight"], math.prod(call.leading)
    if not rows:
        add_fused(composite, _zeros, own["dweight"], like=weight)
        return composite
    of_all, of_target, column = (
        composite.temporary(e, (rows, 1)) for e in ("float32", "float32", "int32")
    )
    given = {name: own[name] for name in ("targets", "dloss", "dlse")}
    add_fused(
        composite,
        _factors,
        of_all,
        of_target,
        column,
        **given,
        ignored=own["ignore_index"],
        tokens=tokens,
    )
    add_fused(composite, _numbers, numbers := composite.temporary("int32", (tokens,)), count=tokens)
    unit = composite.temporary("float32", ()) if x.dtype == "float16" else None
    if unit:
        add_fused(composite, _unit, unit, of_all=of_all, of_target=of_target)

    parts = _parts(rows, tokens, x.layout.itemsize)
    slopes = composite.temporary(x.dtype, (rows, parts[0].stop + -parts[0].stop % 8))
    total = composite.temporary("float32", x.shape) if len(parts) > 1 else None
    dx = own["dx"].reshaped(x.shape) or composite.temporary(x.dtype, x.shape)
    each_row = {"lse": own["lse"], "of_all": of_all, "of_target": of_target, "column": column}
    for index, part in enumerate(parts):
        g = slopes[:, : part.stop - part.start]
        add_fused(
            composite,
            _slopes,
            g,
            x=x,
            weight=weight[part],
            softcap=own["softcap"],
            numbers=numbers[part],
            unit=unit,
            **each_row,
        )
        out = total if total and part.stop < tokens else dx
        residual = total if index else None
        composite.call(
            ops.linear,
            g,
            weight[part].T,
            x_scale=unit,
            residual=residual,
            out_dtype=out.dtype,
            out=out,
        )
        if dweight := own.get("dweight"):
            a, b, y = g.T, x.T, dweight[part]
            if y.layout.strides[0] == y.layout.itemsize:
                a, b, y = b, a, y.T
            composite.call(ops.linear, a, b, x_scale=unit, out_dtype=y.dtype, out=y)
    if dx.source != "dx":
        composite.copy(composite.reshape(dx, own["dx"].shape), own["dx"])
    return composite
