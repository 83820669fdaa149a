"""`fuse` without a GPU: tracing, refusals, the host path, and compilation."""

import inspect
import pickle
import struct

import numpy as np
import pytest
from hypothesis import given, settings
from support import chains
from support.chains import assert_chain_matches, fused
from support.numerics import normal

import cuda_kernels as ck
from cuda_kernels.build import nvrtc

X, W = normal((3, 24), "bfloat16"), normal(24, "bfloat16", 1)


@ck.fuse
def prologue(x, scale, shift):
    """Modulate, rotate, quantise."""
    return ck.quantize(ck.hadamard(ck.adaln(x, scale, shift)), "int8")


def plan(function, *args, like="sm_90a", **kwargs):
    with ck.force(like=like):
        return ck.explain(function, *args, **kwargs)


def check(chain, args, like="sm_90a"):
    function = fused(chain, len(args))
    assert_chain_matches(function(*args), chain, *args, error=2e-7)
    binary = nvrtc.compile_unit(plan(function, *args, like=like).unit, like)
    assert not any(binary.local_bytes.values())


@pytest.mark.parametrize("name", chains.Q8_KERNELS)
@pytest.mark.parametrize(("width", "like"), [(2048, "sm_90a"), (12288, "sm_75")])
def test_the_fused_ops_of_q8_kernels(name, width, like):
    check(*chains.q8_kernel(name, width), like)


@pytest.mark.parametrize("name", chains.SPECIAL)
def test_tables_groups_losses_and_numbers(name):
    check(*chains.special(name))


@pytest.mark.one_major
@settings(max_examples=20)
@given(chains.random_chains())
def test_random_chains(drawn):
    check(*drawn)


def test_the_kernel_loads_each_input_once_and_stores_only_results():
    source = plan(ck.fuse(lambda x, w, unused: ck.rms_norm(x * w) + x * x), X, W, X).source
    assert source.count("row.load") == 2 and source.count("row.store(") == 1
    assert "ck::hadamard<12, 2, Unit>" in plan(prologue, X, W, W).source


def test_it_is_traced_once_for_each_signature():
    seen = []

    @ck.fuse
    def scaled(x, gain, dtype="float32", *, twice=False, weight=None):
        seen.append((x.shape, x.dtype.name, dtype))
        y = ck.rms_norm(x, weight) * gain
        return (y + y if twice else y).astype(dtype)

    once = scaled(X, 2.0)
    assert np.array_equal(scaled(X, gain=1.0, twice=True), once)
    scaled(X[::-1], np.float32(3), out=once)
    assert scaled(X, 2.0, np.float16).dtype == np.float16
    scaled(X[:2], 2.0)
    assert len(seen) == 4 and seen[-1] == ((2, 24), "bfloat16", "float32")
    with pytest.raises(TypeError, match="missing a required argument: 'gain'"):
        scaled(X)
    with pytest.raises(TypeError, match="unexpected keyword argument 'grain'"):
        scaled(X, 1, grain=2)


def test_numbers_reach_the_kernel_at_run_time(driver):
    def with_constant(constant):
        return ck.fuse(lambda x, gain: ck.rms_norm(x, eps=constant) * gain + constant)

    x, function = ck.empty((2, 64)), with_constant(0.5)
    for gain in (1.5, -7.0, np.float16(3)):
        function(x, gain)
        assert struct.pack("d", gain) in driver.params()
    assert len(driver.log("launch")) == 3 and len(driver.log("plan")) == 1
    with_constant(0.25)(x, 1.0)
    assert len(driver.log("load")) == 1


def test_a_number_that_an_op_bounds_is_checked_on_each_call():
    function = ck.fuse(lambda x, eps: ck.rms_norm(x, eps=eps))
    assert np.array_equal(function(X, 0.5), ck.rms_norm(X, eps=0.5))
    with pytest.raises(ValueError, match=r"eps is -1\.0"):
        function(X, -1.0)


def test_result_dtypes():
    function = ck.fuse(lambda a, b: (a * 2, a + b, ck.silu(a) / a))
    names = [each.dtype.name for each in function(X, normal(24, "float16"))]
    assert names == ["bfloat16", "float32", "bfloat16"]


def test_out():
    function, x = ck.fuse(lambda x, w: (x * w,)), X.copy()
    assert function(x, W, out=(x,))[0] is x and np.array_equal(x, X * W)
    with pytest.raises(TypeError, match="out is not a tuple"):
        function(X, W, out=x)
    with pytest.raises(ValueError, match=r"out\[0\] overlaps w"):
        function(X, x[0], out=(x,))
    with pytest.raises(ValueError, match=r"prologue: out\[1\] has shape \(3,\)"):
        prologue(X, W, W, out=(None, np.empty(3, "float32")))
    gain = normal((3, 1))
    with pytest.raises(ValueError, match=r"out\[1\] overlaps gain"):
        ck.fuse(lambda x, gain: (x * gain, gain * 2))(X, gain, out=(None, gain))


def test_empty_input():
    q, scale = prologue(X[:0], W, W)
    assert (q.shape, scale.shape) == ((0, 24), (0, 1))
    assert plan(prologue, X[:0], W, W).regime == "empty"


def plain(x):
    return x * 2


def test_it_pickles_nests_and_keeps_its_face():
    for function, args in ((prologue, (X, W, W)), (ck.fuse(plain), (X,))):
        copy = pickle.loads(pickle.dumps(pickle.loads(pickle.dumps(function))))
        assert np.array_equal(copy(*args)[0], function(*args)[0])
    outer = ck.fuse(lambda x, w: ck.dequantize(*prologue(x, w, shift=w), "float32"))
    assert np.array_equal(outer(X, W), ck.dequantize(*prologue(X, W, W), "float32"))
    assert prologue.__doc__.startswith("Modulate")
    assert str(inspect.signature(prologue)) == "(x, scale, shift)"


TABLE = normal((3, 12), "bfloat16")


@pytest.mark.parametrize(
    ("function", "named"),
    [
        (lambda x, t: x if x else t, "a branch"),
        (lambda x, t: x * W, "ndarray from outside"),
        (lambda x, t: W * x, "ndarray from outside"),
        (lambda x, t: ck.sample(x), "sample"),
        (lambda x, t: ck.silu(x, out=x), "silu with out="),
        (lambda x, t: ck.rms_norm(x, eps=x), "rms_norm with eps="),
        (lambda x, t: ck.rope(x, t * 2, t), "rope with a computed table"),
        (lambda x, t: (x, ck.softmax(t[:, 1:])), r"softmax of shape \(3, 11\)"),
        (lambda x, t: ck.quantize(ck.rms_norm(x), "int8", group=3), "quantize with group=3"),
        (lambda x, t: ck.rope(ck.rope(x, t, t), t, t, interleaved=True), "rope"),
        (lambda x, t: ck.hadamard(ck.rope(x, t, t)), "half-split rope with hadamard"),
    ],
)
def test_what_cannot_be_fused_is_named(function, named):
    with pytest.raises(TypeError, match=f"{named}.* cannot be fused"):
        ck.fuse(function)(X, TABLE)
    assert ck.silu(X).shape == X.shape, "the trace was left open"


def test_other_mistakes():
    with pytest.raises(TypeError, match="returned None"):
        ck.fuse(lambda x: None)(X)
    with pytest.raises(TypeError, match=r"parameter \*arrays"):
        ck.fuse(lambda *arrays: arrays[0])
    with pytest.raises(TypeError, match="x must be an array"):
        ck.fuse(lambda x: x)(1.0)
    with pytest.raises(TypeError, match="same leading axes"):
        ck.fuse(lambda x, w: (x, w * 2))(X, W)
    with pytest.raises(TypeError, match="hadamard with block=<traced number>"):
        ck.fuse(lambda x, block: ck.hadamard(x, block=block))(X, 4)
    with pytest.raises(TypeError, match="loss, combined with rows"):
        ck.fuse(lambda x, t: ck.softmax(ck.cross_entropy(x, t)))(X, np.zeros(3, "int32"))
    with pytest.raises(ValueError, match=r"rms_norm: weight has shape \(3, 12\)"):
        ck.fuse(lambda x, w: ck.rms_norm(x, w))(X, TABLE)
    with pytest.raises(ValueError, match="hadamard needs the row in one block"):
        plan(ck.fuse(lambda x: ck.hadamard(ck.rms_norm(x), block=1024)), normal((1, 1 << 17)))
