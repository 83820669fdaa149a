import numpy as np

from ...dtypes import convert


def cast(x: np.ndarray, dtype: str) -> np.ndarray:
    return convert(x, dtype)
