"""Sinks, values narrower than the keys, and heads above 256."""

import numpy as np
import pytest
from support import guarded
from support.attention import E4, assert_attends, cache, dense, offsets
from support.numerics import normal

import cuda_kernels as ck

pytestmark = pytest.mark.gpu
LENGTHS = [0, 1, 63, 64, 65, 2500, 0, 257]
QUERIES = [0, 1, 63, 2, 65, 140, 0, 3]


def check(op, *args, regime, tuning=(), **options):
    with ck.force(regime, **dict(tuning)):
        got = guarded.run(op, *args, return_lse=True, regime=regime, **options)
    assert_attends(op, got, *args, **options)


def sinks(heads):
    return np.float32([-np.inf, 40, *normal(heads - 2, scale=3)])


@pytest.mark.parametrize("regime", ["hopper", "mma", "general"])
@pytest.mark.parametrize("splits", [1, 3])
def test_a_sink_counts_once(regime, splits):
    """The first queries see no key."""
    arrays, tuning = dense(2, 600, 590, 8, 2, 64), {"splits": splits}
    check(ck.attention, *arrays, sinks=sinks(8), causal=True, regime=regime, tuning=tuning)


@pytest.mark.parametrize("regime", ["decode", "mixed", "hopper", "mma"])
@pytest.mark.parametrize(("dim", "v_dim"), [(64, 64), (192, 128)])
def test_paged_with_sinks_and_narrow_values(regime, dim, v_dim):
    k, v, *rest = cache(LENGTHS, 16, 2, dim)
    q, options = normal((sum(QUERIES), 8, dim), "bfloat16"), {"query_start": offsets(QUERIES)}
    check(ck.paged_attention, q, k, v[..., :v_dim], *rest, sinks=sinks(8), regime=regime, **options)


@pytest.mark.parametrize(
    ("regime", "dtype", "dim", "v_dim"),
    [
        *(("hopper", "bfloat16", *dims) for dims in [(192, 128), (96, 64), (256, 8), (128, 72)]),
        ("hopper", E4, 192, 128),
        *((regime, "float16", 512, 512) for regime in ("wide", "mma", "general")),
        *(("wide", "bfloat16", *dims) for dims in [(576, 512), (320, 256), (264, 264)]),
        ("mma", "bfloat16", 576, 576),
    ],
)
def test_dense_and_packed(regime, dtype, dim, v_dim):
    q, k, v = dense(2, 150, 333, 4, 2, dim, dtype, spread=3)
    v = v[..., :v_dim].copy()
    check(ck.attention, q, k, v, causal=True, regime=regime)
    starts = offsets([70, 0, 80]), offsets([200, 3, 130])
    check(ck.varlen_attention, q[0], k[0], v[0], *starts, regime=regime, window=100)


def over_latents(heads, page_size, lengths, queries=None):
    """The values are a view of the keys on the device too."""
    latents, _, *rest = cache(lengths, page_size, 1, 576)
    q = normal((sum(queries or [len(lengths)]), heads, 576), "bfloat16", 9, 2)
    starts = {"query_start": offsets(queries)} if queries else {}
    own, placed = ck.to_device(latents), {name: ck.to_device(e) for name, e in starts.items()}
    got = ck.paged_attention(
        ck.to_device(q), own, own[..., :512], *map(ck.to_device, rest), **placed
    )
    assert_attends(ck.paged_attention, got.numpy(), q, latents, latents[..., :512], *rest, **starts)


@pytest.mark.parametrize("heads", [16, 128])
@pytest.mark.parametrize("page_size", [1, 16, 64, 100])
def test_latent_decoding(heads, page_size):
    over_latents(heads, page_size, LENGTHS)
    over_latents(heads, page_size, [700] * 150 if page_size == 64 else [9000])


@pytest.mark.sanitized
@pytest.mark.parametrize("like", [None, "sm_80", "sm_75"])
def test_several_queries_over_latents(like):
    with ck.force(like=like):
        over_latents(16, 16, [3, 0, 300], [2, 0, 5])
