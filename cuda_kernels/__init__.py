"""Fused CUDA kernels for CuPy, Numba, JAX and DLPack arrays, without PyTorch or nvcc."""

from .array import DeviceArray, asarray, empty, to_device, zeros
from .errors import CompileError, CudaError
from .fusion.function import fuse
from .machine import is_available, synchronize, trim_memory
from .ops.rope.tables import rope_tables
from .ops.sample.generator import Generator
from .overrides import explain, force
from .runtime.graphs import Graph
from .runtime.ops import (
    adaln,
    append_kv,
    attention,
    merge_attention,
    paged_attention,
    rope_append_kv,
    sample,
    varlen_attention,
    add_layer_norm,
    add_rms_norm,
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
    quantize,
    rms_norm,
    rms_norm_rope,
    rope,
    silu,
    softmax,
    swiglu,
)
from .runtime.streams import Event, Stream

__version__ = "0.1.0"

__all__ = [
    "CompileError",
    "CudaError",
    "DeviceArray",
    "Event",
    "Graph",
    "Stream",
    "adaln",
    "Generator",
    "append_kv",
    "attention",
    "merge_attention",
    "paged_attention",
    "rope_append_kv",
    "sample",
    "varlen_attention",
    "add_layer_norm",
    "add_rms_norm",
    "asarray",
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
    "log_softmax",
    "quantize",
    "rms_norm",
    "rms_norm_rope",
    "rope",
    "rope_tables",
    "silu",
    "softmax",
    "swiglu",
    "synchronize",
    "to_device",
    "trim_memory",
    "zeros",
]
