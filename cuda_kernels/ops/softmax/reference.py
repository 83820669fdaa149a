import numpy as np

from ...core.dtypes import exact


def log_softmax(x: np.ndarray, scale: float) -> np.ndarray:
    x = exact(x)
    x = np.where(np.isinf(x) & (scale == 0), x, x * scale)  # a mask holds at any temperature
    row_max = x.max(axis=-1, keepdims=True)
    x = x - np.where(row_max == -np.inf, 0, row_max)
    total = np.exp(x).sum(axis=-1, keepdims=True)
    return exact(x - np.log(np.where(total == 0, 1, total)))


def softmax(x: np.ndarray, scale: float) -> np.ndarray:
    return exact(np.exp(log_softmax(x, scale)))


def cross_entropy(logits: np.ndarray, targets: np.ndarray, ignore_index: int) -> np.ndarray:
    logs, column = np.broadcast_arrays(log_softmax(logits, 1.0), targets[..., None])
    column = column[..., :1].astype(np.int64)
    valid = (column >= 0) & (column < logs.shape[-1])
    loss = np.where(valid, -np.take_along_axis(logs, np.where(valid, column, 0), -1), np.nan)
    return np.where(column == ignore_index, 0.0, loss)[..., 0]
