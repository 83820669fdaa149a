"""`sample` without a GPU: its reference, generators, refusals and kernels."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import cases
from support.numerics import blank, normal

import cuda_kernels as ck
from cuda_kernels.build import nvrtc
from cuda_kernels.core.dtypes import exact
from cuda_kernels.ops.sample.reference import philox, probabilities


def test_philox_gives_the_known_answers():
    """From the test vectors of Random123."""
    ones = 0xFFFFFFFF
    assert philox((0, 0, 0, 0), (0, 0)) == (0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8)
    assert philox((ones,) * 4, (ones,) * 2) == (0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD)


@pytest.mark.one_major
@given(
    st.integers(1, 60),
    st.floats(0.1, 3),
    st.integers(1, 70),
    st.floats(0.01, 0.99),
    st.floats(0, 0.9),
)
def test_against_torch(width, temperature, top_k, top_p, min_p):
    torch = pytest.importorskip("torch")
    logits = exact(normal(width, seed=width, scale=2))
    best, ids = (torch.tensor(logits) / temperature).topk(min(top_k, width))
    p = best.softmax(0)
    p[(p.cumsum(0) - p >= top_p) | (p < min_p * p[0])] = 0
    want = torch.zeros(width, dtype=p.dtype).scatter(0, ids, p / p.sum())
    assert np.allclose(probabilities(logits, temperature, top_k, top_p, min_p), want, 1e-12, 0)


@pytest.mark.one_major
def test_the_distribution_and_ties():
    stats = pytest.importorskip("scipy.stats")
    row = np.log(np.float32([1, 2, 5, 2, 0.5, 2]))
    ids = ck.sample(np.broadcast_to(row, (5500, 6)), top_k=2, rng=ck.Generator(0))
    seen = np.bincount(ids, minlength=6)
    assert not seen[[0, 4]].any()
    assert stats.chisquare(seen[[1, 2, 3, 5]], [1000, 2500, 1000, 1000]).pvalue > 1e-3


def test_a_seed_repeats_and_calls_differ():
    logits, one, other = normal((4, 8, 100)), ck.Generator(9), ck.Generator(np.int64(9))
    first, second = (ck.sample(logits, rng=one) for _ in range(2))
    assert first.dtype == np.int32 and first.shape == (4, 8) and not np.array_equal(first, second)
    assert ck.sample(logits[:0], rng=other).shape == (0, 8)
    assert np.array_equal(ck.sample(logits, rng=other), first)
    assert not np.array_equal(ck.sample(logits), ck.sample(logits))
    assert ck.Generator().seed != ck.Generator().seed


@pytest.mark.one_major
def test_penalties_and_logprobs():
    """Repetition is transformers', and the other two are as OpenAI's API defines them."""
    torch, transformers = map(pytest.importorskip, ("torch", "transformers"))
    logits, tokens = normal((200, 12)), np.random.default_rng(0).integers(0, 12, (200, 9))
    repeated = transformers.RepetitionPenaltyLogitsProcessor(1.7)
    wanted = repeated(torch.tensor(tokens), torch.tensor(exact(logits)))
    counts = torch.nn.functional.one_hot(torch.tensor(tokens[:, 3:]), 12).sum(1)
    best = (wanted - 0.25 * counts - 0.5 * (counts > 0)).log_softmax(-1).max(-1)
    ids, logprobs = ck.sample(
        logits,
        temperature=0,
        prompt=tokens[:, :3],
        history=np.pad(tokens[:, 3:], [(0, 0), (0, 2)], constant_values=-1),
        repetition_penalty=1.7,
        frequency_penalty=0.25,
        presence_penalty=0.5,
        return_logprobs=True,
    )
    assert np.array_equal(ids, best.indices) and np.allclose(logprobs, best.values, 0, 1e-6)
    with pytest.raises(TypeError, match="presence_penalty needs history"):
        ck.sample(logits, presence_penalty=0.5)


def test_a_rows_own_seed_does_not_depend_on_its_batch():
    logits, seed, step = normal((40, 100)), np.arange(40) % 5, np.arange(40) // 5
    ids = ck.sample(logits, seed=seed, step=step)
    assert np.array_equal(ck.sample(logits[::-3], seed=seed[::-3], step=step[::-3]), ids[::-3])
    assert len({*ck.sample(logits[[0] * 40], seed=seed, step=step)}) > 20
    with pytest.raises(TypeError, match="seed needs step"):
        ck.sample(logits, seed=seed)


def test_odd_rows():
    logits = np.float32(
        [[1, np.nan], [-np.inf, -np.inf], [-np.inf, -9], [np.inf, 5], [2, 2], [1, 2]]
    )
    assert ck.sample(logits, temperature=np.float32([1, 1, 1, 1, 0, -1])).tolist() == [
        -1,
        -1,
        1,
        0,
        0,
        -1,
    ]
    assert ck.sample(logits[:1, :0]).tolist() == [-1]


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (
            {"temperature": -1},
            ValueError,
            "temperature is -1.0; it must be finite in float32 and at least 0",
        ),
        ({"temperature": float("nan")}, ValueError, "temperature is nan"),
        ({"temperature": None}, TypeError, "temperature is None"),
        ({"top_k": 0}, ValueError, "top_k is 0.0; it must be a whole number and at least 1"),
        ({"top_k": 2.5}, ValueError, "a whole number"),
        ({"top_k": blank(3)}, TypeError, "top_k has dtype bfloat16"),
        ({"top_p": 1.5}, ValueError, "at most 1"),
        ({"min_p": blank(2)}, ValueError, "min_p has shape"),
        ({"rng": np.random.default_rng(0)}, TypeError, r"this package's Generator\(seed\)"),
        ({"logits": np.broadcast_to(np.float32(0), (1 << 24) + 1)}, ValueError, "2\\^24 entries"),
    ],
)
def test_refusals_draw_nothing(arguments, error, message):
    logits, rng = normal((3, 500)), ck.Generator(1)
    with pytest.raises(error, match=message):
        ck.sample(**{"logits": logits, "rng": rng} | arguments)
    assert np.array_equal(ck.sample(logits, rng=rng), ck.sample(logits, rng=ck.Generator(1)))


@pytest.mark.parametrize(
    ("seed", "error"), [(-1, ValueError), (1 << 64, ValueError), (1.0, TypeError)]
)
def test_bad_seeds(seed, error):
    with pytest.raises(error, match="seed is"):
        ck.Generator(seed)


@pytest.mark.parametrize("arch", cases.ARCHS)
def test_it_compiles(arch):
    with ck.force(like=arch):
        plan = ck.explain(ck.sample, blank(2, 8192), top_k=blank(2, dtype="int64"), top_p=0.5)
    assert nvrtc.compile_unit(plan.unit, arch).local_bytes[plan.kernel] <= 64


def test_calls_that_share_a_generator_are_ordered(driver):
    driver.skip_compiling()
    rng, logits = ck.Generator(0), [ck.empty((2, 8)) for _ in range(2)]
    for each in logits:
        ck.sample(each, rng=rng, stream=ck.Stream())
    assert driver.ordered(*driver.log("launch"))
    assert len(driver.log("upload")) == 1
