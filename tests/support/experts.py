"""Arguments for `moe`."""

import numpy as np

from .numerics import normal

POSITIONAL = ("x", "gate_up", "down", "weights", "ids")


def clamped_swiglu(h):
    """The activation of gpt-oss, with a limit that random data reaches."""
    gate, up = np.minimum(h[..., ::2], 1.5), np.clip(h[..., 1::2], -1.5, 1.5)
    return (up + 1) * gate / (1 + np.exp(-1.702 * gate))


def arguments(leading, hidden, inner, experts, k, dtype="bfloat16", biased=False):
    """Some ids are -1, and the last of several experts is never chosen."""
    ids = np.random.default_rng(0).integers(-1, max(experts - 1, 1), (*leading, k), np.int32)
    given = {"x": normal((*leading, hidden), dtype), "weights": normal(ids.shape), "ids": ids}
    for seed, (name, n, depth) in enumerate(
        [("gate_up", 2 * inner, hidden), ("down", hidden, inner)]
    ):
        given[name] = normal((experts, n, depth), dtype, 1 + seed, depth**-0.5)
        if biased:
            given[f"{name}_bias"] = normal((experts, n), dtype, 3 + seed, 0.5)
    return given
