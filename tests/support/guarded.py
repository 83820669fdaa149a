"""Run an op on the GPU with poison around every array and inside every result."""

import numpy as np

import cuda_kernels as ck
from cuda_kernels.layout import Layout

from .numerics import as_tuple, assert_within_bound

POISON = 0xFF  # NaN in every float type
BAND = 256


class Guarded:
    """A device copy of a NumPy view, with its strides, `offset` bytes past an aligned address."""

    def __init__(self, array, offset=0, fill=True):
        self.like = array
        begin, end = Layout(array.dtype.name, array.shape, array.strides).extent
        self.start = BAND + -begin // 16 * 16 + 16 + offset
        self.bytes = np.full(self.start + end + BAND, POISON, np.uint8)
        if fill:
            self.elements(self.bytes)[...] = array
        self.buffer = ck.to_device(self.bytes)
        view = self.buffer._view.derive(self.start, array.dtype.name, array.shape, array.strides)
        self.array = ck.DeviceArray(view)

    def elements(self, buffer):
        return np.ndarray(self.like.shape, self.like.dtype, buffer, self.start, self.like.strides)

    def read(self):
        """Return the elements, having checked that no other byte has changed."""
        after = self.buffer.numpy()
        values = self.elements(after).copy()
        self.elements(after)[...] = self.elements(self.bytes)
        assert np.array_equal(after, self.bytes), "bytes outside the array were written"
        return values

    def assert_unchanged(self):
        assert np.array_equal(self.buffer.numpy(), self.bytes), "an input was written"


def run(op, *args, offsets=(), out_like=None, regime=None, **kwargs):
    """Call `op` on device copies of the NumPy arguments, and return its results on the host.

    `offsets` misaligns the arrays, in order, results last. `out_like` lays out the results.
    """
    shifts = iter(offsets)
    inputs = []

    def place(value):
        if not isinstance(value, np.ndarray):
            return value
        inputs.append(Guarded(value, next(shifts, 0)))
        return inputs[-1].array

    on_host = op(*args, **kwargs)
    args, kwargs = [place(a) for a in args], {name: place(v) for name, v in kwargs.items()}
    likes = [out_like(each) if out_like and each.ndim else each for each in as_tuple(on_host)]
    if kwargs.get("scale") is not None and op is ck.quantize:  # its result is the argument
        q, scale = Guarded(likes[0], next(shifts, 0), fill=False), kwargs["scale"]
        assert op(*args, out=(q.array, None), **kwargs)[1] is scale
        return q.read(), on_host[1]
    outs = [Guarded(like, next(shifts, 0), fill=False) for like in likes]
    out = tuple(each.array for each in outs) if isinstance(on_host, tuple) else outs[0].array
    if regime is not None:
        assert ck.explain(op, *args, out=out, **kwargs).regime == regime
    op(*args, out=out, **kwargs)
    for each in inputs:
        each.assert_unchanged()
    results = tuple(each.read() for each in outs)
    return results if isinstance(on_host, tuple) else results[0]


def check(op, *args, offsets=(), out_like=None, regime=None, **kwargs):
    got = run(op, *args, offsets=offsets, out_like=out_like, regime=regime, **kwargs)
    assert_within_bound(op, got, *args, **kwargs)
    return got
