"""What is compiled at once, and what comes out."""

import hashlib
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path

# Links are not followed: in a Hugging Face cache, each file is one into a folder of blobs.
PACKAGE = Path(__file__).absolute().parent.parent
INCLUDE_FOLDERS = (PACKAGE / "include", PACKAGE / "ops", PACKAGE / "engines")
OPTIONS = ("--std=c++17", "--device-as-default-execution-space", "--ptxas-options=-v")

_INCLUDE = re.compile(r'^\s*#\s*include\s*["<]([^">\n\0]{1,200})[">]', re.MULTILINE)
_MAGIC = b"cuda_kernels binary 1\n"  # the number is the version of the format


def included(text: str) -> list[str]:
    return _INCLUDE.findall(text)


@cache
def read_source(name: str) -> str | None:
    """Return the text of a file that `#include "name"` would find."""
    files = (folder / name for folder in INCLUDE_FOLDERS)
    text = next((file.read_text("utf-8") for file in files if file.is_file()), None)
    moved = re.sub("^linear/", "gemm/", name)  # projects may know the engine's files by that name
    return (
        f'#include "{moved}"\n' if text is None and moved != name and read_source(moved) else text
    )


@dataclass(frozen=True)
class Unit:
    """A source file and the instances of its kernel templates to make."""

    name: str
    text: str
    kernels: tuple[str, ...]
    options: tuple[str, ...] = ()
    own: tuple[tuple[str, str], ...] = field(default=(), repr=False)  # a project's files, by name
    folder: str = field(default="", compare=False)  # where those are, for messages

    def headers(self) -> dict[str, str]:
        """Collect all that it includes. NVRTC gets these and no folder, so none escapes the key."""
        found: dict[str, str] = {}
        texts, own = [self.text], dict(self.own)
        while texts:
            for name in included(texts.pop()):
                if name not in found and (text := own.get(name, read_source(name))) is not None:
                    found[name] = text
                    texts.append(text)
        return found

    def key(self, arch: str, compiler: str) -> str:
        parts = [self.name, self.text, self.headers(), self.kernels, OPTIONS + self.options]
        return hashlib.sha256(json.dumps([*parts, arch, compiler]).encode()).hexdigest()


@dataclass(frozen=True)
class Binary:
    """A cubin, with each kernel's symbol, registers and bytes of local memory (spills included)."""

    cubin: bytes
    symbols: Mapping[str, str]
    registers: Mapping[str, int]
    local_bytes: Mapping[str, int]

    def renamed(self, names: Mapping[str, str]) -> "Binary":
        """Give some kernels plain symbols in place of their mangled ones.

        ELF points at names that end in a zero, so a shorter one can be written over another.
        """
        cubin, symbols = self.cubin, dict(self.symbols)
        for kernel, name in names.items():
            old, new = symbols[kernel].encode() + b"\0", name.encode()
            if old.startswith(b"_Z") and len(new) < len(old):
                cubin, symbols[kernel] = cubin.replace(old, new.ljust(len(old), b"\0")), name
        return replace(self, cubin=cubin, symbols=symbols)

    def dump(self, key: str) -> bytes:
        """Lay out a line of format, a line of checksum, a line of JSON, then the cubin."""
        body = json.dumps([self.symbols, self.registers, self.local_bytes]).encode()
        body += b"\n" + self.cubin
        return _MAGIC + _checksum(key, body) + b"\n" + body

    @classmethod
    def load(cls, key: str, data: bytes) -> "Binary | None":
        """Return None unless `data` is whole, and was stored under `key`."""
        checksum, _, body = data.removeprefix(_MAGIC).partition(b"\n")
        if not data.startswith(_MAGIC) or checksum != _checksum(key, body):
            return None
        facts, _, cubin = body.partition(b"\n")
        return cls(cubin, *json.loads(facts))


def _checksum(key: str, body: bytes) -> bytes:
    return hashlib.sha256(key.encode() + body).hexdigest().encode()
