"""Attention and the paged cache without a GPU: references, refusals, plans, kernels."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import cases
from support.attention import E4, cache, dense, offsets
from support.numerics import assert_rounds_from, blank, normal

import cuda_kernels as ck
from cuda_kernels.build import nvrtc
from cuda_kernels.core import gpus
from cuda_kernels.core.dtypes import exact


@pytest.mark.one_major
@given(
    st.tuples(st.integers(1, 2), st.integers(1, 9), st.integers(1, 9)),
    st.tuples(st.integers(1, 3), st.integers(1, 2), st.integers(1, 8)),
    st.sampled_from([{}, {"causal": True}, {"window": 3}, {"radius": 2}, {"scale": -2.0}]),
    st.sampled_from([None, "bool", "float32"]),
)
def test_against_torch(lengths, shape, options, masked):
    torch = pytest.importorskip("torch")
    (batch, queries, keys), (group, kv_heads, dim) = lengths, shape
    arrays = dense(*lengths, group * kv_heads, kv_heads, dim, "float32")
    mask = normal((batch, 1, queries, keys), seed=4)
    mask = {None: None, "bool": mask > -0.5, "float32": mask}[masked]
    added = torch.tensor(exact(mask if masked == "float32" else np.zeros((queries, keys))))
    seen = torch.tensor(mask) if masked == "bool" else torch.ones(queries, keys, dtype=torch.bool)
    if {"causal", "window"} & set(options):
        seen = seen.tril(keys - queries).triu(keys - queries - options.get("window", 99) + 1)
    if "radius" in options:
        seen = seen.tril(keys - queries + 2).triu(keys - queries - 2)
    added = torch.where(seen, added, -torch.inf)
    q, k, v = (torch.tensor(exact(each)).transpose(1, 2) for each in arrays)
    scale = options.get("scale", dim**-0.5)
    want = torch.nn.functional.scaled_dot_product_attention(
        q, k, v, added, scale=scale, enable_gqa=True
    )
    want_lse = (q @ k.repeat_interleave(group, 1).mT * scale + added).logsumexp(-1)
    y, lse = ck.attention(*arrays, mask=mask, return_lse=True, **options)
    assert_rounds_from(y, want.transpose(1, 2).numpy(), 1e-12)
    assert_rounds_from(lse, want_lse.transpose(1, 2).numpy(), 1e-12)


def test_the_cap_comes_after_the_scales_and_before_the_mask():
    q, k = np.float32([3]).reshape(1, 1, 1, 1), np.float32([1, -2]).reshape(1, 2, 1, 1)
    scales = {"q_scale": 2.0, "k_scale": 0.25, "v_scale": 10.0, "scale": 2.0}
    y = ck.attention(q, k, k, softcap=4.0, mask=np.float32([0, 5]), **scales)
    weights = np.exp(4 * np.tanh(np.array([3, -6]) / 4) + [0, 5])
    assert_rounds_from(y, weights @ [10, -20] / weights.sum(), 1e-12)


@pytest.mark.parametrize("options", [{"causal": False}, {"causal": True}, {"window": 4}], ids=str)
def test_packed_and_paged_sequences_are_dense_ones(options):
    new, lengths = [3, 0, 1, 6], [9, 4, 1, 6]
    q, starts = normal((12, 4, 8)), offsets(new)
    k, v = normal((2, sum(lengths), 2, 8), seed=1)
    k_cache, v_cache, table, seq_lens = cache(lengths, 4, 2, 8, "float32")
    slots = np.concatenate(
        [(4 * table[i, :, None] + range(4)).ravel()[:n] for i, n in enumerate(lengths)]
    )
    ck.append_kv(k, v, k_cache, v_cache, slots)
    parts = zip(
        np.split(q, starts[1:]), *(np.split(a, offsets(lengths)[1:]) for a in (k, v)), strict=True
    )
    want = np.concatenate([ck.attention(*(a[None] for a in part), **options)[0] for part in parts])
    assert np.array_equal(ck.varlen_attention(q, k, v, starts, offsets(lengths), **options), want)
    paged = ck.paged_attention(q, k_cache, v_cache, table, seq_lens, query_start=starts, **options)
    assert np.array_equal(paged, want)
    last = ck.paged_attention(q[[2, 9]], k_cache, v_cache, table[::3], seq_lens[::3], **options)
    assert np.array_equal(last, want[[2, 9]])


def test_merging_gives_attention_over_both():
    q, k, v = dense(2, 5, 9, 2, 1, 8, "float32")
    for split in (0, 4):
        parts = [
            ck.attention(q, k[:, s], v[:, s], return_lse=True)
            for s in (slice(split), slice(split, 9))
        ]
        for got, want in zip(
            ck.merge_attention(*parts[0], *parts[1]),
            ck.attention(q, k, v, return_lse=True),
            strict=True,
        ):
            assert np.allclose(got, want, atol=1e-6)


def test_rotating_and_appending_is_rope_and_then_append():
    (q, k, v), tables = (a[0] for a in dense(1, 3, 3, 4, 2, 8, "float32")), ck.rope_tables(9, 6)
    caches, positions = np.zeros((2, 2, 2, 2, 8), "float32"), np.int32([8, 0, 5])
    y = ck.rope_append_kv(q, k, v, *tables, positions, *caches, np.int32([3, -1, 4]), v_scale=2.0)
    assert np.array_equal(y, ck.rope(q, *tables, positions=positions[:, None]))
    assert np.array_equal(
        caches[:, 1, 1], [ck.rope(k, *tables, positions=positions[:, None])[0], v[0] / 2]
    )
    assert np.count_nonzero(caches) == 2 * 16


Q, K, PAGES = blank(2, 5, 6, 16), blank(2, 7, 2, 16), blank(2, 9, 4, 2, 16)
TABLE, TWO, NEW = blank(2, 3, dtype="int32"), np.int32([0, 1]), K[:, 0]
PAGED = (Q[:, 0], *PAGES, TABLE, TWO)
FROZEN = PAGES[0].copy()
FROZEN.flags.writeable = False


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (
            lambda: ck.attention(Q[0], K, K),
            ValueError,
            r"q has shape \(5, 6, 16\); it must be \(batch",
        ),
        (lambda: ck.attention(Q, K[..., :8], K), ValueError, "k has shape"),
        (lambda: ck.attention(Q, K, K[:, :6]), ValueError, "v has shape"),
        (lambda: ck.attention(Q[:, :, :5], K, K), ValueError, "must divide the 5 of q"),
        (lambda: ck.attention(*[blank(1, 1, 1, 577)] * 3), ValueError, "from 1 to 576 channels"),
        (lambda: ck.attention(Q, K.view("float16"), K), TypeError, "k has dtype float16"),
        (
            lambda: ck.attention(Q, K, K, mask=blank(7, 5)),
            ValueError,
            r"broadcast to \(2, 6, 5, 7\)",
        ),
        (lambda: ck.attention(Q, K, K, mask=np.ones(1)), TypeError, "mask has dtype float64"),
        (lambda: ck.attention(Q, K, K, window=0), ValueError, "window is 0"),
        (lambda: ck.attention(Q, K, K, softcap=0.0), ValueError, "softcap is 0"),
        (
            lambda: ck.attention(Q, K, K, k_scale=blank(2, 7, 2, 1, dtype="float32")),
            ValueError,
            r"\(2, 1, 2, 1\)",
        ),
        (lambda: ck.attention(Q, K, K, out=Q), ValueError, "out overlaps q"),
        (
            lambda: ck.attention(Q, K, K, out=Q.copy(), return_lse=True),
            TypeError,
            r"must be \(y, lse\)",
        ),
        (
            lambda: ck.varlen_attention(Q[0], K[0], K[0], TWO, TWO[:1]),
            ValueError,
            "key_start has shape",
        ),
        (
            lambda: ck.varlen_attention(Q[0], K[0], K[0], TWO[:0], TWO[:0]),
            ValueError,
            "one more entry",
        ),
        (lambda: ck.paged_attention(Q[0], *PAGED[1:]), ValueError, "or come with query_start"),
        (lambda: ck.paged_attention(*PAGED, query_start=TWO), ValueError, r"it must be \(3,\)"),
        (lambda: ck.paged_attention(*PAGED[:4], TWO[:1]), ValueError, "seq_lens has shape"),
        (
            lambda: ck.append_kv(NEW, NEW, PAGES[0], PAGES[0], TWO),
            ValueError,
            "k_cache overlaps v_cache",
        ),
        (
            lambda: ck.append_kv(PAGES[1, 0, :2], NEW, *PAGES, TWO),
            ValueError,
            "v_cache overlaps k;",
        ),
        (lambda: ck.append_kv(NEW, NEW, FROZEN, PAGES[1], TWO), ValueError, "k_cache is read-only"),
        (
            lambda: ck.append_kv(NEW, NEW, np.broadcast_to(FROZEN[0], FROZEN.shape), PAGES[1], TWO),
            ValueError,
            "overlaps itself",
        ),
        (lambda: ck.append_kv(NEW, NEW, *PAGES, TWO, out=NEW), TypeError, "out must be None"),
        (
            lambda: ck.rope_append_kv(NEW, NEW, NEW, *[blank(4, 9)] * 2, TWO, *PAGES, TWO),
            ValueError,
            "at most 8",
        ),
        (
            lambda: ck.attention(Q, Q, Q, radius=2, causal=True),
            ValueError,
            "radius looks both ways",
        ),
        (lambda: ck.merge_attention(Q, TWO, Q, TWO), TypeError, "lse_a has dtype int32"),
    ],
)
def test_refusals(call, error, message):
    with pytest.raises(error, match=message):
        call()


def plans(like, dim=64, dtype="bfloat16", stored=None, regime=None, length=300, batch=2, **options):
    """For the dense, the packed, the decoding and the prefilling form."""
    q, k = (blank(batch, length, heads, dim, dtype=dtype) for heads in (6, 2))
    pages, starts = blank(9, 16, 2, dim, dtype=stored or dtype), blank(batch + 1, dtype="int32")
    paged = (pages, pages, blank(batch, length, dtype="int32"), starts[1:])
    with ck.force(regime, like=like):
        yield ck.explain(ck.attention, q, k, k, **options)
        yield ck.explain(ck.varlen_attention, q[0], k[0], k[0], starts, starts, **options)
        if dtype != E4:
            yield ck.explain(ck.paged_attention, q[:, 0], *paged, **options)
            yield ck.explain(ck.paged_attention, q[0], *paged, query_start=starts, **options)


@pytest.mark.parametrize(
    ("like", "dim", "dtype", "regimes"),
    [
        ("sm_90a", 80, "float16", "hopper hopper decode mixed"),
        ("sm_90a", 81, "float16", "mma mma decode mixed"),
        ("sm_90a", 256, E4, "hopper hopper"),
        ("sm_90a", 512, "bfloat16", "wide wide wide wide"),
        ("sm_80", 576, "bfloat16", "mma mma mma mma"),
        ("sm_90a", 64, "float32", "general general general general"),
        ("sm_120", 64, "bfloat16", "mma mma decode mixed"),
        ("sm_75", 64, "float16", "general general general general"),
    ],
)
def test_regimes(like, dim, dtype, regimes):
    assert [each.regime for each in plans(like, dim, dtype, batch=5)] == regimes.split()


def test_what_a_regime_cannot_take_is_refused():
    with pytest.raises(ValueError, match="hopper needs query_start, for a paged cache"):
        list(plans("sm_90a", regime="hopper"))


def test_options_need_no_new_kernel_and_lengths_only_a_few():
    def kernels(**changed):
        return {unit for each in plans("sm_90a", **changed) for unit in each.units}

    usual = kernels(length=4)
    for changed in [{"length": 3}, {"window": 90, "softcap": 1.0}, {"return_lse": True}]:
        assert kernels(**{"length": 4} | changed) == usual
    found = [plans("sm_90a", batch=b, length=3**power) for b in (1, 2, 30) for power in range(9)]
    for form in zip(*found, strict=True):
        assert len({unit for each in form for unit in each.units}) <= 8


@pytest.mark.parametrize("like", gpus.TYPICAL)
@pytest.mark.parametrize("dim", [32, 64, 128, 256, 512, 576])
def test_shared_memory_and_workspaces_are_bounded(like, dim):
    for dtype, stored in [("bfloat16", None), ("float16", E4), (E4, None), ("float32", None)]:
        for each in plans(like, dim, dtype, stored, length=20000):
            assert each.shared_memory <= gpus.typical(like).shared_memory
            most = 6 << 20 if each.regime == "decode" else 64 << 20
            assert each.scratch is None or each.scratch.size <= most


def assert_compiles(each, arch):
    # The largest tiles use every register, and may spill a few words.
    for launch in each.launches:
        assert nvrtc.compile_unit(launch.unit, arch).local_bytes[launch.kernel] <= 64


@pytest.mark.parametrize("arch", cases.ARCHS)
def test_every_regime_compiles(arch):
    lse = blank(2, 5, 6, dtype="float32")
    with ck.force(like=arch):
        others = [
            ck.explain(ck.merge_attention, Q, lse, Q, lse),
            ck.explain(ck.append_kv, NEW, NEW, *blank(*PAGES.shape, dtype=E4), TWO, k_scale=2.0),
            ck.explain(ck.rope_append_kv, NEW, NEW, NEW, *[blank(4, 8)] * 2, TWO, *PAGES, TWO),
        ]
    forms = [*plans(arch, stored=E4), next(plans(arch, dtype="float32")), *others]
    for each in forms[list(gpus.TYPICAL).index(arch) % 2 :: 2]:
        assert_compiles(each, arch)


@pytest.mark.one_major
@pytest.mark.parametrize(
    ("dim", "dtype"),
    [
        (32, "float16"),
        (80, "float16"),
        (128, "bfloat16"),
        (192, "float16"),
        (256, "bfloat16"),
        (128, E4),
    ],
)
def test_head_sizes_compile(dim, dtype):
    """Sizes take turns at the forms, to keep CI short. The GPU tests run all."""
    forms = [*plans("sm_90a", dim, dtype), next(plans("sm_90a", dim, dtype, regime="mma"))]
    for each in forms[dim // 16 % 3 :: 3]:
        assert_compiles(each, "sm_90a")


def test_reading_a_cache_waits_for_appending_on_another_stream(driver):
    driver.skip_compiling()
    pages, new = ck.empty((2, 9, 16, 1, 64), "float16"), ck.empty((1, 1, 64), "float16")
    table = ck.empty((1, 1), "int32")
    assert ck.append_kv(new, new, *pages, table[0], stream=ck.Stream()) is None
    ck.paged_attention(new, *pages, table, table[0], stream=ck.Stream())
    assert driver.ordered(*driver.log("launch"))
