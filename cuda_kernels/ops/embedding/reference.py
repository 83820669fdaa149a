import numpy as np

from ...core.dtypes import exact


def embedding(table: np.ndarray, ids: np.ndarray) -> np.ndarray:
    valid = (ids >= 0) & (ids < len(table))
    rows = np.full((*ids.shape, table.shape[1]), np.nan)
    rows[valid] = table[ids[valid]]
    return rows


def embedding_backward(table: np.ndarray, ids: np.ndarray, dy: np.ndarray) -> np.ndarray:
    leading = np.broadcast_shapes(ids.shape, dy.shape[:-1])
    ids, dy = np.broadcast_to(ids, leading), np.broadcast_to(dy, (*leading, dy.shape[-1]))
    valid, sums = (ids >= 0) & (ids < len(table)), np.zeros(table.shape)
    np.add.at(sums, ids[valid], exact(dy[valid]))
    return sums
