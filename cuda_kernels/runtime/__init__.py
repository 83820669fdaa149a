"""The one crossing to the generated packages.

The Cython files beside this one are compiled into both `cuda_kernels_12` and `cuda_kernels_13`.
This picks one, and makes its modules importable as `runtime.streams`, `runtime.ops` and so on.
"""

import os
import sys
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from types import ModuleType

from ..core.major import MAJOR as MAJOR

_OWNER = __name__.rpartition(".")[0]
_BESIDE = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
_MODULES = (
    *("devices", "streams", "memory", "views", "ordering", "buffers", "graphs", "launch"),
    *("programs", "workspaces", "plans", "turns", "call", "ops", "callers", "xla", "sizes"),
    "activity",
)


def _load(major: int) -> ModuleType:
    name = f"cuda_kernels_{major}"
    # A checkout holds this package's sources but not its compiled modules.
    for folder in (_BESIDE, *sys.path):
        if os.path.isfile(os.path.join(folder, name, "call.abi3.so")):
            break
    else:
        raise ImportError(f"{name} is not compiled; run `pip install .` in the checkout")
    spec = spec_from_file_location(name, os.path.join(folder, name, "__init__.py"))
    assert spec is not None and spec.loader is not None
    package = sys.modules.get(name)
    if package is None:
        package = sys.modules[name] = module_from_spec(spec)
        vars(package)["OWNER"] = _OWNER
        spec.loader.exec_module(package)
    elif package.OWNER != _OWNER:
        raise ImportError(f"this package is already imported as {package.OWNER}; use that")
    return package


TOOLKIT: str = _load(MAJOR).TOOLKIT


def generated(name: str) -> ModuleType:
    """Import a module of the generated package in use."""
    return import_module(f"cuda_kernels_{MAJOR}.{name}")


for _name in _MODULES:
    globals()[_name] = sys.modules[f"{__name__}.{_name}"] = generated(_name)

# So that an op pickles by its public name, and loads under either major.
for _name in generated("ops").__all__:
    getattr(generated("ops"), _name).__module__ = _OWNER
