"""Arguments for `linear`, and its documented bound."""

import numpy as np

import cuda_kernels as ck
from cuda_kernels.core.dtypes import exact
from cuda_kernels.engines.gemm import tiles
from cuda_kernels.ops.linear import reference

from . import guarded
from .numerics import assert_within_bound, normal, rounded

E4, E5 = FLOAT8 = ("float8_e4m3fn", "float8_e5m2")
REGIMES = ("hopper", "few_rows", "mma", "general")
ACTIVATIONS = ("relu", "silu", "gelu", "gelu_tanh", "swiglu", "geglu", "geglu_tanh")
# The dtypes of x and weight, and `fast`.
TYPES = [
    *(
        (half, other, False)
        for half in ("bfloat16", "float16")
        for other in (half, "int8", *FLOAT8)
    ),
    *((x, weight, False) for x in FLOAT8 for weight in FLOAT8),
    (E4, E4, True),
    (E5, E4, True),
    ("int8", "int8", False),
    ("float32", "float32", True),
    ("float32", "float32", False),
    ("bfloat16", "float32", False),
    ("float16", "float32", False),
]
TYPED_REGIMES = [
    (regime, x, weight, fast)
    for regime in REGIMES
    for x, weight, fast in TYPES
    if weight != "float32" or fast or regime != "mma"
]


# Every tile, with dtypes that take it.
TILES = [
    *(("hopper", "bfloat16", "bfloat16", tile) for tile in tiles.HOPPER),
    *(("hopper", E4, E4, tile) for tile in tiles.HOPPER_TIGHT),
    *(("hopper", "float16", "int8", tile) for tile in tiles.HOPPER_TIGHT),
    *(("mma", "float16", "float16", tile) for tile in tiles.MMA),
    *(
        ("few_rows", "int8", "int8", tile)
        for tile in dict.fromkeys(sum(tiles.FEW_ROWS_TILES.values(), ()))
    ),
    *(("general", "float32", "float32", tile) for tile in tiles.GENERAL),
]


SPLIT_TILES = [
    (regime, x, weight, tile)
    for regime, x, weight, tile in TILES
    if regime != "few_rows" and getattr(tile, "splits", tile.rows * tile.columns <= 128 * 128)
]


def forcing(regime, tile, **more):
    names = [name for name in tiles.FORCED if hasattr(tile, name)]
    return ck.force(regime, **{name: getattr(tile, name) for name in names}, **more)


def matrix(shape, dtype, seed=0):
    return normal(shape, dtype, seed, 40 if dtype == "int8" else 1)


def whole(shape, dtype, seed=0):
    """Integers so small that every dtype holds them, and every way of summing is exact."""
    return rounded(np.random.default_rng(seed).integers(-2, 3, shape), dtype)


def everything(leading, n, k, x="bfloat16", weight=None, activation="gelu"):
    """Keyword arguments with every part of the epilogue, for a result of `n` columns."""
    rows, weight = n << (activation in reference.GATED), weight or x
    unit = k**-0.5 / 40 ** [x, weight].count("int8")
    return {
        "x": matrix((*leading, k), x),
        "weight": matrix((rows, k), weight, 1),
        "bias": normal(rows, "bfloat16", 2),
        "activation": activation,
        "x_scale": 1 + np.abs(normal((*leading, 1), seed=3)),
        "weight_scale": normal((rows, 1), seed=4, scale=unit),
        "gate": normal((*leading, n), "bfloat16", 5),
        "residual": normal((*leading, n), "bfloat16", 6),
    }


def assert_product(got, *args, **kwargs):
    assert_within_bound(ck.linear, got, *args, **kwargs)


def run(x, weight, **kwargs):
    return guarded.run(ck.linear, x, weight, **kwargs)


def check(offsets=(), out_like=None, regime=None, **kwargs):
    got = run(offsets=offsets, out_like=out_like, regime=regime, **kwargs)
    assert_product(got, **kwargs)
    return got


def check_whole(m, n, k, x="bfloat16", weight=None, pad=0, **kwargs):
    """Sums of small integers are exact, so one term lost or taken twice shows."""
    a, b = whole((m, k + pad), x)[:, :k], whole((n, k + pad), weight or x, 1)[:, :k]
    got = run(a, b, **kwargs)
    assert np.array_equal(exact(got), exact(rounded(exact(a) @ exact(b).T, got.dtype.name)))


def on_device(arguments):
    return {k: ck.to_device(v) if isinstance(v, np.ndarray) else v for k, v in arguments.items()}
