"""A call of every op on NumPy arrays, from its definition, for the frameworks' tests."""

import inspect

import numpy as np

import cuda_kernels as ck
from cuda_kernels.core.cases import Data
from cuda_kernels.dispatch.registry import named

from .cases import split, variants


def _calls():
    """Each variant at its first edges, and in int8 where that differs."""
    for op, cases, name, settings in variants():
        sizes = cases.shapes()[0] | settings
        first = "int32" if "int32" in cases.dtypes else "bfloat16"
        for dtype in (first, *["int8"] * ("int8" in cases.dtypes and not settings)):
            arguments = cases.make(Data(dtype), **sizes)
            yield name + "-int8" * (dtype == "int8"), (op.__name__, *split(op, arguments))


# name: the op's name, its arguments and its keywords
CALLS = dict(_calls()) | {"no rows": ("rms_norm", [np.ones((0, 80), "float32")], {})}


def changed(op, args):
    """Those of its positional arguments that an op writes."""
    given = dict(zip(inspect.signature(getattr(ck, op)).parameters, args, strict=False))
    return [given[a.name] for a in named(op).contract.inputs if a.changed and not a.generator]


def converted(name, convert):
    """The call with each array converted from a copy of its own."""
    op, args, kwargs = CALLS[name]

    def each(value):
        return convert(value.copy()) if isinstance(value, np.ndarray) else value

    return op, [each(value) for value in args], {key: each(v) for key, v in kwargs.items()}


def expected(name, on_gpu):
    """What the plain op returns, and then the caches that it wrote, as a list on the host."""
    op, args, kwargs = converted(name, ck.to_device if on_gpu else np.asarray)
    returned = getattr(ck, op)(*args, **kwargs)
    results = [] if returned is None else returned if isinstance(returned, tuple) else [returned]
    results = [*results, *changed(op, args)]
    return [each.numpy() if isinstance(each, ck.DeviceArray) else each for each in results]


def assert_same_bits(got, wanted):
    for one, other in zip(map(np.asarray, got), map(np.asarray, wanted), strict=True):
        assert (one.dtype, one.shape) == (other.dtype, other.shape)
        assert one.tobytes() == other.tobytes()
