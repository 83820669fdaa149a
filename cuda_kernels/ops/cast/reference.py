import numpy as np

from ...core.dtypes import convert


def cast(x: np.ndarray, dtype: str) -> np.ndarray:
    return convert(x, dtype)
