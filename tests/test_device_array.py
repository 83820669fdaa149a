"""DeviceArray's views, against NumPy's. The recording driver's memory is real."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import cuda_kernels as ck
from cuda_kernels.core import dtypes


def test_views_have_numpys_geometry(driver):
    @given(st.data())
    def attempt(data):
        shape = data.draw(arrays.array_shapes(min_dims=0, max_dims=4, min_side=0))
        host, ours = np.empty(shape, "float16"), ck.empty(shape, "float16")
        key = data.draw(arrays.basic_indices(shape, allow_newaxis=True))
        expected, got = host[key], ours[key]
        assert got.shape == expected.shape and got.T.shape == expected.T.shape
        if expected.ndim and expected.size:
            assert got.strides == expected.strides
            assert got.ptr - ours.ptr == expected.ctypes.data - host.ctypes.data

    attempt()


def test_round_trips(driver):
    for name in dtypes.NAMES:
        host = dtypes.convert(np.arange(24).reshape(2, 3, 4), name)
        array = ck.to_device(host[:, ::-1])
        assert array.dtype == host.dtype and (len(array), array.size, array.ndim) == (2, 24, 3)
        assert array.numpy().tobytes() == host[:, ::-1].tobytes()
        assert array[1].reshape(-1).view("uint8").numpy().tobytes() == host[1, ::-1].tobytes()
    assert ck.to_device(np.float32(3)).numpy() == 3


def test_what_is_not_a_view_is_refused(driver):
    array = ck.empty((4, 6))
    for attempt, error, message in [
        (lambda: array[[0, 1]], TypeError, "index is of type list"),
        (lambda: array[True], TypeError, "index is of type bool"),
        (lambda: array[4], IndexError, "out of bounds"),
        (lambda: array.T.reshape(-1), ValueError, r"\.copy\(\)"),
        (lambda: array.reshape(5), ValueError, "no view of shape 5"),
        (lambda: array.T.view("int8"), ValueError, "contiguous"),
        (lambda: np.asarray(array), TypeError, r"\.numpy\(\)"),
        (lambda: ck.asarray(np.ones(3)), TypeError, "to_device"),
        (lambda: ck.empty((-1, 2)), ValueError, "negative"),
        (lambda: ck.empty((1 << 40, 1 << 40)), ValueError, r"2\^56"),
        (lambda: ck.empty(2.5), TypeError, "shape is 2.5"),
        (lambda: ck.empty(2, "complex64"), TypeError, "dtype is 'complex64'"),
        (lambda: ck.empty((1,) * 17), ValueError, "at most 16"),
    ]:
        with pytest.raises(error, match=message):
            attempt()


def test_remembered_views_are_told_apart(driver):
    array = ck.empty((4, 6))
    for _ in range(2):
        assert array.reshape(np.array([2, 12])).shape == array.reshape([2, -1]).shape == (2, 12)
        assert array.transpose(None).shape == array.transpose((1, 0)).shape == (6, 4)
        assert array[np.int64(1) : 3].ptr == array[1].ptr == array[1:][0].ptr == array.ptr + 24
        assert array.view("int32")[1:3].dtype == np.int32 and array.T[1:3].strides == (4, 24)
        assert array[0, :1].broadcast_to(3).strides == (0,)
        for attempt in (
            lambda: array[1.0:3],
            lambda: array.reshape(2.0, 12),
            lambda: array[1, True],
        ):
            with pytest.raises(TypeError):
                attempt()


def test_values_are_not_compared_by_identity(driver):
    x = ck.zeros(4)
    for other in (x, 0, 0.5, np.zeros(4)):
        for compare in (x.__eq__, x.__ne__):
            with pytest.raises(TypeError, match=r"compare its \.numpy\(\)"):
                compare(other)
    assert x != None and {x: 1}[x] == 1 and x in [None, x]  # noqa: E711
