"""The generator and its seals, on a copy of the checkout."""

import shutil
import subprocess
from pathlib import Path

import pytest

from codegen import driver, seal
from codegen.__main__ import main

pytestmark = pytest.mark.one_major
OPS = Path("cuda_kernels_13/ops.pyx")
HEADER = Path("cuda_kernels/ops/norm/contract.h")


@pytest.fixture
def root(tmp_path):
    for folder in ("cuda_kernels", "cuda_kernels_12", "cuda_kernels_13", "docs"):
        skip = shutil.ignore_patterns("__pycache__")
        shutil.copytree(seal.ROOT / folder, tmp_path / "a b" / folder, ignore=skip)
    return tmp_path / "a b"


@pytest.fixture
def run(root, capsys):
    def run(*arguments):
        status = main(["--root", str(root), *map(str, arguments)])
        return status, "".join(capsys.readouterr())

    return run


def edit(file, old, new):
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new, 1))


def outputs(root):
    files = [seal.API_PAGE, *seal.package_files(12), *seal.package_files(13)]
    return {file: (root / file).read_bytes() for file in files}


def test_the_committed_output_is_reproduced_anywhere(root, run):
    committed = outputs(root)
    shutil.rmtree(root / "cuda_kernels_12")
    assert run() == (0, "".join(f"{path}\n" for path in seal.package_files(12)))
    assert outputs(root) == committed
    assert run("--check")[0] == 0 and not list(seal.faults(root))


def reseal(root):
    body = (root / OPS).read_text().partition("\n\n")[2] + "# mine\n"
    (root / OPS).write_bytes(seal.apply(OPS, body, "13.0", seal.project_inputs(root)))


@pytest.mark.parametrize(
    ("tamper", "message", "build_notices"),
    [
        (lambda root: edit(root / OPS, "1e-06", "1e-05"), "was edited by hand", True),
        (reseal, "differs from what the generator writes", False),
        (lambda root: edit(root / HEADER, "1e-6", "1e-5"), "is stale", True),
        (lambda root: (root / OPS).unlink(), "is missing", True),
        (lambda root: (root / OPS).write_text("pass\n"), "has no seal", True),
    ],
)
def test_check_names_the_file(root, run, tamper, message, build_notices):
    tamper(root)
    status, text = run("--check")
    assert status == 1 and f"{OPS} {message}" in text
    assert any(str(OPS) in fault for fault in seal.faults(root)) == build_notices
    if not build_notices:
        assert run("--check")[0] == 1, "checking must not mend"
        assert run()[0] == run("--check")[0] == 0


def test_a_stray_file_is_refused(root, run):
    (root / "cuda_kernels_12/mine.pyx").write_text("")
    status, text = run("--check")
    assert status == 1 and "cuda_kernels_12/mine.pyx is not a generated file" in text


def test_a_contract_reaches_wrapper_stub_and_page(root, run):
    edit(root / HEADER, "default=1e-6", "default=0.125")
    assert run()[0] == 0
    for file in (OPS, "cuda_kernels_12/ops.pyi", seal.API_PAGE):
        assert "0.125" in (root / file).read_text()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("float eps", "flot eps", "unknown type name"),
        ("float eps", "double eps", "an argument is In, Out"),
        ("float eps", "float lambda", "cannot be the name"),
        ("min=0.0", "least=0.0", "unknown key 'least'"),
        ("min=0.0", "min=zero", "write key=literal"),
        ("min=0.0", 'min="0"', "min cannot be"),
        ('dtype="floats"', 'dtype="float24"', "is no dtype"),
        ('may_be="x"', 'may_be="z"', "not an earlier input"),
        ('y CK(shape="... n"', 'y CK(shape="... m"', "axis 'm' is not set"),
        ("Rows rows;", "long rows;", "no portable layout"),
        ('name="rms_norm"', 'name="cast"', "declared twice"),
        ('of="element"', 'of="column"', "of must be"),
        ('may_be="x"', 'when="eps"', "not an earlier bool"),
        ('dtype="floats"', 'dtype="floats", min=0', "need number=True"),
    ],
)
def test_a_bad_contract_is_located_and_changes_nothing(root, run, old, new, message):
    before = outputs(root)
    line = (root / HEADER).read_text().partition(old)[0].count("\n") + 1
    edit(root / HEADER, old, new)
    status, text = run()
    assert status == 2 and f"{root / HEADER}:{line}: " in text and message in text
    assert outputs(root) == before


def test_layouts_must_agree_between_host_and_device(root, run):
    edit(root / HEADER, "  Rows rows;", "#ifdef __NVPTX__\n  double extra;\n#endif\n  Rows rows;")
    status, text = run()
    assert status == 2 and "laid out differently on host and device" in text


def test_the_host_compiler_proves_the_layouts(root):
    command = ["c++", "-std=c++17", "-fsyntax-only", "-I.", "-Icuda_kernels/include"]
    command.append("cuda_kernels_13/layouts.cpp")
    assert subprocess.run(command, cwd=root).returncode == 0
    edit(root / HEADER, "  Rows rows;", "  double extra;\n  Rows rows;")
    assert b"static assertion" in subprocess.run(command, cwd=root, capture_output=True).stderr


def test_headers_of_the_wrong_major(root, run):
    before = outputs(root)
    status, text = run("--cuda13", driver.find_headers(12))
    assert status == 2 and "cuda.h:" in text and "12.9" in text
    assert outputs(root) == before


def test_a_listed_symbol_that_is_absent(root, run, tmp_path):
    for name in ("cuda.h", "cudaTypedefs.h"):
        text = (driver.find_headers(13) / name).read_text()
        (tmp_path / name).write_text(text.replace("cuMemPoolTrimTo", "cuRenamed"))
    before = outputs(root)
    status, text = run("--cuda13", tmp_path)
    assert status == 2 and "driver.toml:" in text and "cuMemPoolTrimTo" in text
    assert outputs(root) == before


def test_the_majors_differ_as_their_headers_do():
    old, new = ((seal.ROOT / f"cuda_kernels_{m}/driver.pyx").read_text() for m in seal.MAJORS)
    assert 'resolve("cuEventElapsedTime", 2000)' in old
    assert 'resolve("cuEventElapsedTime", 12080)' in new
