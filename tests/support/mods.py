"""Score and mask functions, and the same as dense masks, for which attention has its own tests."""

import math

import numpy as np

import cuda_kernels as ck

from .attention import assert_attends
from .numerics import normal


def t5_bucket(distance, buckets=32, farthest=128):
    """As T5's encoder has them: exact for near keys, and by the logarithm for far ones."""
    half, size = buckets // 2, abs(distance)
    near = half // 2
    steps = np.log(np.maximum(size, 1).astype("float32") / near) / math.log(farthest / near)
    far = np.minimum(near + (steps * (half - near) + 1e-4).astype("int32"), half - 1)
    return (distance > 0) * half + np.where(size < near, size, far)


def _neighbours(b, h, q, k, width, reach):
    return (abs(q // width - k // width) <= reach) & (abs(q % width - k % width) <= reach)


# A score function, a mask function, and which of `arrays` they take. Scores are only added to.
MODS = {
    "alibi": (lambda s, b, h, q, k, slopes: s + slopes[h] * (k - q), None, "slopes"),
    "t5": (lambda s, b, h, q, k, table: s + table[t5_bucket(k - q), h], None, "table"),
    "two tables": (
        lambda s, b, h, q, k, t: (
            s + t[np.clip(k + 16 - q, 0, 31), b] * np.sin(q) + t[(q - k) % 7, h]
        ),
        None,
        "table",
    ),
    "prefix-lm": (None, lambda b, h, q, k, prefix: (k < prefix[b]) | (k <= q), "prefix"),
    "documents": (None, lambda b, h, q, k, ids: (ids[b][q] == ids[b, k]) & (k <= q), "documents"),
    "neighbourhood": (None, _neighbours, "width reach"),
    "by head": (None, lambda b, h, q, k: abs(q - k - 100 * h) < 40 * h, ""),
    "dilated": (None, lambda b, h, q, k: ((q - k) % 3 == 0) & (np.sin(k // 200) < 0.5), ""),
    "both": (
        lambda s, b, h, q, k, slopes, gain: s - gain * np.log1p(slopes[h] * abs(q - k)),
        lambda b, h, q, k, slopes, gain: (k < 4) | (q - k < 150),
        "slopes gain",
    ),
}


def arrays(batch, heads, keys):
    chance = np.random.default_rng(keys)
    return {
        "slopes": np.exp2(-np.arange(1, heads + 1) * 8 / heads).astype("float32"),
        "table": normal((32, max(heads, batch)), "bfloat16", 7),
        "prefix": chance.integers(0, keys + 1, batch),
        "documents": (chance.random((batch, keys)) < 0.005).cumsum(-1),
        "width": 37,
        "reach": 3,
        "gain": 0.75,
    }


def keywords(name, batch, heads, keys):
    score_mod, mask_mod, names = MODS[name]
    known = arrays(batch, heads, keys)
    return {
        "score_mod": score_mod,
        "mask_mod": mask_mod,
        "mod_args": tuple(known[each] for each in names.split()),
    }


def as_mask(given, batch, heads, queries, keys):
    """Run the functions on NumPy's arrays, for one sequence."""
    h, q, k = np.ix_(range(heads), range(keys - queries, keys), range(keys))
    args = [
        a.astype(float) if "float" in str(getattr(a, "dtype", "")) else a for a in given["mod_args"]
    ]
    added = np.zeros((heads, queries, keys))
    if given["score_mod"]:
        added = given["score_mod"](added, batch, h, q, k, *args)
    if given["mask_mod"]:
        added = np.where(given["mask_mod"](batch, h, q, k, *args), added, -np.inf)
    return added[None]


def assert_sequence_attends(got, q, k, v, given, batch, **options):
    """`got` is `(y, lse)`, and no array has a batch axis."""
    mask = as_mask(given, batch, q.shape[1], len(q), len(k))
    results = tuple(each[None] for each in got)
    assert_attends(ck.attention, results, q[None], k[None], v[None], mask=mask, **options)


def with_arrays(op, given):
    """The op with `mod_args` by position after its own `count` arrays, as `guarded.run` needs."""

    def call(*args, **options):
        own = len(args) - len(given["mod_args"])
        return op(*args[:own], **options | given | {"mod_args": args[own:]}, return_lse=True)

    return call


def check_dense(run, name, q, k, v, **options):
    given = keywords(name, len(q), q.shape[2], k.shape[1])
    y, lse = run(with_arrays(ck.attention, given), q, k, v, *given["mod_args"], **options)
    for i in range(len(q)):
        assert_sequence_attends((y[i], lse[i]), q[i], k[i], v[i], given, i, **options)


def check_varlen(run, name, q, k, v, query_start, key_start, **options):
    given = keywords(name, len(key_start) - 1, q.shape[1], np.diff(key_start).max())
    args = q, k, v, query_start, key_start, *given["mod_args"]
    y, lse = run(with_arrays(ck.varlen_attention, given), *args, **options)
    for i in range(len(key_start) - 1):
        own, keys = slice(*query_start[i : i + 2]), slice(*key_start[i : i + 2])
        assert_sequence_attends((y[own], lse[own]), q[own], k[keys], v[keys], given, i, **options)


def check_paged(run, name, q, k_cache, v_cache, table, lengths, query_start=None, **options):
    given = keywords(name, len(lengths), q.shape[1], lengths.max())
    args = q, k_cache, v_cache, table, lengths, *given["mod_args"]
    y, lse = run(with_arrays(ck.paged_attention, given), *args, query_start=query_start, **options)
    starts = np.arange(len(q) + 1) if query_start is None else query_start
    for i, length in enumerate(lengths):
        own, (entries, places) = (
            slice(*starts[i : i + 2]),
            divmod(np.arange(length), k_cache.shape[1]),
        )
        k, v = (each[table[i, entries], places].astype(q.dtype) for each in (k_cache, v_cache))
        assert_sequence_attends(
            (y[own], lse[own]), q[own], k, v, given, i, **{"causal": True} | options
        )
