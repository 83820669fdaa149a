"""An op that is made of others takes `spoil`, which errors.py passes to make it inexact."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ...core.cases import Arguments
from ...core.dtypes import exact
from ..linear import reference as plain
from ..linear.weights import applied
from . import activations
from .activations import Activation

Spoil = Callable[[np.ndarray], np.ndarray]


def groups(offsets: np.ndarray, rows: int) -> Iterator[tuple[int, slice]]:
    starts = offsets.clip(0, rows).tolist()
    return ((i, slice(*starts[i : i + 2])) for i in range(len(starts) - 1))


def each_group(arguments: Arguments, compute: Callable[[Arguments], np.ndarray]) -> np.ndarray:
    """Join what `compute` makes of each group's arguments for `linear`."""
    x, weight = arguments["x"], arguments["weight"]
    y = np.zeros((len(x), weight.shape[1] >> (arguments["activation"] in plain.GATED)))
    for expert, rows in groups(arguments["offsets"], len(x)):
        own: Arguments = {name: arguments[name] for name in ("activation", "out_dtype", "fast")}
        own |= {"x": x[rows], "gate": None, "residual": None, "normalize": False, "eps": 0}
        for name in ("weight", "bias", "weight_scale", "weight_zero"):
            stacked = np.ndim(whole := arguments[name]) > 1
            own[name] = whole[min(expert, len(whole) - 1)] if stacked else whole
        scale = arguments["x_scale"]
        own["x_scale"] = scale[rows] if np.ndim(scale) == 2 and len(scale) > 1 else scale
        if len(own["x"]):
            y[rows] = compute(own)
    return y


def grouped_linear(**arguments: Any) -> np.ndarray:
    return each_group(arguments, lambda own: plain.linear(**own))


def grouped_outer(a: np.ndarray, b: np.ndarray, offsets: np.ndarray, **_: Any) -> np.ndarray:
    return np.stack([exact(a[rows]).T @ exact(b[rows]) for _, rows in groups(offsets, len(a))])


def _product(
    x: np.ndarray,
    weight: np.ndarray,
    offsets: np.ndarray,
    bias: Any = None,
    scale: Any = None,
    zero: Any = None,
    dtype: Any = None,
) -> np.ndarray:
    """`grouped_linear` of rows in float64, with weights that are rounded as for an x of `dtype`."""

    def one(own: Arguments) -> np.ndarray:
        parts = applied(
            np.zeros(0, dtype), own["weight"], None, own["weight_scale"], own["weight_zero"]
        )
        given: Arguments = own | parts | {"x": own["x"], "weight_zero": None}
        return plain.linear(**given)

    arguments = {
        "x": x,
        "weight": weight,
        "offsets": offsets,
        "bias": bias,
        "weight_scale": scale,
        "weight_zero": zero,
    }
    return each_group(
        arguments | dict.fromkeys(("activation", "out_dtype", "fast", "x_scale")), one
    )


def _sums(rows: np.ndarray, offsets: np.ndarray, bias: Any) -> np.ndarray:
    kept = rows[:, : 0 if bias is None else None]
    return grouped_outer(kept, np.ones((len(rows), 1)), offsets)[..., 0]


def grouped_linear_backward(
    x: np.ndarray,
    weight: np.ndarray,
    offsets: np.ndarray,
    dy: np.ndarray,
    bias: np.ndarray | None,
    activation: str | None,
    fast: bool,
    weight_gradient: bool,
    spoil: Spoil = exact,
) -> tuple[np.ndarray, ...]:
    dh = spoil(exact(dy))
    if activation:
        dh = spoil(activations.gradient(activation, spoil(_product(x, weight, offsets, bias)), dh))
    made = _product(dh, weight.mT, offsets), _sums(dh, offsets, bias)
    return (*made, grouped_outer(dh, x, offsets)) if weight_gradient else made


def sort_by_expert(ids: np.ndarray, experts: int) -> tuple[np.ndarray, ...]:
    valid = (ids >= 0) & (ids < experts)
    keys = np.where(valid, ids, experts).ravel()
    order = keys.argsort(kind="stable")
    offsets = np.searchsorted(keys[order], np.arange(experts + 1))
    choices = np.where(keys[order] < experts, order, -1)
    places = np.where(valid, order.argsort().reshape(ids.shape), np.where(ids == -1, -1, -2))
    return offsets, choices // max(ids.shape[-1], 1), choices, places


def embedding_bag(
    table: np.ndarray, ids: np.ndarray, weights: np.ndarray | None = None
) -> np.ndarray:
    ids, weights = np.broadcast_arrays(ids, exact(1 if weights is None else weights))  # type: ignore[arg-type]
    y = np.zeros((*ids.shape[:-1], table.shape[1]))
    for own, weight in zip(np.moveaxis(ids, -1, 0), np.moveaxis(weights, -1, 0), strict=True):
        valid = (own >= 0) & (own < len(table))
        y[valid] += exact(table[own[valid]]) * np.asarray(weight)[valid][:, None]
        y[~valid & (own != -1)] = np.nan
    return y


def _broadcast(*arrays: np.ndarray) -> list[np.ndarray]:
    leading = np.broadcast_shapes(*(each.shape[:-1] for each in arrays))
    return [np.broadcast_to(each, (*leading, each.shape[-1])) for each in arrays]


def _rows(array: np.ndarray, tokens: np.ndarray) -> np.ndarray:
    return exact(array).reshape(math.prod(array.shape[:-1]), array.shape[-1]).take(tokens, 0)


def moe(
    x: np.ndarray,
    weights: np.ndarray,
    ids: np.ndarray,
    activation: Activation,
    function: Activation | None = None,
    spoil: Spoil = exact,
    **experts: Any,
) -> np.ndarray:
    x, weights, ids = _broadcast(x, weights, ids)
    offsets, tokens, _, places = sort_by_expert(ids, len(experts["gate_up"]))

    def through(name: str, rows: np.ndarray) -> np.ndarray:
        parts = (experts[f"{name}_{each}"] for each in ("bias", "scale", "zero"))
        return spoil(_product(rows, experts[name], offsets, *parts, x.dtype))  # type: ignore[call-arg]

    inner = spoil(activations.value(function or activation, through("gate_up", _rows(x, tokens))))
    return embedding_bag(through("down", inner), places, weights)


def moe_backward(
    x: np.ndarray,
    gate_up: np.ndarray,
    down: np.ndarray,
    weights: np.ndarray,
    ids: np.ndarray,
    dy: np.ndarray,
    activation: Activation,
    gate_up_bias: np.ndarray | None,
    down_bias: np.ndarray | None,
    weight_gradient: bool,
    function: Activation | None = None,
    spoil: Spoil = exact,
) -> tuple[np.ndarray, ...]:
    x, weights, ids, dy = _broadcast(x, weights, ids, dy)
    offsets, tokens, choices, places = sort_by_expert(ids, len(gate_up))
    x, dy, own = _rows(x, tokens), _rows(dy, tokens), exact(weights).ravel()[choices, None]
    h = spoil(_product(x, gate_up, offsets, gate_up_bias))
    inner, dinner = (
        spoil(activations.value(function or activation, h)),
        spoil(_product(dy, down.mT, offsets)),
    )
    products = (inner * dinner).sum(-1, keepdims=True)
    if down_bias is not None:
        biases = exact(down_bias).take(ids.ravel()[choices], 0, mode="clip")
        products += (dy * biases).sum(-1, keepdims=True)
    dh = spoil(activations.gradient(function or activation, h, spoil(own * dinner)))
    made = (
        embedding_bag(spoil(_product(dh, gate_up.mT, offsets)), places),
        embedding_bag(products, places[..., None])[..., 0],
        _sums(dh, offsets, gate_up_bias),
        _sums(spoil(own) * dy, offsets, down_bias),
    )
    if not weight_gradient:
        return made
    return *made, grouped_outer(dh, x, offsets), grouped_outer(dy, spoil(own * inner), offsets)
