"""The CUDA major in use, which is that of the installed cuda-bindings."""

import os
import sys


def _installed_major() -> int:
    """Read the version from the distribution's folder name, which is quicker than importing."""
    for folder in sys.path:
        try:
            names = os.listdir(folder or ".")
        except OSError:
            continue
        for name in names:
            if name.startswith("cuda_bindings-") and name.endswith(".dist-info"):
                return 12 if name.startswith("cuda_bindings-12.") else 13
    return 13


MAJOR = _installed_major()
