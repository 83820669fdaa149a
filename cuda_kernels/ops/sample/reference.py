from typing import Any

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


def penalized(
    logits: np.ndarray, history: Any, prompt: Any, repetition: Any, presence: Any, frequency: Any
) -> np.ndarray:
    """One row, in float32."""
    counts, in_prompt = (
        np.bincount(each[(each >= 0) & (each < len(logits))], minlength=len(logits))
        for each in (history, prompt)
    )
    repetition, presence, frequency = map(np.float32, (repetition, presence, frequency))
    x = logits.astype(np.float32)
    x = np.where(counts + in_prompt > 0, np.where(x < 0, x * repetition, x / repetition), x)
    x = np.where(counts > 0, x - frequency * counts.astype(np.float32) - presence, x)
    return exact(x if repetition > 0 else x * np.nan)


def sample(
    logits: np.ndarray,
    temperature: np.ndarray,
    top_k: np.ndarray | None,
    top_p: np.ndarray | None,
    min_p: np.ndarray | None,
    rng: np.ndarray,
    return_logprobs: bool = False,
    **others: Any,
) -> np.ndarray | tuple[np.ndarray, np.ndarray]:
    usual = {
        "repetition_penalty": 1,
        "presence_penalty": 0,
        "frequency_penalty": 0,
        "seed": -1,
        "step": 0,
    }
    given = [(temperature, 1), (top_k, 0), (top_p, 1), (min_p, 0)]
    given += [(others.get(name), off) for name, off in usual.items()]
    settings = [np.asarray(off if each is None else each) for each, off in given]
    lists = [
        np.zeros(0, int) if (own := others.get(name)) is None else own
        for name in ("history", "prompt")
    ]
    leading = np.broadcast_shapes(
        *(each.shape[:-1] for each in (logits, *lists)), *(each.shape for each in settings)
    )
    logits, *lists = (
        np.broadcast_to(each, (*leading, each.shape[-1])) for each in (logits, *lists)
    )
    ids, logprobs = np.full(leading, -1, np.int32), np.full(leading, np.nan)
    for number, at in enumerate(np.ndindex(leading)):
        *numbers, seed, step = (np.broadcast_to(each, leading)[at] for each in settings)
        own = [*map(float, numbers)]
        row = penalized(logits[at], *(each[at] for each in lists), *own[4:])
        if own[0] >= 0 and np.isfinite(row).any() and not np.isnan(row).any():
            sums = np.cumsum(probabilities(row, *own[:4]))
            drawn = (
                uniform(int(seed), int(step) % 2**64, 0)
                if seed >= 0
                else uniform(int(rng[0]), int(rng[1]), number)
            )
            ids[at] = np.searchsorted(sums, drawn * sums[-1], "right")
            below = np.where(row == row.max(), 0, row - row.max())
            logprobs[at] = below[ids[at]] - np.log(np.exp(below).sum())
    rng[1] += np.uint64(ids.size > 0)
    return (ids, logprobs) if return_logprobs else ids
