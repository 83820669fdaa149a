"""Epilogues beside the bare product, and score functions beside FlexAttention."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import cuda_kernels as ck

from ..timing import REST, Recording, race, random

SIDE = 4096
HEADS, DIM, TOKENS = 16, 128, 16384  # in a batch
LENGTHS = (4096, 16384)


def _squared_gate(x: Any, w: Any) -> Any:
    gate, up = np.split(x @ w.T, 2, axis=-1)
    return np.maximum(gate, 0) ** 2 * up


def _saved(x: Any, w: Any, c: Any) -> Any:
    z = x @ w.T + c
    return ck.gelu(z, approximate=True), z


# `r` has one column, `c` one row, and `a` the result's shape.
EPILOGUES: dict[str, Callable[..., Any]] = {
    "RBF kernel": lambda x, w, r, c: np.exp(-0.01 * np.maximum(r + c - 2 * x @ w.T, 0)),
    "cosine distance": lambda x, w, r, c: 1 - np.clip(x @ w.T * (1 / r) * (1 / c), -1, 1),
    "soft-capped logits": lambda x, w: 30 * np.tanh(x @ w.T / 30),
    "bias, squared ReLU, residual": lambda x, w, c, a: a + np.maximum(x @ w.T + c, 0) ** 2,
    "gated squared ReLU": _squared_gate,
    "GELU and its input, two results": _saved,
}


def measure_epilogue(name: str) -> dict[str, Any]:
    plain, shapes = EPILOGUES[name], {"r": (SIDE, 1), "c": (SIDE,)}
    names = plain.__code__.co_varnames[: plain.__code__.co_argcount]
    sets = [[random(*shapes.get(each, (SIDE, SIDE))) for each in names] for _ in range(4)]
    contenders = {
        "bare": [partial(ck.linear, *each[:2]) for each in sets],
        "ours": [partial(function, *each) for function in [ck.fuse(plain)] for each in sets],
    }
    with ck.force(overlap=0):
        recordings = {key: Recording(each) for key, each in contenders.items()}
    times = {key: round(each, 2) for key, each in race(recordings, 9, REST).items()}
    print(f"{name}: {times['ours'] / times['bare']:.3f}", times, flush=True)
    return {"name": name, "times": times}


def _alibi(xp: Any, score: Any, b: Any, h: Any, q: Any, k: Any, slopes: Any) -> Any:
    return score + slopes[h] * (k - q)


def _clipped(xp: Any, score: Any, b: Any, h: Any, q: Any, k: Any, table: Any) -> Any:
    return score + table[h, xp.clip(k - q, -64, 63) + 64]


def _t5(xp: Any, score: Any, b: Any, h: Any, q: Any, k: Any, table: Any) -> Any:
    size = abs(k - q)
    steps = xp.log(xp.clip(size, 1, None) / 8) * (8 / math.log(16)) + 1e-4
    far = xp.clip(8 + (steps.astype("int32") if xp is np else steps.int()), None, 15)
    return score + table[h, xp.where(k - q > 0, 16, 0) + xp.where(size < 8, size, far)]


def _documents(b: Any, h: Any, q: Any, k: Any, ids: Any) -> Any:
    return (ids[b, q] == ids[b, k]) & (k <= q)


def _document_ids(length: int) -> Any:
    """About eight in each sequence, cut at random."""
    cuts = np.random.default_rng(length).random((TOKENS // length, length)) < 7 / length
    return torch.tensor(cuts.cumsum(-1), dtype=torch.int32, device="cuda")


@dataclass(frozen=True)
class Variant:
    array: Callable[[int], Any]  # that its function takes, for a length
    score_mod: Callable[..., Any] | None = None
    mask_mod: Callable[..., Any] | None = None
    causal: bool = False


def _table(length: int) -> Any:
    return random(HEADS, 128, dtype=torch.float32)


VARIANTS = {
    "ALiBi, causal": Variant(
        lambda length: torch.exp2(-torch.arange(1, HEADS + 1, device="cuda") / 2),
        _alibi,
        causal=True,
    ),
    "relative bias, clipped": Variant(_table, _clipped),
    "relative bias, T5's buckets": Variant(_table, _t5),
    "documents, causal": Variant(_document_ids, mask_mod=_documents),
}


def flex(variant: Variant, length: int, array: Any) -> Callable[..., Any]:
    """Compiled, with its block mask made beforehand."""
    options: dict[str, Any] = {}
    if score_mod := variant.score_mod:
        options["score_mod"] = lambda s, b, h, q, k: score_mod(torch, s, b, h, q, k, array)
    if mask_mod := variant.mask_mod:
        sizes = len(array), None, length, length
        options["block_mask"] = create_block_mask(
            lambda b, h, q, k: mask_mod(b, h, q, k, array), *sizes
        )
    elif variant.causal:
        options["block_mask"] = create_block_mask(
            lambda b, h, q, k: k <= q, None, None, length, length
        )
    torch.compiler.reset()
    return partial(torch.compile(flex_attention, dynamic=False), **options)


def measure_attention(name: str, length: int, with_peer: bool = True) -> dict[str, Any]:
    variant, batch = VARIANTS[name], TOKENS // length
    array, sets = (
        variant.array(length),
        [[random(batch, HEADS, length, DIM) for _ in "qkv"] for _ in range(4)],
    )
    ours = partial(
        ck.attention,
        causal=variant.causal,
        score_mod=variant.score_mod and partial(variant.score_mod, np),
        mask_mod=variant.mask_mod,
        mod_args=(array,),
    )
    launches = [partial(ours, *(each.transpose(1, 2) for each in arrays)) for arrays in sets]
    with ck.force(overlap=0):
        recordings = {"ours": Recording(launches)}
    if with_peer:
        theirs = flex(variant, length, array)
        wanted = theirs(*sets[0]).transpose(1, 2).float()
        if not (error := float((launches[0]() - wanted).norm() / wanted.norm())) < 0.01:
            raise ArithmeticError(f"{name}: the two differ by {error:.1e}")
        recordings["FlexAttention"] = Recording([partial(theirs, *each) for each in sets])
    times = {key: round(each, 1) for key, each in race(recordings, 5, REST).items()}
    print(name, length, times, flush=True)
    return {"name": f"{name}, {batch}x{length}", "times": times}
