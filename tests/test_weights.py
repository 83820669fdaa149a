"""4-bit and block-scaled weights without a GPU: their values, refusals, storage and kernels."""

import pickle
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import cases
from support.numerics import assert_rounds_from, blank, normal
from support.weights import FORMS, assert_compiles, blocks, parts, quantized

import cuda_kernels as ck
from cuda_kernels import QuantizedWeight
from cuda_kernels.core.dtypes import exact
from cuda_kernels.engines.gemm import packed

one_major = pytest.mark.one_major


@one_major
@given(st.integers(1, 9), st.integers(1, 3), st.sampled_from([32, 96, 128]), st.booleans())
def test_int4_is_the_nearest_on_a_grid_that_covers_each_group(n, groups, group, symmetric):
    values = normal((2, n, groups * group), seed=n)
    weight = QuantizedWeight.from_float(values, "int4", group=group, symmetric=symmetric)
    assert (weight.shape, weight.group, weight.format) == (values.shape, group, "int4")
    steps = np.abs(exact(weight.scale)).mT[..., None]
    values, got = (each.reshape(2, n, groups, group) for each in (values, weight.dequantize()))
    spans = 2 * np.abs(values).max(-1) if symmetric else np.ptp(values, -1)
    assert (steps[..., 0] <= spans / 13.8).all() and (got / steps % 1 == 0).all()
    assert (np.abs(got - values) <= 0.6 * steps).all()


@one_major
def test_mxfp4_is_e2m1_times_the_least_power_that_clips_nothing():
    values = normal((7, 3, 32)) * np.float32(10.0) ** np.arange(-3, 4, dtype="f4")[:, None, None]
    powers = 2.0 ** np.ceil(np.log2(np.abs(values).max(-1, keepdims=True) / 6))
    wanted = (values / powers).astype(ml_dtypes.float4_e2m1fn).astype("f8") * powers
    got = QuantizedWeight.from_float(values.reshape(7, 96), "mxfp4").dequantize()
    assert np.array_equal(got.reshape(values.shape), wanted)


@one_major
@pytest.mark.parametrize("form", FORMS)
def test_linear_multiplies_by_the_dequantised_values(form):
    weight, x, bias = quantized((24, 256), form), normal((2, 3, 256), "float16"), normal(24)
    got, wanted = (
        ck.linear(x, each, bias, activation="swiglu")
        for each in (weight, weight.dequantize(x.dtype))
    )
    assert got.tobytes() == wanted.tobytes() and weight.nbytes < 24 * 256 * 0.6


@one_major
@pytest.mark.parametrize(("n", "k"), [(256, 384), (130, 200)])
def test_block_scales(n, k):
    arguments = blocks(5, (n, k))
    x, weight, weight_scale, x_scale = map(exact, arguments.values())
    x *= np.kron(x_scale, np.ones(128))[:, :k]
    weight *= np.kron(weight_scale, np.ones((128, 128)))[:n, :k]
    assert_rounds_from(ck.linear(**arguments), x @ weight.T, 1e-11)


X, W = blank(3, 256), quantized((16, 256))
WORDS, HALVES = blank(32, 16, dtype="int32"), blank(2, 16, dtype="float16")
GPTQ = WORDS, WORDS[:2, :2], HALVES
EIGHT = blocks(3, (300, 256))


@one_major
@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: QuantizedWeight.from_float(X, "int3"), ValueError, "format is 'int3'"),
        (lambda: QuantizedWeight.from_float(X, "int4", group=48), ValueError, "a multiple of 32"),
        (lambda: QuantizedWeight.from_float(X, "mxfp4", group=128), ValueError, "32 for MXFP4"),
        (lambda: QuantizedWeight.from_float(X[:, 1:], "int4"), ValueError, "k a multiple of 128"),
        (lambda: QuantizedWeight.from_gptq(HALVES, *GPTQ[1:]), TypeError, "qweight has dtype"),
        (lambda: QuantizedWeight.from_gptq(WORDS, WORDS, HALVES), ValueError, "qzeros has shape"),
        (lambda: QuantizedWeight.from_gptq(*GPTQ, WORDS[0]), ValueError, "g_idx has shape"),
        (lambda: QuantizedWeight.from_gptq(*GPTQ, np.zeros(256, int)), ValueError, "2 groups 128"),
        (lambda: QuantizedWeight.from_gptq(WORDS[:4], *GPTQ[1:]), ValueError, "2 groups for 32"),
        (lambda: QuantizedWeight.from_mxfp4(WORDS, HALVES), TypeError, "MXFP4: blocks has dtype"),
        (lambda: ck.linear(X[:, :128], W), ValueError, r"\(16, 256\); it must have 128 columns"),
        (lambda: ck.linear(X, W.packed), TypeError, "QuantizedWeight; pass that whole"),
        (lambda: ck.linear(X, W, weight_scale=2.0), TypeError, "weight_scale must be None"),
        (lambda: ck.linear(EIGHT["x"], W), TypeError, "weight has dtype uint8"),
        (
            lambda: ck.linear(**EIGHT | {"weight_scale": normal((2, 2))}),
            ValueError,
            r"\(3, 2\) for",
        ),
        (lambda: ck.linear(**EIGHT | {"x_scale": normal((3, 4))}), ValueError, "x_scale has shape"),
    ],
)
def test_refusals(call, error, message):
    with pytest.raises(error, match=message):
        call()


@one_major
def test_the_stored_pickle_opens_whole():
    data = (Path(__file__).with_name("stored") / "1.weight").read_bytes()
    weight = pickle.loads(data)
    assert np.array_equal(weight.dequantize(), np.arange(128).reshape(2, 64) * 7 % 16 - 5)
    assert np.array_equal(pickle.loads(pickle.dumps(W)).dequantize(), W.dequantize())
    with pytest.raises(ck.FormatError, match="is too new: its format is 2"):
        QuantizedWeight._restore(2, *weight.arrays)


def test_regimes():
    def regime(m, like="sm_90a"):
        weight = QuantizedWeight(blank(8192, 4096, dtype="uint8"), blank(64, 8192))
        with ck.force(like=like):
            return ck.explain(ck.linear, blank(m, 8192), weight).regime

    assert [regime(m) for m in (1, 4, 100, packed.MANY_ROWS)] == [
        "few_rows",
        "packed",
        "packed",
        "hopper",
    ]
    assert [regime(m, "sm_80") for m in (1, 500)] == ["few_rows", "mma"]
    assert regime(1, "sm_75") == "general"


@pytest.mark.parametrize("arch", cases.ARCHS)
def test_kernels_compile(arch):
    turn = cases.ARCHS.index(arch) + ck.runtime.MAJOR
    weight = parts(quantized((256, 256), [*FORMS][turn % len(FORMS)]))
    for rows in (4, 100):
        assert_compiles(ck.linear, blank(rows, 256), **weight, like=arch, spills=64)
    assert_compiles(ck.linear, **blocks(100 if turn % 2 else 4, (256, 256)), like=arch, spills=64)
    assert_compiles(ck.quantize_weight, X, ("int4", "mxfp4")[turn % 2], like=arch)
