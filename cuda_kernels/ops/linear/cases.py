from collections.abc import Mapping
from typing import Any

import numpy as np

from ... import dispatch
from ...author.declaration import Arguments, Data, cases
from ...dtypes import exact
from . import reference, tiles
from .checks import FLOAT8

_TILES = [
    *(*tiles.HOPPER, *tiles.HOPPER_TIGHT, *tiles.MMA, *tiles.GENERAL),
    *(tile for pair in tiles.FEW_ROWS_TILES.values() for tile in pair),
]
_SHAPES = {tuple(getattr(tile, name, None) for name in tiles.FORCED) for tile in _TILES}


def error_of_sum(dtype: str, k: int, fast: bool) -> float:
    """The table of docs/linear.md: the error of a sum over the sum of its terms' sizes."""
    base = dispatch.named("linear").contract.error or 0
    if dtype == "int8":
        return base
    extra = 0.0
    if dtype in FLOAT8:
        extra = 2.0**-13 * (k if fast else min(k, 128))
    elif dtype == "float32" and fast:
        extra = 1e-3
    return base * max(1, k / 256) + extra


def _bound(arguments: Arguments, results: Mapping[str, np.ndarray]) -> Arguments:
    """Carry the bound on each sum through the epilogue."""

    def size(name: str, otherwise: Any = None) -> Any:
        return otherwise if arguments[name] is None else np.abs(exact(arguments[name]))

    x, activation = arguments["x"], arguments["activation"]
    affine: Arguments = arguments | dict.fromkeys(("activation", "gate", "residual"))
    sizes = {name: size(name) for name in ("x", "weight", "bias", "x_scale", "weight_scale")}
    error = reference.linear(**affine | sizes)
    error *= error_of_sum(x.dtype.name, x.shape[-1], arguments["fast"])
    error *= 1.5 if arguments["normalize"] else 1
    error *= 1.13 if activation else 1  # the steepest that any of them is
    if activation in reference.GATED:
        gate, up = np.split(np.abs(reference.linear(**affine)), 2, -1)
        of_gate, of_up = np.split(error, 2, -1)
        error = of_gate * (up + of_up) + of_up * gate
    return {"y": error * size("gate", 1) + 2.0**-23 * size("residual", 0)}


@cases(
    edges={
        "m": (130, 1, 8, 17, 64, 257),
        "n": (136, 1, 17, 264),
        "k": (208, 1, 16, 65, 1040),
        "epilogue": (1, 0),
    },
    dtypes=("bfloat16", "float16", "float32", "int8", *FLOAT8),
    space={name: [*{shape[i] for shape in _SHAPES}] for i, name in enumerate(tiles.FORCED)},
    where=lambda **tile: tuple(tile.values()) in _SHAPES,
    bound=_bound,
    spills=64,  # Hopper's largest tiles may, in their epilogue, once for each tile
    operations=lambda m, n, k, epilogue: 2 * m * n * k,
)
def linear(data: Data, m: int = 4096, n: int = 4096, k: int = 4096, epilogue: int = 0) -> Arguments:
    arguments: Arguments = {"x": data.normal(m, k), "weight": data.normal(n, k)}
    half = "bfloat16" if "8" in data.dtype else data.dtype
    if half != data.dtype:
        arguments["x_scale"] = data.normal(m, 1, dtype="float32", scale=0.1)
        arguments["weight_scale"] = data.normal(n, 1, dtype="float32", scale=0.1)
    if epilogue:
        arguments |= {name: data.normal(m, n, dtype=half) for name in ("gate", "residual")}
        arguments |= {"bias": data.normal(n, dtype=half), "activation": "gelu"}
    return arguments
