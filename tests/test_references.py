"""The NumPy references, and so the host path, against torch on the CPU."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import cases
from support.numerics import FLOATS, as_tuple, assert_rounds_from, normal

import cuda_kernels as ck

torch = pytest.importorskip("torch")
F = torch.nn.functional
pytestmark = pytest.mark.one_major


def rms_norm(x, weight=None, eps=1e-6, weight_offset=0.0):
    return F.rms_norm(x, x.shape[-1:], None if weight is None else weight + weight_offset, eps)


IN_TORCH = {
    ck.rms_norm: rms_norm,
    ck.add_rms_norm: lambda x, residual, weight: (rms_norm(x + residual, weight), x + residual),
    ck.swiglu: lambda gate, up: F.silu(gate) * up,
    ck.cast: lambda x, dtype: x.clamp(-448, 448).float().to(getattr(torch, dtype)),
}


def doubles(value):
    return torch.tensor(value.astype("float64")) if isinstance(value, np.ndarray) else value


@pytest.mark.parametrize("op", cases.OPS, ids=cases.name)
@given(st.lists(st.integers(1, 4), max_size=2), st.integers(1, 300), st.sampled_from(FLOATS))
def test_against_torch(op, leading, width, dtype):
    args, kwargs = cases.arguments(op, (*leading, width), dtype)
    expected = IN_TORCH[op](*map(doubles, args), **kwargs)
    for got, theirs in zip(as_tuple(op(*args, **kwargs)), as_tuple(expected), strict=True):
        exact = theirs.double().numpy()
        assert got.shape == exact.shape
        assert_rounds_from(got, exact, 1e-7 * np.abs(exact))


def test_the_comparison_notices_one_wrong_last_place():
    exact = normal(100).astype("float64")
    got = exact.astype("float16")
    assert_rounds_from(got, exact, 0)
    got[50] = np.nextafter(got[50], np.float16(9))
    with pytest.raises(AssertionError, match="1 of 100"):
        assert_rounds_from(got, exact, 1e-6 * np.abs(exact))


def test_result_dtypes_and_empty_input():
    x, residual = normal((2, 8), "bfloat16"), normal((2, 8))
    assert [each.dtype for each in ck.add_rms_norm(x, residual)] == [x.dtype, residual.dtype]
    for shape in [(0, 8), (2, 0)]:
        assert ck.rms_norm(normal(shape)).shape == shape


def test_cast_saturates_and_wraps():
    x = np.float32([np.nan, np.inf, -np.inf, 300.7, -1.9, 3e19])
    assert ck.cast(x, "int8").tolist() == [0, 127, -128, 127, -1, 127]
    assert ck.cast(x, "uint64").tolist() == [0, 2**64 - 1, 0, 300, 0, 2**64 - 1]
    assert ck.cast(x, "int64").tolist() == [0, 2**63 - 1, -(2**63), 300, -1, 2**63 - 1]
    assert ck.cast(x[1:], "float8_e4m3fn").astype("f4").tolist() == [448, -448, 288, -1.875, 448]
    assert ck.cast(np.int32([257, -1]), "uint8").tolist() == [1, 255]


def test_torch_tensors_on_the_cpu_run_the_host_path():
    x = torch.randn(3, 8, generator=torch.Generator().manual_seed(0)).bfloat16()
    y = ck.rms_norm(x.T)
    assert y.dtype == torch.bfloat16 and torch.equal(y, rms_norm(x.T.double()).bfloat16())
    with pytest.raises(TypeError, match="requires a gradient"):
        ck.rms_norm(x.requires_grad_())
    with pytest.raises(TypeError, match="not a dense tensor"):
        ck.rms_norm(torch.eye(3).to_sparse())
