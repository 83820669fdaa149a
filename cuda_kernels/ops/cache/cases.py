import numpy as np

from ...author.declaration import Arguments, Data, cases
from ..rope.tables import rope_tables

PAGE_SIZE = 16
EDGES = {"tokens": (7, 1, 300), "kv_heads": (2, 1, 33), "dim": (64, 2, 21, 80, 256)}


def _moved(arguments: Arguments) -> int:
    return int(2 * sum(arguments[name].nbytes for name in "qkv" if name in arguments))


@cases(edges=EDGES, moved=_moved)
def append_kv(data: Data, tokens: int = 16384, kv_heads: int = 8, dim: int = 128) -> Arguments:
    """Some slots are out of range, on either side."""
    pages = tokens // PAGE_SIZE + 1
    slots = data.rng.permutation(pages * PAGE_SIZE + 4)[:tokens] - 2
    new = {name: data.normal(tokens, kv_heads, dim) for name in "kv"}
    caches = {f"{name}_cache": data.normal(pages, PAGE_SIZE, kv_heads, dim) for name in "kv"}
    return new | caches | {"slots": slots.astype(np.int32)}


@cases(edges=EDGES, moved=_moved)
def rope_append_kv(data: Data, tokens: int = 16384, kv_heads: int = 8, dim: int = 128) -> Arguments:
    cos, sin = rope_tables(99, dim // 2 * 2)
    turned = {"cos": cos, "sin": sin, "positions": data.integers(99, tokens)}
    q = data.normal(tokens, 4 * kv_heads, dim)
    return append_kv.make(data, tokens, kv_heads, dim) | turned | {"q": q}
