"""An argument is honoured or refused, and a message names the fix."""

import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.numerics import blank, normal

import cuda_kernels as ck

X, IDS, HEADS = normal((4, 8), "bfloat16"), np.int32([0, 1, 2, 3]), blank(2, 4, 9, 8)
PAGED = blank(5, 2, 8), blank(3, 16, 2, 8), blank(3, 16, 2, 8), blank(2, 1, dtype="int32"), IDS[:2]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ck.linear(X, X, out=blank(4, 4, dtype="float32")), "pass out_dtype='float32'"),
        (lambda: ck.linear(X, X, eps=1e-5), "eps has no effect without normalize=True"),
        (lambda: ck.softmax(X, axis=-1), "'axis'; rows lie along the last axis"),
        (lambda: ck.fuse(lambda x: x * 2)(X, dim=1), "'dim'; rows lie along the last axis"),
        (lambda: ck.gelu(X, approximate="tanh"), "approximate=True"),
        (lambda: ck.geglu(X, X, approximate="none"), "approximate=False"),
        (lambda: ck.embedding(IDS, X), "are table and ids swapped"),
        (lambda: ck.cross_entropy(IDS, X), "are logits and targets swapped"),
        (lambda: ck.attention(HEADS, HEADS[:, :, :7], HEADS[:, :, :7]), r"transpose\(0, 2, 1, 3\)"),
        (lambda: ck.attention(*[HEADS] * 3, mask=blank(9, 9)), r"transpose\(0, 2, 1, 3\)"),
        (lambda: ck.attention(*[HEADS] * 3, mask=np.ones((4, 4))), "make 0 and 1 a bool"),
        (lambda: ck.paged_attention(*PAGED, query_start=IDS[2:]), "offsets, not lengths"),
        (lambda: ck.varlen_attention(*[HEADS[0]] * 3, IDS[:2], IDS[:3]), "offsets, not lengths"),
    ],
)
def test_the_message_names_the_fix(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_an_idle_scalar_is_refused_on_a_warm_plan_too():
    out = ck.linear(X, X, eps=1e-6)
    before = out.copy()
    with pytest.raises(ValueError, match="no effect"):
        ck.linear(X, 2 * X, eps=0.5, out=out), ck.linear(X, X, eps=0.5)
    assert np.array_equal(out, before)
    assert not np.array_equal(*(ck.linear(X, X, normalize=True, eps=eps) for eps in (0.5, 1e-6)))


@pytest.mark.parametrize(
    ("call", "shape", "message"),
    [
        (lambda: ck.cross_entropy(X, IDS[:, None]), (4, 4), r"targets has shape \(4, 1\)"),
        (lambda: ck.sample(X, temperature=np.ones((4, 1), "f4")), (4, 4), "temperature has"),
        (
            lambda: ck.rope(X[:, None], *[blank(3, 4)] * 2),
            (4, 3, 8),
            "enlarges the leading axes of x",
        ),
        (lambda: ck.rms_norm(X[0], X), (4, 8), "weight has shape"),
        (lambda: ck.linear(X, X, residual=blank(2, 4, 4)), (2, 4, 4), "residual has shape"),
        (lambda: ck.rms_norm(X, weight_offset=1.0), (4, 8), "no effect without weight"),
    ],
)
def test_a_released_call_that_is_probably_a_mistake_warns_each_time(call, shape, message):
    for _ in range(2):
        with pytest.warns(ck.ArgumentWarning, match=message) as caught:
            assert call().shape == shape
        assert caught[0].filename == __file__


def test_plain_broadcasting_does_not_warn():
    with warnings.catch_warnings(action="error"):
        assert ck.swiglu(X[:, :1], X).shape == (4, 8)
        assert ck.rms_norm(X, X[None, :1]).shape == (1, 4, 8)
        assert ck.embedding(X, IDS[:, None]).shape == (4, 1, 8)
        assert ck.rms_norm(np.broadcast_to(X[0], (4, 8)), X).shape == (4, 8)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32", "int64"])
def test_an_integer_mask_is_boolean(dtype):
    q, mask = normal((2, 5, 3, 8)), normal((2, 1, 5, 5), seed=1) > 0
    assert np.array_equal(
        ck.attention(q, q, q, mask=(3 * mask).astype(dtype)), ck.attention(q, q, q, mask=mask)
    )


def test_rope_tables_read_or_refuse_every_key():
    plain = {"rope_type": "default", "rope_theta": 1e6, "partial_rotary_factor": 1.0}
    for given in ({"scaling": plain}, {"scaling": plain, "base": 1e6}):
        cos, _ = ck.rope_tables(8, 16, **given)
        assert np.allclose(cos, np.cos(np.outer(range(8), 1e6 ** -(np.arange(8) / 8))), atol=1e-7)
    for given, message in [
        ({"scaling": plain, "base": 10000.0}, "pass only one"),
        ({"scaling": plain | {"partial_rotary_factor": 0.5}}, r"dim=int\(head_dim"),
        ({"scaling": plain | {"mrope_section": [2, 3, 3]}}, "has no such setting"),
        ({"scaling": plain | {"factor": 4.0}}, "has no such setting"),
    ]:
        with pytest.raises(ValueError, match=message):
            ck.rope_tables(8, 16, **given)


def test_threads_that_share_a_generator_draw_what_one_thread_would():
    def draws(rng, count):
        return [ck.sample(np.zeros((3, 5000), "float32"), rng=rng).tolist() for _ in range(count)]

    rng = ck.Generator(1)
    with ThreadPoolExecutor(8) as pool:
        shared = [each for own in pool.map(draws, [rng] * 8, [25] * 8) for each in own]
    assert sorted(shared) == sorted(draws(ck.Generator(1), 200))
