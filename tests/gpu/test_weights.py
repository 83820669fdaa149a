"""4-bit and block-scaled weights in `linear`."""

import numpy as np
import pytest
from support import guarded, products
from support.numerics import assert_within_bound, normal, rounded
from support.products import E4, forcing
from support.weights import FORMS, blocks, parts, quantized

import cuda_kernels as ck
from cuda_kernels.engines.gemm import packed, tiles

pytestmark = pytest.mark.gpu
REGIMES = ("packed", *products.REGIMES)


def check(m, n, k, form="int4", dtype="bfloat16", regime=None, **more):
    weight = parts(quantized((n, k), form))
    return products.check(x=normal((m, k), dtype), **weight, regime=regime, **more)


@pytest.mark.parametrize("regime", REGIMES)
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_each_weight_is_its_dequantised_value(regime, form, dtype):
    weight = quantized((272, 384), form)
    with ck.force(regime):
        got = products.run(rounded(np.eye(384), dtype), **parts(weight))
    assert np.array_equal(got.T, weight.dequantize(dtype))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("m", "n"), [(1, 77), (2, 6400)])
def test_one_or_two_rows(form, m, n):
    with ck.force("few_rows"):
        check(m, n, 4480, form, regime="few_rows")


@pytest.mark.parametrize("group", [32, 96, 256, 1536])
@pytest.mark.parametrize("scales", ["float32", "float16"])
def test_any_group_and_scale(group, scales):
    made = ck.quantize_weight(normal((288, 1536)), "int4", group=group, scale_dtype=scales)
    weight = ck.QuantizedWeight(*made)
    assert weight.arrays[1].dtype == scales
    for m, activation in [(20, None), (200, "swiglu")]:
        products.check(x=normal((m, 1536), "bfloat16"), **parts(weight), activation=activation)


@pytest.mark.parametrize("tile", packed.TILES)
@pytest.mark.parametrize(("form", "k"), [("int4", 2176), ("mxfp4", 2208)])
def test_every_tile_whole_and_split(tile, form, k):
    for splits in (1, 3):
        with forcing("packed", tile, splits=splits):
            first = check(tile.rows + 5, 528, k, form, regime="packed")
            assert check(tile.rows + 5, 528, k, form).tobytes() == first.tobytes()


def test_rows_with_two_axes_that_do_not_merge():
    x, residual = normal((3, 50, 256), "bfloat16"), normal((3, 1, 272), "bfloat16")
    products.check(x=x, **parts(quantized((272, 256))), residual=residual, regime="packed")


@pytest.mark.parametrize("m", [12, 128, 700])
@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize("regime", ["packed", "hopper"])
def test_many_long_tiles_for_each_block(m, grouped, regime):
    """The loading warp must wait for its ring in each. The weight repeats, to be judged quickly."""
    x, weight = normal((m, 4096), "bfloat16"), quantized((48, 4096))
    tall = [np.tile(weight.packed, (1000, 1)), *(np.tile(e, 1000) for e in weight.arrays[1:3])]
    placed = ck.QuantizedWeight(*tall).map(
        lambda each: ck.to_device(each[None] if grouped else each)
    )
    op, more = (ck.grouped_linear, [np.int32([0, m])]) if grouped else (ck.linear, [])
    arrays = ck.to_device(x), placed, *map(ck.to_device, more)
    with ck.force(regime, splits=1):
        for _ in range(20):
            y = op(*arrays)
    got = y.numpy().reshape(m, 1000, 48)
    assert (got.view("u2") == got[:, :1].view("u2")).all()
    products.assert_product(got[:, 0], x, **parts(weight))


@pytest.mark.parametrize("regime", REGIMES)
@pytest.mark.parametrize("activation", ["gelu", "geglu_tanh"])
def test_the_whole_epilogue(regime, activation):
    given = products.everything((2, 7), 144, 256, activation=activation)
    del given["weight_scale"]
    with ck.force(regime):
        products.check(**given | parts(quantized(given["weight"].shape)), regime=regime)


@pytest.mark.parametrize("like", ["sm_75", "sm_80"])
@pytest.mark.parametrize("m", [3, 150])
def test_older_gpus_and_odd_widths(like, m):
    with ck.force(like=like):
        check(m, 77, 256, dtype="float16")
        check(m, 77, 96, "mxfp4")
        products.check(**blocks(m, (200, 320)))


@pytest.mark.parametrize("m", [2, 70])
def test_gptq_with_shuffled_groups(m):
    rng, x = np.random.default_rng(0), normal((m, 256), "float16")
    words = (rng.integers(1 << 32, size=shape).astype("int32") for shape in [(32, 48), (4, 6)])
    tensors = *words, normal((4, 48), "float16"), rng.permutation(np.arange(256) // 64)
    weight = ck.QuantizedWeight.from_gptq(*map(ck.to_device, tensors))
    values = ck.QuantizedWeight.from_gptq(*tensors).dequantize("float16")
    assert np.array_equal(weight.dequantize("float16").numpy(), values)
    products.assert_product(ck.linear(ck.to_device(x), weight).numpy(), x, values)


@pytest.mark.parametrize("tile", tiles.HOPPER_TIGHT)
@pytest.mark.parametrize("dtype", [E4, "bfloat16"])
def test_block_scales_on_every_tile(tile, dtype):
    with forcing("hopper", tile):
        products.check(**blocks(2500, (1300, 1168), dtype), regime="hopper")


def test_groups_from_quantize_feed_block_scales():
    given = blocks(70, (256, 512))
    given["x"], given["x_scale"] = ck.quantize(ck.to_device(normal((70, 512))), E4, group=128)
    got = ck.linear(**products.on_device(given), activation="swiglu").numpy()
    given |= {name: given[name].numpy() for name in ("x", "x_scale")}
    products.assert_product(got, **given, activation="swiglu")


@pytest.mark.sanitized
@pytest.mark.parametrize("regime", REGIMES)
def test_exact_allocations(regime):
    nibbles = {"x": normal((13, 384), "bfloat16"), **parts(quantized((144, 384)))}
    for given in [nibbles, blocks(13, (144, 400))][: 1 if regime == "packed" else 2]:
        with ck.force(regime):
            got = ck.linear(**products.on_device(given)).numpy()
        assert_within_bound(ck.linear, got, **given)


def test_groups_that_are_zero_or_not_finite():
    values = normal((8, 256), "bfloat16")
    values[0], values[1, 3], values[2, 200] = 0, np.nan, np.inf
    for name in ("int4", "mxfp4"):
        got = ck.QuantizedWeight(
            *guarded.run(ck.quantize_weight, values, name)[: 2 + (name == "int4")]
        )
        wanted = ck.QuantizedWeight.from_float(values, name).dequantize()
        assert np.array_equal(got.dequantize(), wanted, equal_nan=True)
        assert not wanted[0].any() and np.isnan(wanted[[1, 2], [4, 201]]).all()
