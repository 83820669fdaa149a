"""Split-K, transposed and repacked operands, float32 in terms, and batches, against float64."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import guarded, products
from support.numerics import assert_within_bound, normal
from support.products import E4, check, check_whole, everything, matrix, on_device, run, whole

import cuda_kernels as ck
from cuda_kernels.core.dtypes import exact

pytestmark = pytest.mark.gpu


def transposed(array, pad=0):
    """The same values, stored with the last two axes swapped, in lines padded to this multiple."""
    *batch, rows, columns = array.shape
    room = np.full((*batch, columns, rows + (-rows % pad if pad else 0)), 1, array.dtype)
    view = room[..., :rows].swapaxes(-1, -2)
    view[...] = array
    return view


@pytest.mark.parametrize(("regime", "x", "weight", "tile"), products.SPLIT_TILES)
def test_split_k_takes_each_term_once(regime, x, weight, tile):
    for m, n, k, splits in [(5, 24, 1040, 2), (tile.rows + 9, 2 * tile.columns + 8, 1168, 7)]:
        with products.forcing(regime, tile, splits=splits):
            for _ in range(2):  # the counters are zero again
                check_whole(m, n, k, x, weight, out_dtype="float16")


@pytest.mark.parametrize("tile", [t for r, x, _, t in products.SPLIT_TILES if x == "bfloat16"])
def test_split_k_of_the_last_wave_with_an_epilogue(tile):
    slots = ck.runtime.devices.get(0).card.multiprocessors // tile.cluster
    m, n = tile.rows * tile.down - 3, (2 * slots + 3) * tile.columns * tile.across - 8
    a, b = whole((m, 336), "bfloat16"), whole((n, 336), "bfloat16", 1)
    bias, residual = whole(n, "float16", 2), whole((m, n), "float16", 3)
    with products.forcing("hopper", tile, splits=3):
        got = run(a, b, bias=bias, residual=residual, out_dtype="float16")
    assert np.array_equal(got, a.astype("f4") @ b.astype("f4").T + bias + residual)


@pytest.mark.sanitized
@pytest.mark.parametrize("regime", ["hopper", "mma", "general"])
@pytest.mark.parametrize("dtype", ["bfloat16", "int8"])
def test_split_k_repeats_its_bits_on_streams_that_run_together(regime, dtype):
    arguments = everything((70,), 136, 2064, dtype, activation="swiglu")
    placed, streams = on_device(arguments), [ck.Stream() for _ in range(4)]
    with ck.force(regime, splits=5):
        results = [ck.linear(**placed, stream=stream) for stream in 3 * streams]
    products.assert_product(results[0].numpy(), **arguments)
    assert len({each.numpy().tobytes() for each in results}) == 1


@pytest.mark.parametrize("tile", [t for t in products.tiles.HOPPER if t.columns % 64 == 0])
@pytest.mark.parametrize("which", ["x", "weight", "x weight"])
def test_hopper_reads_transposed_operands_in_place(tile, which):
    for m, n, k in [(2, 8, 3), (2 * tile.rows + 1, 3 * tile.columns - 1, 200)]:
        operands = {"x": whole((m, k), "float16"), "weight": whole((n, k), "float16", 1)}
        want = exact(operands["x"]) @ exact(operands["weight"]).T
        for name in operands:
            swapped = transposed(operands[name], 8)
            operands[name] = swapped if name in which else transposed(operands[name].T, 8).T
        with products.forcing("hopper", tile, repack=0):
            assert np.array_equal(run(**operands, out_dtype="float32"), want)


@pytest.mark.parametrize("pad", [8, 2])
@pytest.mark.parametrize("rows", [64, 128])
@pytest.mark.parametrize("which", ["", "weight", "x weight"])
def test_mma_copies_transposed_and_word_aligned_operands_in_place(pad, rows, which):
    for m, n, k in [(2, 9, 3), (rows + 1, 189, 1101)]:
        operands = {"x": whole((m, k), "float16"), "weight": whole((n, k), "float16", 1)}
        want = exact(operands["x"]) @ exact(operands["weight"]).T
        for name, each in operands.items():
            operands[name] = transposed(each, pad) if name in which else transposed(each.T, pad).T
        with ck.force("mma", rows=rows):
            assert np.array_equal(run(**operands, out_dtype="float32"), want)


@pytest.mark.sanitized
@pytest.mark.parametrize("n", [136, 66])
def test_mma_copies_gated_weights_from_exact_allocations(n):
    x, weight = matrix((37, 202), "bfloat16"), matrix((202, 2 * n), "bfloat16", 1)
    for placed in (ck.to_device(weight).T, ck.to_device(weight.T.copy())):
        with ck.force("mma"):
            assert len(ck.explain(ck.linear, ck.to_device(x), placed).launches) == 1
            got = ck.linear(ck.to_device(x), placed, activation="swiglu").numpy()
        products.assert_product(got, x, weight.T, activation="swiglu")


@pytest.mark.parametrize("tile", products.tiles.HOPPER)
def test_hopper_stores_rows_that_tma_cannot(tile):
    for n in (2 * tile.columns + 1, tile.columns - 2):
        a, b = (
            whole((2, tile.rows + 19, 72), "float16"),
            whole((2, n, 72), "float16", 1).swapaxes(1, 2),
        )
        with products.forcing("hopper", tile):
            assert np.array_equal(guarded.run(ck.matmul, a, b), exact(a) @ exact(b))


@pytest.mark.parametrize("n", [136, 132])
@pytest.mark.parametrize("rows", [64, 128])
def test_a_gated_activation_on_a_transposed_weight(rows, n):
    arguments = everything((150,), n, 200, activation="swiglu")
    with ck.force("hopper", rows=rows):
        check(**arguments | {"weight": transposed(arguments["weight"], 8)})


@pytest.mark.sanitized
@pytest.mark.parametrize("regime", ["hopper", "mma"])
@pytest.mark.parametrize("dtype", ["bfloat16", E4, "float32"])
def test_repacked_operands_in_exact_allocations(regime, dtype):
    x, weight = matrix((131, 305), dtype), matrix((305, 69), dtype, 1)
    with ck.force(regime):
        arguments = ck.to_device(x), ck.to_device(weight).T
        assert len(ck.explain(ck.linear, *arguments, fast=True).launches) == 3
        got = ck.linear(*arguments, fast=True).numpy()
    products.assert_product(got, x, weight.T, fast=True)


@pytest.mark.parametrize("types", [("bfloat16",), ("float16", "int8"), (E4,)])
def test_operands_too_large_to_repack_are_gathered(types):
    arguments = everything((70,), 72, 77, *types)
    with ck.force(repack=0):
        check(**arguments | {"x": transposed(arguments["x"])}, regime="mma")


@pytest.mark.parametrize("x", ["float32", "bfloat16", "float16"])
def test_float32_in_terms_keeps_every_bit(x):
    """One term in each sum, of any size that the bounds cover."""
    powers = 2.0 ** np.arange(-120, 120)
    weight = np.float32(np.random.default_rng(0).uniform(1, 2, (240, 70)) * powers[:, None])
    weight[0, :3] = np.finfo("f4").max, -np.finfo("f4").max, 0
    with ck.force("hopper"):
        got = run(np.eye(70).astype(matrix(1, x).dtype), weight, out_dtype="float32")
    assert np.array_equal(got, weight.T)


@pytest.mark.parametrize("x", ["float32", "bfloat16"])
def test_float32_in_terms_keeps_infinities(x):
    a, b = matrix((70, 80), x), normal((72, 80), seed=1)
    b[:5], a[:5] = np.round(b[:5]), np.round(exact(a[:5]))  # with later terms of zero
    a[7, 3], a[8, 4], b[9, 5], b[10, 70], a[11, 0] = np.inf, -np.inf, np.inf, -np.inf, np.nan
    with ck.force("hopper"):
        got = check(x=a, weight=b)
    assert np.isinf(exact(got)).sum() > 200


@pytest.mark.parametrize("regime", products.REGIMES)
@pytest.mark.parametrize("dtype", ["float16", "int8"])
@pytest.mark.parametrize(("left", "right"), [((5,), (5,)), ((3, 1), (1, 4)), ((), (2, 3))])
def test_batches_in_each_regime(regime, dtype, left, right):
    a, b = whole((*left, 70, 208), dtype), whole((*right, 136, 208), dtype, 1).swapaxes(-1, -2)
    with ck.force(regime):
        assert np.array_equal(guarded.run(ck.matmul, a, b, regime=regime), exact(a) @ exact(b))


@pytest.mark.parametrize("tile", [t for t in products.tiles.HOPPER if t.columns % 64 == 0])
def test_batches_of_heads_in_each_tile(tile):
    """Heads lie between a token's other channels, as attention's do."""
    a = whole((2, 300, 3, 72), "bfloat16").swapaxes(1, 2)
    b = whole((2, 72, 3, 264), "bfloat16", 1).swapaxes(1, 2)
    with products.forcing("hopper", tile, repack=0):
        got = guarded.run(ck.matmul, a, b, out_dtype="float16")
    assert np.array_equal(got, exact(a) @ exact(b))


@settings(max_examples=40)
@given(st.data())
def test_any_matmul(data):
    batch = data.draw(st.lists(st.integers(1, 3), max_size=3))
    m, n, k = (data.draw(st.sampled_from([0, 1, 2, 17, 64, 200])) for _ in range(3))
    dtype = data.draw(st.sampled_from(["bfloat16", "float32"]))

    def operand(seed, *shape):
        if data.draw(st.integers(0, 4)) == 0:
            return matrix(k, dtype, seed)
        own = [size if data.draw(st.booleans()) else 1 for size in batch]
        made = matrix((*own[data.draw(st.integers(0, len(batch))) :], *shape), dtype, seed)
        return transposed(made) if data.draw(st.booleans()) else made

    guarded.check(ck.matmul, operand(0, m, k), operand(1, k, n))


def test_more_matrices_than_a_grid_has_rows():
    a, b = whole((70000, 3, 8), "float16"), whole((70000, 8, 8), "float16", 1)
    for regime in ("hopper", "mma", "general"):
        with ck.force(regime):
            assert np.array_equal(guarded.run(ck.matmul, a, b), a.astype("f4") @ b.astype("f4"))


def test_the_operator():
    a, b = matrix((3, 20, 30), "float32"), matrix((30, 10), "float32", 1)
    assert_within_bound(ck.matmul, (ck.to_device(a) @ ck.to_device(b)).numpy(), a, b)
    with pytest.raises(TypeError, match="on the host"):
        ck.to_device(a) @ b
