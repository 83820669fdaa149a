import math

import numpy as np

from ...core.dtypes import exact

_erfc = np.vectorize(math.erfc, otypes=[np.float64])  # NumPy has none


def silu(x: np.ndarray) -> np.ndarray:
    return exact(exact(x) / (1 + np.exp(-exact(x))))


def gelu(x: np.ndarray, approximate: bool) -> np.ndarray:
    x = exact(x)
    if approximate:  # as a sigmoid, which keeps its digits in the negative tail
        return exact(x / (1 + np.exp(-2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))))
    return exact(x * _erfc(-x / math.sqrt(2)) / 2)


def swiglu(gate: np.ndarray, up: np.ndarray) -> np.ndarray:
    return exact(silu(gate) * exact(up))


def geglu(gate: np.ndarray, up: np.ndarray, approximate: bool) -> np.ndarray:
    return exact(gelu(gate, approximate) * exact(up))
