"""`moe` and the backward passes, as calls of the other ops."""

import math
from typing import Any

import numpy as np

from ...core.contract import Call
from ...dispatch.composite import Buffer, Composite, operands_of
from ...fusion.operation import add_fused
from ...runtime import ops
from . import activations
from .activations import Activation


class Sorted:
    """The start of both passes of `moe`: a row for each choice, in the order of the experts."""

    def __init__(self, call: Call) -> None:
        self.call, self.composite = call, Composite()
        self.own: dict[str, Any] = dict.fromkeys(call.given) | operands_of(call)
        for name in ("ids", "weights"):
            self.own[name] = self.own[name].broadcast_to(call[name].shape)
        experts = int(call.sizes["experts"])
        made = self.composite.results(ops.sort_by_expert, self.own["ids"], experts)
        self.offsets, self.tokens, self.choices, self.places = made

    def rows_of(self, name: str) -> Buffer:
        whole = self.own[name].broadcast_to(self.call[name].shape)
        table = self.composite.reshape(whole, (math.prod(self.call.leading), whole.shape[-1]))
        return self.composite.call(ops.embedding, table, self.tokens)

    def through(self, name: str, rows: Buffer, activation: str | None = None) -> Buffer:
        parts = {f"weight_{each}": self.own.get(f"{name}_{each}") for each in ("scale", "zero")}
        weight, bias = self.own[name], self.own[f"{name}_bias"]
        self.composite.lead = self.composite.lead or len(self.composite.steps)
        return self.composite.call(
            ops.grouped_linear, rows, weight, self.offsets, bias, activation=activation, **parts
        )


def moe(call: Call, function: Activation | None = None) -> Composite:
    rows = Sorted(call)
    x, composite = rows.rows_of("x"), rows.composite
    if function:
        inner = activations.add(composite, function, rows.through("gate_up", x))
    else:
        inner = rows.through("gate_up", x, call.options["activation"])
    results = rows.through("down", inner)
    composite.call(ops.embedding_bag, results, rows.places, rows.own["weights"], out=rows.own["y"])
    return composite


def _ones(like: Any) -> Any:
    return np.ones_like(like[:, :1])


def _add_sums(
    composite: Composite, rows: Buffer, offsets: Buffer, out: Buffer, factors: Buffer | None = None
) -> None:
    """Each group's sum of rows, if `out` has columns for it."""
    if out.shape[-1]:
        if factors is None:
            factors = composite.temporary(rows.dtype, (rows.shape[0], 1))
            add_fused(composite, _ones, factors, like=rows)
        composite.call(
            ops.grouped_outer, rows, factors, offsets, out_dtype="float32", out=out[..., None]
        )


def grouped_linear_backward(call: Call) -> Composite:
    composite, own = Composite(), operands_of(call)
    x, weight, offsets, dh = (own[name] for name in ("x", "weight", "offsets", "dy"))
    activation, fast = call.options["activation"], call.options["fast"]
    if dh.dtype != x.dtype:
        dh = composite.call(ops.cast, dh, x.dtype)
    if activation:
        h = composite.call(ops.grouped_linear, x, weight, offsets, own.get("bias"), fast=fast)
        dh = activations.add_gradient(composite, activation, h, dh)
    composite.call(ops.grouped_linear, dh, weight.T, offsets, fast=fast, out=own["dx"])
    _add_sums(composite, dh, offsets, own["dbias"])
    if "dweight" in own:
        composite.call(ops.grouped_outer, dh, x, offsets, fast=fast, out=own["dweight"])
    return composite


def _weighed(inner: Any, dinner: Any, weights: Any, choices: Any) -> Any:
    """Each row's weight, both arrays times that, and the weight's gradient but for a bias."""
    own = weights[choices].astype("float32")
    products = (inner.astype("float32") * dinner).sum(-1, keepdims=True)
    return *(each.astype(inner.dtype) for each in (own, own * inner, own * dinner)), products


def _of_bias(products: Any, dy: Any, bias: Any, experts: Any) -> Any:
    return products + (dy.astype("float32") * bias[experts]).sum(-1, keepdims=True)


def _picked(values: Any, choices: Any) -> Any:
    return values[choices]


def moe_backward(call: Call, function: Activation | None = None) -> Composite:
    rows, activation = Sorted(call), function or call.options["activation"]
    composite, own, offsets = rows.composite, rows.own, rows.offsets
    x, dy, count = rows.rows_of("x"), rows.rows_of("dy"), rows.tokens.shape[0]
    h = rows.through("gate_up", x)
    inner = activations.add(composite, activation, h)
    dinner = composite.call(ops.grouped_linear, dy, own["down"].T, offsets)
    weights, products = (composite.temporary(each, (count, 1)) for each in (x.dtype, "float32"))
    flat = composite.reshape(own["weights"], (count, 1))
    outs = weights, inner, dinner, products
    add_fused(
        composite, _weighed, *outs, inner=inner, dinner=dinner, weights=flat, choices=rows.choices
    )
    if bias := own["down_bias"]:
        ids = composite.reshape(own["ids"], (count,))
        experts = composite.temporary(ids.dtype, (count,))
        add_fused(composite, _picked, experts, values=ids, choices=rows.choices)
        add_fused(
            composite, _of_bias, products, products=products, dy=dy, bias=bias, experts=experts
        )
    dweights = composite.call(ops.embedding_bag, products, rows.places[..., None])
    composite.copy(dweights[..., 0], own["dweights"])

    dh = activations.add_gradient(composite, activation, h, dinner)
    dx = composite.call(ops.grouped_linear, dh, own["gate_up"].T, offsets)
    composite.call(ops.embedding_bag, dx, rows.places, out=own["dx"])
    _add_sums(composite, dh, offsets, own["dgate_up_bias"])
    _add_sums(composite, dy, offsets, own["ddown_bias"], weights)
    if "ddown" in own:
        composite.call(ops.grouped_outer, dh, x, offsets, out=own["dgate_up"])
        composite.call(ops.grouped_outer, dy, inner, offsets, out=own["ddown"])
    return composite
