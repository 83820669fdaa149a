"""`matmul`, and how GEMMs are scheduled and repacked, without a GPU."""

import struct

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import mutually_broadcastable_shapes
from support.numerics import assert_rounds_from, blank, normal
from support.products import E4, E5

import cuda_kernels as ck
from cuda_kernels.build import nvrtc
from cuda_kernels.core import gpus
from cuda_kernels.dispatch import registry
from cuda_kernels.engines.gemm.schedules import Schedule


def plan(op, *args, regime=None, like="sm_90a", force=None, **kwargs):
    with ck.force(regime, like=like, **force or {}):
        return ck.explain(op, *args, **kwargs)


def workspaces(each):
    return {one.name: one.size for one in each.workspaces}


@pytest.mark.one_major
@given(mutually_broadcastable_shapes(signature=np.matmul.signature, min_side=0, max_side=4))
def test_against_torch(shapes):
    torch = pytest.importorskip("torch")
    a, b = (normal(shape, seed=seed) for seed, shape in enumerate(shapes.input_shapes))
    got = ck.matmul(a, b)
    assert got.shape == shapes.result_shape
    assert_rounds_from(got, (torch.tensor(a).double() @ torch.tensor(b).double()).numpy(), 1e-12)
    for like in ("sm_75", "sm_80", "sm_90a"):
        assert bool(plan(ck.matmul, a, b, like=like).launches) == bool(got.size)


def test_result_dtypes():
    pairs = [("int8", "int8"), (E4, E5), ("float16", "float16")]
    got = [ck.matmul(blank(2, 3, dtype=a), blank(3, dtype=b)).dtype.name for a, b in pairs]
    assert got == ["int32", "bfloat16", "float16"]


@pytest.mark.parametrize(
    ("a", "b", "options", "error", "message"),
    [
        (
            blank(2, 3),
            blank(4, 2),
            {},
            ValueError,
            r"b has shape \(4, 2\); it must be \(\.\.\., 3, n\)",
        ),
        (blank(2, 2, 3), blank(5, 3, 2), {}, ValueError, "leading axes must broadcast"),
        (blank(), blank(3, 2), {}, ValueError, r"a has shape \(\); it must have an axis"),
        (blank(2, 3), None, {}, TypeError, "b is None"),
        (
            blank(2, 3),
            blank(3, 2, dtype="float32"),
            {},
            TypeError,
            "b has dtype float32; it must be bfloat16",
        ),
        (blank(2, 3), blank(3, 2), {"out_dtype": "int32"}, TypeError, "only for int8"),
        (blank(3), blank(3, 2), {}, ValueError, r"out has shape \(2, 2\); it must be \(2,\)"),
    ],
)
def test_refusals_write_nothing(a, b, options, error, message):
    out = np.ones((2, 2), a.dtype)
    with pytest.raises(error, match=message):
        ck.matmul(a, b, **options, out=out)
    assert (out == 1).all()


def test_one_right_matrix_shares_linears_kernel():
    x, weight = blank(4, 300, 256), blank(512, 256)
    assert plan(ck.matmul, x, weight.T).units == plan(ck.linear, x, weight).units


@given(st.integers(1, 2000), st.integers(1, 200), st.integers(0, 500))
def test_the_parts_of_split_k_make_one_wave(tiles, slots, steps):
    splits = Schedule.most_splits(tiles, slots, steps)
    schedule = Schedule.of(tiles, slots, splits)
    assert schedule.whole + schedule.shared == tiles and 1 <= splits <= max(steps, 1)
    assert splits == 1 or (schedule.whole % slots == 0 and schedule.shared * splits <= slots)


@pytest.mark.parametrize("like", ["sm_75", "sm_86", "sm_90a"])
def test_few_tiles_with_a_long_k_are_split(like):
    each = plan(ck.linear, blank(80, 16384), blank(256, 16384), like=like)
    assert each.params["product"]["splits"] > 1 and workspaces(each).keys() == {
        "partials",
        "counters",
    }
    assert each.shared_memory <= gpus.typical(like).shared_memory
    assert not plan(ck.linear, blank(4096, 256), blank(4096, 256), like=like).workspaces


@pytest.mark.parametrize("options", [{"normalize": True}, {"regime": "few_rows"}])
def test_splits_that_cannot_be_are_refused(options):
    with pytest.raises(ValueError, match="cannot be forced to splits=2"):
        plan(ck.linear, blank(8, 4096), blank(64, 4096), force={"splits": 2}, **options)


@pytest.mark.parametrize(
    ("x", "weight", "copies"),
    [
        (blank(512, 512).T, blank(512, 512).T, {}),
        (blank(512, 512, dtype=E4), blank(512, 512, dtype=E4).T, {"weight_copy": 512 * 512}),
        (blank(512, 511), blank(512, 512)[:, :511], {"x_copy": 2 * 512 * 512}),
        (blank(1024, 512), blank(512, 512, dtype="float32"), {"weight_copy": 4 * 512 * 512}),
        (
            *[blank(1024, 512, dtype="float32")] * 2,
            dict.fromkeys(["x_copy", "weight_copy"], 6 << 19),
        ),
    ],
)
def test_only_what_hopper_cannot_read_is_repacked(x, weight, copies):
    each = plan(ck.linear, x, weight)
    assert each.regime == "hopper"
    assert {name: size for name, size in workspaces(each).items() if "copy" in name} == copies
    assert len(each.launches) == 1 + len(copies)
    for launch in each.launches:
        assert not nvrtc.compile_unit(launch.unit, "sm_90a").local_bytes[launch.kernel]


def test_an_operand_too_large_to_copy_is_gathered():
    each = plan(ck.linear, np.broadcast_to(blank(1), (1 << 20, 1024)), blank(64, 1024))
    assert each.regime == "mma" and not each.workspaces


@pytest.mark.one_major
@pytest.mark.parametrize("regime", ["hopper", "few_rows", "mma", "general"])
def test_batches_compile(regime):
    each = plan(ck.matmul, blank(3, 1, 70, 64), blank(4, 136, 64).swapaxes(1, 2), regime=regime)
    assert not nvrtc.compile_unit(each.unit, "sm_90a").local_bytes[each.kernel]


def test_the_gemm_reads_the_copy_and_writes_the_result(driver):
    driver.skip_compiling()
    a, b = ck.empty((300, 77), "bfloat16"), ck.empty((77, 256), "bfloat16")
    y = a @ b
    field = registry.named("linear").contract.struct.field
    x_map, weight_map, y_map = (entry.values[0] for entry in driver.log("map")[-3:])
    assert x_map != a.ptr and (weight_map, y_map) == (b.ptr, y.ptr)
    assert struct.unpack_from("Q", driver.params(), field("weight_map").offset) == (b.ptr,)
    assert len(driver.log("launch")) == 2
