"""Compiled kernels on disk. Any entry may be missing or damaged, and the folder read-only."""

import os
import uuid
from contextlib import suppress
from pathlib import Path

from ..core.units import Binary

_SUFFIX = ".ckbin"
_DEFAULT_MIB = 1024


def folder() -> Path:
    if chosen := os.environ.get("CUDA_KERNELS_CACHE"):
        return Path(os.path.expanduser(chosen))
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "cuda_kernels")


def limit() -> int:
    """The most bytes that the entries may take."""
    text = os.environ.get("CUDA_KERNELS_CACHE_MIB") or str(_DEFAULT_MIB)
    if not text.strip().isdecimal():
        raise ValueError(f"CUDA_KERNELS_CACHE_MIB is {text!r}; it must be a whole number of MiB")
    return int(text) << 20


def read(key: str) -> Binary | None:
    path = folder() / (key + _SUFFIX)
    try:
        data = path.read_bytes()
    except OSError:
        return None
    with suppress(OSError):
        os.utime(path)  # its time of last use
    return Binary.load(key, data)


def write(key: str, binary: Binary) -> None:
    """Publish by renaming, so that no process sees half an entry."""
    draft, most = folder() / f"{key}.{uuid.uuid4().hex}{_SUFFIX}", limit()
    try:
        folder().mkdir(parents=True, exist_ok=True)
        draft.write_bytes(binary.dump(key))
        draft.replace(folder() / (key + _SUFFIX))
        _evict(most)
    except OSError:
        with suppress(OSError):
            draft.unlink()


def _evict(most: int) -> None:
    """Remove the least recently used entries. Other processes may be doing the same."""
    found = []
    with os.scandir(folder()) as listing:
        for entry in (each for each in listing if each.name.endswith(_SUFFIX)):
            with suppress(OSError):
                found.append((entry.stat().st_mtime_ns, entry.stat().st_size, entry.path))
    for _, size, path in sorted(found, reverse=True):
        if (most := most - size) < 0:
            with suppress(OSError):
                os.unlink(path)


def entries() -> list[Path]:
    return sorted(folder().glob("*" + _SUFFIX))


def is_writable() -> bool:
    nearest = next(
        path for path in (folder(), *folder().absolute().parents) if os.path.exists(path)
    )
    return nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)
