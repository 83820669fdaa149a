"""`cuda_kernels.jax`: under `jax.jit`, each op gives the bits of the plain one."""

import ctypes
import inspect
import itertools
import struct
import subprocess
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from support import calls, experts, mods
from support.attention import dense
from support.numerics import as_tuple, normal
from support.two_passes import two_passes
from support.weights import quantized

import cuda_kernels as ck
from cuda_kernels.dispatch import registry


def jitted(jax, function, args, kwargs):
    """Compile a call with its arrays as arguments, and return it with them."""
    leaves, tree = jax.tree.flatten((args, kwargs))
    arrays = {at: each for at, each in enumerate(leaves) if isinstance(each, np.ndarray)}

    def call(traced):
        args, kwargs = tree.unflatten([traced.get(at, each) for at, each in enumerate(leaves)])
        return function(*args, **kwargs)

    return jax.jit(call), arrays


@pytest.mark.parametrize("name", calls.CALLS)
def test_every_op(jax, ckj, on_gpu, name):
    op, args, kwargs = calls.CALLS[name]
    kwargs = kwargs | {
        a.name: jax.random.key(0) for a in registry.named(op).contract.inputs if a.generator
    }
    function, arrays = jitted(jax, getattr(ckj, op), args, kwargs)
    wanted = calls.expected(name, on_gpu)
    if name == "quantize-number":
        wanted[1] = np.float32(wanted[1])  # as jit returns a number
    calls.assert_same_bits(as_tuple(function(arrays)), wanted)
    text = function.lower(arrays).as_text()
    assert "@cuda_kernels" in text and "callback" not in text


def test_fused_functions_vmap_and_eager_calls(jax, ckj, on_gpu):
    @ck.fuse
    def plain(x, gain, dtype):
        return ck.quantize(ckj.rms_norm(x) * gain, dtype)

    x, fused = normal((3, 5, 80), "bfloat16"), ckj.fuse(plain)
    for gain in (2.0, -3.0):
        wanted = plain(ck.to_device(x) if on_gpu else x, gain, "int8")
        wanted = [each.numpy() for each in wanted] if on_gpu else wanted
        calls.assert_same_bits(fused(x, gain, "int8"), wanted)
        calls.assert_same_bits(jax.jit(fused, static_argnums=2)(x, gain, "int8"), wanted)
    mapped = jax.vmap(lambda rows: fused(rows, -3.0, "int8"), 1, 1)(x)
    calls.assert_same_bits(mapped, wanted)


def test_a_decoding_loop_keeps_its_caches_and_workspaces(jax, ckj, on_gpu):
    """Many calls in one program, which XLA records in a graph, run several times."""
    q, *caches = (
        normal(s, "bfloat16", i) for i, s in enumerate([(2, 4, 64), *[(160, 16, 2, 64)] * 2])
    )
    pages, lengths = np.arange(160, dtype=np.int32).reshape(2, 80), np.int32([1200, 37])

    def advance(ops, q, k_cache, v_cache, slots, lengths):
        written = ops.append_kv(q[:, :2], q[:, 2:], k_cache, v_cache, slots)
        k_cache, v_cache = written or (k_cache, v_cache)
        for _ in range(6):
            q = ops.rms_norm(ops.paged_attention(q, k_cache, v_cache, put(pages), lengths))
        return q, k_cache, v_cache

    put = jax.numpy.asarray
    compiled = jax.jit(lambda *arrays: advance(ckj, *arrays), donate_argnums=(1, 2))
    steps = [(pages[:, 0] * 16 + lengths + n, lengths + n + 1) for n in range(4)]
    got = [put(each.copy()) for each in (q, *caches)]
    for indices in steps:
        got = compiled(*got, *indices)
    put = ck.to_device if on_gpu else np.array
    wanted = [put(each) for each in (q, *caches)]
    for indices in steps:
        wanted = advance(ck, *wanted, *map(put, indices))
    calls.assert_same_bits(got, [each.numpy() for each in wanted] if on_gpu else wanted)


def test_sampling_follows_its_key(jax, ckj):
    logits = np.log(np.tile(np.float32([0.6, 0.3, 0.1]), (3000, 1)))
    draw = jax.jit(lambda key, heat: ckj.sample(logits, temperature=heat, top_k=2, rng=key))
    first, again, other = (draw(jax.random.key(seed), 1.0) for seed in (1, 1, 2))
    assert np.array_equal(first, again) and not np.array_equal(first, other)
    assert np.allclose(np.bincount(first, minlength=3) / 3000, [2 / 3, 1 / 3, 0], atol=0.035)
    assert not draw(jax.random.key(1), 0.0).any()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda ops, x: ops.rms_norm(x, x[0, :3]), ValueError, r"weight has shape \(3,\)"),
        (lambda ops, x: ops.rms_norm(x, eps=x[0, 0]), TypeError, "eps .* a number on the host"),
        (lambda ops, x: ops.rms_norm(x, out=x), TypeError, "compiler chooses out"),
        (lambda ops, x: ops.rms_norm([1.0]), TypeError, "x is of type list"),
        (lambda ops, x: ops.cast(x, "int64"), TypeError, "jax_enable_x64"),
        (lambda ops, x: ops.sample(x), TypeError, r"rng is None; it must be a jax\.random\.key"),
        (lambda ops, x: ops.sample(x, temperature=0, top_p=2.0), ValueError, "top_p is 2.0"),
        (lambda ops, x: ck.rms_norm(x), TypeError, r"use cuda_kernels\.jax"),
    ],
)
def test_refusals(jax, ckj, call, error, message):
    with pytest.raises(error, match=message):
        jax.jit(lambda x: call(ckj, x))(normal((2, 8)))


def test_numpy_in_a_fused_function(jax, ckj, on_gpu):
    def plain(x, w):
        x += 1
        return x.argmax(-1), np.tanh(x).sum(0), x[:, 1:] * w[0, 1:]

    x, w = normal((5, 80)), normal((7, 80), seed=1)
    kept = jax.numpy.asarray(x)
    best, *others = jax.jit(ckj.fuse(plain))(kept, w)
    assert best.dtype == "int32" and np.array_equal(best, x.argmax(-1))
    for got, wanted in zip(others, plain(x.copy(), w)[1:], strict=True):
        assert np.allclose(got, wanted, atol=1e-5)
    assert np.array_equal(kept, x)
    got = jax.jit(ckj.fuse(lambda x, w: ckj.sigmoid(x @ w.T)))(x, w)
    assert np.allclose(got, 1 / (1 + np.exp(-x @ w.T)), atol=1e-5)


def test_score_and_mask_functions(jax, ckj):
    q, k, v = dense(2, 150, 300, 4, 2, 64)
    given = mods.keywords("both", 2, 4, 300)
    attend = mods.with_arrays(ckj.attention, given)
    function, arrays = jitted(jax, attend, (q, k, v, *given["mod_args"]), {})
    y, lse = map(np.asarray, function(arrays))
    mods.assert_sequence_attends((y[1], lse[1]), q[1], k[1], v[1], given, 1)


@pytest.mark.one_major
def test_the_handler_for_gpus(driver, tmp_path):
    """It launches what the plain op launches, on XLA's stream and in XLA's workspace."""
    jax = pytest.importorskip("jax")
    import cuda_kernels.jax as ckj

    ckj.site.gpus = lambda: [0]
    source = Path(__file__).parents[1] / "support/xla.cpp"
    flags = ["-shared", "-fPIC", "-fpermissive", "-w", f"-I{jax.ffi.include_dir()}"]
    subprocess.run(["c++", *flags, source, "-o", tmp_path / "xla.so"], check=True)
    execute, address = ctypes.CDLL(str(tmp_path / "xla.so")).execute, ctypes.c_void_p
    execute.restype, unwrap = ctypes.c_char_p, ctypes.pythonapi.PyCapsule_GetPointer
    unwrap.restype = address
    handler = address(unwrap(ctypes.py_object(ck.runtime.xla.HANDLERS["CUDA"]), None))

    def run(site, inputs, results):
        addresses = (address * 32)(*inputs, *results)
        return execute(handler, site, address(77), addresses, len(inputs), len(results))

    scratch = ck.empty(1 << 23, "uint8")
    for name in ("linear-int8", "rms_norm", "paged_attention"):
        op, args, kwargs = calls.CALLS[name]
        function, arrays = jitted(jax, getattr(ckj, op), args, kwargs)
        function.lower(arrays)
        key, site = list(ck.runtime.xla.sites.items())[-1]
        op, args, kwargs = calls.converted(name, ck.to_device)
        result, layout = getattr(ck, op)(*args, **kwargs), registry.named(op).contract.struct
        wanted = bytearray(driver.params()[: layout.size])
        if site.scratch:
            struct.pack_into(
                "QQ", wanted, layout.field("counters").offset, scratch.ptr, scratch.ptr + 256
            )
        given = inspect.signature(getattr(ck, op)).bind(*args, **kwargs).arguments
        inputs = [given[site.job.instance.operation.input_names[i]].ptr for i in site.job.arrays]
        results = [each.ptr for each in (*as_tuple(result), *[scratch] * bool(site.scratch))]
        assert run(key, inputs, results) is None and driver.last("launch").stream == 77
        got = bytearray(driver.params()[: layout.size])
        for each in layout.fields:  # the stand-in writes only the first word of a tensor map
            if each.name.endswith("_map"):
                rest = slice(each.offset + 8, each.offset + 128)
                got[rest] = wanted[rest]
        assert got == wanted
    assert [(each.kind, each.stream) for each in driver.log()[-2:]] == [
        ("clear", 77),
        ("launch", 77),
    ]

    assert b"traced by another process" in run(b"unknown", inputs, results)
    assert b"not aligned" in run(key, [inputs[0] + 2, *inputs[1:]], results)
    driver.fail("cuLaunchKernelEx")
    assert b"cuLaunchKernelEx failed" in run(key, inputs, results)


@pytest.mark.one_major
def test_the_example(example, jax, on_gpu):
    place, distance = example("with_jax.py").split("%")[0].split(", int8 is ")
    assert ("cuda" in place) == on_gpu and float(distance) < 2


def test_a_projects_op_with_two_passes(jax, ckj, on_gpu, tmp_path):
    pytest.importorskip("clang")
    op, x = ck.load(two_passes(tmp_path)).unit_rows, normal((300, 40))
    twice = jax.jit(lambda x: ckj.wrap(op)(ckj.wrap(op)(x)))
    for scale in (100, 1, 1):
        assert np.allclose(twice(scale * x), op(op(x)), 1e-5, 0)


def test_explain_and_rope_tables(jax, ckj, on_gpu):
    x = jax.numpy.ones((300, 64))
    assert ck.explain(ckj.rms_norm, x).op == "rms_norm"
    with ck.force(like="sm_80"):
        assert ck.explain(ckj.sample, x, rng=jax.random.key(0)).regime == "narrow"
        assert ck.explain(ckj.fuse(lambda x: x * 2), x).regime == "tiled"
        assert ck.explain(ckj.attention, *[x[None, :, None]] * 3).regime == "general"
    tables = ckj.rope_tables(9, 8, dtype="bfloat16")
    assert all(isinstance(each, jax.Array) for each in tables)
    calls.assert_same_bits(tables, ck.rope_tables(9, 8, dtype="bfloat16"))


def test_a_result_varies_like_its_inputs_under_shard_map(jax, ckj, on_gpu):
    mesh = jax.sharding.Mesh(np.array(jax.devices("cuda" if on_gpu else "cpu")[:1]), ("rows",))
    rows, whole = jax.sharding.PartitionSpec("rows"), jax.sharding.PartitionSpec()

    @partial(jax.shard_map, mesh=mesh, in_specs=(rows, whole), out_specs=rows)
    def layers(x, weights):
        return jax.lax.scan(lambda x, weight: (ckj.rms_norm(x, weight), None), x, weights)[0]

    x, weights = normal((4, 8)), normal((2, 8), seed=1)
    wanted = ck.rms_norm(ck.rms_norm(x, weights[0]), weights[1])
    assert np.allclose(jax.jit(layers)(x, weights), wanted, 1e-5, 0)


def test_flax_modules(jax, ckj):
    nn, nnx = pytest.importorskip("flax.linen"), pytest.importorskip("flax.nnx")
    x, key = normal((2, 3, 10, 32)), jax.random.key(0)
    real = np.arange(10) < np.array([[10, 6, 1], [3, 10, 9]])[..., None]
    causal, padded = nn.make_causal_mask(x[..., 0]), nn.make_attention_mask(real, real)

    def linen(mask, **settings):
        layer = nn.MultiHeadDotProductAttention(4, dropout_rate=0.1, **settings)
        return layer.init_with_output(key, x, mask=mask, deterministic=True)[0]

    def new(mask, **settings):
        layer = nnx.MultiHeadAttention(4, 32, decode=False, rngs=nnx.Rngs(0), **settings)
        return layer(x, mask=mask)

    with jax.default_matmul_precision("highest"):
        for run, mask in itertools.product((linen, new), (None, causal, padded)):
            assert np.allclose(run(mask, attention_fn=ckj.flax_attention), run(mask), atol=1e-5)
        q, bias = normal((2, 10, 4, 8)), normal((4, 10, 10), seed=1)
        for mask in (None, padded[:, 0]):
            theirs = nn.dot_product_attention(q, q, q, bias, mask)
            assert np.allclose(ckj.flax_attention(q, q, q, bias, mask), theirs, atol=1e-5)
        for keys in (q, q[:, :7]):
            theirs = jax.nn.dot_product_attention(q, keys, keys, is_causal=True)
            assert np.allclose(ckj.flax_attention(q, keys, keys, is_causal=True), theirs, atol=1e-5)
        x = x[0]
        assert np.allclose(
            linen(causal[0] > 0, attention_fn=ckj.attention), linen(causal[0]), atol=1e-5
        )
    with pytest.raises(TypeError, match=r"use attention_fn=cuda_kernels\.jax\.flax_attention"):
        linen(causal[0], attention_fn=ckj.attention)
    for function in (ckj.attention, ckj.flax_attention):
        with pytest.raises(ValueError, match="no dropout"):
            nn.MultiHeadDotProductAttention(4, dropout_rate=0.1, attention_fn=function).init(
                {"params": key, "dropout": key}, x, deterministic=False
            )


def test_quantised_experts_are_a_pytree(jax, ckj, on_gpu):
    given = experts.arguments((9,), 128, 64, 3, 2)
    given |= {"gate_up": quantized((3, 128, 128)), "down": quantized((3, 128, 64), "mxfp4")}
    own = {"activation": experts.clamped_swiglu}
    wanted = ck.moe(**jax.tree.map(ck.to_device if on_gpu else np.asarray, given), **own)
    got = jax.jit(lambda given: ckj.moe(**given, **own))(given)
    calls.assert_same_bits([got], [wanted.numpy() if on_gpu else wanted])
