"""Where an array's elements lie, and questions about that which need no data."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from .dtypes import ITEMSIZES

Shape = tuple[int, ...]

_GHOST_ADDRESS = 1 << 56
_OVERLAP_EFFORT: Any = 100_000  # NumPy's stub leaves out budgets


class _Ghost(np.ndarray):
    """An array with no memory behind it, on which NumPy does our address arithmetic."""

    def __repr__(self) -> str:
        return f"<ghost of shape {self.shape}>"

    __str__ = __repr__


class Exposed:
    """Memory at an address, for `numpy.asarray`. It keeps `owner` alive."""

    def __init__(self, address: int, layout: "Layout", readonly: bool, owner: object) -> None:
        self.owner = owner
        self.__array_interface__ = {
            "version": 3,
            "data": (address, readonly),
            "typestr": f"|V{layout.itemsize}",
            "shape": layout.shape,
            "strides": layout.strides,
        }


def broadcast_shapes(a: Shape, b: Shape) -> Shape | None:
    """As NumPy's, for symbols too. None if they do not broadcast."""
    count = max(len(a), len(b))
    pairs = list(zip(*(((1,) * count + each)[len(each) :] for each in (a, b)), strict=True))
    if any(ours != theirs and 1 not in (ours, theirs) for ours, theirs in pairs):
        return None
    return tuple(theirs if ours == 1 else ours for ours, theirs in pairs)


@dataclass(frozen=True)
class Layout:
    dtype: str
    shape: Shape
    strides: Shape  # in bytes
    misalignment: int = 0  # of the first element, from a multiple of 16
    is_number: bool = False  # a Python number, which is in no memory

    @classmethod
    def contiguous(cls, dtype: str, shape: Shape) -> "Layout":
        sizes = [size or 1 for size in shape]
        strides = (ITEMSIZES[dtype] * math.prod(sizes[axis + 1 :]) for axis in range(len(shape)))
        return cls(dtype, shape, tuple(strides))

    @classmethod
    def of(cls, view: Any) -> "Layout":
        return cls(
            view.dtype,
            view.shape,
            view.strides,
            view.ptr % 16 * (not view.is_number),
            view.is_number,
        )

    @property
    def itemsize(self) -> int:
        return ITEMSIZES[self.dtype]

    @property
    def nbytes(self) -> int:
        return self.itemsize * math.prod(self.shape)

    @property
    def axes(self) -> list[tuple[int, int]]:
        """The size and stride of each axis whose stride means something."""
        return [axis for axis in zip(self.shape, self.strides, strict=True) if axis[0] != 1]

    @property
    def is_contiguous(self) -> bool:
        return not self.nbytes or self.axes == Layout.contiguous(self.dtype, self.shape).axes

    @property
    def extent(self) -> tuple[int, int]:
        """The range of bytes that holds the elements, counted from the first one."""
        if not self.nbytes or self.is_number:
            return 0, 0
        reaches = [(size - 1) * stride for size, stride in self.axes]
        return sum(min(r, 0) for r in reaches), sum(max(r, 0) for r in reaches) + self.itemsize

    def broadcast_to(self, shape: Shape) -> "Layout":
        """The shapes must be compatible. Axes of size 1 get stride 0."""
        own = zip(self.shape, self.strides, strict=True)
        strides = [0] * (len(shape) - len(self.shape)) + [0 if n == 1 else s for n, s in own]
        return replace(self, shape=shape, strides=tuple(strides))

    def at(self, address: int, readonly: bool = False, owner: object = None) -> np.ndarray:
        """Memory as a NumPy array of raw elements."""
        return np.asarray(Exposed(address, self, readonly, owner))

    def _ghost(self, offset: int = 0) -> np.ndarray:
        return self.at(_GHOST_ADDRESS + offset).view(_Ghost)

    def derive(self, make_view: Callable[[np.ndarray], np.ndarray]) -> tuple[int, Shape, Shape]:
        """Return the offset, shape and strides of a NumPy view. `make_view` must never copy."""
        ghost = make_view(self._ghost())
        offset = ghost.__array_interface__["data"][0] - _GHOST_ADDRESS
        return (offset if ghost.size else 0), ghost.shape, ghost.strides

    def overlaps(self, other: "Layout", distance: int) -> bool:
        """Whether a byte is shared with an array that starts `distance` bytes further on."""
        try:
            return bool(np.shares_memory(self._ghost(), other._ghost(distance), _OVERLAP_EFFORT))
        except np.exceptions.TooHardError:
            return True

    def overlaps_itself(self) -> bool:
        if not self.nbytes:
            return False
        axes = sorted((abs(stride), size) for size, stride in self.axes)
        reach = self.itemsize
        for index, (stride, size) in enumerate(axes):
            if stride < reach:
                # Two elements that first differ along this axis can be shifted along it until
                # one has index 0.
                strides, shape = zip(*axes[: index + 1], strict=True)
                first = Layout(self.dtype, shape[:-1], strides[:-1])
                if first.overlaps(Layout(self.dtype, (*shape[:-1], size - 1), strides), stride):
                    return True
            reach += (size - 1) * stride
        return False


NUMBER = Layout("float32", (), (), is_number=True)
