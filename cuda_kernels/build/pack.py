"""Kernel packs: a zip of binaries compiled ahead of time, whose calls need no NVRTC.

`pack.json` holds the format's version and the architectures. Every other member is a binary as
the cache stores it, named by a key that leaves the compiler out.
"""

import json
import zipfile
import zlib
from collections.abc import Iterable, Sequence
from pathlib import Path

from .units import Binary, Unit

VERSION = 1
BUILT_IN = Path(__file__).with_name("kernels.pack")

_UNREADABLE = (OSError, KeyError, ValueError, EOFError, zipfile.BadZipFile, zlib.error)
_ALSO_RUNS = {"sm_86": ("sm_80",), "sm_87": ("sm_80",), "sm_89": ("sm_86", "sm_80")}


def write(
    path: Path, built: Iterable[tuple[tuple[Unit, str], Binary]], archs: Sequence[str]
) -> None:
    with zipfile.ZipFile(path, "w") as archive:

        def add(name: str, data: bytes) -> None:
            archive.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_DEFLATED)

        add("pack.json", json.dumps({"version": VERSION, "archs": list(archs)}).encode())
        for (unit, arch), binary in built:
            add(unit.key(arch, "any"), binary.dump(unit.key(arch, "any")))


def architectures(path: Path) -> list[str]:
    """List what a pack was built for: nothing if it is missing, damaged or of a later format."""
    try:
        with zipfile.ZipFile(path) as archive:
            manifest = json.loads(archive.read("pack.json"))
        return list(manifest["archs"]) if manifest["version"] <= VERSION else []
    except _UNREADABLE:
        return []


def read(path: Path, unit: Unit, arch: str) -> Binary | None:
    packed = architectures(path)
    for usable in (arch, *_ALSO_RUNS.get(arch, ())):
        if usable in packed:
            key = unit.key(usable, "any")
            try:
                with zipfile.ZipFile(path) as archive:
                    return Binary.load(key, archive.read(key))
            except _UNREADABLE:
                continue
    return None
