"""Run the generator on a project: for `load`, in memory, and for `build`."""

import inspect
from importlib import import_module
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

from .. import runtime
from ..build import helper, nvrtc
from ..core.errors import CompileError, install_hint
from ..core.gpus import typical
from ..core.units import INCLUDE_FOLDERS, PACKAGE
from ..dispatch.operation import Operation
from ..runtime import callers
from .projects import Project


def require(name: str) -> ModuleType:
    """Import what the extra `author` installs."""
    try:
        return import_module(name, __package__)
    except ModuleNotFoundError as error:
        raise ImportError(f"This needs {error.name}. {install_hint('author')}") from None


def generator(name: str) -> Any:
    """A module of `codegen`, which a wheel has inside this package and a checkout beside it."""
    return require(f"{'..' * (PACKAGE / 'codegen').is_dir()}codegen.{name}")


def read_ops(project: Project) -> Any:
    render, errors = generator("render"), generator("errors")
    try:
        return render.read_ops([project.folder / "contract.h"], INCLUDE_FOLDERS[0])
    except errors.SourceError as error:
        raise CompileError(str(error)) from None


class Function(callers.Loaded):
    """A project's op. `stub` is its declaration, as the generator writes it."""

    def __init__(self, operation: Operation, stub: Any) -> None:
        self.__name__, self.__doc__ = stub.__name__, stub.__doc__
        self.__signature__ = self._signature = inspect.signature(stub)
        *taken, _, _ = self._signature.parameters.values()
        super().__init__(
            operation,
            tuple(each.name for each in taken),
            sum(each.kind != each.KEYWORD_ONLY for each in taken),
            {each.name: each.default for each in taken if each.default is not each.empty},
        )

    def __repr__(self) -> str:
        return f"<op {self.__name__} of {self.operation.contract.family.name}>"

    def __reduce__(self) -> tuple[Any, ...]:
        project: Any = self.operation.contract.family
        return _load_one, (str(project.folder), self.__name__)


def _load_one(folder: str, name: str) -> Any:
    return getattr(load_project(Path(folder)), name)


def functions(project: Project) -> dict[str, Function]:
    ops = read_ops(project)

    def run(name: str, some: Any) -> dict[str, Any]:
        text = generator("render").expand(name, some, runtime=f"cuda_kernels_{runtime.MAJOR}")
        made: dict[str, Any] = {}
        exec(compile(text, name, "exec"), made)
        return made

    operations = project.operations(run("contracts.py", ops)["CONTRACTS"])
    return {op.name: Function(operations[op.name], run("ops.pyi", [op])[op.name]) for op in ops}


def load_project(folder: Path) -> SimpleNamespace:
    """Each source is compiled now, for its errors. Its templates wait for their calls."""
    project = Project(folder)
    loaded = functions(project)
    try:
        nvrtc.find()
    except CompileError:
        return SimpleNamespace(**loaded)  # NumPy arrays still run
    for file in project.sources:
        if file.endswith(".cu"):
            helper.compiled(project.unit(file, None, ()), typical(project.settings.archs[0]).arch)
    return SimpleNamespace(**loaded)
