import numpy as np

from ...core.dtypes import exact


def merge_attention(
    out_a: np.ndarray, lse_a: np.ndarray, out_b: np.ndarray, lse_b: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    lse_a, lse_b = exact(lse_a)[..., None], exact(lse_b)[..., None]

    def part(out: np.ndarray, own: np.ndarray, other: np.ndarray) -> np.ndarray:
        return np.where(own == -np.inf, 0, exact(out) / (1 + np.exp(other - own)))

    y = part(out_a, lse_a, lse_b) + part(out_b, lse_b, lse_a)
    return y, np.logaddexp(lse_a, lse_b)[..., 0]
