"""Score and mask functions without a GPU: the host path, refusals, and compilation."""

import numpy as np
import pytest
from support import mods
from support.attention import cache, dense, offsets
from support.numerics import blank, normal

import cuda_kernels as ck
from cuda_kernels.build import nvrtc

Q, K, V = dense(2, 9, 12, 4, 2, 16)


def on_host(function, *args, **options):
    return function(*args, **options)


@pytest.mark.parametrize("name", mods.MODS)
def test_on_the_host(name):
    mods.check_dense(on_host, name, *dense(2, 70, 450, 4, 2, 16), softcap=3.0)
    q, k, v = (each[0] for each in dense(1, 50, 500, 4, 2, 16))
    mods.check_varlen(on_host, name, q, k, v, offsets([20, 30]), offsets([100, 400]), causal=True)
    mods.check_paged(on_host, name, q, *cache([300, 45], 16, 2, 16), offsets([5, 45]), window=90)


def test_the_buckets_are_those_of_t5():
    torch, t5 = (
        pytest.importorskip("torch"),
        pytest.importorskip("transformers.models.t5.modeling_t5"),
    )
    distances = np.arange(-300, 300)
    theirs = t5.T5Attention._relative_position_bucket(torch.from_numpy(distances))
    assert np.array_equal(mods.t5_bucket(distances), theirs)


def test_a_score_function_gets_the_scaled_score():
    capped = ck.attention(Q, K, V, scale=2.0, score_mod=lambda s, *_: 3 * np.tanh(s / 3))
    assert np.array_equal(capped, ck.attention(Q, K, V, scale=2.0, softcap=3.0))


def test_functions_are_traced_again_only_if_what_they_read_has_changed():
    traces = set()

    def attend(window):
        def mask_mod(b, h, q, k):
            traces.add(q)
            return (q >= k) & (q - k < window)

        return ck.attention(Q, K, V, mask_mod=mask_mod)

    for window in (3, 5, 3, 5):
        assert np.array_equal(attend(window), ck.attention(Q, K, V, window=window))
    assert len(traces) == 2


@pytest.mark.one_major
@pytest.mark.parametrize(
    ("name", "regime", "dim"),
    [
        ("alibi", "hopper", 128),
        ("t5", "hopper", 128),
        ("documents", "hopper", 64),
        ("both", "hopper", 128),
        ("neighbourhood", "mma", 64),
        ("two tables", "general", 32),
        ("by head", "decode", 128),
        ("prefix-lm", "mixed", 128),
    ],
)
def test_it_compiles(name, regime, dim):
    op, args = ck.attention, [blank(2, 2000, 8, dim)] * 3
    if regime in ("decode", "mixed"):
        op, args = ck.paged_attention, [blank(40, 8, dim), *cache([2000, 9], 16, 2, dim)]
    more = {"query_start": offsets([39, 1])} if op is ck.paged_attention else {}
    with ck.force(regime, like="sm_90a"):
        plan = ck.explain(op, *args, **more, **mods.keywords(name, 2, 8, 2000))
    surveys = sum("attention_survey" in each.kernel for each in plan.launches)
    assert surveys == (name != "alibi" and regime != "decode")
    for unit in plan.units:
        assert max(nvrtc.compile_unit(unit, "sm_90a").local_bytes.values()) <= 96


SLOPES = normal(4)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"score_mod": 2.0}, "score_mod is of type float; it must be a function"),
        ({"mod_args": (SLOPES,)}, "mod_args has no effect without"),
        (
            {"mask_mod": np.less, "mod_args": SLOPES},
            "mod_args is of type ndarray; it must be a tuple",
        ),
        ({"mask_mod": lambda b, h, q, k: q - k}, "mask_mod returned .* it must return a bool"),
        ({"score_mod": lambda s, b, h, q, k: q > k}, "score_mod returned .* a number"),
        ({"score_mod": lambda s, b, h, q, k: None}, "score_mod returned None"),
        ({"mask_mod": lambda b, h, q, k: q > k and k > 3}, "a branch on a value"),
        ({"score_mod": lambda s, b, h, q, k: s + SLOPES[h]}, "pass tables as arguments"),
        ({"score_mod": lambda s, b, h, q, k, t: s + t.sum(), "mod_args": (SLOPES,)}, "sum along"),
        ({"mask_mod": lambda b, h, q, k, n: k < n, "mod_args": (1 << 40,)}, r"mod_args\[0\] is"),
    ],
)
def test_refusals(given, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ck.attention(Q, K, V, **given)
