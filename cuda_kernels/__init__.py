"""Fused CUDA kernels for CuPy, Numba, JAX and DLPack arrays, without PyTorch or nvcc."""

from contextlib import AbstractContextManager as _Block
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
from .runtime.machine import available_memory, is_available, synchronize, trim_memory
from .runtime.ops import *  # noqa: F403
from .runtime.streams import Event, Stream

if _TYPE_CHECKING:
    from .profiling.profile import Profile as _Profile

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
    "available_memory",
    "empty",
    "erf",
    "explain",
    "force",
    "fuse",
    "is_available",
    "load",
    "nvtx_ranges",
    "precompile",
    "profile",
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


def precompile(*, wait: bool = True) -> _Block[None]:
    """Compile the kernels that the calls in this block need, on all cores, and run none of them.

    A call on device arrays is checked, and returns new arrays as `empty` would. It reads and writes
    nothing, so its arguments may be empty too. Calls on host arrays run as usual.

    Parameters
    ----------
    wait
        If False, compiling goes on after the block. A later call waits for its own kernels only,
        and raises any `CompileError`.
    """
    from .dispatch.precompiling import precompiling

    return precompiling(wait)


def profile() -> "_Profile":
    """Time the ops that run inside this block, graphs' replays included.

    Print the result for each op's calls, time, bytes, FLOPs, regime and share of the hardware's
    limit, or call its `write_trace(path)`. On a GPU it needs CUPTI, from the extra `profile`.
    """
    from .profiling.profile import Profile

    return Profile()


def nvtx_ranges() -> _Block[None]:
    """Put each launch inside this block in an NVTX range, for Nsight. Needs the extra `profile`."""
    from .profiling import ranges

    return ranges.nvtx_ranges()


if not _TYPE_CHECKING:
    __getattr__ = _moved.attributes(__name__)
