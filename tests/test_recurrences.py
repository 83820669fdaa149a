"""The recurrences without a GPU. `pipelines/test_layers.py` has them against their models."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import cases
from support.attention import offsets
from support.numerics import blank, normal
from support.weights import assert_compiles

import cuda_kernels as ck


def scan(tokens, dtype="float32", dim=8):
    shapes = {"q": (2, dim), "k": (2, dim), "v": (4, 6), "log_decay": (4,), "beta": (4,)}
    made = {n: normal((1, tokens, *s), dtype, i, 0.3) for i, (n, s) in enumerate(shapes.items())}
    return made | {"log_decay": -np.abs(made["log_decay"])}, {}


def convolution(tokens, dtype="float32"):
    return {"x": normal((1, tokens, 8), dtype)}, {"weight": normal((8, 4), dtype, 1)}


@pytest.mark.one_major
@pytest.mark.parametrize(
    ("op", "make"), [(ck.linear_attention, scan), (ck.causal_conv1d, convolution)]
)
@settings(max_examples=20)
@given(st.lists(st.integers(0, 9), min_size=1, max_size=4))
def test_a_state_carries_on_and_packed_sequences_stay_apart(op, make, lengths):
    starts, (arrays, others) = offsets(lengths), make(sum(lengths))
    pieces = [
        {n: e[:, slice(*starts[i : i + 2])] for n, e in arrays.items()} for i in range(len(lengths))
    ]
    whole, last = op(**arrays, **others)
    state, results = None, []
    for piece in pieces:
        y, state = op(**piece, **others, state=state)
        results.append(y)
    assert np.allclose(np.concatenate(results, 1), whole, 0, 1e-6) and np.allclose(
        state, last, 0, 1e-6
    )

    packed = op(**{name: each[0] for name, each in arrays.items()}, **others, query_start=starts)
    ys, states = zip(*(op(**piece, **others) for piece in pieces), strict=True)
    assert np.array_equal(packed[0], np.concatenate(ys, 1)[0])
    assert np.array_equal(packed[1], np.concatenate(states))


SCAN, X = scan(5)[0], blank(2, 5, 8)


@pytest.mark.one_major
@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: ck.linear_attention(**scan(1, dim=257)[0]), ValueError, "from 1 to 256 channels"),
        (
            lambda: ck.linear_attention(**SCAN, state=normal((1, 4, 6, 8))),
            ValueError,
            "state has shape",
        ),
        (
            lambda: ck.linear_attention(**SCAN, state=blank(1, 4, 8, 6)),
            TypeError,
            "state has dtype",
        ),
        (lambda: ck.causal_conv1d(X, blank(8, 17)), ValueError, "with 1 to 16 taps"),
        (lambda: ck.causal_conv1d(X, blank(8, 1, 4)), ValueError, "weight has shape"),
        (
            lambda: ck.causal_conv1d(X, X[0].T, query_start=offsets([5])),
            ValueError,
            "batch must be 1",
        ),
    ],
)
def test_refusals(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("arch", cases.ARCHS)
def test_kernels_compile(arch):
    arrays, others = convolution(5, "bfloat16")
    if decodes := arch not in ("sm_75", "sm_80", "sm_90a"):
        assert_compiles(ck.causal_conv1d, **arrays, **others, like=arch)
    arrays = scan(1 if decodes else 100, "bfloat16", 64)[0]
    plan = assert_compiles(ck.linear_attention, **arrays, like=arch)
    assert plan.regime == ("steps" if decodes or arch == "sm_75" else "chunked")
