import numpy as np

from ...core.dtypes import FLOAT8_LARGEST, convert, exact

LARGEST = {"int8": 127.0, **FLOAT8_LARGEST}
SMALLEST_SCALE = 2.0**-126


def spread(scale: np.ndarray, width: int) -> np.ndarray:
    """Repeat each group's scale for its columns."""
    scale = np.atleast_1d(exact(scale))
    return np.repeat(scale, width // scale.shape[-1], axis=-1)


def quantize(
    x: np.ndarray, dtype: str, scale: np.ndarray | None, group: int | None
) -> tuple[np.ndarray, np.ndarray]:
    x, largest = exact(x), LARGEST[dtype]
    if scale is None:
        sizes = np.abs(x).reshape(*x.shape[:-1], -1, group or x.shape[-1]).max(axis=-1)
        scale = np.where(sizes < np.inf, np.maximum(sizes / largest, SMALLEST_SCALE), np.nan)
        scale = scale.astype(np.float32)
    ratio = (x / spread(scale, x.shape[-1])).astype(np.float32).clip(-largest, largest)
    return convert(np.rint(ratio) if dtype == "int8" else ratio, dtype), scale


def dequantize(q: np.ndarray, scale: np.ndarray, dtype: str) -> np.ndarray:
    return exact(exact(q) * spread(scale, q.shape[-1]))
