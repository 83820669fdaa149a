"""Results: their memory, the library that they go back to, and the host path that computes them."""

import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from . import dtypes
from .array import DeviceArray, host_array
from .layout import Shape
from .runtime import buffers, streams
from .runtime.views import View
from .typing import Array, StreamLike

if TYPE_CHECKING:
    from .dispatch import Prepared


def allocate(first: View, shape: Shape, dtype: str) -> Array | None:
    """Allocate a result in the library of `first`, if that has an allocator to lend."""
    library = first.library_name
    if library == "cupy":
        cupy = sys.modules["cupy"]
        if cupy.cuda.runtime.getDevice() != first.device:
            with cupy.cuda.Device(first.device):
                return allocate(first, shape, dtype)
        if dtype in dtypes.FLOAT8_LARGEST:
            return cupy.empty(shape, "uint8").view(dtypes.numpy_dtype(dtype))
        return cupy.empty(shape, dtypes.numpy_dtype(dtype))
    if library == "torch":
        torch = sys.modules["torch"]
        return torch.empty(shape, dtype=getattr(torch, dtype), device=f"cuda:{first.device}")
    return None


def _jax_holds(dtype: str) -> bool:
    return bool(sys.modules["jax"].dtypes.canonicalize_dtype(dtypes.numpy_dtype(dtype)) == dtype)


def hand_over(result: View, first: View) -> Array:
    """Wrap a result in our own memory for the library of `first`."""
    array = DeviceArray(result)
    library = first.library_name
    if library == "jax" and _jax_holds(result.dtype):
        return sys.modules["jax"].numpy.from_dlpack(array)
    if library == "numba" and result.dtype not in dtypes.EXTENDED:
        stream = first.owner.stream
        buffers.move_home(result, stream or 0)
        interface = array.__cuda_array_interface__ | {"stream": None}
        wrapped = sys.modules["numba.cuda"].from_cuda_array_interface(interface, array, sync=False)
        wrapped.stream = stream
        return wrapped
    return array


def check_stream(stream: StreamLike) -> None:
    """Host calls ignore their stream, but refuse what a device call would."""
    streams.requested(stream)


def run_on_host(
    prepared: "Prepared", views: Sequence[Any], values: Sequence[Any], outs: list[Array]
) -> None:
    """Run an op's reference, writing to `outs` or filling in those that are None."""
    call = prepared.call
    contract = call.contract
    arguments = {s.name: s.decode(value) for s, value in zip(contract.scalars, values, strict=True)}
    for operand, view in zip(contract.inputs, views, strict=False):
        arguments[operand.name] = view and host_array(view)

    layouts = [call[output.name] for output in contract.outputs]
    rounded = [np.empty(layout.shape, dtypes.numpy_dtype(layout.dtype)) for layout in layouts]
    if any(result.size for result in rounded):
        with np.errstate(all="ignore"):
            exact = prepared.operation.reference(arguments)
        for result, each in zip(rounded, exact if contract.returns_tuple else [exact], strict=True):
            result[...] = dtypes.convert(np.asarray(each), result.dtype.name)

    for index, view in enumerate(views[len(contract.inputs) :]):
        if view is None:
            outs[index] = _from_numpy(rounded[index], views[0].library_name)
        else:
            host_array(view)[...] = rounded[index]


def _from_numpy(array: np.ndarray, library: str) -> Array:
    if library == "torch":
        torch = sys.modules["torch"]
        bits = torch.from_numpy(array.view(f"i{array.itemsize}"))
        return bits.view(getattr(torch, array.dtype.name))
    if library == "jax" and _jax_holds(array.dtype.name):
        jax = sys.modules["jax"]
        return jax.device_put(array, jax.devices("cpu")[0])
    return array
