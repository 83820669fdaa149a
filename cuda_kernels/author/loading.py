"""`cuda_kernels.load`."""

import os
from pathlib import Path
from typing import Any

from ..build import pack
from ..dispatch.exported import Kernel
from .generating import load_project


def load(path: str | os.PathLike[str]) -> Any:
    found = Path(path).expanduser()
    if found.is_dir():
        return load_project(found)
    return pack.use(found) if found.suffix == ".pack" else Kernel(found)
