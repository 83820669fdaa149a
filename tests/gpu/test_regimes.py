"""Every regime of every op against float64."""

import numpy as np
import pytest
from support import cases
from support.guarded import check, run
from support.numerics import FLOATS, as_tuple, assert_within_bound

import cuda_kernels as ck

pytestmark = [pytest.mark.gpu, pytest.mark.sanitized]
every_regime = pytest.mark.parametrize(("op", "regime", "width"), cases.regimes(), ids=cases.name)


@every_regime
@pytest.mark.parametrize("dtype", FLOATS)
def test_regime(op, regime, width, dtype):
    args, kwargs = cases.arguments(op, (11, width), dtype)
    with ck.force(regime):
        first = check(op, *args, regime=regime, **kwargs)
        second = run(op, *args, **kwargs)
    for one, other in zip(as_tuple(first), as_tuple(second), strict=True):
        assert one.tobytes() == other.tobytes()


@every_regime
def test_exact_allocations(op, regime, width):
    """With no guard band, memcheck sees any access past an array's ends."""
    args, kwargs = cases.arguments(op, (3, width), "bfloat16")
    placed = [ck.to_device(a) if isinstance(a, np.ndarray) else a for a in args]
    with ck.force(regime):
        got = as_tuple(op(*placed, **kwargs))
    assert_within_bound(op, tuple(each.numpy() for each in got), *args, **kwargs)


@pytest.mark.parametrize("op", cases.OPS, ids=cases.name)
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("width", [1027, 40000])
def test_code_of_the_oldest_card(op, dtype, width):
    args, kwargs = cases.arguments(op, (5, width), dtype)
    with ck.force(like="sm_75"):
        check(op, *args, **kwargs)
