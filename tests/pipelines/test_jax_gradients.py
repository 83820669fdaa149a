"""`jax.grad` and `jax.vmap` through `cuda_kernels.jax`."""

import itertools
from functools import partial

import numpy as np
import pytest
from support.attention import dense, offsets
from support.numerics import as_tuple, normal

import cuda_kernels as ck

gradients = pytest.importorskip("support.gradients")
pytestmark = pytest.mark.one_major

CALLS = {
    **gradients.OTHERS,
    **{
        each.name: partial(gradients.row_op, each, (3, 9, 40), "float32")
        for each in gradients.ROW_OPS
    },
    **{
        name: partial(gradients.function, name, 24, (3, 9))
        for name in ("gradients", "lookup", "likelihood", "joined")
    },
    "pooled": partial(gradients.function, "pooled", 24, (3, 9)),
    "mean": lambda: gradients.of_function(
        lambda x, w: np.square(x * w).sum(-1).mean(), normal((9, 24)), normal(24)
    ),
}


def launches(jax, function, *args):
    text = jax.jit(function).lower(*args).as_text()
    assert "while" not in text
    return text.count("@cuda_kernels")


def parts(ckj, call):
    """The call as a function of its floats that gives its floats, and those arguments."""
    places = [i for i, each in enumerate(call.args) if gradients.has_floats(each)]

    def function(*floats):
        given = dict(zip(places, floats, strict=True))
        return as_tuple(
            call.bound(ckj.wrap(call.op))(*(given.get(i, e) for i, e in enumerate(call.args)))
        )

    return function, places, [call.args[i] for i in places]


@pytest.mark.parametrize("name", CALLS)
def test_every_gradient(jax, ckj, name):
    call = CALLS[name]()
    function, places, floats = parts(ckj, call)
    later = call.later(jax.eval_shape(function, *floats))

    def both(*given):
        results, pullback = jax.vjp(function, *given)
        own = (
            np.zeros(y.shape, jax.dtypes.float0) if dy is None else dy
            for y, dy in zip(results, later, strict=True)
        )
        return results[0], dict(zip(places, pullback(tuple(own)), strict=True))

    y, found = jax.jit(both)(*floats)
    call.judge([found.get(i) for i in range(len(call.args))], later, np.asarray(y))


def assert_close(got, wanted):
    for ours, theirs in zip(got, wanted, strict=True):
        ours, theirs, size = np.float64(ours), np.float64(theirs), ours.dtype.itemsize
        assert ours.shape == theirs.shape
        finite = np.isfinite(theirs)
        assert np.array_equal(ours[~finite], theirs[~finite], equal_nan=True)
        error = np.linalg.norm((ours - theirs)[finite])
        assert error <= (2e-5 if size == 4 else 8e-3) * np.linalg.norm(theirs[finite])


MAPPED = ["linear-swiglu", "matmul-vector", "attention", "attention-bias", "embedding"]
MAPPED += ["layer_norm", "rope", "cross_entropy", "likelihood", "mean", "joined"]


@pytest.mark.parametrize(
    ("name", "shared"),
    [*itertools.product(MAPPED, [False, True]), ("loss", True), ("packed", False)],
)
def test_vmap_is_one_launch_in_both_passes(jax, ckj, on_gpu, name, shared):
    if not on_gpu and name in MAPPED and MAPPED.index(name) % 2 != shared:
        pytest.skip("the host takes every other case, and the GPU all")
    function, _, floats = parts(ckj, CALLS[name]())
    axes = [None if shared and i else 1 for i in range(len(floats))]
    stacked = [
        e if axis is None else np.stack([np.roll(e, shift, -1) for shift in range(3)], 1)
        for e, axis in zip(floats, axes, strict=True)
    ]
    every = tuple(range(len(floats)))

    def total(*given):
        return sum(
            jax.numpy.sin(jax.numpy.nan_to_num(e).astype("float32")).sum() for e in function(*given)
        )

    mapped, each = jax.vmap(function, axes), jax.vmap(jax.grad(total, every), axes)
    whole = jax.grad(lambda *given: jax.vmap(total, axes)(*given).sum(), every)
    items = [
        [e if axis is None else e[:, i] for e, axis in zip(stacked, axes, strict=True)]
        for i in range(3)
    ]
    alone = jax.jit(lambda *given: (function(*given), jax.grad(total, every)(*given)))
    results, slopes = (
        [np.stack(e) for e in zip(*own, strict=True)]
        for own in zip(*(alone(*e) for e in items), strict=True)
    )
    assert_close(jax.jit(mapped)(*stacked), results)
    assert_close(jax.jit(each)(*stacked), slopes)
    summed = [
        np.float64(g).sum(0) if a is None else np.moveaxis(g, 0, 1)
        for g, a in zip(slopes, axes, strict=True)
    ]
    assert_close(jax.jit(whole)(*stacked), summed)
    assert launches(jax, mapped, *stacked) == 1
    assert launches(jax, whole, *stacked) == 2


def test_a_shared_weight_gets_one_gradient(jax, ckj):
    x, weight = normal((256, 4, 64), "bfloat16"), normal((48, 64), "bfloat16")
    gradient = jax.grad(lambda w: jax.vmap(ckj.linear, (0, None))(x, w).sum())
    assert "256x48x64" not in jax.jit(gradient).lower(weight).as_text()


def test_scan_and_checkpoint(jax, ckj):
    x, weights = normal((5, 32)), normal((3, 32, 32), seed=1, scale=0.3)

    def plain(x, weight):
        normed = x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6)
        return x + jax.nn.silu(jax.numpy.dot(normed, weight.T, precision="highest")), None

    def ours(x, weight):
        return ckj.linear(ckj.rms_norm(x), weight, activation="silu", residual=x), None

    def slopes(layer):
        return jax.grad(lambda *given: (jax.lax.scan(layer, *given)[0] ** 2).sum(), (0, 1))(
            x, weights
        )

    assert_close(slopes(ours), slopes(plain))
    assert_close(slopes(jax.checkpoint(ours)), slopes(plain))
    assert_close(
        [jax.jacrev(lambda x: ours(x, weights[0])[0])(x)],
        [jax.jacrev(lambda x: plain(x, weights[0])[0])(x)],
    )


def _cached(ops, x):
    return ops.append_kv(x, x, x[None], x[None], np.int32([1, 0]))[0]


def _paged(ops, x):
    return ops.paged_attention(x, x[None], x[None], np.int32([[0], [0]]), np.int32([2, 1]))


@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("append_kv", _cached),
        ("paged_attention", _paged),
        ("quantize", lambda ops, x: ops.quantize(x, "int8")[1]),
        (
            "quantize",
            lambda ops, x: ops.fuse(lambda x: ck.quantize(x, "int8", scale=0.1)[0] * 0.1)(x),
        ),
    ],
)
def test_what_has_no_gradient_says_so_unless_it_is_stopped(jax, ckj, name, function):
    x = normal((2, 1, 32))
    with pytest.raises(TypeError, match=f"{name}.* has no gradient"):
        jax.grad(lambda x: function(ckj, x).sum())(x)
    got = jax.grad(lambda x: x.sum() * jax.lax.stop_gradient(function(ckj, x)).sum())(x)
    assert np.allclose(got, function(ckj, x).sum())


def test_other_derivatives_are_refused_by_name(jax, ckj):
    x = normal((2, 8))
    first = jax.grad(lambda x: (ckj.rms_norm(x) ** 3).sum())
    with pytest.raises(TypeError, match="rms_norm has no second derivative"):
        jax.grad(lambda x: first(x).sum())(x)
    with pytest.raises(TypeError, match="rms_norm has no forward-mode derivative"):
        jax.jvp(ckj.rms_norm, (x,), (x,))
    assert np.array_equal(
        jax.grad(lambda x: (x * jax.lax.stop_gradient(first(x))).sum())(x), first(x)
    )
    q, k, v = dense(1, 4, 4, 1, 1, 8)
    alibi = partial(ckj.attention, q, k, v, score_mod=lambda s, b, h, q, k, t: s + t[h] * k)
    with pytest.raises(TypeError, match=r"no gradient with respect to mod_args\[0\]"):
        jax.grad(lambda t: alibi(mod_args=(t,)).sum())(np.float32([1]))
    starts = offsets([4])
    with pytest.raises(TypeError, match="no gradient when it is given k_scale"):
        jax.grad(lambda q: ckj.varlen_attention(q, k[0], v[0], starts, starts, k_scale=2.0).sum())(
            q[0]
        )


@pytest.mark.parametrize(
    ("keys", "options"),
    [
        (12, {}),
        (12, {"is_causal": True, "scale": 0.5}),
        (20, {"is_causal": True}),
        (12, {"local_window_size": 3}),
        (12, {"local_window_size": (4, 9), "is_causal": True}),
        (5, {"local_window_size": (2, 1)}),
        (20, {"bias": normal((1, 4, 12, 20)), "mask": normal((2, 1, 12, 20)) > 1.3}),
        (20, {"query_seq_lengths": np.int32([12, 5]), "key_value_seq_lengths": np.int32([0, 7])}),
    ],
)
def test_dot_product_attention_is_jaxs(jax, ckj, keys, options):
    arrays = dense(2, 12, keys, 4, 2, 16, "float32")

    def everything(attend):
        y, pullback, lse = jax.vjp(
            partial(attend, **options, return_residual=True), *arrays, has_aux=True
        )
        return y, lse.clip(-1e3), *pullback(normal(y.shape, seed=9))

    with jax.default_matmul_precision("highest"):
        assert_close(
            everything(ckj.dot_product_attention),
            jax.jit(partial(everything, jax.nn.dot_product_attention))(),
        )


def test_a_projects_op_under_grad_and_vmap(jax, ckj, tmp_path):
    pytest.importorskip("clang")
    from support.with_backward import with_backward

    call = with_backward(tmp_path)
    mapped, dy = jax.vmap(call.bound(ckj.wrap(call.op)), (1, None), 1), normal((3, 20, 36), seed=5)
    call.judge(jax.vjp(mapped, *call.args)[1](dy), [dy])
    assert launches(jax, mapped, *call.args) == 1


def test_a_flax_module_trains_on_it(jax, ckj):
    nn = pytest.importorskip("flax.linen")
    x, mask = normal((2, 9, 16)), nn.make_causal_mask(np.ones((2, 9)))
    layer = partial(nn.MultiHeadDotProductAttention, num_heads=2, use_bias=False)
    weights = layer().init(jax.random.key(0), x)

    def slopes(**options):
        total = lambda w: (layer(**options).apply(w, x, mask=mask) ** 2).sum()  # noqa: E731
        return jax.tree.leaves(jax.grad(total)(weights))

    with jax.default_matmul_precision("highest"):
        assert_close(slopes(attention_fn=ckj.dot_product_attention), slopes())
