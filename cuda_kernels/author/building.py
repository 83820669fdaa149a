"""`cuda-kernels build`: a project's package and wheel, and packs of recorded workloads."""

import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from .. import __version__, runtime
from ..build import helper, pack, workload
from ..build.helper import Job
from ..core.errors import CompileError
from ..core.formats import replacing
from ..core.gpus import typical
from ..core.units import PACKAGE, Unit
from ..dispatch import tuning
from . import subjects
from .generating import generator, read_ops, require
from .projects import SETTINGS_FILE, Project
from .subjects import Subject, progress
from .trials import Trial

MAJORS = (12, 13)
_DIRECTIVES = "binding=False,auto_pickle=False,embedsignature=True,embedsignature.format=clinic"


def _variants(subject: Subject, archs: Sequence[str]) -> Iterator[Job]:
    """What the op's cases get, in every dtype and layout, and what has been tuned."""
    cases, gpus = subject.cases, [typical(arch) for arch in archs]
    for dtype in subject.dtypes():
        shapes = [Trial.at(subject, dtype, sizes) for sizes in (*cases.shapes(), cases.typical)]
        reduced = (each for trial in shapes for each in trial.reduced())
        for trial in (*shapes, *reduced, *shapes[0].awkward()):
            for gpu in gpus:
                with suppress(ValueError):  # then so will such a call be refused
                    yield from ((unit, gpu.arch) for unit in trial.plan(gpu).units)
    for entry in tuning.entries(subject.operation.contract.family):
        if entry.op == subject.name and entry.card.arch in archs:
            with suppress(TypeError, ValueError):  # the cases may have changed since
                trial = Trial.at(subject, entry.dtype, entry.sizes)
                for each in (trial, trial.but(regime=entry.regime, tuning=entry.tuning)):
                    yield from ((unit, entry.card.arch) for unit in each.plan(entry.card).units)


def recorded(workloads: Iterable[Path], archs: Sequence[str]) -> list[Job]:
    jobs, contracts = [], runtime.generated("contracts").CONTRACTS
    structs = [each.struct for each in contracts.values()]
    for path in workloads:
        found = [job for job in workload.read(path, structs) if job[1] in archs]
        if not found:
            raise ValueError(f"{path} has no kernel for {', '.join(archs)}")
        jobs += found
    return jobs


def write_pack(path: Path, jobs: Iterable[Job], archs: Sequence[str]) -> int:
    distinct = dict.fromkeys(jobs)
    started = progress(helper.on_all_cores(helper.compiled, distinct), "Compiling", len(distinct))
    pack.write(path, {job: binary.result() for job, binary in started}, archs)
    return len(distinct)


def _run(*command: str | Path) -> None:
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    except FileNotFoundError:
        raise CompileError(
            f"The wrappers need a C compiler, and {command[0]} is not installed."
        ) from None
    if done.returncode:
        raise CompileError(f"{shlex.join(map(str, command))} failed:\n{done.stdout}{done.stderr}")


def _compile_wrappers(package: Path, major: int) -> None:
    require("Cython")
    folder = package / f"_cu{major}"
    with tempfile.TemporaryDirectory() as scratch:
        runtime, source = Path(scratch, f"cuda_kernels_{major}"), Path(scratch, "ops.c")
        runtime.mkdir()
        (runtime / "__init__.py").touch()
        for name in ("entry.pxd", "scalars.pxd"):
            shutil.copy(PACKAGE / "runtime" / name, runtime)
        cython = [sys.executable, "-P", "-m", "cython", "-3", "-X", _DIRECTIVES, "-I", scratch]
        _run(
            *cython,
            "--module-name",
            f"{package.name}.{folder.name}.ops",
            folder / "ops.pyx",
            "-o",
            source,
        )
        flags = [
            "-shared",
            "-fPIC",
            "-O2",
            "-s",
            "-fvisibility=hidden",
            "-DPy_LIMITED_API=0x030B0000",
        ]
        compiler, include = shlex.split(os.environ.get("CC") or "cc"), sysconfig.get_path("include")
        _run(*compiler, *flags, f"-I{include}", source, "-o", folder / "ops.abi3.so")


def _sources(project: Project) -> dict[str, bytes]:
    """With our headers as they now are, so that an upgrade leaves the packed kernels valid."""
    texts = dict(project.sources)
    for name, text in project.sources.items():
        texts |= Unit(name, text, (), own=tuple(project.sources.items())).headers()
    files = {name: text.encode() for name, text in texts.items()}
    for pattern in (SETTINGS_FILE, project.table.name, "[!.]*.py", "[!.]*.kernel"):
        for file in project.folder.glob(pattern):
            if not file.name.startswith(("test_", "conftest")):
                files[file.name] = file.read_bytes()
    return files


def assemble(
    folder: Path, parent: Path, archs: Sequence[str], workloads: Sequence[Path]
) -> Project:
    """Write the importable package into `parent`."""
    found = subjects.find(str(folder.resolve()))
    project = found[0].project
    assert project is not None
    settings, package = project.settings, parent / project.name
    archs = [*dict.fromkeys(typical(arch).arch for arch in archs or settings.archs)]
    jobs = [job for subject in found for job in _variants(subject, archs)]
    jobs += recorded(workloads, archs)

    header = Unit(
        "contract.h", project.sources["contract.h"], (), own=tuple(project.sources.items())
    )
    inputs = {header.name: header.text} | header.headers()
    files = generator("render").render_project(
        read_ops(project), inputs, settings.version, settings.description
    )
    files |= {Path("_source", name): data for name, data in _sources(project).items()}
    for path, data in files.items():
        (package / path).parent.mkdir(parents=True, exist_ok=True)
        (package / path).write_bytes(data)
    count = write_pack(package / "_source/kernels.pack", jobs, archs)
    with ThreadPoolExecutor() as pool:
        list(pool.map(_compile_wrappers, [package] * len(MAJORS), MAJORS))
    print(f"Packed {count} variants for {', '.join(archs)}.")
    return project


def build_wheel(folder: Path, out: Path, archs: Sequence[str], workloads: Sequence[Path]) -> Path:
    wheels = require("wheel.wheelfile")
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch, "root")
        settings = assemble(folder, root, archs, workloads).settings
        stem = f"{settings.name}-{settings.version}"
        tag = f"cp311-abi3-{sysconfig.get_platform().replace('-', '_')}"
        summary = " ".join(settings.description.split())
        metadata = [
            *("Metadata-Version: 2.1", f"Name: {settings.name}", f"Version: {settings.version}"),
            *[f"Summary: {summary}"] * bool(summary),
            "Requires-Python: >=3.11",
            f"Requires-Dist: cuda-fused-kernels>={__version__}",
        ]
        wheel = [
            "Wheel-Version: 1.0",
            "Generator: cuda-kernels",
            "Root-Is-Purelib: false",
            f"Tag: {tag}",
        ]
        info = root / f"{stem}.dist-info"
        info.mkdir()
        for name, lines in (("METADATA", metadata), ("WHEEL", wheel)):
            (info / name).write_text("\n".join(lines) + "\n", "utf-8")
        file = Path(scratch, f"{stem}-{tag}.whl")
        with wheels.WheelFile(file, "w") as archive:
            archive.write_files(str(root))
        with replacing(out / file.name) as draft:
            shutil.copy(file, draft)
    return out / file.name
