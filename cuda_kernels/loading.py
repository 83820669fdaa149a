"""`load`. What it needs is imported at its first call, to keep the package's import short."""

import os
from typing import Any


def load(path: str | os.PathLike[str]) -> Any:
    """Load a project's folder, an exported Triton or Gluon kernel, or a kernel pack.

    Returns
    -------
    For a folder, a namespace of its ops, which are called like the built-in ones. This needs the
    extra `author`, and each call of `load` reads the files anew. For an exported kernel, an object
    to launch as `kernel[grid](...)`. For a file named `*.pack`, None: later calls take their
    kernels from it.
    """
    from pathlib import Path

    found = Path(path).expanduser()
    if found.is_dir():
        from .author.generating import load_project

        return load_project(found)
    if found.suffix == ".pack":
        from .build import pack

        return pack.use(found)
    from .exported import Kernel

    return Kernel(found)
