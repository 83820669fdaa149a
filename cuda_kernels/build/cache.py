"""Compiled kernels on disk. Any entry may be missing or damaged, and the folder read-only."""

import os
import uuid
from contextlib import suppress
from pathlib import Path

from .units import Binary

_SUFFIX = ".ckbin"


def folder() -> Path:
    if chosen := os.environ.get("CUDA_KERNELS_CACHE"):
        return Path(os.path.expanduser(chosen))
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "cuda_kernels")


def read(key: str) -> Binary | None:
    try:
        return Binary.load(key, (folder() / (key + _SUFFIX)).read_bytes())
    except OSError:
        return None


def write(key: str, binary: Binary) -> None:
    """Publish by renaming, so that no process sees half an entry."""
    draft = folder() / f"{key}.{uuid.uuid4().hex}{_SUFFIX}"
    try:
        folder().mkdir(parents=True, exist_ok=True)
        draft.write_bytes(binary.dump(key))
        draft.replace(folder() / (key + _SUFFIX))
    except OSError:
        with suppress(OSError):
            draft.unlink()


def entries() -> list[Path]:
    return sorted(folder().glob("*" + _SUFFIX))


def is_writable() -> bool:
    nearest = next(
        path for path in (folder(), *folder().absolute().parents) if os.path.exists(path)
    )
    return nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)
