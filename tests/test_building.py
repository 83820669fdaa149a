"""`cuda-kernels build`: a project's wheel, and packs of recorded workloads."""

import os
import shutil
import zipfile
from pathlib import Path

import pytest
from support.projects import command, edit, run, starter, use_plan

import cuda_kernels as ck
from cuda_kernels.author import cli

ON_THE_RECORDER = """
import ctypes, sys
ctypes.CDLL(sys.argv[1])
sys.modules.update(dict.fromkeys(["clang", "jinja2", "Cython", "tqdm"]))
import numpy as np, cuda_kernels as ck
"""
WORKLOAD = """
x = np.ones((300, 576), "float16") if sys.argv[2] == "host" else ck.empty((300, 576), "float16")
ck.rms_norm(x), ck.linear(x, x), ck.fuse(lambda x: ck.silu(x) * 2)(x)
ck.fuse(lambda x: np.square(x).mean(0))(x), ck.fuse(lambda x: np.tanh(x @ x[:8].T))(x)
q = x[None, :, None, :64]
ck.attention(q, q, q, mask_mod=lambda b, h, q, k: q // 100 == k // 100)
"""
WITH_THE_WHEEL = """
import inspect, pickle, unit_rows
from unit_rows import unit_rows as op
print(op(np.float32([3, 4]), complex=7, object="b"), pickle.loads(pickle.dumps(op)) is op)
print(inspect.signature(op), unit_rows.__doc__, op.__doc__.splitlines()[0])
x = ck.empty((3, 5000), "bfloat16")
op(x, out=x), op(x[:, :64], x[0, :64])
print(ck.explain(op, x).regime, "libnvrtc" in open("/proc/self/maps").read())
for call in (lambda: op(x, eps=-1.0), lambda: op(ck.empty((3, 64), "float32"))):
    try:
        call()
    except (ValueError, ck.CompileError) as error:
        print(error)
"""
NO_COMPILING = {"CUDA_KERNELS_COMPILE": "0"}
TRICKY = 'Ends """ + \\ é'


def on_the_recorder(driver, program, *arguments, status=0, **environment):
    program, environment = ON_THE_RECORDER + program, os.environ | environment
    return run("-c", program, driver.path, *arguments, env=environment, status=status)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory, recording_driver):
    """Its contract has names and comments that would break careless generated code."""
    folder = starter(tmp_path_factory.mktemp("built"))
    number = "/// A.\nlong long complex CK(default=0);\n"
    choice = '/// B.\nChoice object CK(choices="a\\" b", default=None);\n'
    edit(folder / "contract.h", "/// The scaled rows.", f"{number}{choice}/// Y.")
    edit(folder / "contract.h", "Scale each row to unit length.", TRICKY)
    edit(folder / "reference.py", "eps: float", "eps: float, **_: object")
    edit(folder / "kernels.toml", "Rows scaled to unit length", 'It\\"s\\nmine')
    workload = folder / "calls.workload"
    on_the_recorder(recording_driver, WORKLOAD, "host", CUDA_KERNELS_RECORD=str(workload))
    no_toolkit = os.environ | {"CUDA_VISIBLE_DEVICES": "", "PATH": "/usr/bin:/bin"}
    command("build", "--arch", "sm_90a", "--workload", workload, cwd=folder, env=no_toolkit)
    (made,) = (folder / "dist").iterdir()
    return made


def test_the_wheel_needs_neither_compiler_nor_generator(wheel, recording_driver, tmp_path):
    assert wheel.name.startswith("unit_rows-0.1.0-cp311-abi3-linux_")
    with zipfile.ZipFile(wheel) as archive:
        for major in (12, 13):
            assert b"seal input contract.h" in archive.read(f"unit_rows/_cu{major}/ops.pyx")
            assert f"cuda_kernels_{major}.entry".encode() in archive.read(
                f"unit_rows/_cu{major}/ops.abi3.so"
            )
        assert b'Summary: It"s mine\n' in archive.read("unit_rows-0.1.0.dist-info/METADATA")
    run("-m", "pip", "install", "-q", "--no-deps", "--no-index", "--target", tmp_path, wheel)
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    program = WITH_THE_WHEEL + WORKLOAD
    printed = on_the_recorder(recording_driver, program, "gpu", PYTHONPATH=path, **NO_COMPILING)
    assert "[0.6 0.8] True" in printed and "block False" in printed
    assert f'complex=0, object=None, out=None, stream=None) It"s\nmine {TRICKY}' in printed
    assert "unit_rows: eps is -1.0" in printed
    assert "No pack has this variant of kernels.cu for sm_90a:" in printed
    assert "ck::kernels::unit_rows<128, ck::Operand<float" in printed
    checked = command(
        "check",
        "unit_rows",
        "--no-sanitizer",
        env=os.environ | {"PYTHONPATH": path, "CUDA_VISIBLE_DEVICES": ""},
        status=3,
    )
    assert "block      sm_90a      passed" in checked


@pytest.mark.one_major
def test_a_hub_folder_of_the_wheel(wheel, tmp_path):
    pytest.importorskip("kernels")
    for _ in range(2):
        assert cli.main(["export", "--hub", str(tmp_path), str(wheel)]) == 0
    program = """
import pathlib, sys, numpy
sys.modules.update(dict.fromkeys(sys.argv[2:]))
import kernels
print(kernels.get_local_kernel(pathlib.Path(sys.argv[1])).unit_rows(numpy.float32([3, 4])))
"""
    for absent in (["torch"], ["torch", "cuda_kernels"]):
        assert run("-c", program, tmp_path, *absent).endswith("[0.6 0.8]\n")


@pytest.mark.one_major
def test_two_hub_folders_of_one_version_in_a_cache_of_links(wheel, recording_driver, tmp_path):
    """The hub's cache keeps each file as a link into a folder of blobs."""
    pytest.importorskip("kernels")
    other = tmp_path / wheel.name
    with zipfile.ZipFile(wheel) as old, zipfile.ZipFile(other, "w") as new:
        for name in old.namelist():
            new.writestr(name, old.read(name).replace(b"return y if", b"return -y if"))
    for name, source in (("a", wheel), ("b", other)):
        assert cli.main(["export", "--hub", str(tmp_path / name), str(source)]) == 0
    (tmp_path / "blobs").mkdir()
    for number, file in enumerate([f for f in (tmp_path / "a").rglob("*") if f.is_file()]):
        file.symlink_to(file.rename(tmp_path / f"blobs/{number}"))
    program = """
import ctypes, pathlib, sys, numpy
ctypes.CDLL(sys.argv[1])
sys.modules.update(torch=None, cuda_kernels=None)
import kernels
for name in "ab":
    ops = kernels.get_local_kernel(pathlib.Path(sys.argv[2], name))
    print(ops.unit_rows(numpy.float32([3, 4])))
import cuda_kernels as ck
print(ck.silu(ck.empty(5)).shape, sys.argv[2] in ck.__file__)
"""
    printed = run("-c", program, recording_driver.path, tmp_path)
    assert "\n[0.6 0.8]\n" in printed and printed.endswith("[-0.6 -0.8]\n(5,) True\n")


@pytest.mark.one_major
def test_a_project_of_an_exported_kernel_is_built_into_a_hub_folder(recording_driver, tmp_path):
    folder, root = starter(tmp_path), Path(__file__).resolve().parent.parent
    (folder / "kernels.cu").unlink()
    shutil.copy(root / "tests/stored/1.kernel", folder / "unit_rows.kernel")
    shutil.copy(root / "examples/gluon_plan.py", folder / "plan.py")
    use_plan(folder)
    assert "x has dtype bfloat16; it must be float16" in command("build", folder, status=2)
    edit(folder / "definition.py", "bfloat16", "float16")
    command("export", "--hub", tmp_path / "hub", folder)
    (variant,) = (tmp_path / "hub/build").iterdir()
    program = """
sys.path.append(sys.argv[2])
from unit_rows import unit_rows
x = ck.empty((5, 64), "float16")
print(unit_rows(x).shape, ck.explain(unit_rows, x))
"""
    printed = on_the_recorder(recording_driver, program, variant, **NO_COMPILING)
    assert printed.startswith("(5, 64) unit_rows: gluon, grid (5, 1, 1), 128 threads")


def test_a_pack_of_a_workload(recording_driver, tmp_path):
    workload, pack = tmp_path / "calls", tmp_path / "calls.pack"
    for _ in range(2):
        on_the_recorder(recording_driver, WORKLOAD, "gpu", CUDA_KERNELS_RECORD=str(workload))
    printed = command("build", "--pack", pack, "--workload", workload, "--arch", "sm_90a,sm_75")
    assert "Packed 13 variants" in printed
    on_the_recorder(recording_driver, f"ck.load({str(pack)!r})" + WORKLOAD, "gpu", **NO_COMPILING)
    settings = {"CUDA_KERNELS_PACKS": str(pack), "status": 1, **NO_COMPILING}
    printed = on_the_recorder(recording_driver, WORKLOAD + "ck.softmax(x)", "gpu", **settings)
    assert "this variant of softmax/kernels.cu for sm_90a" in printed and str(pack) in printed


@pytest.mark.one_major
def test_refusals(tmp_path, capsys):
    folder, workload = starter(tmp_path), tmp_path / "calls"
    workload.write_text('{"kind": "workload", "format": 1, "archs": ["sm_90a"], "name"')
    for arguments, message in [
        (["build", folder, "--arch", "sm_91"], "not a known architecture"),
        (["build", folder, "--workload", workload], f"{workload} is damaged"),
        (["build", tmp_path], "has no kernels.toml"),
        (["build", "--pack", tmp_path / "a.pack"], "takes --workload and --arch"),
        (["export", "--hub", tmp_path / "hub", workload], "is no wheel"),
    ]:
        assert cli.main([*map(str, arguments)]) == 2 and message in capsys.readouterr().err
    assert not (folder / "dist").exists()
    with pytest.raises(ck.FormatError, match="cannot be read"):
        ck.load(tmp_path / "a.pack")
