"""Decoding over a latent cache, and the recurrences."""

from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch.nn.functional import logsigmoid, normalize

import cuda_kernels as ck

from ..timing import random
from .work import Work, assert_close, beside_a_copy, rotated

PAGE = 64


def latent(heads: int, batch: int, keys: int) -> Work:
    def make() -> tuple[Any, ...]:
        cache = random(batch * keys // PAGE, PAGE, 1, 576)
        table = torch.randperm(len(cache), device="cuda").int().view(batch, -1)
        lengths = torch.full_like(table[:, 0], keys)
        return random(batch, heads, 576), cache, cache[..., :512], table, lengths

    launches = rotated(ck.paged_attention, make, size := batch * keys * 576 * 2)
    if heads < 64:
        return beside_a_copy(launches, size)
    return Work(launches, {}, 2 * batch * heads * keys * (576 + 512))


def _delta(batch: int, tokens: int, heads: int, dim: int) -> tuple[Any, ...]:
    q, k, v = (random(batch, tokens, heads, dim) for _ in range(3))
    gates = random(2, batch, tokens, heads)
    return q, normalize(k, dim=-1), v, logsigmoid(gates[0].float() + 3), gates[1].sigmoid()


def prompt(batch: int, tokens: int, heads: int, dim: int) -> Work:
    fla = import_module("fla.ops.gated_delta_rule").chunk_gated_delta_rule
    sets = [_delta(batch, tokens, heads, dim) for _ in range(2)]
    ours = [partial(ck.linear_attention, *each) for each in sets]
    theirs = [partial(fla, *each, output_final_state=True) for each in sets]
    assert_close(ours[0]()[0], theirs[0]()[0])
    return Work(ours, {"fla": theirs})


def step(batch: int, heads: int, dim: int) -> Work:
    def advance(state: Any, *token: Any) -> Any:
        return ck.linear_attention(*token, state=state, out=(None, state))

    def make() -> tuple[Any, ...]:
        return random(batch, heads, dim, dim).float(), *_delta(batch, 1, heads, dim)

    size = 4 * batch * heads * dim * dim
    return beside_a_copy(rotated(advance, make, size), 2 * size)


def convolution(batch: int, tokens: int, channels: int) -> Work:
    op, size = partial(ck.causal_conv1d, activation="silu"), 4 * batch * tokens * channels
    launches = rotated(op, lambda: (random(batch, tokens, channels), random(channels, 4)), size)
    return beside_a_copy(launches, size)


LATENT = [(heads, *sizes) for heads in (16, 128) for sizes in [(128, 4096), (20, 16000)]]
LATENT += [(16, 200, 1600), (128, 60, 6400)]
PROMPTS = [(4, 4096, 32, 128), (1, 8192, 32, 128), (24, 700, 32, 128), (3, 3000, 32, 128)]
STEPS = [(64, 32, 128), (200, 16, 128)]
CONVOLUTIONS = [(4, 2048, 8192)]
