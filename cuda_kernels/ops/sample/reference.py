import numpy as np

from ...core.dtypes import exact

_LOW = 0xFFFFFFFF


def philox(counter: tuple[int, int, int, int], key: tuple[int, int]) -> tuple[int, int, int, int]:
    """Philox4x32-10, of Salmon, Moraes, Dror and Shaw (2011)."""
    (a, b, c, d), (low, high) = counter, key
    for _ in range(10):
        first, second = 0xD2511F53 * a, 0xCD9E8D57 * c
        a, b, c, d = second >> 32 ^ b ^ low, second & _LOW, first >> 32 ^ d ^ high, first & _LOW
        low, high = (low + 0x9E3779B9) & _LOW, (high + 0xBB67AE85) & _LOW
    return a, b, c, d


def uniform(seed: int, call: int, row: int) -> float:
    words = philox((call & _LOW, call >> 32, row & _LOW, row >> 32), (seed & _LOW, seed >> 32))
    return ((words[1] << 32 | words[0]) >> 11) / 2**53


def probabilities(
    logits: np.ndarray, temperature: float, top_k: float, top_p: float, min_p: float
) -> np.ndarray:
    """Of one row that has a finite logit and no NaN."""
    if temperature == 0:
        return exact(np.arange(len(logits)) == logits.argmax())
    row_max = logits.max()
    weights = np.where(logits == row_max, 1.0, np.exp((logits - row_max) / temperature))
    weights[logits == -np.inf] = 0
    order = np.argsort(-logits, kind="stable")
    if 0 < top_k < len(logits):
        weights[logits < logits[order[int(top_k) - 1]]] = 0
    if top_p < 1:
        sums = np.cumsum(weights[order])
        weights[logits < logits[order[np.searchsorted(sums, top_p * sums[-1])]]] = 0
    weights[weights < min(min_p, 1)] = 0
    return exact(weights / weights.sum())


def sample(
    logits: np.ndarray,
    temperature: np.ndarray,
    top_k: np.ndarray | None,
    top_p: np.ndarray | None,
    min_p: np.ndarray | None,
    rng: np.ndarray,
) -> np.ndarray:
    given = ((temperature, 1), (top_k, 0), (top_p, 1), (min_p, 0))
    settings = [exact(np.asarray(off if each is None else each)) for each, off in given]
    leading = np.broadcast_shapes(logits.shape[:-1], *(each.shape for each in settings))
    logits = np.broadcast_to(logits, (*leading, logits.shape[-1]))
    ids = np.full(leading, -1, np.int32)
    for number, at in enumerate(np.ndindex(leading)):
        row, own = (
            exact(logits[at]),
            [float(np.broadcast_to(each, leading)[at]) for each in settings],
        )
        if own[0] >= 0 and np.isfinite(row).any() and not np.isnan(row).any():
            sums = np.cumsum(probabilities(row, *own))
            drawn = uniform(int(rng[0]), int(rng[1]), number) * sums[-1]
            ids[at] = np.searchsorted(sums, drawn, "right")
    rng[1] += np.uint64(ids.size > 0)
    return ids
