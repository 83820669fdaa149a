"""`linear` and `matmul` within `fuse`: a product, and then elementwise work."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ...engines.gemm.scales import is_along_k
from ...fusion.arrays import Traced
from ...fusion.errors import NoGraph, refuse
from ...fusion.products import product
from ...fusion.values import FLOATS, SAME, Stage
from ..activation.fused import gelu, silu

_RELU = Stage(
    "relu",
    lambda x: np.maximum(x, 0),
    reach="element",
    code="math::maximum({0}, 0.0f)",
    derivative=lambda g, result, x: {"x": np.where(x > 0, g, 0)},
)
ACTIVATIONS: dict[str | None, Callable[[Any], Any]] = {
    None: lambda z: z,
    "relu": lambda z: z._through(_RELU),
    "silu": silu,
    "gelu": lambda z: gelu(z, False),
    "gelu_tanh": lambda z: gelu(z, True),
    "swiglu": lambda z: silu(z[..., : z.shape[-1] // 2]) * z[..., z.shape[-1] // 2 :],
    "geglu": lambda z: gelu(z[..., : z.shape[-1] // 2], False) * z[..., z.shape[-1] // 2 :],
    "geglu_tanh": lambda z: gelu(z[..., : z.shape[-1] // 2], True) * z[..., z.shape[-1] // 2 :],
}


def linear(
    x: Traced,
    weight: Traced,
    bias: Any,
    activation: str | None,
    x_scale: Any,
    weight_scale: Any,
    gate: Any,
    residual: Any,
    out_dtype: str,
    fast: bool,
    normalize: bool,
    eps: Any,
    **parts: Any,
) -> Any:
    of_x, of_weight = (getattr(each, "shape", ()) for each in (x_scale, weight_scale))
    if of_x[-1:] > (1,) or is_along_k(weight.dtype.name, weight.shape[0], of_weight):
        refuse("linear with 4-bit weights or block scales", kind=NoGraph)
    z: Any = product(
        "linear", x, weight, (..., None, slice(None)), ..., fast, eps if normalize else None
    )
    if out_dtype == "int32":
        return z
    z = z.astype("float32", copy=False)
    z = z if x_scale is None else z * x_scale
    if weight_scale is not None:
        z = z * (weight_scale[:, 0] if weight_scale.ndim == 2 else weight_scale)
    z = z if bias is None else z + bias
    if activation or gate is not None:
        z = z._through(SAME, options={"saved": out_dtype if out_dtype in FLOATS else "bfloat16"})
    y = ACTIVATIONS[activation](z)
    y = y if gate is None else y * gate
    return y if residual is None else y + residual


def matmul(a: Traced, b: Traced, out_dtype: str, fast: bool) -> Any:
    rows = (..., *[None] * (b.ndim > 1), slice(None))
    columns = (..., *[None] * (a.ndim > 1), slice(None), slice(None)) if b.ndim > 1 else ...
    return product("matmul", a, b.mT if b.ndim > 1 else b, rows, columns, fast, None)
