"""`DeviceArray`, and the functions that make one."""

import math
import operator
import sys
from collections.abc import Callable, Iterator
from functools import cache, lru_cache
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from ..core import dtypes
from ..core.typing import Array, DTypeLike, StreamLike
from . import buffers, ops
from .views import Holder, View

if TYPE_CHECKING:
    from ..core.layout import Layout

Shape = tuple[int, ...]
_DLPACK_CUDA = 2
_MakeView = Callable[[Any, Any], np.ndarray]


@cache
def _layouts() -> "type[Layout]":
    from ..core.layout import Layout  # only now: `dataclasses` is a fifth of the package's import

    return Layout


class DeviceArray(Holder):
    """An array in a GPU's memory. `to_device`, `empty`, `zeros` and `asarray` make one.

    Indexing, `reshape`, `transpose` and `view` give views, as in NumPy. The memory is freed in
    stream order when the last view goes.
    """

    __slots__ = ("__weakref__",)

    @property
    def shape(self) -> Shape:
        return self._view.shape

    @property
    def strides(self) -> Shape:
        """In bytes."""
        return self._view.strides

    @property
    def dtype(self) -> np.dtype[Any]:
        return dtypes.numpy_dtype(self._view.dtype)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self._layout.nbytes

    @property
    def device(self) -> int:
        """The GPU's number."""
        return self._view.device

    @property
    def ptr(self) -> int:
        """The address of the first element."""
        return self._view.ptr

    @property
    def T(self) -> "DeviceArray":
        return self.transpose()

    @property
    def _layout(self) -> "Layout":
        return _layouts().of(self._view)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a 0-d array has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator["DeviceArray"]:
        return (self[index] for index in range(len(self)))

    def __bool__(self) -> NoReturn:
        raise TypeError("a DeviceArray's values are on the device; test its .numpy()")

    def __eq__(self, other: object) -> bool:
        if isinstance(other, int | float | complex) or hasattr(other, "shape"):
            raise TypeError(
                "a DeviceArray's values are on the device; compare its .numpy(), or use `is`"
            )
        return NotImplemented

    __hash__ = Holder.__hash__

    def __array__(self, dtype: object = None, copy: object = None) -> NoReturn:
        raise TypeError("a DeviceArray is not copied to the host implicitly; call its .numpy()")

    def __reduce__(self) -> tuple[Any, ...]:
        return to_device, (self.numpy(),)

    def __repr__(self) -> str:
        return f"DeviceArray(shape={self.shape}, dtype={self._view.dtype}, device={self.device})"

    def numpy(self, *, stream: StreamLike | None = None) -> np.ndarray:
        """Wait for the work that writes this array, and copy it to the host."""
        result = np.empty(self.shape, self.dtype)
        if result.size:
            source = self if self._layout.is_contiguous else self.copy(stream=stream)
            buffers.transfer(source._view, result.ctypes.data, result.nbytes, False, stream)
        return result

    def astype(self, dtype: DTypeLike, *, stream: StreamLike | None = None) -> "DeviceArray":
        """Return a contiguous copy, converted as `cast` does."""
        result: DeviceArray = ops.cast(self, dtype, stream=stream)
        return result

    def copy(self, *, stream: StreamLike | None = None) -> "DeviceArray":
        """Return a contiguous copy."""
        return self.astype(self._view.dtype, stream=stream)

    def _derive(self, make_view: _MakeView, how: Any, dtype: str | None = None) -> "DeviceArray":
        view = self._view
        offset, shape, strides = _geometry(view.dtype, view.shape, view.strides, make_view, how)
        return DeviceArray(view.derive(offset, dtype or view.dtype, shape, strides))

    def __getitem__(self, key: Any) -> "DeviceArray":
        items = key if isinstance(key, tuple) else (key,)
        return self._derive(_indexed, tuple(map(_basic_index, items)))

    def __setitem__(self, key: Any, value: Array) -> None:
        """Copy a device array, or a host array or number, into the elements that `key` picks."""
        target = self[key]
        if isinstance(value, int | float | list | tuple):
            value = np.array(value)
        source = to_device(value, device=self.device) if _is_on_host(value) else asarray(value)
        ops.cast(source.broadcast_to(target.shape), target._view.dtype, out=target)

    def __matmul__(self, other: Array) -> Any:
        return ops.matmul(self, other)

    def __rmatmul__(self, other: Array) -> Any:
        return ops.matmul(other, self)

    def broadcast_to(self, shape: Shape) -> "DeviceArray":
        return self._derive(_broadcast, _integers((shape,)))

    def reshape(self, *shape: Any) -> "DeviceArray":
        """Return a view with another shape. If the strides allow none, `copy()` first."""
        wanted = shape[0] if len(shape) == 1 else shape
        try:
            return self._derive(_reshaped, _integers(shape))
        except ValueError as error:
            advice = "; reshape its .copy()" if "copy" in str(error) else ""
            raise ValueError(f"{self!r} has no view of shape {wanted}: {error}{advice}") from None

    def transpose(self, *axes: Any) -> "DeviceArray":
        reverses = not axes or (len(axes) == 1 and axes[0] is None)
        return self._derive(np.transpose, None if reverses else _integers(axes))

    def view(self, dtype: DTypeLike) -> "DeviceArray":
        """Read the same bytes as another dtype. A different size changes the last axis."""
        name = dtypes.named(dtype)
        return self._derive(np.ndarray.view, f"V{dtypes.ITEMSIZES[name]}", name)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        if self._view.dtype in dtypes.FLOAT8_LARGEST:
            raise AttributeError("the array interface has no 8-bit floats; use .view('uint8')")
        # bfloat16 is usually spelled "<V2", which CuPy hands to NumPy and takes for raw bytes.
        asker = sys._getframe(1).f_globals.get("__name__", "")
        by_name = self._view.dtype == "bfloat16" and asker.partition(".")[0] == "cupy"
        return {
            "version": 3,
            "shape": self.shape,
            "typestr": self.dtype.name if by_name else self.dtype.str,
            "data": (self.ptr if self.size else 0, self._view.readonly),
            "strides": None if self._layout.is_contiguous else self.strides,
            "stream": buffers.share(self._view),
        }

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DLPACK_CUDA, self.device

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        if dl_device is not None and tuple(dl_device) != self.__dlpack_device__():
            raise BufferError(f"this array is on CUDA device {self.device}; see its .numpy()")
        source = self.copy() if copy else self
        versioned = max_version is not None and max_version[0] >= 1
        return buffers.export(source._view, stream, versioned, bool(copy))


@lru_cache(maxsize=4096)
def _geometry(
    dtype: str, shape: Shape, strides: Shape, make_view: _MakeView, how: Any
) -> tuple[int, Shape, Shape]:
    """A model takes the same views in every layer, and NumPy's answer costs more than a launch."""
    return _layouts()(dtype, shape, strides).derive(lambda ghost: make_view(ghost, how))


def _indexed(ghost: np.ndarray, items: tuple[Any, ...]) -> np.ndarray:
    key = [slice(*item) if isinstance(item, tuple) else item for item in items]
    if Ellipsis not in key:
        key.append(Ellipsis)  # so that a single element is a view too
    return ghost[tuple(key)]


def _reshaped(ghost: np.ndarray, shape: Shape) -> np.ndarray:
    return ghost.reshape(shape, copy=False)


def _broadcast(ghost: np.ndarray, shape: Shape) -> np.ndarray:
    return np.broadcast_to(ghost, shape, subok=True)


def _integers(given: tuple[Any, ...]) -> Shape:
    """Read sizes or axes, which come one by one or as one sequence."""
    is_sequence = len(given) == 1 and np.iterable(given[0])
    return tuple(map(operator.index, given[0] if is_sequence else given))


def _basic_index(item: Any) -> Any:
    """Check an index, and make it fit to be a key: a slice becomes a tuple."""
    if item is None or item is Ellipsis:
        return item
    if isinstance(item, slice):
        parts = item.start, item.stop, item.step
        return tuple([part if part is None else operator.index(part) for part in parts])
    if isinstance(item, bool) or not isinstance(item, int | np.integer):
        kind = type(item).__name__
        raise TypeError(f"an index is of type {kind}; it must be an integer, a slice, None or ...")
    return int(item)


def _is_on_host(array: Array) -> bool:
    return buffers.adopt(array, "the value").device < 0


def host_array(view: View) -> np.ndarray:
    """Return a NumPy array over the memory of a view on the host."""
    dtype = dtypes.numpy_dtype(view.dtype)
    if 0 in view.shape:
        return np.empty(view.shape, dtype)
    return _layouts().of(view).at(view.ptr, view.readonly, view).view(dtype)


def empty(
    shape: int | Shape,
    dtype: DTypeLike = "float32",
    *,
    device: int | None = None,
    stream: StreamLike | None = None,
) -> DeviceArray:
    """Allocate a contiguous array: on `device`, else the stream's GPU, else the current one."""
    try:
        sizes = tuple(map(operator.index, shape if hasattr(shape, "__len__") else [shape]))  # type: ignore[arg-type]
    except TypeError:
        raise TypeError(f"shape is {shape!r}; it must be an integer or a tuple of them") from None
    layout = _layouts().contiguous(dtypes.named(dtype), sizes)
    if min(sizes, default=0) < 0 or max((layout.nbytes, *sizes, *layout.strides)) >= 1 << 56:
        raise ValueError(f"shape is {sizes}; sizes must not be negative, nor pass 2^56 bytes")
    return DeviceArray(buffers.empty(sizes, layout.dtype, layout.nbytes, device, stream))


def zeros(
    shape: int | Shape,
    dtype: DTypeLike = "float32",
    *,
    device: int | None = None,
    stream: StreamLike | None = None,
) -> DeviceArray:
    """Like `empty`, filled with zeros."""
    array = empty(shape, dtype, device=device, stream=stream)
    if array.size:
        buffers.zero(array._view, array.nbytes, stream)
    return array


def to_device(
    array: Array, *, device: int | None = None, stream: StreamLike | None = None
) -> DeviceArray:
    """Copy an array into a new contiguous one. A host array may be changed once this returns."""
    view = buffers.adopt(np.array(array) if isinstance(array, list | tuple) else array, "array")
    if view.device >= 0:
        if device not in (None, view.device):
            raise ValueError(f"array is on device {view.device}; to move it, pass its .numpy()")
        return DeviceArray(view).copy(stream=stream)
    source = np.asarray(host_array(view), order="C")
    result = empty(source.shape, view.dtype, device=device, stream=stream)
    if source.size:
        buffers.transfer(result._view, source.ctypes.data, source.nbytes, True, stream)
    return result


def asarray(array: Array) -> DeviceArray:
    """View another library's device array as a `DeviceArray`, without a copy."""
    if isinstance(array, DeviceArray):
        return array
    view = buffers.adopt(array, "array")
    if view.device < 0:
        raise TypeError("array is on the host; copy it with to_device()")
    return DeviceArray(view)
