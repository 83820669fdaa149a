"""Products within `fuse`, without a GPU."""

import numpy as np
import pytest
from support import epilogues
from support.numerics import assert_within_bound, blank, normal

import cuda_kernels as ck
from cuda_kernels.build import nvrtc

X, W = normal((5, 16), "bfloat16"), normal((8, 16), "bfloat16", 1)
REGIMES = ("hopper", "few_rows", "mma", "general")


def plan(function, *args, regime=None, **kwargs):
    with ck.force(regime, like="sm_90a"):
        return ck.explain(function, *args, **kwargs)


@pytest.mark.parametrize("name", epilogues.EPILOGUES)
def test_on_the_host(name):
    plain = epilogues.EPILOGUES[name]
    args = epilogues.arguments(plain, 7, 24, 40)
    epilogues.assert_same_as_plain(ck.fuse(plain)(*args), plain, *args)


@pytest.mark.one_major
@pytest.mark.parametrize(("number", "name"), [*enumerate(epilogues.EPILOGUES)])
def test_it_compiles(number, name):
    plain = epilogues.EPILOGUES[name]
    regime = "hopper" if number % 2 == 0 else REGIMES[1 + number % 3]
    unit = plan(ck.fuse(plain), *epilogues.arguments(plain, 150, 272, 80), regime=regime).units[-1]
    assert max(nvrtc.compile_unit(unit, "sm_90a").local_bytes.values()) <= 64


@pytest.mark.parametrize("case", epilogues.LINEAR_CASES)
def test_the_epilogue_of_linear_is_an_instance(case):
    arguments = epilogues.linear_arguments(9, *case)
    assert_within_bound(ck.linear, epilogues.whole_linear(**arguments), **arguments)
    assert len(plan(epilogues.whole_linear, **arguments).launches) == 1


def test_what_depends_on_a_row_or_a_column_alone_is_computed_once():
    function = ck.fuse(lambda x, w, r, c: x @ w.T * np.exp(r) * np.log(c * c + 1))
    source = plan(function, blank(300, 64), blank(256, 64), blank(300, 1), blank(256)).source
    of_column, of_row, each = (
        source.split("of_column(")[1].replace("apply(", "of_row(").split("of_row(")
    )
    assert "log(" in of_column and "exp" in of_row and "log(" not in each and "exp" not in each


def test_no_rows_and_no_terms():
    function = ck.fuse(lambda x, w: np.exp(x @ w.T))
    assert function(X[:0], W).shape == (0, 8) and plan(function, X[:0], W).regime == "empty"
    assert np.array_equal(function(X[:, :0], W[:, :0]), np.ones((5, 8)))
    assert plan(function, X[:, :0], W[:, :0]).regime == "general"


def test_only_an_operand_of_the_epilogue_may_change_in_place():
    def accumulate(total, x, w):
        total += x @ w.T

    total = np.ones((5, 8), "float32")
    ck.fuse(accumulate)(total, X, W)
    assert np.allclose(total, 1 + X.astype(float) @ W.astype(float).T)
    x = normal((8, 8))
    with pytest.raises(TypeError, match="change of x in place cannot be fused"):
        ck.fuse(lambda x, w: np.add(x, x @ w, out=x))(x, x.copy())


@pytest.mark.parametrize(
    ("function", "named"),
    [
        (lambda x, w: np.tanh(x) @ w.T, "matmul of the result of tanh"),
        (lambda x, w: x @ w.T @ w, "matmul of the result of"),
        (lambda x, w: x @ w[:4].T + x[:, :8] @ w[4:, :8].T, "a second product"),
        (lambda x, w: (x @ w.T)[:, :3] * (x @ w.T)[:, 5:], "a second product, or this slice"),
        (lambda x, w: x @ w.T - (x * x).sum(-1, keepdims=True), "sum beside a product"),
        (lambda x, w: ck.softmax(ck.linear(x, w)), "softmax beside a product"),
        (lambda x, w: (x @ w.T).sum(0), "sum beside a product"),
        (lambda x, w: (x @ w.T, x * 2), r"a result of shape \(5, 16\) beside a product"),
        (lambda x, w: np.where(x @ w.T > 0, 1, 0), "a result of int64 beside a product"),
        (lambda x, w: x.astype("int8") @ w.T, "a product of int8"),
    ],
)
def test_refusals(function, named):
    with pytest.raises(TypeError, match=f"(?s){named}.* cannot be fused.*{__file__}"):
        ck.fuse(function)(X, W)
