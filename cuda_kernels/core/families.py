"""A family: a folder of ops, with their contract header, definitions and kernels."""

from pathlib import Path

from .params import Struct
from .units import Unit, read_source


class Family:
    """A folder of `ops/`. A user's `Project` is a folder of the same layout."""

    table: Path | None = None  # a tuning table of its own

    def __init__(self, name: str) -> None:
        self.name = name

    def unit(self, file: str, struct: Struct, kernels: tuple[str, ...]) -> Unit:
        """`file` is in the family's folder, unless it names an engine's."""
        name = file if "/" in file else f"{self.name}/{file}"
        return Unit(name, f"{read_source(name)}\n{struct.proof()}", kernels)
