"""`cuda_kernels.jax`: under `jax.jit`, each op gives the bits of the plain one."""

import ctypes
import struct
import subprocess
from importlib import metadata
from pathlib import Path

import numpy as np
import pytest
from support import calls
from support.numerics import as_tuple, normal

import cuda_kernels as ck
from cuda_kernels import dispatch


@pytest.fixture
def jax(on_card):
    module = pytest.importorskip("jax")
    if on_card and not any(metadata.distributions(name=f"jax-cuda{ck.runtime.MAJOR}-plugin")):
        pytest.skip("JAX is not built for this CUDA major, and would load another NVRTC")
    with module.default_device(module.devices("cuda" if on_card else "cpu")[0]):
        yield module


@pytest.fixture
def ckj(jax):
    import cuda_kernels.jax

    return cuda_kernels.jax


def jitted(jax, function, args, kwargs):
    """Compile a call with its arrays as arguments, and return it with them."""
    leaves, tree = jax.tree.flatten((args, kwargs))
    arrays = {at: each for at, each in enumerate(leaves) if isinstance(each, np.ndarray)}

    def call(traced):
        args, kwargs = tree.unflatten([traced.get(at, each) for at, each in enumerate(leaves)])
        return function(*args, **kwargs)

    return jax.jit(call), arrays


def test_the_calls_cover_every_op():
    assert {op for op, _, _ in calls.CALLS.values()} == set(ck.runtime.ops.__all__)


@pytest.mark.parametrize("name", calls.CALLS)
def test_every_op(jax, ckj, on_card, name):
    op, args, kwargs = calls.CALLS[name]
    function, arrays = jitted(jax, getattr(ckj, op), args, kwargs)
    wanted = calls.expected(name, on_card)
    if name == "quantize-number":
        wanted[1] = np.float32(wanted[1])  # as jit returns a number
    calls.assert_same_bits(as_tuple(function(arrays)), wanted)
    text = function.lower(arrays).as_text()
    assert "@cuda_kernels" in text and "callback" not in text


def test_fused_functions_vmap_and_eager_calls(jax, ckj, on_card):
    @ck.fuse
    def plain(x, gain, dtype):
        return ck.quantize(ckj.rms_norm(x) * gain, dtype)

    x, fused = normal((3, 5, 80), "bfloat16"), ckj.fuse(plain)
    for gain in (2.0, -3.0):
        wanted = plain(ck.to_device(x) if on_card else x, gain, "int8")
        wanted = [each.numpy() for each in wanted] if on_card else wanted
        calls.assert_same_bits(fused(x, gain, "int8"), wanted)
        calls.assert_same_bits(jax.jit(fused, static_argnums=2)(x, gain, "int8"), wanted)
    mapped = jax.vmap(lambda rows: fused(rows, -3.0, "int8"), 1, 1)(x)
    calls.assert_same_bits(mapped, wanted)


def test_a_decoding_loop_keeps_its_caches_and_scratch(jax, ckj, on_card):
    """Many calls in one program, which XLA records in a graph, run several times."""
    _, (q, *caches, pages, lengths), _ = calls.converted("paged_attention", np.asarray)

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
    put = ck.to_device if on_card else np.array
    wanted = [put(each) for each in (q, *caches)]
    for indices in steps:
        wanted = advance(ck, *wanted, *map(put, indices))
    calls.assert_same_bits(got, [each.numpy() for each in wanted] if on_card else wanted)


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


def test_gradients_are_refused(jax, ckj):
    with pytest.raises(ValueError, match="cannot be differentiated"):
        jax.grad(lambda x: ckj.rms_norm(x).sum())(normal((2, 8)))


@pytest.mark.one_major
def test_the_handler_for_cards(driver, tmp_path):
    """It launches what the plain op launches, on XLA's stream and in XLA's scratch."""
    jax = pytest.importorskip("jax")
    import cuda_kernels.jax as ckj

    ckj._cards = lambda: [0]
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
        jax.eval_shape(function, arrays)
        key, site = list(ck.runtime.xla.sites.items())[-1]
        op, args, kwargs = calls.converted(name, ck.to_device)
        result, layout = getattr(ck, op)(*args, **kwargs), dispatch.named(op).contract.struct
        wanted = bytearray(driver.params()[: layout.size])
        if site.scratch:
            struct.pack_into("Q", wanted, layout.field("scratch").offset, scratch.ptr)
        inputs = [each.ptr for each in (*args, *kwargs.values()) if hasattr(each, "ptr")]
        results = [result.ptr, scratch.ptr][: 1 + bool(site.scratch)]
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
def test_the_example(example, jax, on_card):
    place, distance = example("with_jax.py").split("%")[0].split(", int8 is ")
    assert ("cuda" in place) == on_card and float(distance) < 2
