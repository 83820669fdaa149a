import numpy as np

from ...dtypes import exact


def swiglu(gate: np.ndarray, up: np.ndarray) -> np.ndarray:
    gate = exact(gate)
    y: np.ndarray = gate / (1 + np.exp(-gate)) * exact(up)
    return y
