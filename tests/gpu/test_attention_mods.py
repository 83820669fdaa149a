"""Score and mask functions in every regime, against the same as dense masks in float64."""

import numpy as np
import pytest
from support import mods
from support.attention import E4, assert_attends, cache, dense, offsets
from support.guarded import run
from support.numerics import normal

import cuda_kernels as ck

pytestmark = pytest.mark.gpu
every_mod = pytest.mark.parametrize("name", mods.MODS)
some_mods = pytest.mark.parametrize("name", ["t5", "documents", "by head", "both"])


@every_mod
@pytest.mark.parametrize(
    ("regime", "dim"), [("hopper", 128), ("hopper", 64), ("mma", 64), ("general", 32)]
)
def test_dense(name, regime, dim):
    with ck.force(regime):
        mods.check_dense(run, name, *dense(2, 450, 700, 4, 2, dim))
        mods.check_dense(run, name, *dense(2, 333, 333, 4, 2, dim), window=200, softcap=4.0)


@pytest.mark.sanitized
@pytest.mark.parametrize("regime", ["hopper", "mma"])
def test_a_small_call(regime):
    with ck.force(regime):
        mods.check_dense(run, "both", *dense(1, 300, 400, 2, 2, 64), causal=True)


@some_mods
@pytest.mark.parametrize(
    ("regime", "dim", "dtype"),
    [("hopper", 96, "float16"), ("mma", 64, "float16"), ("hopper", 128, E4)],
)
def test_split_keys(name, regime, dim, dtype):
    with ck.force(regime, splits=3):
        mods.check_dense(run, name, *dense(1, 200, 1500, 3, 3, dim, dtype), causal=True)


def test_more_tiles_than_blocks():
    mods.check_dense(run, "documents", *dense(2, 1400, 1400, 12, 12, 128))


@every_mod
@pytest.mark.parametrize("regime", ["hopper", "mma"])
def test_packed_sequences(name, regime):
    q, k, v = (each[0] for each in dense(1, 601, 1250, 6, 2, 128))
    with ck.force(regime):
        mods.check_varlen(
            run, name, q, k, v, offsets([300, 1, 0, 300]), offsets([300, 250, 5, 695])
        )


@some_mods
@pytest.mark.parametrize(
    ("regime", "page_size"),
    [("hopper", 16), ("hopper", 5), ("mixed", 16), ("mma", 16), ("decode", 16)],
)
def test_paged_prefill(name, regime, page_size):
    q, pages = normal((340, 8, 128), "bfloat16"), cache([1300, 200, 77, 900], page_size, 2, 128)
    with ck.force(regime):
        for options in ({}, {"window": 301}):
            mods.check_paged(run, name, q, *pages, offsets([137, 200, 1, 2]), **options)


@every_mod
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_paged_decode(name, dtype):
    mods.check_paged(run, name, normal((3, 8, 64), dtype), *cache([3000, 1, 130], 16, 2, 64, dtype))


@pytest.mark.parametrize("regime", ["hopper", "mma", "general"])
@pytest.mark.parametrize("name", ["documents", "dilated"])
def test_hidden_tiles_are_not_read(name, regime):
    """NaN in the values of a tile that was read would reach the results, whatever its weights."""
    q, k, v = dense(1, 100, 3000, 2, 2, 64)
    given = mods.keywords(name, 1, 2, 3000)
    seen = np.isfinite(mods.as_mask(given, 0, 1, 100, 3000)).any((0, 1, 2))
    hidden = np.convolve(seen, np.ones(257), "same") == 0
    poisoned = v.copy()
    poisoned[:, hidden] = np.nan
    with ck.force(regime):
        y, lse = run(mods.with_arrays(ck.attention, given), q, k, poisoned, *given["mod_args"])
    assert hidden.sum() > 300
    mods.assert_sequence_attends((y[0], lse[0]), q[0], k[0], v[0], given, 0)


def test_a_function_of_the_score_beside_a_mask():
    (q, k, v), mask = dense(2, 200, 333, 4, 2, 128), normal((4, 200, 333), "bfloat16")
    got = run(ck.attention, q, k, v, mask=mask, score_mod=lambda s, *_: 2 * np.tanh(s / 2))
    assert_attends(ck.attention, got, q, k, v, mask=mask, softcap=2.0)
