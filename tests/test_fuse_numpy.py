"""NumPy within `fuse`, without a GPU: it is lowered and compiled, and the host path is run."""

import numpy as np
import pytest
from support import idioms, trees
from support.numerics import normal

import cuda_kernels as ck
from cuda_kernels.build import nvrtc

X = normal((3, 24))


def compile_for(like, function, *args):
    with ck.force(like=like):
        return nvrtc.compile_unit(ck.explain(function, *args).unit, like)


@pytest.mark.one_major
@pytest.mark.parametrize("seed", range(12))
def test_random_trees(seed):
    tree = trees.tree(seed, widest=9000)
    function = ck.fuse(tree.function)
    tree.check(function(*tree.arguments))
    compile_for(("sm_90a", "sm_75")[seed % 2], function, *tree.arguments)


@pytest.mark.one_major
def test_joins_reach_the_driver(driver):
    for tree in map(trees.tree, (8, 11, 12, 23)):  # their views start before their arrays
        ck.fuse(tree.function)(*map(ck.to_device, tree.arguments[:-1]), 0.5)
    assert len(driver.log("launch")) >= 4


def test_the_bound_of_a_tree_judges_most_elements_and_refuses_a_wrong_result():
    shares, refused = [], 0
    for tree in (trees.tree(seed, widest=100) for seed in range(40)):
        got = ck.fuse(tree.function)(*tree.arguments)
        shares.append(tree.check(got))
        wrong = [~e if e.dtype.kind in "bi" else (e * 1.02 + 1e-4).astype(e.dtype) for e in got]
        try:
            tree.check(tuple(wrong))
        except AssertionError:
            refused += 1
    assert np.mean(shares) > 0.9 and refused >= 38


@pytest.mark.parametrize("name", idioms.IDIOMS)
def test_idioms(name):
    plain = idioms.IDIOMS[name]
    args = idioms.arguments(plain, 264)
    idioms.assert_same_as_plain(ck.fuse(plain)(*args), plain, *args)
    assert not any(compile_for("sm_90a", ck.fuse(plain), *args).local_bytes.values())


def _momentum(x, velocity, gradient):
    velocity *= 0.5
    velocity += gradient
    x -= velocity


def _halves(x, velocity, gradient):
    x[..., :12] *= 2
    np.maximum(velocity, 0, out=velocity)
    return x + velocity


def _renamed(x, velocity, gradient):
    x = x * 2
    x += gradient
    return x


@pytest.mark.parametrize("plain", [_momentum, _halves, _renamed])
def test_arguments_change_as_they_do_in_the_plain_function(plain):
    ours, theirs = ([normal((3, 24), seed=seed) for seed in range(3)] for _ in range(2))
    assert np.array_equal(ck.fuse(plain)(*ours), plain(*theirs))
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=2.0**-21)  # NumPy rounds twice


def test_a_change_in_place_that_cannot_be_made():
    def reverse(x):
        x += x[..., ::-1]

    x = X.copy()
    with pytest.raises(TypeError, match="change of x in place cannot be fused"):
        ck.fuse(reverse)(x)
    with pytest.raises(ValueError, match="overlaps"):
        ck.fuse(_momentum)(x, x, X)
    with pytest.raises(TypeError, match="cannot be stored in place in int32"):
        ck.fuse(_momentum)(x, np.ones(x.shape, "int32"), X)
    x.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        ck.fuse(_momentum)(x, X.copy(), X)
    assert np.array_equal(x, X)


def test_an_index_out_of_range_gives_nan_or_zero():
    function, ids = ck.fuse(lambda table, ids: table[ids]), np.array([-4, -3, 2, 3])
    assert np.array_equal(function(X[:, 0], ids), [np.nan, *X[[0, 2], 0], np.nan], equal_nan=True)
    assert function(np.array([5, 6, 7]), ids).tolist() == [0, 5, 7, 0]


def test_small_integers_keep_the_float32_of_the_first_release_with_a_warning():
    small = np.array([[200, 100]], "uint8")
    with pytest.warns(UserWarning, match="NumPy would keep the dtype"):
        assert ck.fuse(lambda a: a + a)(small).tolist() == [[400, 200]]
    assert ck.fuse(lambda a: a + a // 1)(small).tolist() == [[144, 200]]


def test_the_functions_that_numpy_lacks_run_alone():
    from scipy import special

    for ours, theirs in ((ck.erf, special.erf), (ck.sigmoid, special.expit)):
        assert np.array_equal(ours(X), theirs(X.astype(float)).astype("float32"))
        assert ours(0.5) == pytest.approx(theirs(0.5), rel=1e-15)
    assert ck.rsqrt(np.full(2, 16, "float16")).tolist() == [0.25, 0.25]


@pytest.mark.parametrize(
    ("function", "named", "way_round"),
    [
        (lambda x: x if x.sum() > 0 else -x, "a branch on a value", "numpy.where"),
        (lambda x: max(x, 0), "a branch on a value", "numpy.where"),
        (lambda x: x * float(x.max()), "reading a value on the host", "NumPy's functions"),
        (lambda x: sum(row for row in x), "a loop over an array", "all rows at once"),
        (lambda x: np.asarray(x), "making a NumPy array", "leave out asarray"),
        (lambda x: np.sort(x), "numpy.sort", "before or after"),
        (lambda x: x.cumsum(-1), ".cumsum", "before or after"),
        (lambda x: x.reshape(-1), ".reshape", "views cost nothing"),
        (lambda x: x - x.mean(0), "subtract of a mean across rows", "second call"),
        (lambda x: x.var(0), "var across rows", "sums or means"),
        (lambda x: x[x > 0], "an index of dtype bool", "numpy.where"),
        (lambda x: np.concatenate([x, x]), "concatenate along axis 0", "axis=-1"),
        (lambda x: np.exp(x, where=x > 0), "numpy.exp with where=", "numpy.where"),
        (lambda x: x.sum(-1, initial=1), "sum with initial=", "leave it out"),
        (lambda x: ck.hadamard(x)[..., :4], "a slice of the result of hadamard", "its input"),
    ],
)
def test_a_refusal_names_the_operation_the_line_and_the_way_round(function, named, way_round):
    with pytest.raises(TypeError) as caught:
        ck.fuse(function)(X)
    message, line = str(caught.value).split("\n")[:2]
    assert message.startswith(named) and "cannot be fused" in message and way_round in message
    assert line.endswith(f'{__file__}", line {function.__code__.co_firstlineno}')
