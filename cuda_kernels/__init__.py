"""Fused CUDA kernels for CuPy, Numba, JAX and DLPack arrays, without PyTorch or nvcc."""

from os import PathLike as _PathLike
from typing import TYPE_CHECKING as _TYPE_CHECKING
from typing import Any as _Any

from . import _moved, ops, runtime  # noqa: F401  # importing `ops` gives the wrappers their ops
from .core.errors import ArgumentWarning, CompileError, CudaError, FormatError
from .dispatch.overrides import explain, force
from .fusion.function import fuse
from .fusion.special import erf, rsqrt, sigmoid
from .gradients.vjp import vjp
from .ops.rope.tables import rope_tables
from .ops.weights.quantized import QuantizedWeight
from .runtime.array import DeviceArray, asarray, empty, to_device, zeros
from .runtime.generator import Generator
from .runtime.graphs import Graph
from .runtime.machine import is_available, synchronize, trim_memory
from .runtime.ops import *  # noqa: F403
from .runtime.streams import Event, Stream

__version__ = "0.2.0"

__all__ = [
    "ArgumentWarning",
    "CompileError",
    "CudaError",
    "DeviceArray",
    "Event",
    "FormatError",
    "Generator",
    "Graph",
    "QuantizedWeight",
    "Stream",
    "asarray",
    "empty",
    "erf",
    "explain",
    "force",
    "fuse",
    "is_available",
    "load",
    "rope_tables",
    "rsqrt",
    "sigmoid",
    "synchronize",
    "to_device",
    "trim_memory",
    "vjp",
    "zeros",
]
__all__ += runtime.generated("ops").__all__


def load(path: str | _PathLike[str]) -> _Any:
    """Load a project's folder, an exported Triton or Gluon kernel, or a kernel pack.

    Returns
    -------
    For a folder, a namespace of its ops, which are called like the built-in ones. This needs the
    extra `author`, and each call of `load` reads the files anew. For an exported kernel, an object
    to launch as `kernel[grid](...)`. For a file named `*.pack`, None: later calls take their
    kernels from it.
    """
    from .author import loading  # only now, to keep the package's import short

    return loading.load(path)


if not _TYPE_CHECKING:
    __getattr__ = _moved.attributes(__name__)
