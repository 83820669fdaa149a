import numpy as np

from ...core.dtypes import exact

MAX_ORDER = 32768


def factors(order: int) -> tuple[int, int] | None:
    """Split a matrix's order into 1, 12, 20 or 28, and a power of two."""
    for odd in (1, 12, 20, 28):
        if order % odd == 0 and (order // odd).bit_count() == 1 and order <= MAX_ORDER:
            return odd, order // odd
    return None


def _paley(order: int) -> np.ndarray:
    if order == 1:
        return np.ones((1, 1))
    size = order // 2 - 1
    # The elements of the field, as a + b·sqrt(-1); b is 0 in a field of prime size.
    prime = 3 if size == 9 else size
    elements = [(index % prime, index // prime) for index in range(size)]
    squares = {((a * a - b * b) % prime, 2 * a * b % prime) for a, b in elements}
    conference = np.ones((size + 1, size + 1))
    conference[1:, 1:] = [
        [1 if ((c - a) % prime, (d - b) % prime) in squares else -1 for c, d in elements]
        for a, b in elements
    ]
    np.fill_diagonal(conference, 0)
    return np.kron(conference, [[1, 1], [1, -1]]) + np.kron(np.eye(size + 1), [[1, -1], [-1, -1]])


def hadamard(x: np.ndarray, scale: float | None, block: int | None) -> np.ndarray:
    order = block or x.shape[-1]
    odd, power = factors(order) or (0, 0)
    y = _paley(odd) @ exact(x).reshape(-1, odd, power)
    for bit in range(power.bit_length() - 1):
        pairs = y.reshape(-1, 2, 1 << bit)
        y = np.stack([pairs[:, 0] + pairs[:, 1], pairs[:, 0] - pairs[:, 1]], axis=1)
    return exact(y.reshape(x.shape) * (order**-0.5 if scale is None else scale))
