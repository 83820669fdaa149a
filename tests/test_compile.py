"""Every regime compiles for every architecture, and keeps its row in registers."""

from dataclasses import replace

import pytest
from support import cases

import cuda_kernels as ck
from cuda_kernels import cards, dispatch
from cuda_kernels.build import nvrtc
from cuda_kernels.build.units import Unit


def assert_no_spills(plans, arch):
    """Compile the plans' kernels as one unit, which is quicker than one by one."""
    kernels = tuple(dict.fromkeys(plan.kernel for plan in plans))
    binary = nvrtc.compile_unit(replace(plans[0].unit, kernels=kernels), arch)
    assert binary.cubin.startswith(b"\x7fELF")
    assert binary.local_bytes == dict.fromkeys(kernels, 0)


@pytest.mark.parametrize("arch", cases.ARCHS)
@pytest.mark.parametrize("case", cases.CASES)
def test_every_regime(case, arch):
    plans = []
    for regime, width in case.regimes.items():
        if cards.typical(arch).largest_cluster > 1 or "wide" not in regime:
            args, kwargs = case.arguments((2, width), "bfloat16")
            with ck.force(regime, like=arch):
                plans.append(ck.explain(case.op, *args, **kwargs))
            assert plans[-1].regime == regime
    assert_no_spills(plans, arch)


@pytest.mark.one_major
@pytest.mark.parametrize("case", cases.CASES)
def test_the_longest_rows_of_each_shape(case):
    plans = []
    for width, dtype in [
        (1024, "float16"),
        (16384, "float16"),
        (32768, "float32"),
        (262144, "float16"),
    ]:
        args, kwargs = case.arguments((1, width), dtype)
        with ck.force(like="sm_90a"):
            plan = ck.explain(case.op, *args, **kwargs)
        plans += [replace(plan, kernel=kernel) for kernel in plan.unit.kernels]
    assert_no_spills(plans, "sm_90a")


def test_a_layout_that_the_device_disagrees_with_does_not_compile():
    struct = dispatch.named("rms_norm").contract.struct
    moved = replace(struct, fields=(replace(struct.field("eps"), offset=4),))
    with pytest.raises(ck.CompileError, match="static assertion failed"):
        nvrtc.compile_unit(
            Unit("a.cu", '#include "norm/contract.h"\n' + moved.proof(), ()), "sm_80"
        )


def test_errors_name_the_file_and_line():
    with pytest.raises(ck.CompileError, match=r"broken\.cu\(2\): error"):
        nvrtc.compile_unit(Unit("broken.cu", "\nnonsense here;", ()), "sm_80")
    with pytest.raises(ck.CompileError, match="does not know sm_999"):
        nvrtc.compile_unit(Unit("empty.cu", "", ()), "sm_999")


def test_spills_are_seen():
    text = "__global__ void k(int* p) { int a[99]; for (int i = 0; i < p[0]; ++i) a[p[i]] = i; *p = a[p[1]]; }"  # noqa: E501
    assert nvrtc.compile_unit(Unit("local.cu", text, ("k",)), "sm_80").local_bytes["k"] > 0


def test_the_compiler_is_of_the_major_in_use():
    assert nvrtc.find().version.startswith(f"{ck.runtime.MAJOR}.")
