"""Grouped GEMMs, a step of `moe`, and `top_k`."""

from functools import partial

import torch

import cuda_kernels as ck

from ..timing import random
from .weights import weight
from .work import Work, assert_close, beside_a_copy, rotated


def grouped(spread: str, experts: int, m: int, n: int, k: int) -> Work:
    """Skewed groups follow Zipf's law. All have multiples of 8 rows, which torch needs."""
    rng = torch.Generator().manual_seed(0)
    shares = (1.0 + torch.randperm(experts, generator=rng)) ** (-1.0 if spread == "skewed" else 0)
    counts = 8 * torch.multinomial(shares, m // 8, True, generator=rng).bincount(minlength=experts)
    offsets = torch.nn.functional.pad(counts.cumsum(0), (1, 0)).int().cuda()
    sets, ends = (
        [(random(m, k), weight("bf16", experts, n, k)) for _ in range(2)],
        offsets[1:].clone(),
    )
    ours = [partial(ck.grouped_linear, x, w, offsets) for x, w in sets]
    theirs = [partial(torch._grouped_mm, x, w.mT, ends) for x, w in sets]
    assert_close(ours[0](), theirs[0]())
    return Work(ours, {"torch": theirs})


def moe(form: str, tokens: int, experts: int, k: int, hidden: int, inner: int) -> Work:
    """Each launch has a routing of its own, so that few weights are in the L2 cache."""
    stacks = weight(form, experts, 2 * inner, hidden), weight(form, experts, hidden, inner)
    routings = [ck.route(random(tokens, experts).float(), k) for _ in range(16)]
    chosen = sum(len(ids.unique()) for _, ids in routings) / len(routings)
    launches = [partial(ck.moe, random(tokens, hidden), *stacks, *each) for each in routings]
    return beside_a_copy(launches, chosen / experts * sum(each.nbytes for each in stacks))


def top_k(rows: int, n: int, k: int) -> Work:
    size = 4 * rows * n
    return beside_a_copy(rotated(ck.top_k, lambda: (random(rows, n).float(), k), size), size)


GROUPED = [
    (spread, *sizes)
    for sizes in [
        (8, 8192, 4096, 4096),
        (64, 12288, 2816, 2048),
        (256, 20480, 1024, 2048),
        (40, 14400, 3072, 1536),
    ]
    for spread in ("even", "skewed")
]
MOE = [
    *((form, tokens, 128, 8, 2048, 768) for form in ("bf16", "int4") for tokens in (1, 8, 64)),
    *(("bf16", 4, 8, 2, 4096, 14336), ("mxfp4", 16, 32, 4, 2880, 2880)),
    *(("bf16", 3, 64, 6, 2048, 1408), ("int4", 2, 160, 8, 5120, 1536)),
]
TOP_K = [(256, 1 << 20, 100), (64, 128256, 50), (65536, 256, 8)]
