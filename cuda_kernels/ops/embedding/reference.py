import numpy as np


def embedding(table: np.ndarray, ids: np.ndarray) -> np.ndarray:
    valid = (ids >= 0) & (ids < len(table))
    rows = np.full((*ids.shape, table.shape[1]), np.nan)
    rows[valid] = table[ids[valid]]
    return rows
