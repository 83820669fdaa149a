"""Run an op on the GPU with poison around every array and inside every result."""

import numpy as np

import cuda_kernels as ck
from cuda_kernels.author import guarded
from cuda_kernels.core.layout import Layout

from .numerics import as_tuple, assert_within_bound


class Guarded(guarded.Guarded):
    """A device copy of a NumPy view, with its strides, `offset` bytes past an aligned address."""

    def __init__(self, array, offset=0, fill=True):
        layout = Layout(array.dtype.name, array.shape, array.strides, offset)
        super().__init__(layout, array if fill else None)

    def read(self):
        values, stray = self.inspect()
        assert stray is None, "bytes outside the array were written"
        return values

    def assert_unchanged(self):
        assert self.is_unchanged(), "an input was written"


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
    likes = [out_like(each) if out_like and np.ndim(each) else each for each in as_tuple(on_host)]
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
