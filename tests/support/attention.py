"""Arguments for the ops of attention, and their documented bound."""

import numpy as np

from cuda_kernels.core.dtypes import numpy_dtype

from .numerics import as_tuple, assert_within_bound, normal

E4, E5 = "float8_e4m3fn", "float8_e5m2"


def dense(batch, queries, keys, heads, kv_heads, dim, dtype="bfloat16", spread=1.0):
    """q, k and v. Scores are flat for a small `spread`, and peaked for a large one."""
    q = normal((batch, queries, heads, dim), dtype, 0, spread)
    return q, *(normal((batch, keys, kv_heads, dim), dtype, seed) for seed in (1, 2))


def offsets(lengths, dtype="int32"):
    return np.cumsum([0, *lengths]).astype(dtype)


def cache(lengths, page_size, kv_heads, dim, dtype="bfloat16"):
    """Caches with shuffled pages and NaN in every unused slot, their table and their lengths."""
    counts = [-(-length // page_size) for length in lengths]
    order = np.random.default_rng(3).permutation(sum(counts) + 2)
    table = np.full((len(lengths), max(counts) + 1), -7, np.int32)
    shape = (len(order), page_size, kv_heads, dim)
    caches = [np.full(shape, np.nan, numpy_dtype(dtype)) for _ in range(2)]
    for i, (first, length) in enumerate(zip(offsets(counts), lengths, strict=False)):
        table[i, : counts[i]] = order[first : first + counts[i]]
        entries, places = np.divmod(np.arange(length), page_size)
        for seed, each in enumerate(caches):
            each[table[i, entries], places] = normal((length, kv_heads, dim), dtype, 2 * i + seed)
    return *caches, table, np.array(lengths, np.int32)


def assert_attends(op, got, *args, **options):
    assert_within_bound(op, got, *args, **options | {"return_lse": len(as_tuple(got)) > 1})
