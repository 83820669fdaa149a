"""The programs of test_jax_sharding.py."""

import sys

import jax
import numpy as np
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import cuda_kernels.jax as ckj

_chance = np.random.default_rng(0)


def normal(*shape):
    return _chance.standard_normal(shape, "float32")


@ckj.fuse
def mean_square(x, weight):
    return np.square(x * weight).sum(-1).mean()


def by_tokens(x, norm, gate_up, table, ids):
    h, _ = ckj.add_layer_norm(x, ckj.embedding(table, ids), norm)
    h = ckj.linear(h, gate_up, activation="swiglu", residual=x)
    return ckj.linear_cross_entropy(h, table, ids).mean() + mean_square(h, norm)


def by_heads(q, k, v, bias):
    return (ckj.attention(ckj.rms_norm(q), k, v, mask=bias, causal=True) ** 2).mean()


def by_features(x, up, down):
    return (ckj.matmul(ckj.gelu(ckj.linear(x, up)), down) ** 2).mean()


ROWS, HEADS = P("a", "b"), P("a", None, "b")
PROGRAMS = {
    by_tokens: [
        (normal(4, 8, 16), ROWS),
        (normal(16), P()),
        (normal(32, 16) / 4, P()),
        (normal(24, 16), P()),
        (_chance.integers(0, 24, (4, 8), "int32"), ROWS),
    ],
    by_heads: [
        *((normal(4, 6, heads, 8), HEADS) for heads in (8, 4, 4)),
        (normal(1, 8, 6, 6), P(None, "b")),
    ],
    by_features: [(normal(4, 16), P("a")), (normal(32, 16), P("b")), (normal(32, 8), P("b"))],
}


def step(function, arrays):
    return jax.value_and_grad(function, [i for i, e in enumerate(arrays) if e.dtype == "float32"])


def assert_same(got, wanted):
    for ours, theirs in zip(*map(jax.tree.leaves, (got, wanted)), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5 * np.abs(theirs).max())


def sharded(mode, function):
    kind = AxisType.Explicit if mode == "explicit" else AxisType.Auto
    mesh = jax.make_mesh((2, 4), ("a", "b"), (kind, kind))
    arrays, specs = zip(*PROGRAMS[function], strict=True)
    placed = [jax.device_put(e, NamedSharding(mesh, spec)) for e, spec in PROGRAMS[function]]
    own = function
    if mode == "manual":
        mean = lambda *shards: jax.lax.pmean(function(*shards), ("a", "b"))  # noqa: E731
        own = jax.shard_map(mean, mesh=mesh, in_specs=specs, out_specs=P())
    compiled = jax.jit(step(own, arrays)).lower(*placed).compile()
    text, (loss, gradients) = compiled.as_text(), compiled(*placed)
    assert not any(each in text for each in ("all-gather", "all-to-all", "collective-permute"))
    for gradient, array in zip(gradients, placed, strict=False):
        assert gradient.sharding.is_equivalent_to(array.sharding, array.ndim)
    assert_same((loss, gradients), step(function, arrays)(*arrays))


def cached(folder, backwards):
    """Programs that differ only in our op, in either order. None may run in another's place."""
    hits = []
    jax.monitoring.register_event_listener(lambda event, **_: hits.append("cache_hits" in event))
    x = normal(8, 16)
    placed = jax.device_put(x, NamedSharding(jax.make_mesh((8,), ("a",), (AxisType.Auto,)), P("a")))
    share = 1 / (1 + np.exp(-x))
    slopes = [(ckj.sigmoid, share * (1 - share)), (ckj.silu, share * (1 + x * (1 - share)))]
    jax.config.update("jax_compilation_cache_dir", folder)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    jax.config.update("jax_remove_custom_partitioning_ptr_from_cache_key", True)
    for op, exact in slopes[:: -1 if backwards else 1]:
        for each in (x, placed):
            assert_same(jax.jit(jax.grad(lambda x, op=op: op(x).sum()))(each), exact)
    print(sum(hits), "hits")


if __name__ == "__main__":
    mode, *more = sys.argv[1:]
    if mode == "cached":
        cached(more[0], int(more[1]))
    for function in () if mode == "cached" else [*PROGRAMS][: 2 if mode == "manual" else None]:
        sharded(mode, function)
    print("same")
