import numpy as np

from ...core.dtypes import exact
from ..embedding.reference import embedding
from ..norm.reference import rms_norm


def partners(pairs: int, interleaved: bool) -> tuple[slice, slice]:
    if interleaved:
        return slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)
    return slice(0, pairs), slice(pairs, 2 * pairs)


def rope(
    x: np.ndarray,
    cos: np.ndarray,
    sin: np.ndarray,
    interleaved: bool,
    positions: np.ndarray | None,
    transposed: bool = False,
) -> np.ndarray:
    x = exact(x)
    if positions is not None:
        x = np.where(((positions >= 0) & (positions < len(cos)))[..., None], x, np.nan)
        cos, sin = embedding(cos, positions), embedding(sin, positions)
    per_channel = cos.shape[-1] == x.shape[-1]
    first, second = partners(cos.shape[-1] // (2 if per_channel else 1), interleaved)
    leading = np.broadcast_shapes(x.shape[:-1], cos.shape[:-1], sin.shape[:-1])
    y = np.broadcast_to(x, (*leading, x.shape[-1])).copy()
    for own, partner, sign in ((first, second, -1), (second, first, 1)):
        c = exact(cos[..., own] if per_channel else cos)
        s = exact(sin[..., partner if transposed else own] if per_channel else sin)
        y[..., own] = x[..., own] * c + (-sign if transposed else sign) * x[..., partner] * s
    return y


def rms_norm_rope(
    x: np.ndarray,
    weight: np.ndarray | None,
    cos: np.ndarray,
    sin: np.ndarray,
    eps: float,
    weight_offset: float,
    interleaved: bool,
    positions: np.ndarray | None,
) -> np.ndarray:
    return rope(rms_norm(x, weight, eps, weight_offset), cos, sin, interleaved, positions)
