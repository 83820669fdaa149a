"""Write this installation, alone or with a project, as a folder for Hugging Face's `kernels`."""

import hashlib
import json
import platform
import shutil
import tempfile
import zipfile
from collections.abc import Sequence
from importlib.metadata import distributions
from pathlib import Path

from .. import __version__, runtime
from ..core.errors import FormatError
from ..core.units import PACKAGE
from .projects import SETTINGS_FILE, Project

VARIANT = f"sdk-cpython-3.11-abi3-{platform.machine()}-linux"
_PREFIX = "_cuda_fused_kernels_"
_ENTRY = '''"""The module that `kernels` imports: the package beside it, under the loader's name."""

from .cuda_kernels import *
from .cuda_kernels import __all__, __version__, runtime
'''
_PROJECT_ENTRY = '''"""The module that `kernels` imports: a built project, with its runtime."""

import sys
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path

try:
    import cuda_kernels
except ImportError:
    _file = Path(__file__).with_name("cuda_kernels") / "__init__.py"
    _spec = spec_from_file_location("cuda_kernels", _file)
    cuda_kernels = sys.modules["cuda_kernels"] = module_from_spec(_spec)
    _spec.loader.exec_module(cuda_kernels)

from .{0} import __all__, __version__
from .{0} import *
'''
_LEFT_OUT = shutil.ignore_patterns("__pycache__", "*.pyx", "*.pxd", "*.c", "*.cpp", "codegen")


def _is_ours(variant: Path) -> bool:
    try:
        return str(json.loads((variant / "metadata.json").read_text())["id"]).startswith(_PREFIX)
    except (OSError, ValueError, KeyError, TypeError):
        return False


def _digest(folder: Path) -> str:
    """The loader imports a folder under its id, so two that differ must not share one."""
    digest = hashlib.sha256()
    for file in sorted(folder.rglob("*")):
        if file.is_file():
            digest.update(
                bytes(file.relative_to(folder)) + hashlib.sha256(file.read_bytes()).digest()
            )
    return digest.hexdigest()[:16]


def _add_project(
    draft: Path, path: Path, archs: Sequence[str], workloads: Sequence[Path]
) -> Project:
    """Build a project's folder there, or unpack its wheel."""
    if path.is_dir():
        from .building import assemble

        return assemble(path, draft, archs, workloads)
    name = path.name.partition("-")[0]
    try:
        with zipfile.ZipFile(path) as wheel:
            wheel.getinfo(f"{name}/_source/{SETTINGS_FILE}")
            wheel.extractall(
                draft, [each for each in wheel.namelist() if each.startswith(f"{name}/")]
            )
    except (KeyError, zipfile.BadZipFile):
        raise FormatError(path, "is no wheel that `cuda-kernels build` made") from None
    return Project(draft / name / "_source")


def export(
    folder: Path,
    project: Path | None = None,
    archs: Sequence[str] = (),
    workloads: Sequence[Path] = (),
) -> Path:
    """Write `folder/build/<variant>` and return it. Only an earlier export is replaced."""
    if (archs or workloads) and not (project and project.is_dir()):
        raise ValueError("--arch and --workload are for a project's folder")
    package = PACKAGE
    compiled = Path(runtime.generated("call").__file__ or "").parent.parent
    variant = folder / "build" / VARIANT
    if variant.exists() and not _is_ours(variant):
        raise FileExistsError(f"{variant} holds something else; choose another folder")
    sources = [package, *(compiled / f"cuda_kernels_{major}" for major in (12, 13))]
    if any(variant.resolve().is_relative_to(source.resolve()) for source in sources):
        raise OSError(f"{folder} is inside the package; choose another folder")
    metadata: dict[str, object] = {
        "version": 1,
        "license": "other" if project else "Apache-2.0",
        "python-depends": [],  # the loader knows neither NumPy nor cuda-bindings
        "backend": {"type": "cuda"},
    }
    variant.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        draft = Path(scratch, "new")
        for source in sources:
            name = "cuda_kernels" if source is package else source.name
            shutil.copytree(source, draft / name, ignore=_LEFT_OUT)
        name, version, entry = "cuda_kernels", __version__, _ENTRY
        if project:
            settings = _add_project(draft, project, archs, workloads).settings
            name, version, entry = (
                settings.name,
                settings.version,
                _PROJECT_ENTRY.format(settings.name),
            )
        (draft / "__init__.py").write_text(entry)
        metadata |= {
            "name": name.replace("_", "-"),
            "id": f"{_PREFIX}{name}_{version}_{_digest(draft)}".replace(".", "_"),
        }
        (draft / "metadata.json").write_text(json.dumps(metadata, indent=1) + "\n")
        for installed in distributions(name="cuda-fused-kernels"):
            (draft / "cuda_kernels/LICENSE").write_text(
                installed.read_text("licenses/LICENSE") or ""
            )
        if variant.exists():
            variant.rename(Path(scratch, "old"))
        draft.rename(variant)
    return variant
