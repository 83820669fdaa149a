import numpy as np

from ...dtypes import exact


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
