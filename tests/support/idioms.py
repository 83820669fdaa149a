"""NumPy as people write it. Each function is its own reference, in float64."""

import numpy as np
from scipy import special

from .numerics import as_tuple, assert_rounds_from, normal


def _gated(x):
    gate, up = np.split(x, 2, axis=-1)
    return gate / (1 + np.exp(-gate)) * up


def _rotated(x, w):
    half = x.shape[-1] // 2
    return x * np.cos(w) + np.concatenate([-x[..., half:], x[..., :half]], -1) * np.sin(w)


def _log_sum_exp(x):
    top = x.max(-1, keepdims=True)
    return np.log(np.exp(x - top).sum(-1)) + top[..., 0]


def _likelihood(x, ids):
    return _log_sum_exp(x) - np.take_along_axis(x, ids[..., None], -1)[..., 0]


def _patched(x):
    y = x.copy()
    y[..., :3] = 7
    y[y < -1] = -1
    y[..., -1] *= 2
    return y


def _gradients(x, y, w):
    centred = (x - x.mean(-1, keepdims=True)) / x.std(-1, keepdims=True)
    return centred * w, (y * centred).sum((0, 1)), y.sum((0, 1))


# Their parameters are named as the arrays of `arrays`.
IDIOMS = {
    "z-scores": lambda x: np.clip(
        (x - x.mean(-1, keepdims=True)) / x.std(-1, keepdims=True), -2, 2
    ),
    "cosine": lambda x, y: (
        (x * y).sum(-1) / np.linalg.norm(x, axis=-1) / np.linalg.norm(y, axis=-1)
    ),
    "log-sum-exp": _log_sum_exp,
    "likelihood": _likelihood,
    "deviance": lambda x, i: 2 * (special.xlogy(i % 5, i % 5 / np.exp(x)) + np.exp(x)).mean(),
    "gated": _gated,
    "rotated": _rotated,
    "pairs": lambda x: np.hypot(x[..., ::2], x[..., 1::2]),
    "differences": lambda x: (np.diff(x), np.abs(np.diff(x)).sum(-1)),
    "shifted rows": lambda x: x[:, 1:] - x[:, :-1],
    "transposed": lambda x: x.swapaxes(1, 2).var(-1, ddof=1),
    "outer": lambda r, w: np.exp(-((r - w) ** 2)),
    "lookup": lambda table, ids, w: np.tanh(table[ids] * w),
    "two indices": lambda table, i: table[i % 9, i % 2] * 2,
    "columns picked": lambda x, order: x[..., order] + 1,
    "stacked": lambda x: np.stack([x.min(-1), x.max(-1), x.mean(-1)], -1),
    "joined": lambda x, y, r: np.concatenate([r, x * x, y[..., :5]], -1),
    "repeated": lambda x: x * np.repeat(x[..., ::2], 2, -1),
    "turned": lambda x, y: np.flip(x, -1) - np.roll(y, 3, -1),
    "patched": _patched,
    "gradients": _gradients,
    "column moments": lambda x: (x.mean((0, 1)), (x * x).mean((0, 1)) - x.mean((0, 1)) ** 2),
    "extremes": lambda x: (x.max((0, 1)), x.min(), np.linalg.norm(x)),
    "counts": lambda x, i: ((x > 0).sum(-1), np.count_nonzero(i), i.sum((0, 1)), (i > 48).any(-1)),
    "accuracy": lambda x, ids: (x.argmax(-1) == ids, (x.argmin(-1) < ids).mean()),
    "pooled": lambda x, y: (x.mean(1) * y[:, 0], (x > y).sum(1)),
    "one axis": lambda w: (w - w.mean()) / w.std(),
    "dot": lambda w: np.dot(w, w),
    "bytes": lambda small: (small // 3 + small, small.astype("int32") << 4, small / 255),
    "float64": lambda x: np.log1p(np.square(x.astype("float64"))).sum(-1),
    "cleaned": lambda x: np.nan_to_num(np.sqrt(x), nan=-1.0) + np.fmax(np.log(x), 0),
}


def arrays(width, rows=(3, 7)):
    chance, shape = np.random.default_rng(width), (*rows, width)
    return {
        "x": normal(shape),
        "y": normal(shape, seed=1),
        "w": normal(width, seed=2),
        "r": normal((*rows, 1), seed=3),
        "table": normal((9, width), seed=4),
        "i": chance.integers(-50, 50, shape, "int32"),
        "ids": chance.integers(-9, 9, rows),
        "order": chance.permutation(width),
        "small": chance.integers(0, 256, shape, "uint8"),
    }


def arguments(function, *sizes):
    code, known = function.__code__, arrays(*sizes)
    return [known[name] for name in code.co_varnames[: code.co_argcount]]


def assert_same_as_plain(got, function, *args, error=4e-6):
    """Floats may be off by `error` times one more than the largest size in their row."""
    with np.errstate(all="ignore"):
        wide = [a.astype(float) if getattr(a, "dtype", None) == "float32" else a for a in args]
        expected = as_tuple(function(*wide))
    for result, exact in zip(map(np.asarray, as_tuple(got)), expected, strict=True):
        assert result.shape == exact.shape
        if exact.dtype.kind != "f":
            assert result.dtype == exact.dtype and np.array_equal(result, exact)
        else:
            size = np.abs(exact).max(-1, keepdims=True) if exact.ndim else np.abs(exact)
            assert_rounds_from(result, exact, error * (1 + size))
