"""Programs, projects and wheels of release 0.1 keep working. `stored/` has what it made."""

import os
import pickle
import platform
import zipfile
from dataclasses import replace
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
from support.projects import command, run

import cuda_kernels as ck
from cuda_kernels import author
from cuda_kernels.author import building

STORED = Path(__file__).with_name("stored")
WHEEL = STORED / "unit_rows-0.1.0-cp311-abi3-linux_x86_64.whl"
# A line for each module, with the public names that it defined.
NAMES = dict(line.split(":") for line in (STORED / "1.names").read_text().splitlines())
# Tables about the built-in ops, whose facts are now in their definitions and `sizes.h`.
GONE = {
    "dispatch": {"ADOPTED"},
    "overrides": {"BUILT"},
    "fusion.lowering": {"ELEMENTWISE", "READ_IN_PLACE", "WHOLE_ROW"},
    "fusion.trace": {"NOT_BY_ROWS"},
    "rows.arrays": {"WEIGHTS"},
    "ops.rope.cases": {"rope_cases"},
    "ops.linear.tiles": {"BUFFER_BYTES"},
}


@pytest.mark.one_major
@pytest.mark.parametrize("name", NAMES)
def test_every_module_and_name(name):
    short = name.removeprefix("cuda_kernels.")
    if short.partition(".")[0] in ("jax", "torch"):
        pytest.importorskip(short.partition(".")[0])
    module = import_module(name)
    assert {each for each in NAMES[name].split() if not hasattr(module, each)} == GONE.get(
        short, set()
    )


def test_an_old_name_is_the_same_module():
    program = """
import cuda_kernels as ck, cuda_kernels.rows.job, sys
from cuda_kernels.rows import planner
print(ck.plan.Plan is ck.core.plan.Plan, planner.Job is ck.rows.job.Job, planner.__spec__.name)
print(ck.dispatch.named("silu").name, hasattr(ck, "nothing"))
"""
    assert run("-c", program) == "True True cuda_kernels.engines.rows.planner\nsilu False\n"
    old = pickle.dumps(ck.Generator(5), 0).replace(b"runtime.generator", b"ops.sample.generator")
    assert pickle.loads(old).seed == 5


def test_a_plan_of_one_kernel_is_made_and_read_as_before():
    from cuda_kernels.plan import Scratch

    plan = author.Plan("op", "usual", "k<1>", (2, 1, 1), 64, scratch=Scratch(100, 0))
    other = replace(plan, block=128, regime="other", tuned={})
    assert (other.kernel, other.grid, other.block, other.regime) == (
        "k<1>",
        (2, 1, 1),
        128,
        "other",
    )
    assert (other.scratch, other.tuned, plan.block, plan.unit) == ((100, 0), {}, 64, None)
    assert replace(plan, scratch=None).scratch is None and not author.Plan("op", "empty").kernel


@pytest.fixture
def installed(tmp_path):
    with zipfile.ZipFile(WHEEL) as wheel:
        wheel.extractall(tmp_path)
    return tmp_path


WITH_THE_WHEEL = """
import ctypes, sys
if sys.argv[2:]:
    ctypes.CDLL(sys.argv[2])
sys.path.append(sys.argv[1])
import numpy as np, cuda_kernels as ck
from unit_rows import normed, unit_rows
print(unit_rows(np.float32([3, 4])))
for op, n in ((unit_rows, 1000), (unit_rows, 4096), (normed, 4096), (normed, 65536)):
    x = ck.cast(np.random.default_rng(0).standard_normal((300, n)), "bfloat16")
    got = op(ck.to_device(x), ck.to_device(x[0])).numpy()
    assert sys.argv[2:] or np.allclose(got.astype("f4"), op(x, x[0]).astype("f4"), 2**-7, 0)
try:
    normed(x[:, :13], x[0, :13])
except ValueError as error:
    print(error, "libnvrtc" in open("/proc/self/maps").read())
"""


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the wheel is for x86-64")
@pytest.mark.parametrize("on_gpu", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_a_wheel_runs_from_its_own_cubins(installed, recording_driver, on_gpu):
    if on_gpu and ck.runtime.devices.get(0).card.arch != "sm_90a":
        pytest.skip("its cubins are for sm_90a")
    driver, settings = [] if on_gpu else [recording_driver.path], {"CUDA_KERNELS_COMPILE": "0"}
    printed = run("-c", WITH_THE_WHEEL, installed, *driver, env=os.environ | settings)
    assert printed == "[0.6 0.8]\nnormed: 13 is unlucky False\n"


@pytest.mark.one_major
def test_a_project_of_format_1(installed):
    folder = installed / "unit_rows/_source"
    assert "format = 1" in (folder / "kernels.toml").read_text()
    assert np.allclose(ck.load(folder).unit_rows(np.float32([3, 4])), [0.6, 0.8])
    hidden = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    printed = command("check", folder, "--op", "unit_rows", env=hidden, status=3)
    assert "block      sm_90a      passed" in printed


@pytest.mark.one_major
def test_a_project_of_format_2(tmp_path):
    with zipfile.ZipFile(STORED / "2.project.zip") as archive:
        archive.extractall(tmp_path)
    op = ck.load(tmp_path / "unit_rows").unit_rows
    assert np.allclose(op(np.float32([3, 4])), [0.6, 0.8])
    with ck.force(like="sm_90a"):
        assert ck.explain(op, np.ones((2, 4096), "float32")).regime == "block"


@pytest.mark.one_major
def test_a_workload_of_built_in_ops_packs_todays_kernels(tmp_path):
    x = np.ones((300, 576), "float16")
    with ck.force(like="sm_90a"):
        wanted = ck.explain(ck.rms_norm, x).unit
        fused = ck.explain(ck.fuse(lambda x: ck.silu(x) * 2.0), x).unit
    jobs = building.recorded([STORED / "1.ops.workload"], ["sm_90a"])
    assert jobs[0][0].key("sm_90a", "any") == wanted.key("sm_90a", "any")
    assert jobs[-1][0].text.endswith(fused.text[fused.text.index("static_assert") :])
    command(
        "build",
        "--pack",
        tmp_path / "a.pack",
        "--workload",
        STORED / "1.ops.workload",
        "--arch",
        "sm_90a",
    )
