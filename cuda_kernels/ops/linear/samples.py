"""Random weights of each form, for the cases of the ops that take them."""

import numpy as np

from ...core.cases import Arguments, Data
from ...core.dtypes import FLOAT8, convert
from ...core.layout import Shape
from ...engines.gemm.scales import blocks

FORMS = ("plain", "int4", "mxfp4", "blocks")


def _scales(data: Data, shape: Shape, size: float, dtype: str = "float32") -> np.ndarray:
    return convert(size * data.rng.uniform(0.5, 2, shape), dtype)


def weight(data: Data, name: str, shape: Shape, form: str, size: float = 1) -> Arguments:
    """One that goes with `data.dtype`, whose values are of about that `size`."""
    *outer, n, k = shape
    if form in ("int4", "mxfp4") and "8" not in data.dtype:
        codes = data.integers(256, *outer, n, k // 2, dtype="uint8")
        if form == "mxfp4":
            powers = data.integers(3, *outer, k // 32, n) + 124 + round(np.log2(size))
            return {name: codes, f"{name}_scale": powers.astype(np.uint8)}
        groups = (*outer, k // np.gcd(k, 128), n)
        zero = data.integers(4, *groups, dtype="uint8") + 6
        scale = _scales(data, groups, size / 6, "float16")
        return {name: codes, f"{name}_scale": scale, f"{name}_zero": zero}
    if form == "blocks" and data.dtype not in ("float32", "int8"):
        dtype = data.dtype if data.dtype in FLOAT8 else FLOAT8[0]
        scale = _scales(data, (*outer, blocks(n), blocks(k)), size)
        return {name: data.normal(*shape, dtype=dtype), f"{name}_scale": scale}
    if "8" in data.dtype:
        scale = data.normal(*outer, n, 1, dtype="float32", scale=0.1 * size)
        return {name: data.normal(*shape), f"{name}_scale": scale}
    return {name: data.normal(*shape, scale=size)}


def operands(data: Data, m: int, shape: Shape, form: str) -> Arguments:
    """`x` and `weight`, with their scales."""
    arguments = {"x": data.normal(m, shape[-1])} | weight(data, "weight", shape, form)
    if "8" in data.dtype:
        groups = blocks(shape[-1]) if form == "blocks" and data.dtype in FLOAT8 else 1
        arguments["x_scale"] = data.normal(m, groups, dtype="float32", scale=0.1)
    return arguments
