"""Products within `fuse`. Each function also runs as it is on NumPy's arrays, in float64."""

import numpy as np
from scipy import special

import cuda_kernels as ck

from .numerics import as_tuple, assert_rounds_from, normal, rounded


def _gated(x, w, bias):
    gate, up = np.split(x @ w.T + bias, 2, axis=-1)
    return np.maximum(gate, 0) ** 2 * up


def _saved(x, w, bias):
    z = x @ w.T + bias
    return z * (1 + special.erf(z / 2**0.5)) / 2, z


def _four(x, w, a, r):
    z = x @ w.T
    return (z * r).astype("float32"), z + a, a > 0, z - a


def _many(x, w, a, b, keep, r, bias, scale):
    return np.where(keep, (x @ w.T * scale + bias) * r - r * r, a) * b + a[..., ::-1] * scale**2


# Their parameters are named as the arrays of `arrays`.
EPILOGUES = {
    "bare": lambda x, w: x @ w.T,
    "rbf": lambda x, w, r, bias, gain: np.exp(-gain * abs(r + bias[None, :] - 2 * x @ w.T)),
    "capped": lambda x, stored: 3 * np.tanh(x @ stored / 3),
    "residual": lambda x, w, bias, a: a + np.maximum(x @ w.T + bias, 0),
    "dropout": lambda x, w, keep, a: np.where(keep, x @ w.T / 0.9, 0) + a,
    "gated": _gated,
    "saved": _saved,
    "four results": _four,
    "many operands": _many,
    "labels": lambda x, w, ids, kinds: np.where(ids[..., None] == kinds, -1.0, x @ w.T),
    "positions": lambda x, w, table, ids, one: x @ w.T * one + table[ids],
    "views": lambda x, w, bias: (x[..., 1:] @ w[:, :-1].T)[1:, :, 2:] - bias[2:],
    "turned": lambda x, w, bias: (w @ x[0].T).T * bias,
    "batched": lambda x, each, a, r, bias, b: (x @ each + bias + b[:, :1]) * r + a,
    "vector": lambda x, w, r: np.sin(x @ w[0]) + r[..., 0],
    "dot": lambda x, w: -(x[0, 0] @ w[0]),
}


def arrays(m, n, k, dtype):
    chance, scale = np.random.default_rng(m), k**-0.5
    return {
        "x": normal((2, m, k), dtype),
        "w": normal((n, k), dtype, 1, scale),
        "stored": normal((k, n), dtype, 2, scale),
        "each": normal((2, k, n), dtype, 3, scale),
        "a": normal((2, m, n), dtype, 4),
        "b": normal((2, m, n), dtype, 5),
        "r": normal((2, m, 1), dtype, 6),
        "table": normal((5, n), dtype, 7),
        "bias": normal(n, dtype, 8),
        "scale": normal(n, dtype, 9),
        "keep": chance.random((2, m, n)) < 0.9,
        "one": rounded(1.5, dtype),
        "gain": 0.25,
        "ids": chance.integers(0, 5, (2, m)),
        "kinds": chance.integers(0, 5, n),
    }


def arguments(function, m, n, k, dtype="bfloat16"):
    code, known = function.__code__, arrays(m, n, k, dtype)
    return [known[name] for name in code.co_varnames[: code.co_argcount]]


def assert_same_as_plain(got, function, *args):
    """Sums of terms that have a size of about 1 err by 2e-5 of that, and quick forms by 2^-11."""
    wide = [a.astype(float) if "float" in str(getattr(a, "dtype", "")) else a for a in args]
    for result, exact in zip(
        map(np.asarray, as_tuple(got)), as_tuple(function(*wide)), strict=True
    ):
        assert result.shape == exact.shape
        if exact.dtype == bool:
            assert np.array_equal(result, exact)
        else:
            quick = 2.0**-11 * np.abs(exact) * (result.itemsize < 4)
            assert_rounds_from(result, exact, 2e-5 * (2 + np.abs(exact)) + quick)


@ck.fuse
def whole_linear(x, weight, bias, activation, x_scale, weight_scale, gate, residual, normalize):
    return ck.linear(
        x,
        weight,
        bias,
        activation=activation,
        x_scale=x_scale,
        weight_scale=weight_scale,
        gate=gate,
        residual=residual,
        normalize=normalize,
    )


def linear_arguments(m, activation, dtype, weight_dtype, n=272, k=208):
    p, eight = n >> activation.endswith("glu"), "8" in weight_dtype
    return {
        "x": normal((m, k), dtype, 0, 8 if "8" in dtype else 1),
        "weight": normal((n, k), weight_dtype, 1, 8 if eight else 0.1),
        "bias": normal(n, seed=2),
        "activation": activation,
        "x_scale": normal((m, 1), seed=3),
        "weight_scale": normal(n, "float32", 4, 0.1**eight),
        "gate": normal(p, "bfloat16", 5),
        "residual": normal((m, p), "bfloat16", 6),
        "normalize": "8" not in dtype,
    }


LINEAR_CASES = [
    ("swiglu", "bfloat16", "bfloat16"),
    ("gelu", "float16", "int8"),
    ("relu", "int8", "int8"),
    ("geglu", "float8_e4m3fn", "float8_e4m3fn"),
    ("silu", "float32", "float32"),
]
