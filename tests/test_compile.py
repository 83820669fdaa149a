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
    kernels = tuple(dict.fromkeys(kernel for plan in plans for kernel in plan.unit.kernels))
    binary = nvrtc.compile_unit(replace(plans[0].unit, kernels=kernels), arch)
    assert binary.cubin.startswith(b"\x7fELF")
    assert binary.local_bytes == dict.fromkeys(kernels, 0)


@pytest.mark.parametrize("arch", cards.TYPICAL)
@pytest.mark.parametrize("op", cases.OPS, ids=cases.name)
def test_every_regime(op, arch):
    plans = []
    for each, regime, width in cases.regimes():
        if each is op and (cards.typical(arch).largest_cluster > 1 or "wide" not in regime):
            args, kwargs = cases.arguments(op, (2, width), "bfloat16")
            with ck.force(regime, like=arch):
                plans.append(ck.explain(op, *args, **kwargs))
    assert_no_spills(plans, arch)


@pytest.mark.parametrize("op", cases.OPS, ids=cases.name)
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_the_longest_rows_of_each_shape(op, dtype):
    plans = []
    for width in (1000, 8192, 16384, 32768, 65536, 131072, 262144):
        args, kwargs = cases.arguments(op, (2, width), dtype)
        with ck.force(like="sm_90a"):
            plans.append(ck.explain(op, *args, **kwargs))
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
