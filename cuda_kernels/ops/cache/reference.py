import numpy as np

from ...core.dtypes import convert, exact
from ..rope.reference import rope


def append_kv(
    k: np.ndarray,
    v: np.ndarray,
    k_cache: np.ndarray,
    v_cache: np.ndarray,
    slots: np.ndarray,
    k_scale: np.ndarray | None,
    v_scale: np.ndarray | None,
) -> None:
    pages, page_size = k_cache.shape[:2]
    kept = (slots >= 0) & (slots.astype(np.int64) < pages * page_size)
    places = np.divmod(slots[kept], page_size or 1)
    for new, cache, scale in ((k, k_cache, k_scale), (v, v_cache, v_scale)):
        scaled = exact(new[kept]) / (1 if scale is None else exact(scale))
        cache[places] = convert(scaled, cache.dtype.name)


def rope_append_kv(
    q: np.ndarray,
    k: np.ndarray,
    v: np.ndarray,
    cos: np.ndarray,
    sin: np.ndarray,
    positions: np.ndarray,
    interleaved: bool,
    **cache: np.ndarray,
) -> np.ndarray:
    append_kv(rope(k, cos, sin, interleaved, positions[:, None]), v, **cache)
    return rope(q, cos, sin, interleaved, positions[:, None])
