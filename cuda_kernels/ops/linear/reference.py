from collections.abc import Callable

import numpy as np

from ...core.contract import FLOAT32_LARGEST
from ...core.dtypes import exact
from ...engines.gemm.matrices import GATED as GATED
from ..activation.reference import gelu, silu
from .weights import applied

_ACTIVATIONS: dict[str | None, Callable[[np.ndarray], np.ndarray]] = {
    None: lambda z: z,
    "relu": lambda z: np.maximum(z, 0),
    "silu": silu,
    "gelu": lambda z: gelu(z, False),
    "gelu_tanh": lambda z: gelu(z, True),
    "swiglu": silu,
    "geglu": lambda z: gelu(z, False),
    "geglu_tanh": lambda z: gelu(z, True),
}


def activate(z: np.ndarray, activation: str | None) -> np.ndarray:
    if activation not in GATED:
        return exact(_ACTIVATIONS[activation](z))
    gate, up = np.split(z, 2, axis=-1)
    return exact(_ACTIVATIONS[activation](gate) * up)


def linear(
    x: np.ndarray,
    weight: np.ndarray,
    bias: np.ndarray | None,
    activation: str | None,
    x_scale: np.ndarray | None,
    weight_scale: np.ndarray | None,
    gate: np.ndarray | None,
    residual: np.ndarray | None,
    out_dtype: str | None,
    fast: bool,
    normalize: bool,
    eps: float,
    weight_zero: np.ndarray | None = None,
    weight_order: np.ndarray | None = None,
) -> np.ndarray:
    operands = applied(x, weight, x_scale, weight_scale, weight_zero, weight_order)
    x, weight, x_scale, weight_scale = operands.values()
    z = exact(x) @ exact(weight).swapaxes(-1, -2)
    if normalize:
        squares = np.square(exact(x)).sum(-1, keepdims=True)
        squares = np.where(squares > FLOAT32_LARGEST, np.nan, squares)
        z = z / np.sqrt(squares / max(x.shape[-1], 1) + eps)
    if x_scale is not None:
        z = z * exact(x_scale)
    if weight_scale is not None:
        z = z * exact(weight_scale).reshape(-1)
    y = activate(z if bias is None else z + exact(bias), activation)
    if gate is not None:
        y = y * exact(gate)
    return y if residual is None else y + exact(residual)


def matmul(a: np.ndarray, b: np.ndarray, out_dtype: str | None, fast: bool) -> np.ndarray:
    return np.asarray(exact(a) @ exact(b))
