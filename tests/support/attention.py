"""Arguments for the ops of attention, and their documented bound."""

import numpy as np

import cuda_kernels as ck
from cuda_kernels.dtypes import exact, numpy_dtype

from .numerics import as_tuple, assert_rounds_from, exact_results, normal

E4, E5 = "float8_e4m3fn", "float8_e5m2"
# The table of docs/attention.md: the errors of a weight, of a tiny weight and of a product.
ERRORS = {
    "float32": (0, 0, 2e-6),
    "float16": (2.0**-11, 2.0**-33, 4e-6),
    "bfloat16": (2.0**-8, 0, 4e-6),
    E4: (2.0**-4 + 2.0**-6, 2.0**-18, 2.0**-6),
}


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


def _largest(values):
    return values.max(initial=0, where=np.isfinite(values))


def assert_attends(op, got, q, k, v, *rest, **options):
    def size(name, otherwise=1):
        return np.abs(exact(np.asarray(otherwise if options.get(name) is None else options[name])))

    options |= {"return_lse": True}
    y, lse = exact_results(op, q, k, v, *rest, **options)
    positive = {"v_scale": size("v_scale")}
    mean_size, _ = exact_results(op, q, k, np.abs(exact(v)), *rest, **options | positive)
    keys = k.shape[-3] if op is not ck.paged_attention else rest[1].max(initial=0)
    of_weight, of_tiny, of_product = ERRORS[q.dtype.name]
    q_norms = np.linalg.norm(exact(q) * size("q_scale"), axis=-1)
    k_norm = _largest(np.linalg.norm(exact(k), axis=-1)) * size("k_scale").max()
    of_score = of_product * size("scale", q.shape[-1] ** -0.5) * q_norms * k_norm
    of_score += 1e-5 * size("softcap", 0) + 2e-7 * np.where(np.isfinite(lse), np.abs(lse), 0)
    of_sum = 2e-5 * max(1, keys / 256)
    slack = (of_weight + of_sum + np.expm1(2 * np.minimum(of_score, 40)))[..., None] * mean_size
    slack += of_tiny * keys * _largest(np.abs(exact(v))) * size("v_scale").max() * (mean_size > 0)
    got = as_tuple(got)
    assert_rounds_from(got[0], y, slack)
    if len(got) > 1:
        assert_rounds_from(got[1], lse, of_score + of_sum)
