"""Plans are pure functions, so NumPy arrays and a GPU's name are enough to test them."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import cases
from support.numerics import FLOATS

import cuda_kernels as ck
from cuda_kernels.core import dtypes, gpus
from cuda_kernels.core.layout import Exposed, Layout
from cuda_kernels.engines.rows.arrays import divisor


def phantom(*shape, dtype="bfloat16"):
    """An array that only has a layout."""
    exposed = Exposed(1 << 20, Layout.contiguous(dtype, shape), False, None)
    return np.asarray(exposed).view(dtypes.numpy_dtype(dtype))


def plan(op, *args, like="sm_90a", regime=None, **kwargs):
    with ck.force(regime, like=like):
        return ck.explain(op, *args, **kwargs)


@pytest.mark.parametrize(
    ("shape", "like", "regime"),
    [
        ((524288, 128), "sm_90a", "narrow"),
        ((16384, 4096), "sm_90a", "ordinary"),
        ((16384, 4099), "sm_90a", "ordinary_ragged"),
        ((32, 4096), "sm_90a", "few_rows"),
        ((2048, 65536), "sm_90a", "wide"),
        ((2048, 65536), "sm_80", "general"),
        ((2, 1 << 24), "sm_90a", "general"),
    ],
)
def test_regimes(shape, like, regime):
    found = plan(ck.rms_norm, phantom(*shape), phantom(shape[-1]), like=like)
    assert found.regime == regime and regime in str(found)
    assert found.overlap == (like == "sm_90a") and "rms_norm" in found.source


@settings(max_examples=300)
@given(
    st.sampled_from([(ck.rms_norm, 1), (ck.swiglu, 2)]),
    st.integers(1, 300) | st.integers(1, 1 << 33),
    st.integers(1, 5000) | st.integers(1, 1 << 19),
    st.sampled_from(FLOATS),
    st.sampled_from(list(gpus.TYPICAL)),
)
def test_a_plan_covers_every_element_and_fits_the_gpu(call, rows, width, dtype, like):
    op, count = call
    found = plan(op, *[phantom(rows, width, dtype=dtype)] * count, like=like)
    work = found.params["rows"]
    assert work["span"] * work["segments"]["value"] >= work["width"] + work["phase_mask"]
    team = work["lanes"] if "kLanes" in found.kernel else found.block
    turns = work.get("run", 1) if "kLanes" in found.kernel else 1  # of tiny rows
    assert math.prod(found.grid) * found.block * turns >= work["teams"] * team
    assert work["teams"] * work["width"] >= rows * width
    assert found.grid[0] < 1 << 31 and found.grid[1] < 1 << 16 and found.block <= 1024
    assert found.grid[0] % found.cluster == 0
    assert found.cluster <= gpus.typical(like).largest_cluster
    one_row = plan(op, *[phantom(1, width, dtype=dtype)] * count, like=like)
    assert one_row.unit == found.unit or width == 1, "a new row count would compile"


def test_only_a_single_stream_is_prefetched_outside_clusters():
    def ahead(op, *args):
        return plan(op, *args).params["rows"]["ahead"]

    for width in (576, 4096, 4099, 16384):
        x = phantom(1000, width)
        assert not ahead(ck.add_rms_norm, x, x, x[0])
    assert ahead(ck.layer_norm, x, x[0], x[0])
    x = phantom(1000, 65536)
    assert 2 * ahead(ck.add_rms_norm, x, x, x[0]) == ahead(ck.rms_norm, x, x[0])


def test_the_quickest_access_is_chosen():
    def accesses(*args):
        parts = plan(ck.add_rms_norm, *args).kernel.split("Access::k")[1:]
        return [part.split(">")[0].split(",")[0] for part in parts]

    x, odd = phantom(4, 64), phantom(4, 167)
    assert accesses(x, x) == ["Packed", "Packed", "Absent", "Packed", "Packed"]
    assert accesses(odd, odd, odd[0]) == ["Packed", "Packed", "Loose", "Packed", "Packed"]
    assert accesses(odd[:, :67], odd[:, :67])[3:] == ["Joined", "Joined"]
    assert accesses(phantom(64, 9).T, phantom(9, 64))[:2] == ["Transposed", "Packed"]
    assert accesses(odd[:, 103:], x[:, ::-1], x[:, :1])[:3] == ["Loose", "Strided", "Uniform"]


def test_limits_and_bad_overrides_are_refused():
    x = phantom(4, 8192)
    tangled = phantom(*[3] * 8, 8)[(slice(None, None, 2),) * 8]
    with pytest.raises(ValueError, match=r"8 leading axes.*7 is the limit"):
        plan(ck.rms_norm, tangled)
    with pytest.raises(ValueError, match="narrow cannot take this width"):
        plan(ck.rms_norm, x, regime="narrow")
    with pytest.raises(ValueError, match="wide cannot take this width on sm_80"):
        plan(ck.rms_norm, x, regime="wide", like="sm_80")
    with pytest.raises(ValueError, match="no regime 'quick'"):
        plan(ck.rms_norm, x, regime="quick")
    with pytest.raises(ValueError, match="no regime 'general' here"):
        plan(ck.hadamard, phantom(4, 24), regime="general")
    with pytest.raises(ValueError, match="not a known architecture"):
        plan(ck.rms_norm, x, like="sm_61")
    with pytest.raises(ValueError, match="packs=0"), ck.force(like="sm_80", packs=0):
        ck.explain(ck.rms_norm, x)


@given(st.integers(2, 1 << 56) | st.integers(2, 100), st.integers(0, (1 << 63) - 1))
def test_division_by_multiplication_is_exact(value, dividend):
    magic = divisor(value)
    assert magic["multiplier"] < 1 << 64
    for each in (dividend, dividend // value * value, max(0, dividend // value * value - 1)):
        assert each * magic["multiplier"] >> 64 >> magic["shift"] == each // value


@pytest.mark.parametrize("case", cases.CASES)
@pytest.mark.parametrize("width", [48, 1027, 4096, 20000])
def test_no_row_count_needs_a_kernel_of_its_own(case, width):
    calls = [case.arguments((rows, width), "float16") for rows in (1, 2, 140)]
    assert len({plan(case.op, *args, **kwargs).unit for args, kwargs in calls}) == 1
