"""Installs outside the checkout. `make test` itself covers the sdist and its wheel."""

import os
import shutil
import subprocess
import sys
import zipfile

import pytest

import cuda_kernels as ck
from codegen.seal import ROOT

pytestmark = pytest.mark.one_major

CALL_ON_THE_RECORDER = """
import ctypes, sys
ctypes.CDLL(sys.argv[1])
import cuda_kernels as ck
for width in (64, 576, 4096):
    x = ck.empty((300, width), "bfloat16")
    ck.rms_norm(x, x[0]), ck.add_rms_norm(x, x, x[0]), ck.swiglu(x, x), x.copy()
print(ck.runtime.MAJOR, "libnvrtc" in open("/proc/self/maps").read())
"""


def output(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture
def repository(tmp_path):
    """A git repository of the files that a build reads."""
    folder = tmp_path / "repository"
    for name in ("codegen", "cuda_kernels", "cuda_kernels_12", "cuda_kernels_13"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "CMakeLists.txt", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    output("git", "init", cwd=folder)
    output("git", "add", ".", cwd=folder)
    output("git", "-c", "user.name=test", "-c", "user.email=", "commit", "-m", "All", cwd=folder)
    return folder


def test_a_packed_wheel_from_a_git_url(repository, tmp_path, recording_driver):
    packed = os.environ | {"CUDA_KERNELS_ARCHS": "sm_90a"}
    packed["SKBUILD_CMAKE_BUILD_TYPE"] = "None"  # unoptimised, which builds in half the time
    pip = [sys.executable, "-m", "pip"]
    output(*pip, "wheel", "--no-deps", "-w", tmp_path, f"git+file://{repository}", env=packed)
    (wheel,) = tmp_path.glob("cuda_fused_kernels-*-cp311-abi3-*.whl")
    names = zipfile.ZipFile(wheel).namelist()
    assert {f"cuda_kernels_{major}/ops.abi3.so" for major in (12, 13)} <= set(names)

    python = tmp_path / "venv/bin/python"
    output(sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv")
    output(*pip, "--python", python, "install", wheel)
    report = output(tmp_path / "venv/bin/cuda-kernels", "info", cwd=tmp_path)
    assert 'pip install ".[cu13]"' in report and "packed   sm_90a" in report
    on_host = "import numpy, cuda_kernels as ck; print(ck.rms_norm(numpy.ones(2, 'f2') * 3))"
    assert output(python, "-c", on_host, cwd=tmp_path) == "[1. 1.]\n"

    for major in (12, 13):  # with no NVRTC
        output(*pip, "--python", python, "install", f"cuda-bindings=={major}.*")
        answer = output(python, "-c", CALL_ON_THE_RECORDER, recording_driver.path, cwd=tmp_path)
        assert answer == f"{major} False\n"


def test_the_build_refuses_a_broken_seal(repository, tmp_path):
    with (repository / "cuda_kernels_12/ops.pyx").open("a") as file:
        file.write("# mine\n")
    command = [sys.executable, "-m", "pip", "wheel", "--no-deps", "-w", tmp_path, repository]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode and "cuda_kernels_12/ops.pyx was edited by hand" in result.stderr


def test_the_package_loads_under_another_name(tmp_path):
    shutil.copytree(ck.__path__[0], tmp_path / "renamed")
    program = """
import sys, numpy, renamed
assert "cuda_kernels" not in sys.modules
print(renamed.swiglu(numpy.zeros(1, "f4"), numpy.ones(1, "f4")), "cuda_kernels" in sys.modules)
"""
    assert output(sys.executable, "-c", program, cwd=tmp_path) == "[0.] False\n"
