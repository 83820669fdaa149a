"""`attention`, `varlen_attention` and `merge_attention` against float64."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import guarded
from support.attention import E4, assert_attends, dense, offsets
from support.numerics import FLOATS, assert_rounds_from, exact_results, normal, rounded

import cuda_kernels as ck
from cuda_kernels.core.dtypes import exact

pytestmark = pytest.mark.gpu
REGIMES = ("hopper", "mma", "general")
every_regime = pytest.mark.parametrize("regime", REGIMES)


def check(*args, op=ck.attention, regime=None, offsets=(), out_like=None, **options):
    placing = {"regime": regime, "offsets": offsets, "out_like": out_like}
    with ck.force(regime):
        got = guarded.run(op, *args, return_lse=True, **placing, **options)
    assert_attends(op, got, *args, **options)
    return got


@every_regime
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("dim", [32, 64, 128, 256])
def test_flat_and_peaked_scores(regime, dtype, dim):
    for spread, causal in [(0.1, False), (1, True), (12, False)]:
        arguments = dense(2, 200, 333, 6, 2, dim, dtype, spread)
        first = check(*arguments, regime=regime, causal=causal)
    assert check(*arguments, regime=regime)[0].tobytes() == first[0].tobytes()


@pytest.mark.parametrize("dim", [1, 8, 24, 40, 72, 80, 88, 96, 100, 129, 136, 192, 200, 255])
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_other_head_sizes(dim, dtype):
    check(*dense(1, 70, 150, 2, 1, dim, dtype), causal=True)


@pytest.mark.parametrize("groups", [2, 3])
@pytest.mark.parametrize(
    ("dim", "dtype"), [*((d, "bfloat16") for d in (32, 64, 72, 96)), (128, E4)]
)
def test_two_and_three_warpgroups(groups, dim, dtype):
    for (queries, keys, heads), options in [
        ((193, 400, 1), {"causal": True}),
        ((385, 129, 1), {}),
        ((100, 300, 5), {"window": 150}),
        ((400, 400, 1), {"radius": 70, "mask": normal(400) > -1}),
    ]:
        arguments = dense(2, queries, keys, 2 * heads, 2, dim, dtype)
        with ck.force("hopper", groups=groups):
            got = guarded.run(ck.attention, *arguments, return_lse=True, **options)
        assert_attends(ck.attention, got, *arguments, **options)


@every_regime
@pytest.mark.parametrize(
    ("dim", "dtype"), [(64, "bfloat16"), (128, "float16"), (256, "bfloat16"), (128, E4)]
)
def test_lengths_around_tile_edges(regime, dim, dtype):
    """With equal scores, lse counts the keys that each query saw."""
    edges = [edge + off for edge in (32, 64, 80, 128, 176, 192, 256) for off in (-1, 0, 1)]
    for queries, keys in zip([1, *edges], [*edges[::-1], 1], strict=True):
        q, k, v = dense(1, queries, keys, 1, 1, dim, dtype, spread=0)
        _, lse = check(q, k, v, regime=regime, causal=bool(queries % 2))
        seen = (
            (np.arange(queries) + keys - queries + 1).clip(0) if queries % 2 else [keys] * queries
        )
        assert np.array_equal(np.rint(np.exp(lse[0, :, 0])), seen)


@every_regime
@pytest.mark.parametrize("dim", [64, 128, 256])
def test_8_bits_with_scales(regime, dim):
    q, k, v = dense(2, 200, 700, 4, 2, dim, "float32")
    (q, q_scale), (k, _), (v, _) = (
        ck.quantize(q, E4),
        *(ck.quantize(a, E4, scale=0.02) for a in (k, v)),
    )
    v_scale = np.float32([0.02, 0.01, -0.03, 1]).reshape(2, 1, 2, 1)
    scales = {"q_scale": q_scale, "k_scale": 0.02, "v_scale": v_scale}
    y, _ = check(q, k, v, regime=regime, **scales)
    (want,) = exact_results(ck.attention, q, k, v, **scales)
    assert y.dtype == "bfloat16" and np.linalg.norm(exact(y) - want) < 0.03 * np.linalg.norm(want)


@every_regime
@pytest.mark.parametrize(
    ("dim", "dtype"), [(32, E4), (64, E4), (128, E4), (192, E4), (256, E4), (128, "bfloat16")]
)
def test_each_query_retrieves_its_own_value(regime, dim, dtype):
    _, k, v = dense(1, 1, 300, 1, 1, dim, dtype)
    k, order = rounded(np.sign(exact(k) + 1e-9), dtype), np.random.default_rng(0).permutation(300)
    y, _ = check(k[:, order], k, v, regime=regime, scale=16.0)
    assert np.allclose(exact(y), exact(v[:, order]), rtol=2e-3, atol=1e-6)


@pytest.mark.parametrize("dim", [7, 64, 72, 256])
def test_float32_on_tensor_cores(dim):
    for spread, options in [(0.1, {"mask": normal((200, 333))}), (1, {"causal": True}), (12, {})]:
        check(*dense(2, 200, 333, 6, 2, dim, "float32", spread), regime="mma", fast=True, **options)
    check(*dense(1, 3, 5000, 2, 2, dim, "float32"), regime="mma", fast=True)


@pytest.mark.parametrize("snakes", [0, 1])
def test_both_orders_of_causal_tiles(snakes):
    arguments = dense(3, 700, 700, 24, 24, 32)
    with ck.force("hopper", snakes=snakes):
        got = guarded.run(ck.attention, *arguments, causal=True, return_lse=True)
    assert_attends(ck.attention, got, *arguments, causal=True)


def test_8_bit_sums_keep_their_digits_over_many_keys():
    q, k, v = dense(1, 64, 40000, 1, 1, 64, E4, spread=0)
    y, _ = check(q, k, rounded(np.abs(exact(v)), E4), regime="hopper", out_dtype="float32")
    assert np.allclose(y, np.abs(exact(v)).mean(1), rtol=1e-3)


@every_regime
@pytest.mark.parametrize(
    "options",
    [
        {"window": 1},
        {"window": 100, "softcap": 3.0},
        {"window": 1 << 40},
        {"radius": 1},
        {"radius": 64, "softcap": 3.0},
        {"radius": 400},
        {"radius": 1 << 40},
        {"softcap": 50.0, "scale": 1.0},
        {"scale": -0.3, "causal": True},
        {"scale": 0.0, "causal": True},
    ],
    ids=str,
)
def test_options(regime, options):
    check(*dense(1, 300, 520, 3, 1, 64), regime=regime, **options)
    check(*dense(1, 520, 300, 3, 1, 64), regime=regime, **options)  # some rows may see no key


@every_regime
@pytest.mark.parametrize("dtype", ["bool", "float32"])
@pytest.mark.parametrize(
    "shape", [(2, 1, 1, 400), (4, 1, 400), (150, 400), (2, 4, 150, 400), (150, 1)]
)
def test_masks(regime, dtype, shape):
    mask = normal(shape, seed=5, scale=2)
    mask[..., 128:256] = 0
    mask[mask < -1] = mask[0, ..., -1:] = -np.inf
    if shape[0] == 2:
        mask[1] = -np.inf
    mask = mask > -np.inf if dtype == "bool" else mask
    check(*dense(2, 150, 400, 4, 2, 64), regime=regime, mask=mask)
    check(*dense(2, 150, 400, 4, 2, 64), regime=regime, mask=mask, causal=True, softcap=5.0)


@every_regime
def test_very_negative_scores(regime):
    q, k, v = dense(1, 70, 300, 1, 1, 64, "float16")
    q[..., 0], k[..., 0] = 100, -200  # each score is 2500 lower
    check(q, k, v, regime=regime)
    q[..., 0], k[..., 0], q[..., 1:] = 60000, -60000, 0
    mean = np.broadcast_to(exact(v).mean(1), q.shape)
    assert np.allclose(check(q, k, v, regime=regime, scale=0.3)[0], mean, atol=1e-3)
    # The lowest float32 is a common stand-in for -inf. It swallows the scores.
    lowest = np.full(300, np.finfo(np.float32).min)
    y, _ = check(*dense(1, 70, 300, 1, 1, 64, "float16"), regime=regime, mask=lowest)
    assert np.allclose(y, mean, atol=1e-3)


@every_regime
def test_a_nan_reaches_only_the_rows_that_see_it(regime):
    q, k, v = dense(1, 200, 200, 2, 2, 64)
    q[0, 5, 0, 3] = k[0, 150, 1, 0] = np.nan
    _, lse = check(q, k, v, regime=regime, causal=True)
    assert np.isnan(lse).sum() == 1 + 50


@every_regime
def test_views_need_no_copy(regime):
    fused = ck.to_device(normal((2, 200, 15, 64), "bfloat16"))
    by_head = ck.to_device(normal((3, 2, 3, 200, 64), "bfloat16")).transpose(0, 1, 3, 2, 4)
    for q, k, v in [(fused[:, :, :9], fused[:, :, 9:12], fused[:, :, 12:]), by_head]:
        out = ck.empty((2, q.shape[2], 200, 64), "bfloat16").transpose(0, 2, 1, 3)
        with ck.force(regime):
            ck.attention(q, k, v, causal=True, out=out)
        assert_attends(ck.attention, out.numpy(), q.numpy(), k.numpy(), v.numpy(), causal=True)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32", E4])
def test_awkward_layouts(dtype):
    q, k, v = dense(2, 70, 90, 2, 1, 64, dtype)
    check(q, k, v, offsets=[1, 2, 3, 1, 1])
    check(q[:, ::-1], np.broadcast_to(k[:1], k.shape), v[..., ::-1], out_like=np.asfortranarray)
    check(q, k, v, offsets=[0, 0, 0, 4, 0], out_dtype="float32")


def test_no_keys_and_the_oldest_gpus_code():
    q, k, v = dense(2, 70, 90, 2, 1, 256, "float16")
    assert not check(q, k[:, :0], v[:, :0])[0].any()
    with ck.force(like="sm_75"):
        assert_attends(ck.attention, guarded.run(ck.attention, q, k, v), q, k, v)


@every_regime
@pytest.mark.parametrize("causal", [False, True])
def test_many_tiles_for_each_block(regime, causal):
    check(*dense(3, 600, 600, 36, 4, 32), regime=regime, causal=causal)


@every_regime
def test_a_batch_above_65535(regime):
    q, k, v = dense(70000, 1, 1, 1, 1, 8)
    with ck.force(regime):
        assert np.array_equal(ck.attention(*map(ck.to_device, (q, k, v))).numpy(), v)
        starts = ck.to_device(np.arange(70001))
        y = ck.varlen_attention(*(ck.to_device(a[:, 0]) for a in (q, k, v)), starts, starts)
    assert np.array_equal(y.numpy(), v[:, 0])


LENGTHS = st.one_of(st.integers(0, 3), st.integers(0, 400))


@every_regime
@pytest.mark.parametrize("dtype", ["bfloat16", E4])
@settings(max_examples=12)
@given(
    st.lists(st.tuples(LENGTHS, LENGTHS), min_size=1, max_size=6),
    st.sampled_from([{}, {"causal": True}, {"window": 50}, {"radius": 20}]),
)
def test_packed_sequences(regime, dtype, lengths, options):
    """Between and around the sequences lie queries that none has, and keys that hold NaN."""
    queries, keys = zip(*lengths, strict=True)
    starts = 2 + offsets([n for each in queries for n in (each, 0)], "int64")
    key_starts = 1 + offsets([n for each in keys for n in (each, 1)])
    q, k, v = (a[0] for a in dense(1, starts[-1] + 3, key_starts[-1] + 1, 3, 1, 64, dtype))
    k[key_starts[::2] - 1] = v[key_starts[::2] - 1] = np.nan
    y, _ = check(q, k, v, starts, key_starts, op=ck.varlen_attention, regime=regime, **options)
    assert not np.isnan(y).any()


@pytest.mark.parametrize("dtype", ["bfloat16", E4])
@pytest.mark.parametrize("batch", [12, 70])
def test_more_packed_tiles_than_blocks(dtype, batch):
    starts = offsets(np.random.default_rng(0).integers(0, 5000 // batch, batch))
    q, k, v = (a[0] for a in dense(1, starts[-1], starts[-1], 12, 12, 32, dtype))
    for causal in (False, True):
        check(q, k, v, starts, starts, op=ck.varlen_attention, regime="hopper", causal=causal)


@every_regime
def test_offsets_out_of_range(regime):
    q, k, v = (a[0] for a in dense(1, 30, 30, 3, 1, 64))
    starts, key_starts = np.int64([-5, 10, 20, 1 << 40]), np.int32([0, 12, 31, 30])
    y, _ = check(q, k, v, starts, key_starts, op=ck.varlen_attention, regime=regime)
    assert np.isnan(y).any((1, 2)).tolist() == [False] * 10 + [True] * 20
    with ck.force(regime):  # offsets that go back give no result to check, but must do no harm
        guarded.run(ck.varlen_attention, q, k, v, np.int64([25, 3, 30, 0]), key_starts)


@pytest.mark.parametrize(("dtype", "dim"), [*((each, 64) for each in FLOATS), ("float16", 301)])
def test_merging(dtype, dim):
    a, b = normal((3, 50, dim), dtype), normal((3, 50, dim), dtype, 1)
    lse_a, lse_b = normal((3, 50), seed=2, scale=30), normal((3, 50), seed=3, scale=30)
    lse_a[0, :2] = lse_b[0, 1:3] = -np.inf
    a[0, :2] = lse_a[1, 0] = np.nan
    y, lse = guarded.run(ck.merge_attention, a, lse_a, b, lse_b)
    want, want_lse = exact_results(ck.merge_attention, a, lse_a, b, lse_b)
    sizes, _ = exact_results(ck.merge_attention, np.abs(a), lse_a, np.abs(b), lse_b)
    assert_rounds_from(y, want, 1e-5 * sizes)
    assert_rounds_from(lse, want_lse, 1e-6 * np.maximum(np.abs(want_lse), 1))
    placed = [ck.to_device(each) for each in (a, lse_a, b, lse_b)]
    ck.merge_attention(*placed, out=(placed[0], placed[3]))
    assert (placed[0].numpy().tobytes(), placed[3].numpy().tobytes()) == (
        y.tobytes(),
        lse.tobytes(),
    )


@pytest.mark.sanitized
@every_regime
@pytest.mark.parametrize("dtype", ["bfloat16", E4])
def test_exact_allocations(regime, dtype):
    """With no guard band, memcheck sees any access past an array's ends."""
    q, k, v = dense(1, 131, 391, 2, 1, 64, dtype)
    mask, starts = normal(391) > -1, (offsets([100, 31]), offsets([130, 261]))
    with ck.force(regime):
        y, lse = ck.attention(
            *map(ck.to_device, (q, k, v)), mask=ck.to_device(mask), return_lse=True
        )
        packed = ck.varlen_attention(*map(ck.to_device, (q[0], k[0], v[0], *starts)))
    assert_attends(ck.attention, y.numpy(), q, k, v, mask=mask)
    assert_attends(ck.varlen_attention, packed.numpy(), q[0], k[0], v[0], *starts)
    assert np.array_equal(ck.merge_attention(y, lse, y, lse)[0].numpy(), y.numpy())


@pytest.mark.parametrize("regime", ["hopper", "mma", "general"])
@pytest.mark.parametrize(("dtype", "queries"), [("int64", 1), ("uint8", 150), ("int32", 150)])
def test_an_integer_mask_is_boolean(regime, dtype, queries):
    if regime == "hopper" and ck.runtime.devices.get(0).card.capability != 90:
        pytest.skip("this regime needs sm_90")
    qkv, mask = dense(2, 150, 150, 4, 2, 64), normal((2, 1, queries, 150), seed=5) > 0
    whole = mask.astype(dtype) << (8 * np.dtype(dtype).itemsize - 2)
    with ck.force(regime):
        got, wanted = (
            ck.attention(*map(ck.to_device, qkv), mask=ck.to_device(m)) for m in (whole, mask)
        )
    assert got.numpy().tobytes() == wanted.numpy().tobytes()
    assert_attends(ck.attention, got.numpy(), *qkv, mask=mask)


@every_regime
@pytest.mark.parametrize("dtype", ["bool", "bfloat16", "float32"])
@pytest.mark.parametrize("dim", [64, 128, 256])
def test_masks_that_come_by_tiles(regime, dtype, dim):
    """Pairs of keys are loaded together only where they are aligned."""
    for keys, options in [(300, {}), (299, {"causal": True}), (300, {"window": 150})]:
        mask = normal((4, 70, keys), "float32" if dtype == "bool" else dtype, 5, 2)
        mask = mask > 0 if dtype == "bool" else mask
        check(*dense(1, 70, keys, 4, 2, dim), regime=regime, mask=mask, **options)


@pytest.mark.parametrize("group", [2, 3, 7, 16, 24, 64, 71])
@pytest.mark.parametrize("dim", [64, 128])
def test_heads_that_share_a_tile(group, dim):
    for queries in (1, 5, 70):
        arguments = dense(2, queries, 200, 2 * group, 2, dim)
        scales = 1 + np.abs(normal((2, queries, 2 * group, 1), seed=7))
        check(*arguments, regime="hopper", causal=True, q_scale=scales)


@every_regime
@pytest.mark.parametrize(("dtype", "dim"), [("bfloat16", 72), ("float16", 256), (E4, 128)])
@pytest.mark.parametrize("splits", [2, 7, 40])
def test_split_keys(regime, dtype, dim, splits):
    """Parts may have no keys, or none that a row sees."""
    q, k, v = dense(2, 37, 1500, 6, 2, dim, dtype, 3)
    starts, key_starts = np.int32([1, 1, 9, 35]), np.int32([0, 20, 1400, 1403])
    for options in ({}, {"window": 300, "v_scale": 0.5}):
        with ck.force(regime, splits=splits):
            got = guarded.run(ck.attention, q, k, v, return_lse=True, **options)
            packed = (q[0], k[0], v[0], starts, key_starts)
            also = guarded.run(ck.varlen_attention, *packed, **options)
        assert_attends(ck.attention, got, q, k, v, **options)
        assert_attends(ck.varlen_attention, also, *packed, **options)


@pytest.mark.sanitized
@every_regime
def test_one_query_over_many_keys_is_split_and_repeats_its_bits(regime):
    q, k, v = dense(1, 1, 20000, 4, 1, 40)
    placed = [ck.to_device(each) for each in (q, k, v)]
    with ck.force(regime):
        assert len(ck.explain(ck.attention, *placed).launches) == 2
        first, second = (ck.attention(*placed).numpy() for _ in range(2))
    assert_attends(ck.attention, first, q, k, v)
    assert first.tobytes() == second.tobytes()
