"""The row regimes compile, and keep their rows in registers."""

import itertools
import os
import shutil
from dataclasses import replace
from importlib import metadata

import numpy as np
import pytest
from support import cases
from support.projects import run

import cuda_kernels as ck
from cuda_kernels.build import nvrtc
from cuda_kernels.core import gpus
from cuda_kernels.core.units import Unit
from cuda_kernels.dispatch import registry


def assert_no_spills(plans, arch):
    """Compile the plans' kernels as one unit, which is quicker than one by one."""
    kernels = tuple(dict.fromkeys(plan.kernel for plan in plans))
    binary = nvrtc.compile_unit(replace(plans[0].unit, kernels=kernels), arch)
    assert binary.cubin.startswith(b"\x7fELF")
    assert binary.local_bytes == dict.fromkeys(kernels, 0)


# Hopper is the one that both majors have, and the GPU tests run these kernels under each.
ARCHS = [pytest.param(a, marks=[pytest.mark.one_major] * (a == "sm_90a")) for a in cases.ARCHS]
PAIRS = [
    pytest.param(case, *arch.values, marks=arch.marks)
    for (i, case), (j, arch) in itertools.product(enumerate(cases.CASES), enumerate(ARCHS))
    if arch.marks or (i + j) % 3 == 0
]


@pytest.mark.parametrize(("case", "arch"), PAIRS)
def test_every_regime(case, arch):
    """Ops, architectures and regimes take turns, to keep CI short. The GPU tests run all."""
    plans, clusters = [], gpus.typical(arch).largest_cluster > 1
    regimes = [each for each in case.regimes.items() if clusters or "wide" not in each[0]]
    step = 5 if arch == "sm_90a" and not case.settings else 10
    turn = (cases.CASES.index(case) + list(gpus.TYPICAL).index(arch)) % min(step, len(regimes))
    for regime, width in regimes[turn::step]:
        args, kwargs = case.arguments((2, width), "bfloat16")
        with ck.force(regime, like=arch):
            plans.append(ck.explain(case.op, *args, **kwargs))
        assert plans[-1].regime == regime
    assert_no_spills(plans, arch)


@pytest.mark.parametrize("arch", ARCHS)
def test_rows_that_pass_through_shared_memory(arch):
    inputs = [np.zeros((width, 64), "float16").T for width in (96, 3000, 70000)]
    with ck.force(like=arch):
        plans = [ck.explain(ck.layer_norm, x) for x in [*inputs, np.zeros((64, 10), "float16")]]
    assert ["kTransposed" in plan.kernel for plan in plans] == [True, True, True, False]
    assert "kJoined" in plans[-1].kernel
    assert_no_spills(plans, arch)


@pytest.mark.one_major
@pytest.mark.parametrize("case", cases.CASES)
def test_the_longest_rows_of_each_shape(case):
    longest = [(1024, "float16"), (16384, "float16"), (32768, "float32"), (262144, "float16")]
    width, dtype = longest[cases.CASES.index(case) % len(longest)]
    args, kwargs = case.arguments((1, width), dtype)
    with ck.force(like="sm_90a"):
        plan = ck.explain(case.op, *args, **kwargs)
    assert_no_spills([replace(plan, kernel=kernel) for kernel in plan.unit.kernels], "sm_90a")


def test_a_loop_over_gathered_rows():
    table, ids = np.zeros((5, 2002), "float32")[:, ::2], np.zeros(2, "int32")
    with ck.force("general", like="sm_90a"):
        assert_no_spills([ck.explain(ck.embedding, table, ids)], "sm_90a")
        assert_no_spills([ck.explain(ck.silu, table[:2])], "sm_90a")


def test_a_layout_that_the_device_disagrees_with_does_not_compile():
    struct = registry.named("rms_norm").contract.struct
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


# Prints the descriptor registers that paged decoding's copies use and nothing writes.
UNWRITTEN = """
import re, subprocess, sys, numpy as np, cuda_kernels as ck
from cuda_kernels.build import nvrtc
from cuda_kernels.core.dtypes import numpy_dtype
print(nvrtc.find().version.split()[0])
for case in sys.argv[2:]:
    arch, q, stored = case.split()
    pages, table = np.zeros((8, 16, 2, 64), numpy_dtype(stored)), np.zeros((2, 400), "i4")
    with ck.force(like=arch, warps=2):
        q = np.zeros((2, 8, 64), numpy_dtype(q))
        plan = ck.explain(ck.paged_attention, q, pages, pages, table, table[:, 0])
    open("a.cubin", "wb").write(nvrtc.compile_unit(plan.unit, arch).cubin)
    code = subprocess.run([sys.argv[1], "-c", "a.cubin"], capture_output=True, text=True).stdout
    assert "LDGSTS" in code
    print(re.findall(r"LDGSTS.*\\+UR0\\b.*desc\\[UR1\\]", code)[:1])
"""
CASES = ("sm_90a float16 float8_e5m2", "sm_100 bfloat16 bfloat16", "sm_120 float16 float8_e5m2")


@pytest.mark.parametrize(
    "version",
    {12: ["12.8.61", "12.9.86"], 13: ["13.0.48", "13.1.115", "13.4.59"]}[ck.runtime.MAJOR],
)
def test_no_allowed_nvrtc_miscompiles_paged_decoding(version, tmp_path):
    """From the oldest of each major, to the first that gets a copy with a cache policy right."""
    name = "nvidia-cuda-nvrtc" + "-cu12" * (ck.runtime.MAJOR == 12)
    run("-m", "pip", "install", "-q", "--no-deps", "--target", tmp_path, f"{name}=={version}")
    (nvdisasm,) = (
        f.locate() for f in metadata.files("nvidia-cuda-nvdisasm") if f.name == "nvdisasm"
    )
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    printed = run(
        "-c", UNWRITTEN, nvdisasm, *CASES, cwd=tmp_path, env=os.environ | {"PYTHONPATH": path}
    )
    shutil.rmtree(tmp_path / "nvidia")
    assert printed.split() == [version.rpartition(".")[0], *["[]"] * len(CASES)]
