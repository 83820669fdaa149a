"""Values at the edges of the number formats."""

import numpy as np
import pytest
from support import cases
from support.guarded import check, run
from support.numerics import normal, rounded

import cuda_kernels as ck
from cuda_kernels import dtypes

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("width", [4096, 262144, 3 << 22])
def test_rounding_errors_do_not_pile_up_in_a_constant_row(width):
    check(ck.rms_norm, np.repeat(normal((3, 1)), width, axis=1))


@pytest.mark.sanitized
@pytest.mark.parametrize(("regime", "width"), cases.REDUCING.items())
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("eps", [1e-6, 0.0])
def test_zero_tiny_huge_and_nan_rows(regime, width, dtype, eps):
    scales = np.array([0, 1e-38, 1e-30, 1e-20, 1e-15, 1, 1e17, 1e25, 5e37, 1, 1, 1])[:, None]
    x = normal((len(scales), width)) * scales
    x[9, -1], x[10, 0] = np.nan, np.inf
    with ck.force(regime):
        y = check(ck.rms_norm, rounded(x, dtype), eps=eps)
    assert np.isnan(y[9]).all() and np.isfinite(y[[8, 11]]).all()


def test_swiglu_over_its_whole_range():
    gate = np.concatenate(
        [np.linspace(-87, 90, 100001), [-1e4, -3e38, 3e38, np.inf, np.nan, 1e-30]]
    )
    check(ck.swiglu, rounded(gate, "float32"), np.float32([0.75]))


def samples(dtype):
    """Every value of a short dtype; for a long one, random bits and the ties of the short ones."""
    kind = dtypes.numpy_dtype(dtype)
    if dtype == "bool":
        return np.arange(64) % 3 == 0
    if kind.itemsize <= 2:
        return np.arange(256**kind.itemsize).astype(f"u{kind.itemsize}").view(kind)
    noise = np.frombuffer(np.random.default_rng(0).bytes(1 << 17), kind)
    ties = np.arange(1 << 20, dtype=np.uint32)[::8] << 12
    near = np.concatenate([ties - 1, ties, ties + 1]).view(np.float32)
    return np.concatenate([noise, dtypes.convert(near, dtype)])


@pytest.mark.parametrize("source", dtypes.NAMES)
@pytest.mark.parametrize("like", [None, "sm_75"])
def test_cast_between_all_dtypes(source, like):
    x = samples(source)
    for target in dtypes.NAMES if like is None else (*dtypes.EXTENDED, "float16", "float32"):
        with ck.force(like=like):
            got = run(ck.cast, x, target)
        with np.errstate(invalid="ignore"):
            expected = ck.cast(x, target)
            nan = expected != expected
            assert np.array_equal(got != got, nan), target
        assert got[~nan].tobytes() == expected[~nan].tobytes(), target
