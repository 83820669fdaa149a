"""Names for the kinds of argument that ops take."""

from typing import Any, TypeAlias

Array: TypeAlias = Any
"""A NumPy, CuPy, Numba, JAX or torch array, a `DeviceArray`, or anything with DLPack or an array
interface."""

Packed: TypeAlias = Any
"""A `QuantizedWeight`."""

DTypeLike: TypeAlias = Any
"""A dtype's name, or its NumPy or ml_dtypes type."""

StreamLike: TypeAlias = Any
"""A `Stream`, a handle, a `CUstream`, or anything with `__cuda_stream__`."""
