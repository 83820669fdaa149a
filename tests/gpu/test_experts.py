"""Ranking, routing, grouped GEMMs and `moe`."""

import numpy as np
import pytest
from support import experts, guarded, products
from support.attention import offsets
from support.numerics import as_tuple, assert_within_bound, normal
from support.weights import blocks, parts, quantized

import cuda_kernels as ck
from cuda_kernels.engines.gemm import packed, tiles

pytestmark = pytest.mark.gpu
COUNTS = {
    "skewed": [0, 700, 1, 0, 0, 129, 64, 7, 0],
    "all on one": [0] * 8 + [901],
    "many": [*np.random.default_rng(0).integers(0, 6, 300)],
    "none": [0] * 9,
}


@pytest.mark.parametrize(("rows", "width", "k"), [(40, 77, 9), (300, 5000, 64), (2, 1 << 20, 2048)])
@pytest.mark.parametrize("order", ["ties", "rising", "equal", "special"])
def test_top_k(rows, width, k, order):
    x = normal((rows, width), "bfloat16")
    if order == "rising":
        x = np.sort(x.astype("float32"))
    elif order == "equal":
        x[:] = 1
    elif order == "special":
        x[:, ::5], x[0, 7::31], x[1] = -0.0, np.nan, -np.inf
    for got, wanted in zip(guarded.run(ck.top_k, x, k), ck.top_k(x, k), strict=True):
        assert np.array_equal(got, wanted, equal_nan=True)


def grouped(counts, n=144, k=256, form="plain"):
    """Five rows at the end are in no group."""
    m, shape = sum(counts) + 5, (len(counts), n, k)
    given = {"x": normal((m, k), "bfloat16"), "offsets": offsets(counts), "bias": normal(shape[:2])}
    if form == "plain":
        return given | {"weight": normal(shape, "bfloat16", 1, k**-0.5)}
    return given | (blocks(m, shape) if form == "blocks" else parts(quantized(shape, form)))


def check(given, regime):
    arrays = [given.pop(name) for name in ("x", "weight", "offsets")]
    guarded.check(ck.grouped_linear, *arrays, **given, regime=regime)


@pytest.mark.parametrize("counts", COUNTS)
@pytest.mark.parametrize(
    ("regime", "form"),
    [
        *((regime, form) for regime in products.REGIMES for form in ("plain", "blocks")),
        *(("packed", "int4"), ("packed", "mxfp4"), ("few_rows", "int4"), ("mma", "mxfp4")),
    ],
)
def test_any_routing(regime, form, counts):
    with ck.force(regime):
        check(grouped(COUNTS[counts], form=form), regime)


@pytest.mark.parametrize(
    ("regime", "tile"),
    [*(("hopper", e) for e in tiles.HOPPER), *(("packed", e) for e in packed.TILES)],
)
def test_every_tile_over_several_waves(regime, tile):
    """A short group leaves a warpgroup idle, for more steps than the ring has stages."""
    given = grouped(3 * COUNTS["skewed"], 1040, 640, "int4" if regime == "packed" else "plain")
    with products.forcing(regime, tile):
        check(given, regime)


@pytest.mark.parametrize("counts", COUNTS)
@pytest.mark.parametrize("regime", ["hopper", "mma", "general"])
def test_weight_gradients(regime, counts):
    """The rows outside all groups hold NaN, which must reach no sum."""
    starts = 3 + offsets(COUNTS[counts])
    a, b = (normal((starts[-1] + 4, width), "bfloat16", width) for width in (136, 72))
    for each in (a, b):
        each[:3] = each[-4:] = np.nan
    with ck.force(regime):
        guarded.check(ck.grouped_outer, a, b, starts, regime=regime)


@pytest.mark.parametrize("tokens", [1, 20, 600])
@pytest.mark.parametrize("form", ["plain", "int4", "mxfp4"])
@pytest.mark.parametrize("like", [None, "sm_80"])
def test_moe(tokens, form, like):
    given = experts.arguments((tokens,), 256, 128, 12, 4, biased=True)
    for name in ("gate_up", "down") * (form != "plain"):
        given |= parts(quantized(given[name].shape, form), name)
    with ck.force(like=like):
        first = guarded.check(ck.moe, **given)
        assert guarded.run(ck.moe, **given).tobytes() == first.tobytes()


@pytest.mark.parametrize(("leading", "k"), [((2, 2), 3), ((3,), 10), ((5,), 1)])
@pytest.mark.parametrize("function", [False, True])
@pytest.mark.parametrize(("dtype", "like"), [("bfloat16", None), ("float32", "sm_75")])
def test_few_tokens_are_not_sorted(leading, k, function, dtype, like):
    given = experts.arguments(leading, 520, 72, 80, k, dtype, biased=True)
    given["ids"].flat[:2], given["weights"].flat[1] = (80, -1), np.nan
    given["ids"].flat[-1] = given["ids"].flat[-2] = 7
    if function:
        given["activation"] = lambda h: h[:, ::2] * np.tanh(h[:, 1::2])
    with ck.force(like=like):
        assert len(ck.explain(ck.moe, **products.on_device(given)).launches) == 2 + function
        guarded.check(ck.moe, **given)


def test_one_token_count_after_another():
    for tokens in (2, 3, 4, 7, 19, 20, 33, 90, 91, 300, 333, 600, 5):
        given = experts.arguments((tokens,), 64, 32, 8, 2)
        assert_within_bound(ck.moe, ck.moe(**products.on_device(given)).numpy(), **given)


@pytest.mark.parametrize("tokens", [2, 30])
def test_a_captured_step_follows_the_routing(tokens):
    given = experts.arguments((tokens,), 64, 32, 8, 2)
    own = products.on_device(given)
    ck.moe(**own)
    with ck.Graph() as graph:
        y = ck.moe(**own)
    for ids in (given["ids"][::-1], np.full((tokens, 2), 7), np.full((tokens, 2), -1)):
        given["ids"] = np.int32(ids)
        ck.cast(ck.to_device(given["ids"].copy()), "int32", out=own["ids"])
        graph.launch()
        assert_within_bound(ck.moe, y.numpy(), **given)


@pytest.mark.sanitized
@pytest.mark.parametrize(
    ("op", "make"),
    [
        (ck.top_k, lambda: {"x": normal((3, 40001)), "k": 70}),
        (ck.route, lambda: {"logits": normal((9, 48)), "k": 3, "groups": 4, "top_groups": 2}),
        (ck.moe, lambda: experts.arguments((1,), 72, 40, 5, 2)),
        (ck.moe, lambda: experts.arguments((150,), 72, 40, 5, 2)),
        (ck.grouped_linear, lambda: grouped([0, 70, 3], form="int4")),
        (ck.grouped_linear, lambda: grouped([0, 70, 3], form="blocks")),
    ],
)
def test_exact_allocations(op, make):
    given = make()
    got = as_tuple(op(**products.on_device(given)))
    assert_within_bound(op, tuple(each.numpy() for each in got), **given)
