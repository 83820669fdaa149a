"""A user's folder of ops: its settings, its sources, and its place in a built package."""

import itertools
import keyword
import re
import sys
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from importlib import import_module
from importlib.machinery import (
    EXTENSION_SUFFIXES,
    ExtensionFileLoader,
    FileFinder,
    ModuleSpec,
    SourceFileLoader,
)
from importlib.util import module_from_spec
from pathlib import Path
from typing import Any

from .. import runtime
from ..build import pack
from ..core.cases import Cases
from ..core.contract import Binding, Contract
from ..core.definition import Definition
from ..core.errors import FormatError
from ..core.families import Family
from ..core.formats import Format, read_text
from ..core.gpus import typical
from ..core.params import Struct
from ..core.units import Unit, included
from ..dispatch import registry
from ..dispatch.operation import Operation

SETTINGS_FILE = "kernels.toml"
SOURCE_LIMIT = 1 << 20
_TAKEN = {*sys.stdlib_module_names, "cuda", "cupy", "ml_dtypes", "numpy"}
_numbers = itertools.count()


@dataclass(frozen=True)
class Settings:
    name: str
    version: str = "0.1.0"
    description: str = ""
    archs: tuple[str, ...] = ("sm_90a",)

    def __post_init__(self) -> None:
        name = self.name
        if not re.fullmatch(r"[a-z][a-z0-9]*(_[a-z0-9]+)*", name) or keyword.iskeyword(name):
            raise ValueError(f"name is {name!r}; it must be lower-case words joined by _")
        if name in _TAKEN or name.startswith("cuda_kernels"):
            raise ValueError(f"name is {name!r}, which is another package's")
        if not re.fullmatch(r"[0-9]+(\.[0-9]+)*((a|b|rc|\.post|\.dev)[0-9]+)?", self.version):
            raise ValueError(f"version is {self.version!r}; it must be like 1.2.0 or 1.2rc1")
        if not [typical(arch) for arch in self.archs]:
            raise ValueError("archs is empty; name an architecture, such as sm_90a")


SETTINGS = Format("project", 2, Settings, SOURCE_LIMIT)


class _Uncached(SourceFileLoader):
    """Python's bytecode would hide an edit that keeps a file's size, within a second."""

    def get_code(self, fullname: str) -> Any:
        return self.source_to_code(self.get_data(self.path), self.path)


class Project(Family):
    """Its CUDA sources are read at once, so that they stay those of its contracts."""

    table: Path

    def __init__(self, folder: Path) -> None:
        self.folder = folder = folder.resolve()
        file = folder / SETTINGS_FILE
        if not file.exists():
            raise FormatError(folder, f"has no {SETTINGS_FILE}; `cuda-kernels new` makes a project")
        try:
            content = tomllib.loads(read_text(file, SETTINGS.limit))
        except (tomllib.TOMLDecodeError, RecursionError) as error:
            raise FormatError(file, f"is damaged: {error}") from None
        self.format = content.get("format")
        self.settings = SETTINGS.build(file, content)
        super().__init__(self.settings.name)
        self.table = folder / "tuning.json"

        self.sources: dict[str, str] = {}
        names = ["contract.h", *sorted(each.name for each in folder.glob("[!.]*.cu"))]
        for name in names:
            text = self.sources[name] = read_text(folder / name, SOURCE_LIMIT)
            inside = (n for n in included(text) if not {"..", "/"} & {*Path(n).parts})
            names += [n for n in inside if n not in names and (folder / n).is_file()]

        # Each reading is a package of its own, so that it sees the files as they now are.
        self._package = f"_cuda_kernels_project_{next(_numbers)}"
        spec = ModuleSpec(self._package, None, is_package=True)
        spec.submodule_search_locations = [str(folder)]
        sys.modules[self._package] = module_from_spec(spec)
        loaders = (ExtensionFileLoader, EXTENSION_SUFFIXES), (_Uncached, [".py"])
        sys.path_importer_cache[str(folder)] = FileFinder(str(folder), *loaders)

    def module(self, name: str) -> Any:
        if not (self.folder / f"{name}.py").is_file():
            raise FormatError(self.folder, f"has no {name}.py")
        return import_module(f"{self._package}.{name}")

    def unit(self, file: str, struct: Struct | None, kernels: tuple[str, ...]) -> Unit:
        if file not in self.sources:
            raise FormatError(self.folder, f"has no {file}")
        proof = f'#include "contract.h"\n{struct.proof()}' if struct else ""
        own, text = tuple(self.sources.items()), f"{self.sources[file]}\n{proof}"
        return Unit(file, text, kernels, own=own, folder=str(self.folder))

    def _function(self, module: str, name: str) -> Any:
        found = getattr(self.module(module), name, None)
        if not callable(found) and not isinstance(found, Cases):
            raise FormatError(self.folder / f"{module}.py", f"has no function {name}")
        return found

    def definition(self, name: str) -> Definition:
        """In format 1, each part of a definition is a function in a file of its own."""
        if self.format == 1:
            plan, reference = (self._function(each, name) for each in ("plan", "reference"))
            check = getattr(self.module("plan"), f"check_{name}", Binding.take_inputs)
            return Definition(plan, reference, check=check)
        found, file = getattr(self.module("definition"), name, None), self.folder / "definition.py"
        if not isinstance(found, Definition):
            raise FormatError(file, f"needs {name} = author.Definition(...)")
        if found.precompiled is not None:
            raise FormatError(file, "sets precompiled, which is for built-in ops")
        return found

    def cases(self, name: str) -> Any:
        """Format 1 has them in a file that only the commands import."""
        return self._function("cases", name) if self.format == 1 else self.definition(name).cases

    def operations(self, contracts: Mapping[str, Contract]) -> dict[str, Operation]:
        found: dict[str, Operation] = {}
        for name, contract in contracts.items():
            own = self.definition(name)
            if own.backward is not None and own.backward not in contracts:
                problem = (
                    f"gives {name} the backward {own.backward!r}, which is no op of contract.h"
                )
                raise FormatError(self.folder / "definition.py", problem)
            found[name] = Operation(replace(contract, family=self), own, found.__getitem__)
        return found


def adopt(package: str) -> dict[str, Any]:
    """Return a built package's functions. Its sealed `__init__.py` calls this, in any release."""
    project = Project(Path(sys.modules[package].__path__[0], "_source"))
    pack.use(project.folder / "kernels.pack")
    compiled = f"{package}._cu{runtime.MAJOR}"
    operations = project.operations(import_module(f"{compiled}.contracts").CONTRACTS)
    wrappers = import_module(f"{compiled}.ops")
    registry.register(wrappers, operations.__getitem__)
    functions = {name: getattr(wrappers, name) for name in operations}
    for function in functions.values():
        function.__module__ = package
    return functions
