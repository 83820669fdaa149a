"""Workloads: the kernels that a program's calls need, noted so that they can be packed.

A line of JSON stands for each, so that many processes can add to one file.
"""

import fcntl
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from ..core.formats import Format, read_text
from ..core.params import Struct
from ..core.units import Unit, read_source


@dataclass(frozen=True)
class Line:
    archs: tuple[str, ...]
    name: str
    kernels: tuple[str, ...]
    text: str
    own: dict[str, str]


FORMAT = Format("workload", 1, Line, 256 << 20)
_ROWS = re.compile(
    r"\(\((?P<outer>[\w:]+)\*\)0\)->\w+\) == (?P<at>\d+)\);\n"
    r"(?P<rows>static_assert\(sizeof\(ck::Rows\) == (?P<size>\d+)\);\n"
    r"(?:.*\(ck::(?:Rows|Divisor)\b.*\n)*)"
)
_noted: set[tuple[Path, Unit, str]] = set()


def note(path: Path, unit: Unit, archs: Sequence[str]) -> None:
    if not (new := tuple(arch for arch in archs if (path, unit, arch) not in _noted)):
        return
    reached = unit.headers()
    own = {name: text for name, text in unit.own if name in reached}
    with path.open("a") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        file.write(FORMAT.text(Line(new, unit.name, unit.kernels, unit.text, own), None))
    _noted.update((path, unit, arch) for arch in new)


def _with_rows(text: str, rows: Struct) -> str:
    """Renew the proof of a struct that holds a `ck::Rows`, whose size moves the later fields."""
    found = _ROWS.search(text)
    if found is None:
        return text
    outer, start, grown = (
        re.escape(found["outer"]),
        int(found["at"]),
        rows.size - int(found["size"]),
    )

    def moved(line: re.Match[str]) -> str:
        return f"{line[1]}{int(line[2]) + grown * (int(line[2]) > start)}"

    text = text.replace(found["rows"], rows.proof())
    return re.sub(rf"(static_assert\(.*\({outer}[*)].* == )(\d+)", moved, text)


def _current(line: Line, structs: Sequence[Struct]) -> str:
    """A file of ours is taken as it now is, and so is the proof of its layout that follows it."""
    if line.own or (source := read_source(line.name)) is None:
        kinds = (field.kind for each in structs for field in each.fields)
        rows = next((k for k in kinds if isinstance(k, Struct) and k.name == "ck::Rows"), None)
        return _with_rows(line.text, rows) if rows and "ck/rows.h" not in line.own else line.text
    proof = re.findall(r"(?:^static_assert\(.*\n)*\Z", line.text, re.MULTILINE)[0]
    known = (each for each in structs if proof.startswith(f"static_assert(sizeof({each.name})"))
    return f"{source}\n{next((each.proof() for each in known), '')}"


def read(path: Path, structs: Sequence[Struct] = ()) -> Iterator[tuple[Unit, str]]:
    """`structs` are the parameters of the built-in ops."""
    for text in filter(str.strip, read_text(path, FORMAT.limit).splitlines()):
        line = FORMAT.parse(path, text)
        unit = Unit(line.name, _current(line, structs), line.kernels, own=tuple(line.own.items()))
        yield from ((unit, arch) for arch in line.archs)
