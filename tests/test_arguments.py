"""The checks that every op inherits. Host and device calls share them."""

import inspect
import pickle

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import cases
from support.numerics import as_tuple, normal

import cuda_kernels as ck
from cuda_kernels.core.layout import Layout

X, W = normal((3, 8)), normal(8, seed=1)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": None}, TypeError, "x is None; it must be an array"),
        ({"x": [1.0]}, TypeError, "x is of type list"),
        (
            {"x": X.astype("float64")},
            TypeError,
            "x has dtype float64; it must be float32 or.*astype",
        ),
        ({"x": X.astype("complex64")}, TypeError, "x has dtype complex64"),
        ({"x": X.astype(">f4")}, TypeError, "x has swapped bytes"),
        ({"x": np.ma.array(X)}, TypeError, "x is a masked array"),
        ({"x": np.float32(1)}, ValueError, r"x has shape \(\); it must be \(\.\.\., n\)"),
        ({"x": np.ones((1,) * 17, "float32")}, ValueError, "x has 17 axes; at most 16"),
        (
            {"weight": W[:7]},
            ValueError,
            r"weight has shape \(7,\); it must broadcast to \(\.\.\., 8",
        ),
        ({"weight": X[:2]}, ValueError, r"weight has shape \(2, 8\).*against \(3,\)"),
        (
            {"weight": W.astype("float16")},
            TypeError,
            "weight has dtype float16; it must be float32;",
        ),
        ({"eps": -1e-6}, ValueError, "eps is -1e-06; it must be finite in float32 and at least 0"),
        ({"eps": float("nan")}, ValueError, "eps is nan"),
        ({"eps": 10**400}, ValueError, "eps is 1000"),
        ({"weight_offset": 1e39}, ValueError, "weight_offset is 1e[+]39"),
        ({"eps": "1"}, TypeError, "eps is of type str"),
        ({"eps": True}, TypeError, "eps is of type bool"),
        ({"stream": "main"}, TypeError, "stream is of type str"),
        ({"stream": -1}, ValueError, "stream is -1"),
    ],
)
def test_bad_input_is_named_and_nothing_is_written(change, error, message):
    out = np.full_like(X, 7)
    with pytest.raises(error, match=message):
        ck.rms_norm(**{"x": X, "weight": W} | change, out=out)
    assert (out == 7).all()


def test_bad_outs():
    base, strided = normal((6, 8)), np.lib.stride_tricks.as_strided
    frozen = np.empty_like(X)
    frozen.flags.writeable = False
    for x, out, error, message in [
        (X, base, ValueError, r"out has shape \(6, 8\); it must be \(3, 8\)"),
        (X, X.astype("float16"), TypeError, "out has dtype float16; it must be float32"),
        (X, frozen, ValueError, "out is read-only"),
        (X, (X,), TypeError, "out is a sequence; it must be one array"),
        (X, strided(base, (3, 8), (16, 4)), ValueError, "out overlaps itself"),
        (X, strided(base, (3, 8), (0, 4)), ValueError, "out overlaps itself"),
        (base[:3], base[1:4], ValueError, "out overlaps x; it must be x itself"),
        (base[:3], base[2::-1], ValueError, "out overlaps x"),
        (base[:3], base[::2], ValueError, "out overlaps x"),
        (np.broadcast_to(base[0], (3, 8)), base[:3], ValueError, "out overlaps x"),
    ]:
        with pytest.raises(error, match=message):
            ck.rms_norm(x, out=out)
    with pytest.raises(ValueError, match="out overlaps weight"):
        ck.rms_norm(X, base[1], out=base[:3])


def test_several_results():
    x, residual = X.copy(), X[::-1].copy()
    expected = ck.add_rms_norm(x, residual)
    for out, error, message in [
        (x, TypeError, r"out is not a tuple; it must be \(y, h\)"),
        ((x,), TypeError, "out has 1 items"),
        ((residual, x), ValueError, r"out\[0\] overlaps residual"),
        ((same := np.empty_like(x), same), ValueError, r"out\[1\] overlaps out\[0\]"),
    ]:
        with pytest.raises(error, match=message):
            ck.add_rms_norm(x, residual, out=out)
    with pytest.raises(TypeError, match="residual is None"):
        ck.add_rms_norm(x, None)
    assert np.array_equal(ck.add_rms_norm(x, residual, out=(None, same))[0], expected[0])
    y, h = ck.add_rms_norm(x, residual, out=(x, residual))
    assert y is x and h is residual and np.array_equal((y, h), expected)


def test_interleaved_arrays_do_not_overlap():
    both = normal((3, 16))
    expected = ck.rms_norm(both[:, :8])
    assert np.array_equal(ck.rms_norm(both[:, :8], out=both[:, 8:]), expected)


def test_the_stride_of_an_axis_of_size_one_means_nothing():
    x = X[:1].copy()
    odd = np.lib.stride_tricks.as_strided(x, (1, 8), (12345, 4))
    assert np.array_equal(ck.rms_norm(x, out=odd), ck.rms_norm(X[:1]))


layouts = st.lists(st.tuples(st.integers(1, 4), st.integers(-24, 24)), max_size=3).map(
    lambda axes: Layout("float16", tuple(n for n, _ in axes), tuple(s for _, s in axes))
)


def bytes_of(layout, start=0):
    offsets = (np.dot(index, layout.strides) for index in np.ndindex(layout.shape))
    return [start + offset + byte for offset in offsets for byte in range(layout.itemsize)]


@given(layouts, layouts, st.integers(-30, 30))
def test_overlap_is_exact(one, other, distance):
    ours = bytes_of(one)
    assert one.extent == (min(ours), max(ours) + 1)
    assert one.overlaps_itself() == (len(set(ours)) < len(ours))
    assert one.overlaps(other, distance) == bool(set(ours) & set(bytes_of(other, distance)))


def test_dtypes_and_numbers_may_be_spelled_in_many_ways():
    for spelling in ("bfloat16", ml_dtypes.bfloat16, np.dtype(ml_dtypes.bfloat16)):
        assert ck.cast(X, spelling).dtype == ml_dtypes.bfloat16
    for spelling in ("half16", None, 3):
        with pytest.raises(TypeError, match=r"cast: dtype is .* it must be float32 or"):
            ck.cast(X, spelling)
    for one in (1, np.float32(1), np.int64(1), np.array(1.0), ml_dtypes.bfloat16(1)):
        assert np.array_equal(ck.rms_norm(X, eps=one), ck.rms_norm(X, eps=1.0))


def test_ops_are_ordinary_functions():
    assert pickle.loads(pickle.dumps(ck.rms_norm)) is ck.rms_norm
    signature = "(x, weight=None, *, eps=1e-06, weight_offset=0.0, out=None, stream=None)"
    assert str(inspect.signature(ck.rms_norm)) == signature
    assert set(ck.runtime.ops.__all__) <= set(ck.__all__)
    assert ck.explain(ck.rms_norm, X).regime == "host"
    with pytest.raises(TypeError, match="it must be an op"):
        ck.explain(print, X)


IDS, TABLE = np.zeros(3, "int32"), normal((5, 4))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: ck.adaln(X, W, W, norm="group"), ValueError, "norm is 'group'; it must be one of"),
        (lambda: ck.gelu(X, approximate="tanh"), TypeError, "approximate is of type str"),
        (lambda: ck.silu(2.0), TypeError, "x is of type float"),
        (lambda: ck.rope(X, W[:5], W[:5]), ValueError, "at most 4, or 8 for a value for each"),
        (lambda: ck.rope(X[:, :7], W[:7], W[:7]), ValueError, "must be at most 3$"),
        (lambda: ck.rope(X, W[:4], W[:2]), ValueError, r"sin has shape \(2,\)"),
        (lambda: ck.rope(X, TABLE, TABLE), ValueError, "cos has shape .* leading axes"),
        (lambda: ck.rope(X, W[:4], W[:4], positions=IDS), ValueError, r"must be \(positions, t\)"),
        (lambda: ck.embedding(W, IDS), ValueError, r"table has shape \(8,\)"),
        (lambda: ck.embedding(TABLE, W), TypeError, "ids has dtype float32; it must be int32 or"),
        (lambda: ck.cross_entropy(X, IDS[:2]), ValueError, "targets has shape"),
        (lambda: ck.cross_entropy(X[:, :0], IDS), ValueError, "at least one column"),
        (lambda: ck.cross_entropy(X, IDS, ignore_index=1.0), TypeError, "must be an integer"),
        (lambda: ck.hadamard(X[:, :6]), ValueError, "must be 2.k, or 12, 20 or 28.*block="),
        (lambda: ck.hadamard(normal(65536)), ValueError, "at most 32768"),
        (lambda: ck.hadamard(X, block=16), ValueError, "block is 16; it must divide 8"),
        (lambda: ck.hadamard(X, block=0), ValueError, "block is 0; it must be at least 1"),
        (lambda: ck.quantize(X, "int16"), TypeError, "dtype is 'int16'; it must be int8 or"),
        (lambda: ck.quantize(X, "int8", group=3), ValueError, "group is 3; it must divide"),
        (lambda: ck.quantize(X, "int8", scale=W[:3]), ValueError, "last axis must divide"),
        (lambda: ck.quantize(X, "int8", scale=W[:4], group=4), ValueError, "scale has shape"),
        (lambda: ck.quantize(X, "int8", scale=W, out=(None, W.copy())), ValueError, "scale itself"),
        (lambda: ck.dequantize(X, 1.0, "float32"), TypeError, "q has dtype float32"),
    ],
)
def test_the_checks_of_single_ops(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("case", cases.CASES)
def test_no_rows_give_no_rows(case):
    args, kwargs = case.arguments((0, 16), "float16")
    assert all(len(result) == 0 for result in as_tuple(case.op(*args, **kwargs)) if np.ndim(result))
    with ck.force(like="sm_80"):
        assert ck.explain(case.op, *args, **kwargs).regime == "empty"
