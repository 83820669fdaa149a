"""Attention's backward kernels, in every regime, against their reference."""

from functools import partial

import numpy as np
import pytest
from support import mods
from support.attention import dense, offsets
from support.guarded import check, run
from support.numerics import assert_within_bound, normal

import cuda_kernels as ck

pytestmark = pytest.mark.gpu
REGIMES = ("hopper", "mma", "general")


def forced(regime, **tuning):
    if regime == "hopper" and ck.runtime.devices.get(0).card.capability != 90:
        pytest.skip("needs sm_90")
    return ck.force(regime, **tuning)


def with_results(op, *args, **options):
    with ck.force():  # on the host
        y, lse = op(*args, **options, return_lse=True)
    return *args, y, lse, normal(y.shape, y.dtype.name, 7), normal(lse.shape, seed=8)


def check_dense(sizes, dtype="bfloat16", spread=1.0, **options):
    forward = {name: each for name, each in options.items() if name != "mask_gradient"}
    args = with_results(ck.attention, *dense(*sizes, dtype, spread), **forward)
    return check(ck.attention_backward, *args, **options)


OPTIONS = {
    "plain": {},
    "causal": {"causal": True},
    "window": {"window": 150, "scale": -0.2},
    "radius": {"radius": 70},
    "capped": {"softcap": 3.0, "causal": True},
}


@pytest.mark.parametrize("regime", REGIMES)
@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("dim", [64, 128])
def test_bands(regime, options, dim):
    with forced(regime):
        for queries, keys in ((520, 520), (130, 391), (391, 130), (1, 1)):
            check_dense((2, queries, keys, 4, 2, dim), **OPTIONS[options])


@pytest.mark.parametrize(
    "tuning", [{"keys": 64}, {"turns": 1}, {"groups": 3}, {"stages": 2}], ids=str
)
def test_hoppers_other_tiles(tuning):
    with forced("hopper", **tuning):
        check_dense((3, 700, 650, 16, 8, 64), causal=True)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("dim", [8, 33, 80, 192, 256])
def test_heads(dtype, dim):
    check_dense((1, 150, 200, 3, 1, dim), dtype, causal=True)
    if dtype == "float32":
        check_dense((1, 150, 200, 3, 1, dim), dtype, fast=True)


@pytest.mark.parametrize("like", ["sm_75", "sm_86"])
def test_older_gpus(like):
    with ck.force(like=like):
        for dim in (32, 256):
            check_dense((2, 100, 140, 2, 1, dim), spread=4.0, window=60)


@pytest.mark.parametrize("regime", REGIMES)
@pytest.mark.parametrize("kind", ["keys", "bools", "bias"])
def test_masks(regime, kind):
    bias = normal((4, 200, 261), "bfloat16", 5)
    bias[:, 7], bias[..., 100:140] = -np.inf, -np.inf
    mask = {"keys": normal((2, 1, 1, 261)) > -1, "bools": bias > 0, "bias": bias}[kind]
    with forced(regime):
        check_dense((2, 200, 261, 4, 2, 64), mask=mask, causal=True, mask_gradient=kind == "bias")


@pytest.mark.sanitized
@pytest.mark.parametrize("regime", REGIMES)
def test_packed_sequences_do_not_see_their_neighbours(regime):
    q, k, v = (each[0] for each in dense(1, 560, 700, 4, 2, 128))
    starts = offsets([5, 260, 0, 1, 130, 140])[1:], offsets([9, 300, 20, 129, 0, 200])[1:]
    args = with_results(ck.varlen_attention, q, k, v, *starts, causal=True)
    for array, own in zip((q, args[-2], k, v), np.repeat(starts, 2, 0), strict=True):
        array[: own[0]] = array[own[-1] :] = np.nan
    with forced(regime):
        dq, dk, _ = check(ck.varlen_attention_backward, *args, causal=True)
    assert not dq[:5].any() and not dk[658:].any()


def test_keys_out_of_range_give_nan():
    q, k, v = (each[0] for each in dense(1, 200, 200, 2, 2, 64))
    args = with_results(ck.varlen_attention, q, k, v, offsets([90, 110]), offsets([90, 111]))
    dq, dk, _ = check(ck.varlen_attention_backward, *args)
    assert np.isnan(dq[90:]).all() and np.isnan(dk[90:]).all()


@pytest.mark.parametrize("regime", ["hopper", "mma"])
@pytest.mark.parametrize("name", mods.MODS)
def test_score_and_mask_functions(regime, name):
    """They only add to the scores, so a dense mask is the reference."""
    given, arrays = mods.keywords(name, 2, 4, 700), dense(2, 450, 700, 4, 2, 64)
    mask = np.concatenate([mods.as_mask(given, i, 4, 450, 700) for i in range(2)]).astype("float32")
    args = with_results(ck.attention, *arrays, mask=mask)

    def backward(*all_args, **options):
        more = {"mod_args": all_args[len(args) :]}
        return ck.attention_backward(*all_args[: len(args)], **given | more, **options)

    with forced(regime):
        got = run(backward, *args, *given["mod_args"])
    assert_within_bound(ck.attention_backward, got, *args, mask=mask)


@pytest.mark.parametrize("regime", ["hopper", "mma"])
def test_packed_sequences_under_a_mask_function(regime):
    q, k, v = (each[0] for each in dense(1, 900, 900, 2, 1, 64))
    starts = offsets([500, 0, 130, 270])
    args = with_results(ck.varlen_attention, q, k, v, starts, starts, window=100)
    within = partial(
        ck.varlen_attention_backward, mask_mod=lambda b, h, q, k: (k <= q) & (q - k < 100)
    )
    with forced(regime):
        got = run(within, *args)
    assert_within_bound(ck.varlen_attention_backward, got, *args, window=100)


@pytest.mark.parametrize("regime", ["hopper", "mma"])
def test_the_same_bits_each_time(regime):
    """There are several tiles for each SM, and blocks draw them in any order."""
    q, k, v = map(ck.to_device, dense(4, 2000, 2000, 8, 2, 128))
    y, lse = ck.attention(q, k, v, causal=True, return_lse=True)
    with forced(regime):
        runs = [ck.attention_backward(q, k, v, y, lse, q, causal=True) for _ in range(4)]
    first, *others = ([each.numpy().tobytes() for each in run] for run in runs)
    assert all(each == first for each in others)
    last = [each.numpy()[-1:, :, -each.shape[2] // 2 :] for each in (q, k, v, y, lse, q, *runs[0])]
    assert_within_bound(ck.attention_backward, tuple(last[6:]), *last[:6], causal=True)
