"""Ranking, routing and experts without a GPU: their references, refusals, plans and kernels."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import cases, experts
from support.attention import offsets
from support.numerics import assert_rounds_from, assert_within_bound, blank, normal
from support.weights import assert_compiles, quantized

import cuda_kernels as ck
from cuda_kernels.core.cases import Data
from cuda_kernels.core.layout import Layout
from cuda_kernels.dispatch.deferred import Deferred
from cuda_kernels.dispatch.registry import named
from cuda_kernels.ops.experts import parts

one_major = pytest.mark.one_major


def in_torch(op, *args, **kwargs):
    oracles = pytest.importorskip("support.oracles")
    kwargs = {name: oracles.doubles(each) for name, each in kwargs.items()}
    return oracles.IN_TORCH[op](*map(oracles.doubles, args), **kwargs)


@one_major
@given(st.integers(1, 300), st.integers(1, 40))
def test_top_k_against_torch(width, k):
    choices = np.float16([-np.inf, -1, -0.0, 0, 1, 2.5, np.inf, np.nan])
    x, k = np.random.default_rng(width).choice(choices, (2, 3, width)), min(k, width)
    for got, wanted in zip(ck.top_k(x, k), in_torch(ck.top_k, x, k), strict=True):
        assert np.array_equal(got, wanted, equal_nan=True)


@one_major
@given(st.lists(st.integers(0, 9), min_size=3, max_size=7), st.sampled_from([None, "swiglu"]))
def test_grouped_linear_against_torch(counts, activation):
    """The first count and the last are of rows in no group."""
    starts, groups = offsets(counts)[1:-1], len(counts) - 2
    args = normal((sum(counts), 12)), normal((groups, 6, 12), seed=1), starts, normal((groups, 6))
    wanted = in_torch(ck.grouped_linear, *args, activation=activation)
    assert_rounds_from(ck.grouped_linear(*args, activation=activation), wanted.numpy(), 1e-11)


@one_major
@pytest.mark.parametrize("activation", ["swiglu", "geglu_tanh", experts.clamped_swiglu])
def test_moe_against_torch(activation):
    arguments = experts.arguments((2, 9), 16, 8, 5, 3, "float32", True) | {"activation": activation}
    assert_rounds_from(ck.moe(**arguments), in_torch(ck.moe, **arguments).numpy(), 1e-7)
    arguments["ids"][0, :2] = [[-1, -1, -1], [0, 5, 1]]
    y = ck.moe(**arguments)
    assert not y[0, 0].any() and np.isnan(y[0, 1]).all() and np.isfinite(y[:, 2:]).all()


@one_major
def test_quantised_experts_are_their_values():
    arguments = experts.arguments((9,), 128, 64, 3, 2, "float16")
    packed = {"gate_up": quantized((3, 128, 128)), "down": quantized((3, 128, 64), "mxfp4")}
    values = {name: each.dequantize("float16") for name, each in packed.items()}
    assert np.array_equal(ck.moe(**arguments | packed), ck.moe(**arguments | values))


@one_major
@pytest.mark.parametrize("name", ["moe", "moe_backward", "grouped_linear_backward"])
def test_an_op_in_parts_is_its_reference(name):
    own, op = named(name).definition.cases, getattr(ck, name)
    arguments = own.make(Data("bfloat16"), **own.shapes()[0])
    deferred = Deferred(op, **arguments)
    arrays = deferred.inputs
    call = deferred.bind({n: Layout.contiguous(e.dtype.name, e.shape) for n, e in arrays.items()})
    got = getattr(parts, name)(call).run_on_host(call, arrays)
    assert_within_bound(op, got, **arguments)


X, STACK, STARTS = blank(6, 16), blank(3, 8, 16), offsets([1, 2, 3])
MOE = experts.arguments((6,), 16, 12, 3, 2)


@one_major
@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: ck.top_k(X, 17), ValueError, "k is 17; it must be at most 16"),
        (lambda: ck.top_k(X, 0), ValueError, "k is 0"),
        (lambda: ck.top_k(blank(5000), 2049), ValueError, "at most 2048"),
        (lambda: ck.route(blank(1025), 2), ValueError, "1024 entries at most"),
        (lambda: ck.route(X, 2, groups=4), ValueError, "pass both or neither"),
        (lambda: ck.route(X, 2, groups=3, top_groups=1), ValueError, "it must divide 16"),
        (lambda: ck.route(X, 6, groups=4, top_groups=1), ValueError, "from 2 to 4"),
        (lambda: ck.grouped_linear(X, STACK, STARTS[1:]), ValueError, "From counts, pass cumsum"),
        (lambda: ck.grouped_linear(X, STACK.mT, STARTS), ValueError, "weight has shape"),
        (lambda: ck.moe(**MOE | {"gate_up": MOE["gate_up"].mT}), ValueError, "swap its last axes"),
        (lambda: ck.moe(**MOE, activation="relu"), ValueError, "24 rows relu makes 24"),
        (lambda: ck.moe(**MOE, activation=np.tanh), ValueError, "the function makes 24"),
        (lambda: ck.moe(**MOE | {"ids": MOE["weights"]}), TypeError, "ids has dtype float32"),
    ],
)
def test_refusals(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_the_host_never_reads_the_routing(driver):
    driver.skip_compiling()
    given = {name: ck.empty(each.shape, each.dtype) for name, each in MOE.items()}
    with ck.Graph():
        ck.moe(**given)
    assert len(driver.log("launch")) == len(ck.explain(ck.moe, **given).launches)


@pytest.mark.parametrize("arch", cases.ARCHS)
def test_kernels_compile(arch):
    wide = (cases.ARCHS.index(arch) + ck.runtime.MAJOR) % 2
    assert_compiles(ck.top_k, blank(2, 100000 if wide else 1000), 20, like=arch)
    assert_compiles(ck.route, blank(2, 1024 if wide else 64), 8, groups=8, top_groups=4, like=arch)
    given = experts.arguments((300 if wide else 1,), 64, 64, 4, 2)
    assert len(assert_compiles(ck.moe, **given, like=arch, spills=64).launches) == (
        5 if wide else 2
    )
