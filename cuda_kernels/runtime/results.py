"""Results: their memory, the library that they go back to, and the host path that computes them."""

import os
import sys
import threading
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np

from ..core import dtypes
from ..core.layout import Shape
from ..core.typing import Array, StreamLike
from . import buffers, streams
from .array import DeviceArray, host_array
from .generator import Generator, default_generator
from .views import View

_drawing = threading.RLock()  # a reference reads a generator's state, and later advances it
os.register_at_fork(after_in_child=_drawing._at_fork_reinit)  # type: ignore[attr-defined]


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


def wrong_device(label: str, device: int, first: str, other: int) -> Exception:
    here, there = (f"on device {each}" if each >= 0 else "on the host" for each in (device, other))
    message = f"{label} is {here}, but {first.partition(': ')[2]} is {there}"
    if min(device, other) < 0:
        return TypeError(f"{message}; move host arrays with to_device()")
    return ValueError(f"{message}; copy them to one device")


def state_of(generator: object, device: int, label: str) -> Array:
    """Return the state that a call on this device, or on the host, draws from."""
    if not isinstance(generator, Generator | None):
        kind = type(generator).__name__
        raise TypeError(f"{label} is of type {kind}; it must be this package's Generator(seed)")
    return (generator or default_generator())._state(device)


def check_stream(stream: StreamLike) -> None:
    """Host calls ignore their stream, but refuse what a device call would."""
    streams.requested(stream)


def run_on_host(
    prepared: Any,
    first: View,
    views: Sequence[Any],
    values: Sequence[Any],
    outs: list[Array],
) -> None:
    """Run an op's reference, writing to `outs` or filling in those that are None."""
    call = prepared.call
    contract = call.contract
    arguments = {s.name: s.decode(value) for s, value in zip(contract.scalars, values, strict=True)}
    for operand, view in zip(contract.inputs, views, strict=False):
        arguments[operand.name] = view and (
            np.array(view.number) if view.is_number else host_array(view)
        )

    layouts = {index: call.arrays[each.name] for index, each in enumerate(contract.outputs)}
    rounded = {
        index: np.empty(layout.shape, dtypes.numpy_dtype(layout.dtype))
        for index, layout in layouts.items()
        if layout
    }
    if prepared.operation.changed or any(result.size for result in rounded.values()):
        turn = _drawing if prepared.operation.generators else nullcontext()
        with np.errstate(all="ignore"), turn:
            exact = prepared.operation.reference(call, arguments)
        for index, result in rounded.items():
            each = np.asarray(exact[index] if contract.returns_tuple or contract.updates else exact)
            result[...] = dtypes.convert(each, result.dtype.name)

    for index, result in rounded.items():
        if view := views[len(contract.inputs) + index]:
            host_array(view)[...] = result
        else:
            outs[index] = _from_numpy(result, first.library_name)


def _from_numpy(array: np.ndarray, library: str) -> Array:
    if library == "torch":
        torch = sys.modules["torch"]
        bits = torch.from_numpy(array.view(f"i{array.itemsize}"))
        return bits.view(getattr(torch, array.dtype.name))
    if library == "jax" and _jax_holds(array.dtype.name):
        jax = sys.modules["jax"]
        return jax.device_put(array, jax.devices("cpu")[0])
    return array
