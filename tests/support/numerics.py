"""Random data, and the comparison that holds a result to its op's documented bound."""

import inspect

import numpy as np

from cuda_kernels import dispatch, dtypes
from cuda_kernels.author import bounds

FLOATS = ("float32", "float16", "bfloat16")


def rounded(values, dtype):
    return dtypes.convert(np.asarray(values, np.float64), dtype)


def normal(shape, dtype="float32", seed=0, scale=1.0):
    return rounded(np.random.default_rng(seed).standard_normal(shape) * scale, dtype)


def blank(*shape, dtype="bfloat16"):
    return np.zeros(shape, dtypes.numpy_dtype(dtype))


def as_tuple(value):
    return value if isinstance(value, tuple) else (value,)


def all_arguments(op, *args, **kwargs):
    bound = inspect.signature(op).bind(*args, **kwargs)
    bound.apply_defaults()
    return {
        name: float(np.float32(value)) if isinstance(value, float) else value
        for name, value in bound.arguments.items()
        if name not in ("out", "stream")
    }


def exact_results(op, *args, **kwargs):
    """Run an op's reference on NumPy arrays, without the final rounding."""
    with np.errstate(all="ignore"):
        return as_tuple(dispatch.named(op.__name__).compute(**all_arguments(op, *args, **kwargs)))


def assert_rounds_from(got, exact, slack):
    """Each element must be the rounding of some number within `slack` of the exact one."""
    interval = bounds.Interval(np.asarray(exact, np.float64), slack, got.dtype.name, got.shape)
    fault = interval.fault(got)
    assert fault is None, fault


def assert_within_bound(op, got, /, *args, **kwargs):
    operation, arguments = dispatch.named(op.__name__), all_arguments(op, *args, **kwargs)
    results = bounds.exact_results(operation, arguments)
    slack = bounds.allowed(operation, arguments, results)
    for result, name in zip(as_tuple(got), results, strict=True):
        assert_rounds_from(np.asarray(result), results[name], slack[name])
