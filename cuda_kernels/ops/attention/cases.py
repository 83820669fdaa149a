from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from ...author.declaration import Arguments, Data, cases
from ...dtypes import exact
from . import reference

PAGE_SIZE = 16
# The table of docs/attention.md: the errors of a weight, of a tiny weight and of a product.
ERRORS = {
    "float32": (0, 0, 2e-6),
    "float16": (2.0**-11, 2.0**-33, 4e-6),
    "bfloat16": (2.0**-8, 0, 4e-6),
    "float8_e4m3fn": (2.0**-4 + 2.0**-6, 2.0**-18, 2.0**-6),
}
_HEADS = {"heads": (4, 2, 34), "kv_heads": (2, 1), "dim": (64, 8, 33, 128, 256)}
_DENSE = {"batch": (2, 1), "queries": (130, 1, 193), "keys": (200, 1, 128, 129), "causal": (1, 0)}


def _largest(values: np.ndarray) -> Any:
    return values.max(initial=0, where=np.isfinite(values))


def _bound(op: str, arguments: Arguments, results: Mapping[str, np.ndarray]) -> Arguments:
    def size(name: str, otherwise: float = 1) -> Any:
        given = arguments.get(name)
        return np.abs(exact(np.asarray(otherwise if given is None else given)))

    paged = op == "paged_attention"
    q, k, v_name = arguments["q"], arguments["k" + "_cache" * paged], "v" + "_cache" * paged
    positive = {v_name: size(v_name), "v_scale": size("v_scale"), "return_lse": True}
    mean_size, lse = getattr(reference, op)(**arguments | positive)
    keys = arguments["seq_lens"].max(initial=0) if paged else k.shape[-3]
    of_weight, of_tiny, of_product = ERRORS[q.dtype.name]
    q_norms = np.linalg.norm(exact(q) * size("q_scale"), axis=-1)
    k_norm = _largest(np.linalg.norm(exact(k), axis=-1)) * size("k_scale").max()
    of_score = of_product * size("scale", q.shape[-1] ** -0.5) * q_norms * k_norm
    of_score += 1e-5 * size("softcap", 0) + 2e-7 * np.where(np.isfinite(lse), np.abs(lse), 0)
    of_sum = 2e-5 * max(1, keys / 256)
    slack = (of_weight + of_sum + np.expm1(2 * np.minimum(of_score, 40)))[..., None] * mean_size
    slack += of_tiny * keys * _largest(size(v_name)) * size("v_scale").max() * (mean_size > 0)
    return {"y": slack, "lse": of_score + of_sum}


def _operations(batch: int, queries: int, keys: int, heads: int, dim: int, **rest: int) -> int:
    side = min(queries, keys)
    seen = side * keys - side * (side - 1) // 2 if rest["causal"] else queries * keys
    return 4 * batch * heads * seen * dim


_dense = partial(
    cases,
    edges=_DENSE | _HEADS,
    space={"stages": (2, 3, 4)},
    spills=96,  # the largest tiles of the mma regime use every register, and a few words more
    operations=_operations,
)


@_dense(bound=partial(_bound, "attention"))
def attention(
    data: Data,
    batch: int = 1,
    queries: int = 4096,
    keys: int = 4096,
    heads: int = 32,
    kv_heads: int = 8,
    dim: int = 128,
    causal: int = 0,
) -> Arguments:
    k, v = (data.normal(batch, keys, kv_heads, dim) for _ in range(2))
    return {"q": data.normal(batch, queries, heads, dim), "k": k, "v": v, "causal": bool(causal)}


@_dense(bound=partial(_bound, "varlen_attention"))
def varlen_attention(
    data: Data,
    batch: int = 4,
    queries: int = 2048,
    keys: int = 2048,
    heads: int = 32,
    kv_heads: int = 8,
    dim: int = 128,
    causal: int = 0,
) -> Arguments:
    """Every other sequence gives a few of its queries and keys to the next."""
    dense = attention.make(data, batch, queries, keys, heads, kv_heads, dim, causal)
    packed = {name: dense[name].reshape(-1, *dense[name].shape[2:]) for name in "qkv"}
    for name, length in (("query_start", queries), ("key_start", keys)):
        packed[name] = np.arange(batch + 1, dtype=np.int32) * length
        packed[name][1:-1:2] -= min(length, 5)
    return dense | packed


@cases(
    edges={"batch": (3, 1, 70), "keys": (700, 1, 16, 17, 2100)} | _HEADS,
    bound=partial(_bound, "paged_attention"),
)
def paged_attention(
    data: Data,
    batch: int = 16,
    keys: int = 4096,
    heads: int = 32,
    kv_heads: int = 8,
    dim: int = 128,
) -> Arguments:
    """A step of decoding, over shuffled pages."""
    width = -(-keys // PAGE_SIZE)
    caches = {f"{n}_cache": data.normal(batch * width, PAGE_SIZE, kv_heads, dim) for n in "kv"}
    return caches | {
        "q": data.normal(batch, heads, dim),
        "block_table": data.rng.permutation(batch * width).reshape(batch, width).astype(np.int32),
        "seq_lens": np.maximum(keys - np.arange(batch, dtype=np.int32) % 4 * 5, 0),
        "return_lse": True,
    }
