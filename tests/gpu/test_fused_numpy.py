"""NumPy within `fuse`, against NumPy in float64."""

import numpy as np
import pytest
from scipy import special
from support import idioms, trees
from support.guarded import run
from support.numerics import normal

import cuda_kernels as ck

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("seed", range(160))
def test_random_trees(seed):
    tree = trees.tree(seed)
    with ck.force(like="sm_75" if seed % 8 == 7 else None):
        tree.check(run(ck.fuse(tree.function), *tree.arguments))


@pytest.mark.parametrize("name", idioms.IDIOMS)
@pytest.mark.parametrize(
    "sizes",
    [
        pytest.param((264,), marks=pytest.mark.sanitized),
        (10, (40, 333)),
        (4102, (9, 70)),
        (300000, (2, 2)),
    ],
    ids=str,
)
def test_idioms(name, sizes):
    plain = idioms.IDIOMS[name]
    args = idioms.arguments(plain, *sizes)
    idioms.assert_same_as_plain(run(ck.fuse(plain), *args), plain, *args)


UFUNCS = """
    exp exp2 expm1 log log2 log10 log1p sqrt cbrt square reciprocal power hypot sin cos tan sinh
    cosh tanh arcsin arccos arctan arcsinh arccosh arctanh arctan2 degrees radians floor ceil trunc
    rint sign copysign fmax fmin erf expit xlogy xlog1py
"""


@pytest.mark.parametrize("name", UFUNCS.split())
def test_functions_keep_their_digits_over_the_whole_range(name):
    ufunc, chance = getattr(np, name, None) or getattr(special, name), np.random.default_rng(0)
    bits = chance.integers(0, 1 << 32, 1 << 20, "uint32").view("float32")
    near = np.linspace(-2, 2, 1 << 18, dtype="float32")
    x = np.concatenate([bits, near, np.float32([0, -0.0, 1, -1, np.inf, -np.inf] * 99)])
    args = [x, chance.permutation(x)][: ufunc.nin]
    function = ck.fuse((lambda x: ufunc(x)) if ufunc.nin == 1 else (lambda x, y: ufunc(x, y)))
    got = function(*map(ck.to_device, args)).numpy()
    with np.errstate(all="ignore"):
        expected = ufunc(*(each.astype(float) for each in args)).astype("float32")
    np.testing.assert_allclose(got, expected, rtol=8 * trees.EPS, atol=3e-45)


def test_sums_across_rows_give_the_same_bits_each_time():
    x, function = ck.to_device(normal((30011, 520))), ck.fuse(lambda x: (x.sum(0), x.mean()))
    first, *others = ([each.numpy().tobytes() for each in function(x)] for _ in range(5))
    assert all(each == first for each in others)


@pytest.mark.sanitized
def test_arguments_change_in_place():
    def step(x, velocity, gradient):
        velocity *= 0.5
        velocity += gradient
        x[..., :100] -= velocity[..., :100]
        return velocity.max(-1)

    theirs = [normal((37, 264), seed=seed) for seed in range(3)]
    ours = [ck.to_device(each) for each in theirs]
    assert np.array_equal(ck.fuse(step)(*ours).numpy(), step(*theirs))
    assert all(np.array_equal(a.numpy(), b) for a, b in zip(ours, theirs, strict=True))


def _sums(x, y, z):
    w = x * y + z - x.max(-1, keepdims=True)
    return w, w.sum((0, 1)), (x * z).sum()


@pytest.mark.parametrize("function", [_sums, lambda x, y, z: ((x + y * z).sum(1), x + y)])
@pytest.mark.parametrize("tuning", [{"stages": 0}, {"stages": 2}, {"stages": 3}], ids=str)
@pytest.mark.parametrize(
    "shape",
    [
        pytest.param((2, 3001, 24), marks=pytest.mark.sanitized),
        (3, 4001, 328),
        (2, 1203, 2056),
        (70, 9, 9000),
    ],
    ids=str,
)
def test_a_block_copies_its_next_rows_ahead(function, tuning, shape):
    """Streams of three sizes. Sums of small integers are exact in any order."""
    chance = np.random.default_rng(0)
    args = [chance.integers(-2, 3, shape).astype(e) for e in ("float32", "float16", "int8")]
    with ck.force(**tuning):
        found = run(ck.fuse(function), *args)
    for got, exact in zip(found, function(*(e.astype(float) for e in args)), strict=True):
        assert np.array_equal(got, exact)
