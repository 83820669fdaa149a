"""The paged cache: attending to it, and appending to it."""

import numpy as np
import pytest
from support import guarded
from support.attention import E4, E5, assert_attends, cache, offsets
from support.numerics import assert_rounds_from, normal

import cuda_kernels as ck
from cuda_kernels.core.dtypes import exact

pytestmark = pytest.mark.gpu
every_regime = pytest.mark.parametrize("regime", ["decode", "mma", "general"])
UNEVEN = [0, 1, 15, 16, 17, 5000, 0, 255, 256, 257, 1025]


def check(*args, regime=None, offsets=(), **options):
    with ck.force(regime):
        got = guarded.run(
            ck.paged_attention, *args, return_lse=True, regime=regime, offsets=offsets, **options
        )
    assert_attends(ck.paged_attention, got, *args, **options)
    return got


def on_device(*arrays):
    return [ck.to_device(each) for each in arrays]


@every_regime
@pytest.mark.parametrize("dim", [32, 64, 80, 128, 256])
def test_uneven_lengths(regime, dim):
    pages = cache(UNEVEN, 16, 2, dim)
    for spread in (0.1, 10):
        q = normal((len(UNEVEN), 6, dim), "bfloat16", 9, spread)
        first = check(q, *pages, regime=regime)
    assert check(q, *pages, regime=regime)[0].tobytes() == first[0].tobytes()


@every_regime
@pytest.mark.parametrize("page_size", [1, 3, 16, 100, 256])
def test_page_sizes_and_groups(regime, page_size):
    lengths = [page_size - 1, page_size, page_size + 1, 1300]
    for heads in (2, 18, 70):
        check(
            normal((4, heads, 64), "float16"),
            *cache(lengths, page_size, 2, 64, "float16"),
            regime=regime,
        )


@every_regime
@pytest.mark.parametrize(
    ("dtype", "stored", "dim"), [("bfloat16", E4, 128), ("float16", E5, 64), ("float16", E4, 32)]
)
def test_8_bit_caches(regime, dtype, stored, dim):
    scales = {"k_scale": 0.5, "v_scale": np.float32([[2], [0.1]])}
    check(
        normal((len(UNEVEN), 8, dim), dtype),
        *cache(UNEVEN, 16, 2, dim, stored),
        regime=regime,
        **scales,
    )


@pytest.mark.parametrize(("stored", "dim"), [("bfloat16", 64), (E4, 64), ("bfloat16", 128)])
def test_few_sequences_that_are_cut_finer(stored, dim):
    check(normal((2, 8, dim), "bfloat16"), *cache([513, 129], 16, 2, dim, stored), regime="decode")


@every_regime
def test_a_window_ignores_the_pages_behind_it(regime):
    k, v, table, lengths = cache([3000, 700, 20], 16, 1, 64)
    table[0, :143] = -1
    y, _ = check(
        normal((3, 3, 64), "bfloat16"), k, v, table, lengths, regime=regime, window=705, softcap=4.0
    )
    assert not np.isnan(y).any()


@pytest.mark.parametrize("regime", ["decode", "mixed", "hopper", "mma", "general"])
@pytest.mark.parametrize("options", [{}, {"causal": False}, {"window": 40}], ids=str)
def test_prefill_and_decode_in_one_batch(regime, options):
    new, lengths = [1, 130, 0, 1, 17, 5], [900, 130, 40, 1, 300, 2]
    q = normal((sum(new) + 4, 9, 64), "bfloat16")
    check(q, *cache(lengths, 16, 3, 64), regime=regime, query_start=offsets(new), **options)


@pytest.mark.parametrize("page_size", [8, 16, 24, 64, 200, 256])
@pytest.mark.parametrize("dim", [64, 96, 128, 192, 256])
def test_prefill_on_hopper_reads_no_unused_slot(page_size, dim):
    new, lengths = [3, 140, 1, 4], [page_size + 3, 385, 2 * page_size, 1001]
    k, v, table, lengths = cache(lengths, page_size, 2, dim)
    q, starts = normal((sum(new), 8, dim), "bfloat16"), offsets(new)
    check(q, k, v, table, lengths, regime="hopper", query_start=starts)
    table[3, : (1001 - 3 - 300) // page_size] = -1
    y, _ = check(q, k, v, table, lengths, regime="hopper", query_start=starts, window=300)
    assert not np.isnan(y).any()


@pytest.mark.parametrize(
    ("page_size", "dim", "dtype", "stored"),
    [
        (1, 128, "bfloat16", "bfloat16"),
        (100, 72, "float16", "float16"),
        (3, 256, "bfloat16", "bfloat16"),
        (16, 32, "bfloat16", E5),
        (5, 64, "float16", E4),
        (16, 128, "bfloat16", E4),
        (64, 192, "float16", E5),
    ],
)
def test_prefill_on_hopper_gathers_what_tma_cannot_load(page_size, dim, dtype, stored):
    new = [3, 140, 1, 4, 20]
    k, v, table, lengths = cache([page_size + 3, 385, 64, 1001, 300], page_size, 2, dim, stored)
    table[4, 290 // page_size] = len(k)
    q, options = normal((sum(new), 8, dim), dtype), {"query_start": offsets(new), "k_scale": 0.5}
    check(q, k, v, table, lengths, regime="hopper", **options)
    table[3, : (1001 - 3 - 300) // page_size] = -1
    y, _ = check(q, k, v, table, lengths, regime="hopper", window=300, **options)
    assert not np.isnan(y[:-20]).any()
    assert np.isnan(y[-10:]).all()


@pytest.mark.parametrize("groups", [2, 3])
@pytest.mark.parametrize(("heads", "dim"), [(2, 32), (2, 64), (14, 64), (2, 80), (8, 96)])
def test_prefill_with_two_and_three_warpgroups(groups, heads, dim):
    new = [193, 1, 400]
    q, pages = normal((sum(new), heads, dim), "bfloat16"), cache([193, 97, 641], 16, 2, dim)
    for options in ({}, {"window": 150}):
        arguments = {"query_start": offsets(new), **options}
        with ck.force("hopper", groups=groups):
            got = guarded.run(ck.paged_attention, q, *pages, return_lse=True, **arguments)
        assert_attends(ck.paged_attention, got, q, *pages, **arguments)


def test_many_short_sequences_on_hopper():
    """Blocks then take many tiles each."""
    lengths = np.random.default_rng(0).integers(0, 300, 200)
    new = np.minimum(lengths, np.arange(200) % 7)
    q = normal((new.sum(), 4, 64), "bfloat16")
    check(q, *cache(lengths.tolist(), 16, 2, 64), regime="hopper", query_start=offsets(new))


@pytest.mark.parametrize(("batch", "longest"), [(1, 900), (9, 400), (30, 200), (7, 4000)])
def test_blocks_draw_each_tile_once_and_reset_their_counter(batch, longest):
    """The tiles go by their keys, except in the last batch, which is too large for the L2 cache."""
    rng = np.random.default_rng(batch)
    lengths = rng.integers(longest // 2, longest, batch)
    new = rng.integers(0, np.minimum(lengths, 500 if longest < 1000 else 130)) + 600 * (batch == 1)
    q, pages = normal((new.sum() + 5, 32, 32), "float16"), cache(lengths, 16, 16, 32, "float16")
    first, second = (check(q, *pages, regime="hopper", query_start=offsets(new) + 2) for _ in "12")
    assert first[0].tobytes() == second[0].tobytes()


@pytest.mark.sanitized
@pytest.mark.parametrize("regime", ["hopper", "mma"])
def test_a_few_queries_over_long_sequences_split_their_keys(regime):
    pages, starts = cache([5000, 9, 3001], 16, 1, 128), offsets([4, 4, 4])
    q = normal((12, 4, 128), "bfloat16")
    *placed, placed_starts = on_device(q, *pages, starts)
    with ck.force(regime):
        assert len(ck.explain(ck.paged_attention, *placed, query_start=placed_starts).launches) == 2
        y = ck.paged_attention(*placed, query_start=placed_starts).numpy()
    assert_attends(ck.paged_attention, y, q, *pages, query_start=starts)


@pytest.mark.parametrize("regime", ["decode", "mixed"])
@pytest.mark.parametrize("warps", [1, 2, 8])
@pytest.mark.parametrize(("heads", "dim", "stored"), [(2, 96, "bfloat16"), (14, 64, E4)])
def test_speculative_decoding(regime, warps, heads, dim, stored):
    """Some queries lie outside all sequences, and one sequence has many."""
    rng = np.random.default_rng(0)
    lengths, new = rng.integers(0, 90, 70), rng.integers(0, 6, 70)
    lengths[[3, 50]], new[[3, 50]] = (6000, 700), (3, 45)
    q, pages = normal((new.sum() + 23, heads, dim), "bfloat16"), cache(lengths, 16, 2, dim, stored)
    for options in ({}, {"window": 30}):
        with ck.force(regime, warps=warps):
            arguments = {"query_start": offsets(new) + 20, **options}
            got = guarded.run(ck.paged_attention, q, *pages, return_lse=True, **arguments)
        assert_attends(ck.paged_attention, got, q, *pages, **arguments)


@pytest.mark.parametrize("queries", [3, 5, 8])
@pytest.mark.parametrize(
    ("dim", "stored"), [(32, "bfloat16"), (64, E5), (128, "bfloat16"), (128, E4), (256, "bfloat16")]
)
def test_warps_share_the_keys_of_up_to_64_rows(queries, dim, stored):
    lengths, starts = [*UNEVEN, 9000], offsets([queries] * 12)
    q, pages = normal((12 * queries, 14, dim), "bfloat16", 9, 3), cache(lengths, 16, 2, dim, stored)
    first, second = (check(q, *pages, regime="decode", query_start=starts) for _ in "12")
    assert first[0].tobytes() == second[0].tobytes()


@pytest.mark.sanitized
@pytest.mark.parametrize("stored", ["bfloat16", E4])
@pytest.mark.parametrize(("regime", "queries"), [("decode", 3), ("decode", 8), ("hopper", 40)])
def test_several_queries_in_exact_allocations(regime, queries, stored):
    pages, starts = cache([2100, 70, 300], 16, 1, 128, stored), offsets([queries] * 3)
    q = normal((3 * queries, 8, 128), "bfloat16")
    *placed, placed_starts = on_device(q, *pages, starts)
    with ck.force(regime):
        y = ck.paged_attention(*placed, query_start=placed_starts).numpy()
    assert_attends(ck.paged_attention, y, q, *pages, query_start=starts)


@pytest.mark.parametrize("warps", [1, 2, 4])
@pytest.mark.parametrize("dim", [32, 128, 256])
def test_decoding_in_small_blocks(warps, dim):
    q, pages = normal((len(UNEVEN), 6, dim), "bfloat16"), cache(UNEVEN, 16, 2, dim)
    with ck.force(warps=warps):
        got = guarded.run(ck.paged_attention, q, *pages, return_lse=True)
    assert_attends(ck.paged_attention, got, q, *pages)


@pytest.mark.sanitized
@pytest.mark.parametrize("new", [[2, 4, 3, 1, 1], [1, 300, 1, 0, 2], [1, 150, 1, 1, 1]])
def test_long_sequences_beside_prefill_are_shared_out(new):
    pages, starts = cache([5000, 400, 4100, 7, 90], 16, 1, 128), offsets(new)
    q = normal((sum(new), 4, 128), "bfloat16")
    *placed, placed_starts = on_device(q, *pages, starts)
    plan = ck.explain(ck.paged_attention, *placed, query_start=placed_starts)
    assert "attention_decode" in plan.launches[-1].kernel
    y = ck.paged_attention(*placed, query_start=placed_starts).numpy()
    assert_attends(ck.paged_attention, y, q, *pages, query_start=starts)


@pytest.mark.parametrize("regime", ["decode", "mixed", "hopper", "mma", "general"])
def test_pages_and_lengths_out_of_range(regime):
    k, v, table, lengths = cache([40, 2000, 40, 40, 40, 40], 16, 2, 64)
    table, lengths = table.astype(np.int64), lengths.astype(np.int64)
    table[0, 2], table[1, 77], table[2, 0], lengths[3], lengths[4] = (
        len(k),
        -1,
        1 << 32,
        -1,
        1 << 32,
    )
    starts = {"query_start": offsets([1] * 6)} if regime in ("hopper", "mixed") else {}
    y, _ = check(normal((6, 4, 64), "bfloat16"), k, v, table, lengths, regime=regime, **starts)
    assert np.isnan(y).all((1, 2)).tolist() == [True] * 5 + [False]


def test_a_bad_page_spoils_only_the_queries_that_see_it():
    k, v, table, lengths = cache([100], 16, 1, 64)
    table[0, 5] = 999
    y, _ = check(normal((100, 1, 64), "bfloat16"), k, v, table, lengths, query_start=offsets([100]))
    assert np.isnan(y).any((1, 2)).tolist() == [False] * 80 + [True] * 20


@pytest.mark.parametrize(
    "order", [(0, 1, 2, 3, 4), (1, 0, 2, 3, 4), (1, 0, 3, 2, 4)], ids=["vLLM", "NHD", "HND"]
)
def test_other_libraries_caches_as_views(order):
    k, v, table, lengths = cache([700, 33], 16, 2, 128)
    both = ck.to_device(np.stack([k, v]).transpose(order).copy()).transpose(
        *np.argsort(order).tolist()
    )
    q, new = normal((2, 8, 128), "bfloat16"), normal((2, 2, 2, 128), "bfloat16", 1)
    slots = table[[0, 1], lengths // 16] * 16 + lengths % 16
    ck.append_kv(*ck.to_device(new), *both, ck.to_device(slots))
    ck.append_kv(*new, k, v, slots)
    y = ck.paged_attention(ck.to_device(q), *both, *on_device(table, lengths + 1))
    assert_attends(ck.paged_attention, y.numpy(), q, k, v, table, lengths + 1)


def test_float32_and_unaligned_caches():
    check(normal((2, 4, 48)), *cache([300, 5], 8, 2, 48, "float32"))
    check(
        normal((2, 4, 50), "float16"),
        *cache([3000, 5], 8, 2, 50, "float16"),
        offsets=[2, 1, 4, 1, 1],
    )


@every_regime
def test_a_batch_above_65535(regime):
    v, pages = normal((70000, 1, 1, 32), "bfloat16"), np.arange(70000, dtype=np.int32)[::-1]
    with ck.force(regime):
        y = ck.paged_attention(*on_device(v[:, 0], v, v, pages[:, None], pages % 2))
    assert np.array_equal(y.numpy(), exact(v[::-1, 0]) * (pages % 2)[:, None, None])


def test_one_graph_serves_as_sequences_grow():
    k, v, table, _ = cache([9000, 9000], 16, 2, 64)
    q = normal((2, 6, 64), "bfloat16")
    placed = on_device(q, k, v, table, np.int32([0, 0]))
    with ck.Graph() as graph:
        y = ck.paged_attention(*placed)
    for lengths in np.int32([[1, 0], [513, 9000], [9000, 600], [9000, 9000], [2, 3]]):
        placed[4][...] = ck.to_device(lengths)
        graph.launch()
        assert_attends(ck.paged_attention, y.numpy(), q, k, v, table, lengths)


def test_two_streams_at_once():
    pages = cache([20000], 16, 1, 128)
    queries = [normal((1, 4, 128), "bfloat16", seed) for seed in range(2)]
    placed, streams = on_device(*pages), [ck.Stream(), ck.Stream()]
    assert ck.explain(ck.paged_attention, ck.to_device(queries[0]), *placed).scratch
    pairs = list(zip(on_device(*queries), streams, strict=True))
    results = [[ck.paged_attention(q, *placed, stream=s) for q, s in pairs] for _ in range(50)]
    for q, own in zip(queries, zip(*results, strict=True), strict=True):
        assert len({each.numpy().tobytes() for each in own}) == 1
        assert_attends(ck.paged_attention, own[0].numpy(), q, *pages)


def append_on_both(op, arrays, stored, dim, offset, **options):
    """Return the result and the caches from the device, and from the host in float32."""
    slots = np.int64([5, -1, 0, 29, 30, 1 << 40, 17])
    start = [normal((6, 5, 2, dim), stored, seed) for seed in (7, 8)]
    wide = [each.astype(np.float32) for each in start]
    want = op(
        *(a.astype(np.float32) if "float" in a.dtype.name else a for a in arrays),
        *wide,
        slots,
        **options,
    )
    placed = [guarded.Guarded(each, offset) for each in (*arrays, *start, slots)]
    options = {
        name: ck.to_device(a) if isinstance(a, np.ndarray) else a for name, a in options.items()
    }
    got = op(*(each.array for each in placed), **options)
    return [
        (None if got is None else got.numpy(), want),
        *zip([each.read() for each in placed[-3:-1]], wide, strict=True),
    ]


@pytest.mark.parametrize(
    ("dtype", "stored"), [("bfloat16",) * 2, ("float32", "float16"), ("float16", E4)]
)
@pytest.mark.parametrize(("dim", "offset"), [(128, 0), (21, 1)])
def test_appending(dtype, stored, dim, offset):
    arrays = [normal((7, 2, dim), dtype, seed, 100) for seed in range(2)]
    scales = {"k_scale": 0.3, "v_scale": np.float32([[1], [7]])} if stored == E4 else {}
    nothing, *caches = append_on_both(ck.append_kv, arrays, stored, dim, offset, **scales)
    assert nothing == (None, None)
    for got, want in caches:
        assert_rounds_from(got, want, 2e-7 * np.abs(want))


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(
    ("dim", "rotated", "stored"), [(64, 64, "bfloat16"), (80, 24, E4), (21, 6, "bfloat16")]
)
def test_rotating_and_appending(interleaved, dim, rotated, stored):
    q, k, v = (normal((7, heads, dim), "bfloat16", seed) for seed, heads in enumerate([6, 2, 2]))
    arrays = [q, k, v, *ck.rope_tables(50, rotated), np.int32([3, 49, 0, 50, 7, -1, 20])]
    for got, want in append_on_both(
        ck.rope_append_kv, arrays, stored, dim, 0, interleaved=interleaved
    ):
        assert_rounds_from(got, want, 1e-6 * np.abs(np.nan_to_num(want)).max(-1, keepdims=True))


@pytest.mark.sanitized
@every_regime
@pytest.mark.parametrize("stored", ["bfloat16", E4])
def test_a_decoding_step_in_exact_allocations(regime, stored):
    k, v, table, lengths = cache([1100, 7], 16, 3, 64, stored)
    fused, slots = normal((2, 15, 64), "bfloat16"), table[[0, 1], lengths // 16] * 16 + lengths % 16
    arrays = on_device(fused, *ck.rope_tables(1101, 64), lengths, k, v, slots)
    q = arrays[0][:, :9]
    ck.rope_append_kv(q, arrays[0][:, 9:12], arrays[0][:, 12:], *arrays[1:], out=q)
    arguments = [q, *arrays[4:6], *on_device(table, lengths + 1)]
    with ck.force(regime):
        y = ck.paged_attention(*arguments).numpy()
    assert not np.isnan(y).any()
    assert_attends(ck.paged_attention, y, *(each.numpy() for each in arguments))
