from collections.abc import Iterator
from typing import Any

import numpy as np

from ...core.dtypes import exact
from ..activation.reference import silu


def sequences(
    array: np.ndarray, axes: int, query_start: np.ndarray | None
) -> Iterator[tuple[Any, Any]]:
    """The index of some sequences' states, and that of their tokens as `[batch, tokens]`.

    With a batch axis, the array has that many `axes`.
    """
    if query_start is None:
        yield slice(None), ...
        return
    starts = query_start.clip(0, array.shape[1 - axes]).tolist()
    for i in range(len(starts) - 1):
        yield (
            slice(i, i + 1),
            (slice(None) if array.ndim == axes else None, slice(*starts[i : i + 2])),
        )


def scan(
    q: np.ndarray,
    k: np.ndarray,
    v: np.ndarray,
    log_decay: np.ndarray,
    beta: np.ndarray | None,
    state: np.ndarray | None,
    scale: float | None,
    query_start: np.ndarray | None,
    with_sizes: bool = False,
) -> tuple[np.ndarray, ...]:
    """`with_sizes` adds two results: the sums of the squares of the first two's terms."""
    count = len(q) if query_start is None else len(query_start) - 1
    shape, group = (
        (count, v.shape[-2], q.shape[-1], v.shape[-1]),
        v.shape[-2] // max(q.shape[-2], 1),
    )
    states, squares = (np.zeros(shape) if state is None else exact(state) ** n for n in (1, 2))
    y, y_squares = np.zeros(v.shape), np.zeros(v.shape if with_sizes else 0)
    for which, tokens in sequences(q, 4, query_start):
        own, its_squares = states[which], squares[which]
        for t in range(q[tokens].shape[1]):
            query, key = (exact(each[tokens][:, t]).repeat(group, 1)[..., None] for each in (q, k))
            decay, u = (
                np.exp(exact(log_decay[tokens][:, t]))[..., None, None],
                exact(v[tokens][:, t])[:, :, None],
            )
            own *= decay
            its_squares *= decay**2 if with_sizes else 1
            rate = 1 if beta is None else exact(beta[tokens][:, t])[..., None, None]
            u = u if beta is None else rate * (u - key.mT @ own)
            if with_sizes:
                read = 0 if beta is None else rate**2 * ((key**2).mT @ own**2)
                its_squares += key**2 * (u**2 + read)
                y_squares[tokens][:, t] = ((query**2).mT @ (its_squares + own**2))[:, :, 0]
            own += key * u
            y[tokens][:, t] = (query.mT @ own)[:, :, 0]
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    return (scale * y, states, scale**2 * y_squares, squares)[: 4 if with_sizes else 2]


def causal_conv1d(
    x: np.ndarray,
    weight: np.ndarray,
    bias: np.ndarray | None,
    activation: str | None,
    state: np.ndarray | None,
    query_start: np.ndarray | None,
) -> tuple[np.ndarray, np.ndarray]:
    count, (channels, width) = len(x) if query_start is None else len(query_start) - 1, weight.shape
    y, states = np.zeros(x.shape), np.zeros((count, width - 1, channels))
    states[...] = 0 if state is None else exact(state)
    for which, tokens in sequences(x, 3, query_start):
        whole, length = np.concatenate([states[which], exact(x[tokens])], 1), x[tokens].shape[1]
        z: Any = sum(exact(weight[:, j]) * whole[:, j : j + length] for j in range(width))
        z = z if bias is None else z + exact(bias)
        y[tokens], states[which] = silu(z) if activation else z, whole[:, length:]
    return y, states
