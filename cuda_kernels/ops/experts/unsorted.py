"""`moe` for so few tokens that they share few experts: two GEMMs, which read the ids themselves."""

import math

from ...core.contract import Call
from ...core.plan import Plan, Target
from ...dispatch.composite import Buffer, Composite, Kernels, operands_of
from ...engines.gemm import indexed
from ..linear.borrowing import as_linear, borrowed
from . import activations
from .activations import Activation

MOST_UPCAST = 128 << 20  # bytes of narrow weights, past which the sorted GEMMs repay the sort


def _add_gemm(
    composite: Composite,
    call: Call,
    target: Target,
    name: str,
    activation: str | None,
    **rows: Buffer,
) -> bool:
    """Return whether the kernel takes it. `rows` has the arrays that are not the experts'."""
    own = operands_of(call)
    names = {"weight": name, "bias": f"{name}_bias"}
    names |= {f"weight_{each}": f"{name}_{each}" for each in ("scale", "zero")}
    buffers = {key: own[each] for key, each in names.items() if each in own} | rows
    arrays = {key: call.arrays[each] for key, each in names.items()}
    arrays |= {key: each.layout for key, each in rows.items()}
    sizes = {"k": rows["x"].shape[-1], "p": rows["y"].shape[-1]}
    inner = as_linear(call, arrays=arrays, sizes=sizes, options={"activation": activation})
    matrices = indexed.matrices_of(inner)

    def plan(target: Target) -> Plan:
        return borrowed(indexed.plan_indexed(matrices, target), {key: key for key in buffers})

    composite.steps.append(Kernels(plan, buffers))
    return indexed.takes(matrices, target.card)


def moe(call: Call, target: Target, function: Activation | None = None) -> Composite | None:
    """None if sorting is quicker, or needed."""
    sizes, own = call.sizes, operands_of(call)
    tokens, k = math.prod(call.leading), sizes["k"]
    if target.regime not in (None, "few_rows") or target.tuning.keys() - {"overlap"}:
        return None
    read = tokens * k * (call["gate_up"].nbytes + call["down"].nbytes) // sizes["experts"]
    upcasts = call["gate_up"].itemsize < call["x"].itemsize
    if not 0 < 2 * tokens * k <= sizes["experts"] or (upcasts and read > MOST_UPCAST):
        return None
    composite, hidden = Composite(), (tokens, k, sizes["hidden"])
    x, ids, weights, y = (
        own[name].broadcast_to(call[name].shape).reshaped((tokens, call[name].shape[-1]))
        for name in ("x", "ids", "weights", "y")
    )
    if not (x and ids and weights and y):
        return None
    inner = composite.temporary(x.dtype, (tokens, k, sizes["n" if function else "inner"]))
    first = {"x": x[:, None].broadcast_to(hidden), "offsets": ids[..., None], "y": inner}
    named = None if function else call.options["activation"]
    if not _add_gemm(composite, call, target, "gate_up", named, **first):
        return None
    if function:
        rows = composite.reshape(inner, (tokens * k, sizes["n"]))
        rows = activations.add(composite, function, rows)
        inner = composite.reshape(rows, (tokens, k, sizes["inner"]))
    second = {"x": inner, "offsets": ids[..., None], "y": y[:, None].broadcast_to(hidden)}
    second["gate"] = weights[..., None].broadcast_to(hidden)
    return composite if _add_gemm(composite, call, target, "down", None, **second) else None
