"""Fused functions against the same ops in float64."""

import numpy as np
import pytest
from hypothesis import given, seed, settings
from support import chains
from support.chains import assert_chain_matches, fused
from support.guarded import run
from support.numerics import normal

import cuda_kernels as ck

pytestmark = pytest.mark.gpu


def check(chain, args):
    assert_chain_matches(run(fused(chain, len(args)), *args), chain, *args)


@pytest.mark.parametrize("name", chains.Q8_KERNELS)
@pytest.mark.parametrize("width", [pytest.param(2048, marks=pytest.mark.sanitized), 12288, 16384])
def test_the_fused_ops_of_q8_kernels(name, width):
    check(*chains.q8_kernel(name, width))


@pytest.mark.sanitized
@pytest.mark.parametrize("name", chains.SPECIAL)
@pytest.mark.parametrize("width", [384, 6144])
def test_tables_groups_losses_and_numbers(name, width):
    check(*chains.special(name, width))


@pytest.mark.parametrize("name", ["lookup", "weighted loss", "groups in and out", "numbers"])
@pytest.mark.parametrize("like", [None, "sm_75"])
def test_rows_wider_than_a_block(name, like):
    with ck.force(like=like):
        check(*chains.special(name, 384 * 128))


@pytest.mark.parametrize("number", range(12))
def test_random_chains(number):
    @seed(number)
    @settings(max_examples=8)
    @given(chains.random_chains())
    def attempt(drawn):
        check(*drawn)

    attempt()


@pytest.mark.parametrize("eps", [0.0, 2.0**-120, 2.0**-100, 1e-6])
def test_a_norm_of_tiny_and_huge_rows(eps):
    def chain(ck, x, scale):
        return ck.rms_norm(x, eps=eps), ck.adaln(x, scale, scale, eps=eps)

    sizes = np.float32([[1e-40], [1e-20], [1e-15], [1], [1e30]])
    check(chain, (normal((5, 520)) * sizes, normal((520,), seed=1)))


def test_intermediates_stay_in_float32_unless_cast():
    x = normal((4, 520), "bfloat16")
    kept, cut = ck.fuse(lambda x: ((x + 512) - 512, (x + 512).astype("bfloat16") - 512))(
        ck.to_device(x)
    )
    wide = x.astype("float32") + 512
    assert np.array_equal(kept.numpy(), (wide - 512).astype(x.dtype))
    assert np.array_equal(cut.numpy(), wide.astype(x.dtype) - 512)


def test_in_place_on_a_stream_and_in_a_graph():
    def chain(ck, x, residual, gain):
        return ck.add_layer_norm(x * gain, residual)

    x, residual, function = normal((5, 1032)), normal((5, 1032), seed=1), fused(chain, 3)
    for gain in (2.0, -3):
        arrays = ck.to_device(x), ck.to_device(residual)
        function(*arrays, gain, out=arrays, stream=ck.Stream())
        assert_chain_matches(tuple(each.numpy() for each in arrays), chain, x, residual, gain)
    with ck.Graph() as graph:
        results = function(*arrays, 0.5)
    arrays[0][...], arrays[1][...] = residual, x
    graph.launch()
    assert_chain_matches(tuple(each.numpy() for each in results), chain, residual, x, 0.5)


def test_results_follow_the_first_array():
    cupy = pytest.importorskip("cupy")
    y = ck.fuse(lambda gain, x: gain * x)(2, cupy.ones(3, "float32"))
    assert isinstance(y, cupy.ndarray) and y.tolist() == [2, 2, 2]
