"""Random data, and the comparison that holds a result to its op's documented bound."""

import inspect

import numpy as np

import cuda_kernels as ck
from cuda_kernels import dispatch, dtypes

FLOATS = ("float32", "float16", "bfloat16")
SMALLEST = 2.0**-126  # the bounds hold in float32's normal range


def rounded(values, dtype):
    return dtypes.convert(np.asarray(values, np.float64), dtype)


def normal(shape, dtype="float32", seed=0, scale=1.0):
    return rounded(np.random.default_rng(seed).standard_normal(shape) * scale, dtype)


def blank(*shape, dtype="bfloat16"):
    return np.zeros(shape, dtypes.numpy_dtype(dtype))


def as_tuple(value):
    return value if isinstance(value, tuple) else (value,)


def exact_results(op, *args, **kwargs):
    """Run an op's reference on NumPy arrays, without the final rounding."""
    bound = inspect.signature(op).bind(*args, **kwargs)
    bound.apply_defaults()
    arguments = {
        name: float(np.float32(value)) if isinstance(value, float) else value
        for name, value in bound.arguments.items()
        if name not in ("out", "stream")
    }
    with np.errstate(all="ignore"):
        return as_tuple(dispatch.named(op.__name__).compute(**arguments))


def assert_rounds_from(got, exact, slack):
    """Each element must be the rounding of some number within `slack` of the exact one."""
    exact, slack = (np.broadcast_to(np.asarray(a, np.float64), got.shape) for a in (exact, slack))
    slack = np.where(np.isfinite(exact), slack + SMALLEST * (slack > 0), 0)
    low, high = (rounded(exact + s, got.dtype.name).astype(np.float64) for s in (-slack, slack))
    value = got.astype(np.float64)
    wrong = ~np.where(np.isnan(exact), np.isnan(value), (low <= value) & (value <= high))
    if wrong.any():
        at = tuple(map(int, np.argwhere(wrong)[0]))
        raise AssertionError(
            f"{wrong.sum()} of {wrong.size} elements are wrong; at {at} got {value[at]!r}, "
            f"expected {exact[at]!r} within {slack[at]:.3g}"
        )


def assert_within_bound(op, got, *args, **kwargs):
    contract = dispatch.named(op.__name__).contract
    for result, exact in zip(as_tuple(got), exact_results(op, *args, **kwargs), strict=True):
        result, size = np.asarray(result), np.abs(np.asarray(exact, np.float64))
        if op is ck.quantize and result.itemsize == 1:
            size = 0 * size  # the reference has rounded already
        if op in (ck.layer_norm, ck.add_layer_norm, ck.adaln) and len(args) > 2:
            size = np.maximum(size, np.abs(dtypes.exact(args[-1])))  # a bias may cancel the rest
        if contract.error_of == "unit":
            size = np.maximum(size, 1)
        if contract.error_of == "row" and size.ndim:
            size = np.where(np.isfinite(size), size, 0).max(axis=-1, keepdims=True, initial=0)
        assert_rounds_from(result, exact, contract.error * size)
