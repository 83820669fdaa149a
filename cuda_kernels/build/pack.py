"""Kernel packs: a zip of binaries compiled ahead of time, whose calls need no NVRTC.

Each member but the manifest is a binary as the cache stores it, named by a key that leaves the
compiler out.
"""

import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from ..core.errors import FormatError
from ..core.formats import Format
from ..core.gpus import ALSO_RUNS
from ..core.major import MAJOR
from ..core.units import Binary, Unit

BUILT_IN = Path(__file__).with_name("kernels.pack")

_used: dict[Path, None] = {}


@dataclass(frozen=True)
class Manifest:
    archs: tuple[str, ...]
    cuda: int  # the compiler's major. A driver of an earlier one cannot load its cubins


FORMAT = Format("kernel pack", 1, Manifest, 1 << 30)


def write(path: Path, built: Mapping[tuple[Unit, str], Binary], archs: Iterable[str]) -> None:
    keyed = {unit.key(arch, "any"): binary for (unit, arch), binary in built.items()}
    members = {key: binary.dump(key) for key, binary in keyed.items()}
    FORMAT.write_archive(path, Manifest(tuple(archs), MAJOR), members)


def manifest(path: Path) -> Manifest:
    return FORMAT.read_archive(path, ())[0]


def use(path: Path) -> None:
    """Take kernels from this pack from now on."""
    manifest(path)
    _used[path.resolve()] = None


def in_use() -> Iterator[Path]:
    listed = os.environ.get("CUDA_KERNELS_PACKS", "").split(os.pathsep)
    yield from (Path(each).expanduser() for each in listed if each)
    yield from [*_used]
    if BUILT_IN.exists():
        yield BUILT_IN


def read(path: Path, unit: Unit, arch: str) -> Binary | None:
    keys = [unit.key(usable, "any") for usable in (arch, *ALSO_RUNS.get(arch, ()))]
    facts, members = FORMAT.read_archive(path, keys)
    if facts.cuda > MAJOR or not members:
        return None
    key, data = next(iter(members.items()))
    if binary := Binary.load(key, data):
        return binary
    raise FormatError(path, f"is damaged: the checksum of its {unit.name} is wrong")
