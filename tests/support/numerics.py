"""Random data, and the comparison that holds a result to its op's documented bound."""

import inspect

import numpy as np

from cuda_kernels.author import bounds, judge
from cuda_kernels.core import dtypes
from cuda_kernels.dispatch import registry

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
        if name not in ("out", "stream", "score_mod", "mask_mod", "mod_args")
    }


def exact_results(op, *args, **kwargs):
    """Run an op's reference on NumPy arrays, without the final rounding."""
    with np.errstate(all="ignore"):
        return as_tuple(registry.named(op.__name__).compute(**all_arguments(op, *args, **kwargs)))


def assert_rounds_from(got, exact, slack, noise=1.0):
    """Judge a result by a test's own bound, of which right arithmetic uses the share `noise`."""
    exact = np.asarray(exact, np.float64)
    fault = judge.Judge(exact, slack, noise * slack, got.dtype.name, got.shape).fault(got)
    assert fault is None, fault


def assert_within_bound(op, got, /, *args, **kwargs):
    operation, arguments = registry.named(op.__name__), all_arguments(op, *args, **kwargs)
    results = bounds.exact_results(operation, arguments)
    slack = bounds.allowed(operation, arguments, results)
    noise = bounds.typical(operation, arguments, results, slack)
    for result, name in zip(map(np.asarray, as_tuple(got)), results, strict=True):
        value = np.asarray(results[name], np.float64)
        verdict = judge.Judge(value, slack[name], noise[name], result.dtype.name, result.shape)
        fault = verdict.fault(result)
        assert fault is None, f"{name}: {fault}"
