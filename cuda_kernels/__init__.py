"""Fused CUDA kernels for CuPy, Numba, JAX and DLPack arrays, without PyTorch or nvcc."""

from .array import DeviceArray, asarray, empty, to_device, zeros
from .errors import CompileError, CudaError, FormatError
from .fusion.function import fuse
from .loading import load
from .machine import is_available, synchronize, trim_memory
from .ops.rope.tables import rope_tables
from .ops.sample.generator import Generator
from .overrides import explain, force
from .runtime.graphs import Graph
from .runtime.ops import (
    adaln,
    add_layer_norm,
    add_rms_norm,
    append_kv,
    attention,
    cast,
    cross_entropy,
    dequantize,
    embedding,
    geglu,
    gelu,
    hadamard,
    layer_norm,
    linear,
    log_softmax,
    merge_attention,
    paged_attention,
    quantize,
    rms_norm,
    rms_norm_rope,
    rope,
    rope_append_kv,
    sample,
    silu,
    softmax,
    swiglu,
    varlen_attention,
)
from .runtime.streams import Event, Stream

__version__ = "0.1.0"

__all__ = [
    "CompileError",
    "CudaError",
    "DeviceArray",
    "Event",
    "FormatError",
    "Generator",
    "Graph",
    "Stream",
    "adaln",
    "add_layer_norm",
    "add_rms_norm",
    "append_kv",
    "asarray",
    "attention",
    "cast",
    "cross_entropy",
    "dequantize",
    "embedding",
    "empty",
    "explain",
    "force",
    "fuse",
    "geglu",
    "gelu",
    "hadamard",
    "is_available",
    "layer_norm",
    "linear",
    "load",
    "log_softmax",
    "merge_attention",
    "paged_attention",
    "quantize",
    "rms_norm",
    "rms_norm_rope",
    "rope",
    "rope_append_kv",
    "rope_tables",
    "sample",
    "silu",
    "softmax",
    "swiglu",
    "synchronize",
    "to_device",
    "trim_memory",
    "varlen_attention",
    "zeros",
]
