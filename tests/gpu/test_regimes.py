"""Every regime of every op against float64."""

import numpy as np
import pytest
from support import cases
from support.guarded import check, run
from support.numerics import FLOATS, as_tuple, assert_within_bound

import cuda_kernels as ck

pytestmark = pytest.mark.gpu
every_regime = pytest.mark.parametrize(("case", "regime", "width"), cases.REGIMES)


@every_regime
@pytest.mark.parametrize("dtype", FLOATS)
def test_regime(case, regime, width, dtype):
    args, kwargs = case.arguments((11, width), dtype)
    with ck.force(regime):
        first = check(case.op, *args, regime=regime, **kwargs)
        second = run(case.op, *args, **kwargs)
    for one, other in zip(as_tuple(first), as_tuple(second), strict=True):
        assert np.asarray(one).tobytes() == np.asarray(other).tobytes()


def place(value):
    return ck.to_device(value) if isinstance(value, np.ndarray) else value


@pytest.mark.sanitized
@every_regime
def test_exact_allocations(case, regime, width):
    """With no guard band, memcheck sees any access past an array's ends."""
    args, kwargs = case.arguments((3, width), "bfloat16")
    with ck.force(regime):
        got = as_tuple(case.op(*map(place, args), **{name: place(v) for name, v in kwargs.items()}))
    got = tuple(each if isinstance(each, float) else each.numpy() for each in got)
    assert_within_bound(case.op, got, *args, **kwargs)


@pytest.mark.parametrize("case", cases.CASES)
@pytest.mark.parametrize(("dtype", "width"), [("float16", 1027), ("bfloat16", 40000)])
def test_code_of_the_oldest_gpu(case, dtype, width):
    args, kwargs = case.arguments((5, width), dtype)
    with ck.force(like="sm_75"):
        check(case.op, *args, **kwargs)


@pytest.mark.parametrize("case", cases.CASES)
@pytest.mark.parametrize("width", [1, 2, 262144])
def test_the_narrowest_and_the_widest_rows(case, width):
    args, kwargs = case.arguments((3, width), "bfloat16")
    check(case.op, *args, **kwargs)
