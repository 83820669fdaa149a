"""Fused CUDA kernels for CuPy, Numba, JAX and DLPack arrays, without PyTorch or nvcc."""

from .array import DeviceArray, asarray, empty, to_device, zeros
from .errors import CompileError, CudaError
from .machine import is_available, synchronize, trim_memory
from .overrides import explain, force
from .runtime.graphs import Graph
from .runtime.ops import add_rms_norm, cast, rms_norm, swiglu
from .runtime.streams import Event, Stream

__version__ = "0.1.0"

__all__ = [
    "CompileError",
    "CudaError",
    "DeviceArray",
    "Event",
    "Graph",
    "Stream",
    "add_rms_norm",
    "asarray",
    "cast",
    "empty",
    "explain",
    "force",
    "is_available",
    "rms_norm",
    "swiglu",
    "synchronize",
    "to_device",
    "trim_memory",
    "zeros",
]
