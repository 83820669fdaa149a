"""`sample` against exact probabilities, and against the host's draws from the same seed."""

import numpy as np
import pytest
from support import guarded
from support.numerics import FLOATS, normal

import cuda_kernels as ck
from cuda_kernels.core.dtypes import exact
from cuda_kernels.ops.sample.reference import probabilities

pytestmark = pytest.mark.gpu
every_regime = pytest.mark.parametrize("regime", ["short", "long"])
SETTINGS = [
    {},
    {"temperature": 0.7, "top_k": 50, "top_p": 0.9},
    {"top_k": 700},
    {"top_p": 0.6},
    {"temperature": 1.5, "min_p": 0.05},
    {"top_k": 30, "top_p": 0.95, "min_p": 0.2},
]


def draw(logits, seed=0, regime=None, **settings):
    placed = {k: ck.to_device(v) if isinstance(v, np.ndarray) else v for k, v in settings.items()}
    with ck.force(regime):
        return ck.sample(guarded.Guarded(logits).array, rng=ck.Generator(seed), **placed).numpy()


def many(row, count, **settings):
    return draw(np.broadcast_to(row, (count, len(row))), **settings)


@every_regime
@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_the_distribution(regime, settings):
    stats = pytest.importorskip("scipy.stats")
    row, count = normal(3001, scale=2), 70000
    full = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0} | settings
    expected = probabilities(exact(row), *full.values()) * count
    seen = np.bincount(many(row, count, regime=regime, **settings), minlength=len(row))
    assert not seen[expected == 0].any()
    bins = np.where(expected < 10, -1, np.arange(len(row))) + 1  # the rare ones are pooled
    seen, expected = (np.bincount(bins, each) for each in (seen, expected))
    assert stats.chisquare(seen[expected > 0], expected[expected > 0]).pvalue > 1e-4


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("width", [1, 5, 16, 17, 100, 512, 1000, 50257, 262144])
def test_the_hosts_draws(dtype, width):
    """Rounding moves a draw only if it falls within about 1e-6 of an edge; none of these does."""
    logits = normal((6, width), dtype, scale=5)
    names = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0}
    settings = {
        name: np.array([each.get(name, off) for each in SETTINGS]) for name, off in names.items()
    }
    settings = {
        name: a if name == "top_k" else a.astype(np.float32) for name, a in settings.items()
    }
    for seed in (0, (1 << 64) - 1):
        want = ck.sample(logits, rng=ck.Generator(seed), **settings)
        assert np.array_equal(draw(logits, seed, **settings), want)
        assert np.array_equal(draw(np.asfortranarray(logits), seed, **settings), want)


@every_regime
@pytest.mark.parametrize("tied", [4, 3000])
def test_ties_at_the_top_k_edge_are_kept(regime, tied):
    row = np.full(9000, -0.5, np.float32)
    row[7], row[100 : 100 + 2 * tied : 2] = 1, np.resize([0.0, -0.0], tied)
    ids = set(many(row, 60000, regime=regime, top_k=3).tolist())
    assert ids == {7, *range(100, 100 + 2 * tied, 2)}


@every_regime
def test_greedy_takes_the_first_of_the_best(regime):
    logits = normal((50, 9001), "bfloat16").round()
    assert np.array_equal(draw(logits, regime=regime, temperature=0), exact(logits).argmax(-1))
    logits = normal((50, 9001))
    for settings in ({"top_k": 1}, {"top_p": 0.0}, {"min_p": 1.0}, {"temperature": 1e-30}):
        assert np.array_equal(draw(logits, regime=regime, **settings), logits.argmax(-1))


@every_regime
@pytest.mark.parametrize("settings", [{}, {"top_k": 5, "top_p": 0.5}, {"temperature": 0}], ids=str)
def test_odd_rows(regime, settings):
    logits = np.full((7, 5000), -np.inf, np.float32)
    logits[1:, 4999] = -3e38
    logits[2, 17], logits[3, 40], logits[4, 8], logits[5, 4999] = np.nan, np.inf, 3e38, np.inf
    temperature = np.float32([settings.get("temperature", 1)] * 6 + [-1])
    ids = draw(logits, regime=regime, **settings | {"temperature": temperature})
    assert ids.tolist() == [-1, 4999, -1, 40, 8, -1, -1]


def test_a_seed_repeats_and_replays_draw_afresh():
    logits = normal((300, 100))
    placed, rng, on_host = ck.to_device(logits), ck.Generator(5), ck.Generator(5)
    with ck.Graph() as graph:  # the generator's first use
        ids = ck.sample(placed, rng=rng)
    for _ in range(3):
        graph.launch()
        assert np.array_equal(ids.numpy(), ck.sample(logits, rng=on_host))
    drawn = [ck.sample(placed, rng=rng, stream=ck.Stream()) for _ in range(4)]
    assert all(np.array_equal(each.numpy(), ck.sample(logits, rng=on_host)) for each in drawn)
    assert not np.array_equal(ck.sample(placed).numpy(), ck.sample(placed).numpy())


@pytest.mark.sanitized
@every_regime
@pytest.mark.parametrize("settings", [*SETTINGS[1:3], {"temperature": 0}], ids=str)
def test_exact_allocations(regime, settings):
    logits = normal((2, 1001), "bfloat16", scale=3)
    with ck.force(regime):
        ids = ck.sample(ck.to_device(logits), rng=ck.Generator(1), **settings).numpy()
    assert np.array_equal(ids, ck.sample(logits, rng=ck.Generator(1), **settings))


@pytest.mark.parametrize("width", [13, 300])
@pytest.mark.parametrize("settings", [*SETTINGS, {"top_k": 3}, {"temperature": 0}], ids=str)
def test_narrow_rows_draw_as_blocks_do(width, settings):
    logits = normal((70001, width), "bfloat16", scale=2)
    logits[1], logits[2, 5], logits[3, 7], logits[4, 1:] = -np.inf, np.nan, np.inf, -np.inf
    logits[5], logits[6] = np.inf, 0
    narrow, short = (draw(logits, regime=each, **settings) for each in ("narrow", "short"))
    assert narrow[1:6].tolist() == [-1, -1, 7, 0, -1]
    assert (narrow != short).sum() <= 5  # rounding moves a draw within about 1e-6 of an edge


@pytest.mark.sanitized
def test_narrow_rows_in_exact_allocations():
    logits, settings = normal((35, 41), "float16", scale=3), {"top_k": 9, "top_p": 0.8}
    ids = ck.sample(ck.to_device(logits), rng=ck.Generator(1), **settings).numpy()
    assert np.array_equal(ids, ck.sample(logits, rng=ck.Generator(1), **settings))


@pytest.mark.sanitized
@pytest.mark.parametrize("width", [40, 3000, 50257])
def test_penalties_seeds_and_logprobs_are_the_hosts(width):
    rng, logits = np.random.default_rng(width), normal((12, width), "bfloat16", scale=6)
    best = np.argsort(-logits.astype("float32"))[:, :4]
    given = {
        "history": np.int32(
            np.c_[rng.permuted(best.repeat(9, 1), axis=1)[:, :9], [[-1, width]] * 12]
        ),
        "prompt": rng.integers(0, width, (12, 700)),
        "repetition_penalty": np.float32(rng.uniform(1, 1.5, 12)),
        "seed": rng.integers(0, 1 << 62, 12),
        "step": np.arange(12),
    }
    numbers = {"presence_penalty": 0.5, "frequency_penalty": 0.3, "return_logprobs": True}
    placed = {name: ck.to_device(each) for name, each in given.items()}
    ids, logprobs = ck.sample(ck.to_device(logits), **placed, **numbers)
    wanted = ck.sample(logits, **given, **numbers)
    assert np.array_equal(ids.numpy(), wanted[0])
    assert np.allclose(logprobs.numpy(), wanted[1], 0, 2e-5)
