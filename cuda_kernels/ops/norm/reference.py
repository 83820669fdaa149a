import numpy as np

from ...core.dtypes import exact


def rms_norm(
    x: np.ndarray, weight: np.ndarray | None, eps: float, weight_offset: float
) -> np.ndarray:
    x = exact(x)
    y: np.ndarray = x / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + eps)
    return y if weight is None else y * (exact(weight) + weight_offset)


def add_rms_norm(
    x: np.ndarray, residual: np.ndarray, weight: np.ndarray | None, eps: float, weight_offset: float
) -> tuple[np.ndarray, np.ndarray]:
    h = exact(x) + exact(residual)
    return rms_norm(h, weight, eps, weight_offset), h


def layer_norm(
    x: np.ndarray, weight: np.ndarray | None, bias: np.ndarray | None, eps: float
) -> np.ndarray:
    x = exact(x)
    y = rms_norm(x - np.mean(x, axis=-1, keepdims=True), weight, eps, 0.0)
    return y if bias is None else y + exact(bias)


def add_layer_norm(
    x: np.ndarray,
    residual: np.ndarray,
    weight: np.ndarray | None,
    bias: np.ndarray | None,
    eps: float,
) -> tuple[np.ndarray, np.ndarray]:
    h = exact(x) + exact(residual)
    return layer_norm(h.astype(np.float32), weight, bias, eps), h


def adaln(x: np.ndarray, scale: np.ndarray, shift: np.ndarray, norm: str, eps: float) -> np.ndarray:
    y = layer_norm(x, None, None, eps) if norm == "layer" else rms_norm(x, None, eps, 0.0)
    return exact(y * (1 + exact(scale)) + exact(shift))
