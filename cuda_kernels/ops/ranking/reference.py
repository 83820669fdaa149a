import numpy as np

from ...core.dtypes import exact

LEAST_SUM = 1e-20  # kLeastSum in route.cu


def _ranked(x: np.ndarray, k: int, kept: np.ndarray | bool = True) -> np.ndarray:
    """Those that are not `kept` come last, and else NaN first."""
    keys = np.broadcast_arrays(np.where(np.isnan(x), 0, -x), ~np.isnan(x), np.logical_not(kept))
    return np.asarray(np.lexsort(keys)[..., :k].astype(np.int32))


def top_k(x: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    indices = _ranked(exact(x), k)
    return exact(np.take_along_axis(x, indices, -1)), indices


def _scattered(like: np.ndarray, indices: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Add each of `values` at its index, unless that is out of range."""
    indices, values = np.broadcast_arrays(indices, values)
    leading = np.broadcast_shapes(like.shape[:-1], indices.shape[:-1])
    indices, values = (np.broadcast_to(e, (*leading, e.shape[-1])) for e in (indices, values))
    sums, valid = np.zeros((*leading, like.shape[-1])), (indices >= 0) & (indices < like.shape[-1])
    np.add.at(sums, (*valid.nonzero()[:-1], indices[valid]), values[valid])
    return sums


def top_k_backward(x: np.ndarray, indices: np.ndarray, dvalues: np.ndarray) -> np.ndarray:
    return _scattered(x, indices, exact(dvalues))


def _scores(logits: np.ndarray, score: str) -> np.ndarray:
    if score == "sigmoid":
        return exact(1 / (1 + np.exp(-logits)))
    weights = np.exp(logits - logits.max(-1, keepdims=True))
    return exact(weights / weights.sum(-1, keepdims=True))


def route(
    logits: np.ndarray,
    k: int,
    score: str,
    normalize: bool,
    bias: np.ndarray | None,
    groups: int | None,
    top_groups: int | None,
    scale: float,
) -> tuple[np.ndarray, np.ndarray]:
    scores, kept = _scores(exact(logits), score), np.array(True)
    merits = scores + exact(bias) if bias is not None else scores if groups else exact(logits)
    if groups and top_groups:
        size = logits.shape[-1] // groups
        best_two = np.sort(merits.reshape(*merits.shape[:-1], groups, size))[..., -2:].sum(-1)
        kept = (
            (_ranked(best_two, top_groups)[..., None] == np.arange(groups)).any(-2).repeat(size, -1)
        )
    ids = _ranked(merits, k, kept)
    weights = np.take_along_axis(scores, ids, -1)
    return scale * weights / (weights.sum(-1, keepdims=True) + LEAST_SUM if normalize else 1), ids


def route_backward(
    logits: np.ndarray,
    ids: np.ndarray,
    dweights: np.ndarray,
    score: str,
    normalize: bool,
    scale: float,
) -> np.ndarray:
    leading = np.broadcast_shapes(logits.shape[:-1], ids.shape[:-1])
    scores = np.broadcast_to(_scores(exact(logits), score), (*leading, logits.shape[-1]))
    ids, valid = (
        np.broadcast_to(ids, (*leading, ids.shape[-1])),
        (ids >= 0) & (ids < logits.shape[-1]),
    )
    chosen, slopes = np.take_along_axis(scores, ids * valid, -1), scale * exact(dweights)
    if normalize:
        total = chosen.sum(-1, keepdims=True) + LEAST_SUM
        slopes = (slopes - (slopes * chosen).sum(-1, keepdims=True) / total) / total
    own = _scattered(scores, ids, slopes * chosen)
    gradient = (
        own * (1 - scores) if score == "sigmoid" else own - scores * own.sum(-1, keepdims=True)
    )
    return np.where(valid.all(-1, keepdims=True), gradient, np.nan)
