from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from ...core.dtypes import exact, is_float

_SCORES_AT_ONCE = 1 << 22

Results = np.ndarray | tuple[np.ndarray, np.ndarray]


def _scaled(array: np.ndarray, scale: np.ndarray | None) -> np.ndarray:
    return exact(array) if scale is None else exact(array) * exact(scale)


class Scores(NamedTuple):
    """Of some queries of one head."""

    queries: slice
    head: int
    kv_head: int
    final: np.ndarray  # -inf where hidden
    slopes: Any  # of those, by the dot products


def all_scores(
    q: np.ndarray,
    k: np.ndarray,
    mask: np.ndarray | None,
    causal: bool,
    scale: float | None,
    window: int | None,
    softcap: float | None,
    radius: int | None = None,
    modify: Callable[..., tuple[Any, Any, Any]] | None = None,
    batch: int = 0,
    first_key: int = 0,
    **_: Any,
) -> Iterator[Scores]:
    """Of one sequence, in float64. `mask` is `[heads, queries, keys]`.

    `modify` takes what a score function does. It gives the new scores, which of them attend, and
    their slopes.
    """
    (queries, heads, dim), keys = q.shape, len(k)
    rows = max(_SCORES_AT_ONCE // max(keys, 1), 1)
    for head, block in np.ndindex(heads, -(-queries // rows)):
        own, kv_head = slice(block * rows, (block + 1) * rows), head // (heads // k.shape[1])
        slopes = dim**-0.5 if scale is None else scale
        scores = q[own, head] @ k[:, kv_head].T * slopes
        if softcap is not None:
            scores = softcap * np.tanh(scores / softcap)
            slopes = slopes * (1 - np.square(scores / softcap))
        attends = True
        if modify:
            q_index = np.arange(keys - queries, keys)[own, None] + first_key
            scores, attends, more = modify(
                scores, batch, head, q_index, np.arange(keys) + first_key
            )
            slopes = slopes * more
        if mask is not None:
            part = mask[head, own]
            added = exact(part) if is_float(part) else np.where(part, 0, -np.inf)
            scores = np.where(added == -np.inf, -np.inf, scores + added)
        scores = np.where(attends, scores, -np.inf)
        if causal or window or radius:
            behind = np.arange(keys - queries, keys)[own, None] - np.arange(keys)
            hidden = (
                abs(behind) > radius if radius else (behind < 0) | (behind >= (window or np.inf))
            )
            scores[hidden] = -np.inf
        yield Scores(own, head, kv_head, scores, slopes)


def attend(
    q: np.ndarray, k: np.ndarray, v: np.ndarray, mask: np.ndarray | None, **options: Any
) -> tuple[np.ndarray, np.ndarray]:
    """One sequence."""
    y, lse = np.zeros((*q.shape[:-1], v.shape[-1])), np.zeros(q.shape[:2])
    for own, head, kv_head, scores, _ in all_scores(q, k, mask, **options):
        row_max = scores.max(axis=-1, keepdims=True, initial=-np.inf)
        weights = np.exp(scores - np.where(row_max == -np.inf, 0, row_max))
        sums = weights.sum(axis=-1, keepdims=True)
        y[own, head] = np.where(sums == 0, 0, weights @ v[:, kv_head] / sums)
        lse[own, head] = (row_max + np.log(sums))[:, 0]
    return y, lse


def _finished(
    y: np.ndarray, lse: np.ndarray, return_lse: bool, sinks: np.ndarray | None = None, **_: Any
) -> Results:
    if sinks is not None:
        whole = np.logaddexp(lse, exact(sinks))
        y, lse = y * np.exp(lse - np.where(whole == -np.inf, 0, whole))[..., None], whole
    return (y, lse) if return_lse else y


def attention(
    q: np.ndarray,
    k: np.ndarray,
    v: np.ndarray,
    mask: np.ndarray | None,
    q_scale: np.ndarray | None,
    k_scale: np.ndarray | None,
    v_scale: np.ndarray | None,
    **options: Any,
) -> Results:
    q, k, v = _scaled(q, q_scale), _scaled(k, k_scale), _scaled(v, v_scale)
    batch, queries, heads, _ = q.shape
    y, lse = np.zeros((*q.shape[:-1], v.shape[-1])), np.zeros(q.shape[:3])
    masks = None if mask is None else np.broadcast_to(mask, (batch, heads, queries, k.shape[1]))
    for i in range(batch):
        own = None if masks is None else masks[i]
        y[i], lse[i] = attend(q[i], k[i], v[i], own, batch=i, **options)
    return _finished(y, lse, **options)


def sequences(query_start: np.ndarray, queries: int) -> Iterator[tuple[int, slice]]:
    starts = query_start.clip(0, queries).tolist()
    return ((i, slice(*starts[i : i + 2])) for i in range(len(starts) - 1))


def varlen_attention(
    q: np.ndarray,
    k: np.ndarray,
    v: np.ndarray,
    query_start: np.ndarray,
    key_start: np.ndarray,
    q_scale: np.ndarray | None,
    k_scale: np.ndarray | None,
    v_scale: np.ndarray | None,
    **options: Any,
) -> Results:
    q, k, v = _scaled(q, q_scale), _scaled(k, k_scale), _scaled(v, v_scale)
    y, lse = np.zeros((*q.shape[:-1], v.shape[-1])), np.full(q.shape[:2], -np.inf)
    for i, own in sequences(query_start, len(q)):
        first, end = key_start[i : i + 2]
        if 0 <= first <= end <= len(k):
            y[own], lse[own] = attend(q[own], k[first:end], v[first:end], None, batch=i, **options)
        else:
            y[own] = lse[own] = np.nan
    return _finished(y, lse, **options)


def paged_attention(
    q: np.ndarray,
    k_cache: np.ndarray,
    v_cache: np.ndarray,
    block_table: np.ndarray,
    seq_lens: np.ndarray,
    query_start: np.ndarray | None,
    k_scale: np.ndarray | None,
    v_scale: np.ndarray | None,
    **options: Any,
) -> Results:
    pages, page_size = k_cache.shape[:2]
    y, lse = np.zeros((*q.shape[:-1], v_cache.shape[-1])), np.full(q.shape[:2], -np.inf)
    for i, own in sequences(np.arange(len(q) + 1) if query_start is None else query_start, len(q)):
        length = int(seq_lens[i])
        if not 0 <= length <= block_table.shape[1] * page_size:
            y[own] = lse[own] = np.nan
            continue
        first = max(length - len(q[own]) + 1 - options["window"], 0) if options["window"] else 0
        entries, offsets = np.divmod(np.arange(first, length), page_size)
        named = block_table[i, entries]
        valid = (named >= 0) & (named < pages)
        k, v = (
            np.full((len(named), *k_cache.shape[2:]), np.nan),
            np.zeros((len(named), *v_cache.shape[2:])),
        )
        k[valid] = _scaled(k_cache[named[valid], offsets[valid]], k_scale)
        v[valid] = _scaled(v_cache[named[valid], offsets[valid]], v_scale)
        y[own], lse[own] = attend(exact(q[own]), k, v, None, batch=i, first_key=first, **options)
    return _finished(y, lse, **options)
