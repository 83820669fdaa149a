"""Write this installation as a folder that Hugging Face's `kernels` loads."""

import json
import platform
import shutil
import tempfile
from importlib.metadata import distributions
from pathlib import Path

from . import __version__, runtime

VARIANT = f"sdk-cpython-3.11-abi3-{platform.machine()}-linux"
_ID = "_cuda_fused_kernels_" + __version__.replace(".", "_")
_ENTRY = '''"""The module that `kernels` imports: the package beside it, under the loader's name."""

from .cuda_kernels import *
from .cuda_kernels import __all__, __version__, runtime
'''
_LEFT_OUT = shutil.ignore_patterns("__pycache__", "*.pyx", "*.pxd", "*.c", "*.cpp")


def _is_ours(variant: Path) -> bool:
    try:
        return bool(json.loads((variant / "metadata.json").read_text())["name"] == "cuda-kernels")
    except (OSError, ValueError, KeyError, TypeError):
        return False


def export(folder: Path) -> Path:
    """Write `folder/build/<variant>` and return it. Only an earlier export is replaced."""
    package = Path(__file__).resolve().parent
    compiled = Path(runtime.generated("call").__file__ or "").parent.parent
    variant = folder / "build" / VARIANT
    if variant.exists() and not _is_ours(variant):
        raise FileExistsError(f"{variant} holds something else; choose another folder")
    sources = [package, *(compiled / f"cuda_kernels_{major}" for major in (12, 13))]
    if any(variant.resolve().is_relative_to(source) for source in sources):
        raise OSError(f"{folder} is inside the package; choose another folder")
    metadata = {
        "name": "cuda-kernels",
        "id": _ID,
        "version": 1,
        "license": "Apache-2.0",
        "python-depends": [],  # the loader knows neither NumPy nor cuda-bindings
        "backend": {"type": "cuda"},
    }
    variant.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        draft = Path(scratch, "new")
        for source in sources:
            name = "cuda_kernels" if source is package else source.name
            shutil.copytree(source, draft / name, ignore=_LEFT_OUT)
        (draft / "__init__.py").write_text(_ENTRY)
        (draft / "metadata.json").write_text(json.dumps(metadata, indent=1) + "\n")
        for installed in distributions(name="cuda-fused-kernels"):
            (draft / "LICENSE").write_text(installed.read_text("licenses/LICENSE") or "")
        if variant.exists():
            variant.rename(Path(scratch, "old"))
        draft.rename(variant)
    return variant
