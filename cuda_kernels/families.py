"""Where an op's plan, reference, cases and kernels come from."""

from importlib import import_module
from pathlib import Path
from typing import Any

from .build.units import Unit, read_source
from .params import Struct


class Family:
    """A folder of `ops/`. A user's `projects.Project` is a folder of the same layout."""

    table: Path | None = None  # a tuning table of its own

    def __init__(self, name: str) -> None:
        self.name = name

    def module(self, name: str) -> Any:
        return import_module(f".ops.{self.name}.{name}", __package__)

    def unit(self, file: str, struct: Struct, kernels: tuple[str, ...]) -> Unit:
        name = f"{self.name}/{file}"
        return Unit(name, f"{read_source(name)}\n{struct.proof()}", kernels)
