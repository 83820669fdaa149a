"""Find the ops that a command names: one of ours, a project's, or a built package's."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any, TypeVar

from ..core import dtypes
from ..core.cases import Cases
from ..core.gpus import Card
from ..dispatch import registry
from ..dispatch.operation import Operation
from ..runtime import devices, ops
from .generating import functions, require
from .projects import SETTINGS_FILE, Project

T = TypeVar("T")


@dataclass(frozen=True)
class Subject:
    target: str  # by which `find` finds it again, from any folder
    function: Callable[..., Any]
    operation: Operation

    @property
    def name(self) -> str:
        return self.operation.name

    @property
    def project(self) -> Project | None:
        family = self.operation.contract.family
        return family if isinstance(family, Project) else None

    @property
    def cases(self) -> Cases:
        return cases_of(self.operation)

    def dtypes(self, chosen: Sequence[str] = ()) -> Sequence[str]:
        accepted = self.operation.contract.inputs[0].dtypes
        known = self.cases.dtypes or sorted(accepted, key=lambda name: name != "bfloat16")
        return [
            dtypes.named(each, "--dtype", [*dict.fromkeys([*known, *accepted])]) for each in chosen
        ] or known


def cases_of(operation: Operation) -> Cases:
    family = operation.contract.family
    found = (
        family.cases(operation.name) if isinstance(family, Project) else operation.definition.cases
    )
    if found is None:
        raise ValueError(f"the definition of {operation.name} has no cases")
    return found if isinstance(found, Cases) else Cases(found)


def _is_built(name: str) -> bool:
    spec = find_spec(name) if name.isidentifier() else None
    folders = (spec and spec.submodule_search_locations) or ()
    return any(Path(folder, "_source", SETTINGS_FILE).exists() for folder in folders)


def find(target: str, op: str | None = None) -> list[Subject]:
    folder = Path(target).expanduser()
    if target in ops.__all__ and not (folder / SETTINGS_FILE).exists():
        found = [Subject(target, getattr(ops, target), registry.named(target))]
    elif not (folder / SETTINGS_FILE).exists() and _is_built(target):
        package = import_module(target)
        made = (getattr(package, name) for name in package.__all__)
        found = [Subject(target, each, registry.operation_of(each)) for each in made]
    elif folder.is_dir():
        loaded = functions(Project(folder)).values()
        found = [Subject(str(folder.resolve()), each, each.operation) for each in loaded]
    else:
        raise ValueError(
            f"{target} is no project's folder, built package or built-in op. "
            f"Those ops are {', '.join(sorted(ops.__all__))}."
        )
    if chosen := [each for each in found if op in (None, each.name)]:
        return chosen
    raise ValueError(f"{target} has no op {op}; it has {', '.join(each.name for each in found)}")


def present_card() -> Card:
    """The GPU that new arrays go to. With none, raise CudaError, which says why."""
    from ..runtime.array import empty

    return devices.get(empty(0).device).card


def progress(items: Iterable[T], title: str, total: int, delay: float = 1.0) -> Iterable[T]:
    bar: Iterable[T] = require("tqdm").tqdm(items, title, total, False, delay=delay, disable=None)
    return bar
