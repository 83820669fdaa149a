"""Values at the edges of the number formats."""

import numpy as np
import pytest
from support import cases
from support.guarded import check, run
from support.numerics import normal, rounded

import cuda_kernels as ck
from cuda_kernels.core import dtypes

pytestmark = pytest.mark.gpu
every_regime = pytest.mark.parametrize(("regime", "width"), cases.REDUCING.items())


@pytest.mark.parametrize("width", [4096, 262144, 3 << 22])
def test_rounding_errors_do_not_pile_up_in_a_constant_row(width):
    check(ck.rms_norm, np.repeat(normal((3, 1)), width, axis=1))


@every_regime
@pytest.mark.parametrize(
    "dtype", [pytest.param("float32", marks=pytest.mark.sanitized), "bfloat16"]
)
@pytest.mark.parametrize("eps", [1e-6, 0.0])
@pytest.mark.parametrize("op", [ck.rms_norm, ck.layer_norm])
def test_zero_tiny_huge_and_nan_rows(op, regime, width, dtype, eps):
    scales = np.array([0, 1e-38, 1e-30, 1e-20, 1e-15, 1, 1e17, 1e25, 5e37, 1, 1, 1])[:, None]
    x = normal((len(scales), width)) * scales
    x[9, -1], x[10, 0] = np.nan, np.inf
    with ck.force(regime):
        y = check(op, rounded(x, dtype), eps=eps)
    assert np.isnan(y[9]).all() and np.isfinite(y[[8, 11]]).all()


def test_swiglu_over_its_whole_range():
    gate = np.concatenate(
        [np.linspace(-87, 90, 100001), [-1e4, -3e38, 3e38, np.inf, np.nan, 1e-30]]
    )
    check(ck.swiglu, rounded(gate, "float32"), np.float32([0.75]))


@pytest.mark.parametrize("approximate", [False, True])
def test_gelu_over_its_whole_range(approximate):
    x = np.concatenate(
        [
            np.linspace(-9.5 if approximate else -12.5, 14, 100001),
            [-1e4, -3e38, 3e38, np.inf, np.nan, 1e-30],
        ]
    )
    check(ck.gelu, rounded(x, "float32"), approximate=approximate)


@every_regime
def test_layer_norm_with_a_large_mean(regime, width):
    x = normal((8, width)) + np.float32([1e2, 1e4, -1e6, 1e7, 3e8, 1e12, 1e30, 3e38])[:, None]
    x[5, 3] = np.nextafter(x[5, 3], np.inf)
    with ck.force(regime):
        check(ck.layer_norm, x)


@every_regime
@pytest.mark.parametrize("extra", [0, 6])
def test_softmax_of_masked_huge_and_nan_rows(regime, width, extra):
    x = normal((10, width + extra), scale=10)
    x[0], x[1, 1:], x[2, :-1], x[3, ::3] = -np.inf, -np.inf, -np.inf, -np.inf
    x[4], x[5], x[6, 5] = x[4] + 1e6, -3e38, 1e30
    x[7, -1], x[8, 0] = np.nan, np.inf
    with ck.force(regime):
        y = check(ck.softmax, x)
        logs = check(ck.log_softmax, x)
        check(ck.cross_entropy, x, np.arange(10) % 2)
        check(ck.softmax, x[[0, 1, 3, 9]], scale=0.0)
    assert not y[0].any() and (logs[0] == -np.inf).all() and np.isnan(y[7]).all()


BAD_INDICES = np.int64([2, -1, 2**31, 0, -100, 2**62, -(2**63), 40, 39])


@pytest.mark.sanitized
@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_indices_out_of_range(dtype):
    ids = BAD_INDICES.clip(np.iinfo(dtype).min, np.iinfo(dtype).max).astype(dtype)
    bad, x = (ids < 0) | (ids >= 40), normal((9, 40), "float16")
    assert (np.isnan(check(ck.embedding, normal((40, 27)), ids)).all(-1) == bad).all()
    assert np.isnan(check(ck.embedding, normal((0, 8)), ids)).all()
    for interleaved in (False, True):
        y = check(ck.rope, x, *ck.rope_tables(40, 12), positions=ids, interleaved=interleaved)
        assert (np.isnan(y).all(-1) == bad).all()
    loss = check(ck.cross_entropy, x, ids)
    assert loss[4] == 0 and (np.isnan(loss) == bad & (ids != -100)).all()
    assert check(ck.cross_entropy, x, ids, ignore_index=2)[0] == 0


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("width", [2, 14, 64, 128, 4102])
def test_rope_with_every_kind_of_table(interleaved, width):
    x, weight = normal((3, 5, 2, width), "bfloat16"), normal(width, "bfloat16", 1)
    for columns in {0, 1, width // 4, width // 2 - 1, width // 2, width}:
        # Far from rotations, and different in the two channels of a pair.
        cos, sin = (normal((5, 1, columns), "float32", seed, 0.1) + 2 / seed for seed in (1, 2))
        check(ck.rope, x, cos, sin, interleaved=interleaved)
    check(ck.rms_norm_rope, x, weight, cos, sin, interleaved=interleaved)


@pytest.mark.parametrize("odd", [1, 12, 20, 28])
@pytest.mark.parametrize("power", range(0, 16, 2))
def test_hadamard_of_every_order(odd, power):
    for order in (odd << power, odd << power + 1):
        if order <= 32768:
            check(ck.hadamard, normal((5, order), "float32"))
            check(ck.hadamard, normal((2, 3 * order), "bfloat16"), block=order, scale=2.0)
        if 8192 < order <= 32768:
            with ck.force(like="sm_75"):
                check(ck.hadamard, normal((2, order), "float16"))


@pytest.mark.parametrize("dtype", ["int8", "float8_e4m3fn", "float8_e5m2"])
@pytest.mark.parametrize("like", [None, "sm_75"])
def test_quantize_zero_tiny_huge_and_nan_rows(dtype, like):
    scales = np.array([0, 1e-42, 1e-37, 1e-20, 1, 1e20, 5e37, 1, 1])[:, None]
    x = rounded(normal((9, 768)) * scales, "float32")
    x[7, 5], x[8, 700] = np.nan, -np.inf
    with ck.force(like=like):
        for group in (None, 1, 3, 128):
            q, scale = check(ck.quantize, x, dtype, group=group)
            assert np.isfinite(check(ck.dequantize, q, scale, "float32")[:7]).all()
        check(ck.quantize, normal((500, 768), "bfloat16"), dtype)  # many exact ties


@pytest.mark.parametrize("dtype", ["int8", "float8_e4m3fn", "float8_e5m2"])
def test_quantize_with_a_given_scale(dtype):
    x = np.append(np.arange(-597, 597) / 2, [np.inf, -np.inf, np.nan, 1e30, 0, 0]).astype("f4")
    x = x.reshape(2, 600)
    for scale in (np.float32(3), np.float32([0.5]), np.abs(normal(600)), np.abs(normal((2, 5)))):
        q, _ = check(ck.quantize, x, dtype, scale=scale)
        check(ck.dequantize, q, scale, "bfloat16")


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


@every_regime
def test_layer_norm_of_tiny_rows_far_from_zero(regime, width):
    """Their squares vanish beside eps, and their mean still needs all its digits."""
    x = np.float32([[1e-25], [1e-19], [1e20]]) * (1 + 1e-6 * normal((3, width)))
    with ck.force(regime):
        check(ck.layer_norm, x)
