"""How the row engine reaches each array of a call."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from ...core.contract import Call
from ...core.dtypes import DEVICE_TYPES
from ...core.layout import Layout, Shape
from ...core.symbols import multiplier

MAX_AXES = 7  # kMaxAxes in contract.h


@dataclass(frozen=True)
class RowArray:
    """An array as leading axes, the same for all arrays of a call, and then columns.

    A "row" array has the rows' width. A "side" array has another, such as one value for each row
    or group. A "table" is 2-D and has no leading axes; an index picks its row.
    """

    name: str
    layout: Layout
    role: Literal["row", "side", "table"] = "row"
    written: bool = False
    shared: bool = False  # by all rows whatever their number, as weights are
    weight: bool = False  # loaded by `load_weight`
    share: float = 1.0  # values loaded for each column; 0 unless it is loaded in vectors
    halved: bool = False  # its vectors are half as long
    offset: int = 0  # of a slice: the bytes from the array's first element to this one's
    extent: tuple[int, int] | None = None  # that may be read, if not that of the layout

    @classmethod
    def of(cls, call: Call, name: str, weight: bool = False) -> "RowArray":
        operand = next(each for each in call.contract.operands if each.name == name)
        layout, given = call[name], call.given[name]
        shared = operand.broadcast and given is not None and len(given.shape) <= 1
        written = operand in call.contract.outputs
        return cls(name, layout.broadcast_to(layout.shape or (1,)), "row", written, shared, weight)

    @classmethod
    def for_each_row(cls, call: Call, name: str) -> "RowArray":
        """Wrap an operand that has only the leading axes."""
        layout = call[name]
        column = replace(layout, shape=(*layout.shape, 1), strides=(*layout.strides, 0))
        return replace(cls.of(call, name), layout=column, role="side", share=0)

    def split(self, parts: int) -> "RowArray":
        """Cut each row into equal parts, along a new leading axis."""
        *leading, columns = self.layout.shape
        each, step = (1, 0) if columns == 1 else (columns // parts, self.step)
        strides = (*self.layout.strides[:-1], each * step, step)
        layout = replace(self.layout, shape=(*leading, parts, each), strides=strides)
        return replace(self, layout=layout, shared=self.shared and not step)

    @property
    def step(self) -> int:
        return self.layout.strides[-1]

    @property
    def is_aligned(self) -> bool:
        """Whether each element is, to its own size."""
        layout = self.layout
        return not any(n % layout.itemsize for n in (layout.misalignment, *layout.strides))

    @property
    def is_dense(self) -> bool:
        return self.is_aligned and self.step == self.layout.itemsize

    def period(self, vector: int) -> int:
        """The alignment that its vectors need, in elements."""
        return min(vector >> self.halved, 16 // self.layout.itemsize)

    def phases(self, period: int) -> list[int]:
        """The first row's distance from alignment in elements, then what each axis adds to it."""
        layout = self.layout
        return [n // layout.itemsize % period for n in (layout.misalignment, *layout.strides[:-1])]

    def params(self) -> dict[str, Any]:
        begin, end = self.extent or self.layout.extent
        rows, columns = self.layout.shape[-2:]
        where = {"data": self.offset, "step": self.step, "strides": self.layout.strides[-2::-1]}
        return where | {"begin": begin, "end": end, "rows": rows, "columns": columns}


def merge_axes(arrays: Sequence[RowArray], columns_too: bool) -> list[RowArray]:
    """Drop axes of size 1 and join neighbours that every array steps through as one."""
    tables = [array for array in arrays if array.role == "table"]
    arrays = [array for array in arrays if array.role != "table"]
    layouts = [array.layout for array in arrays]
    count = len(layouts[0].shape) - (not columns_too)
    axes: list[tuple[int, Shape]] = []
    for axis in range(count):
        size, strides = layouts[0].shape[axis], tuple(each.strides[axis] for each in layouts)
        if axes and size > 1 and axes[-1][1] == tuple(size * stride for stride in strides):
            axes[-1] = (axes[-1][0] * size, strides)
        elif size > 1:
            axes.append((size, strides))
    if columns_too and not axes:
        axes = [(1, tuple(each.itemsize for each in layouts))]
    if len(axes) == columns_too:
        # A single row is taken for the first of many, so that more of them need no new kernel.
        pitches = (a.layout.shape[-1] * a.step * (not a.shared and not columns_too) for a in arrays)
        axes.insert(0, (1, tuple(pitches)))

    def merged(index: int, layout: Layout) -> Layout:
        shape = (*(size for size, _ in axes), *layout.shape[count:])
        strides = (*(strides[index] for _, strides in axes), *layout.strides[count:])
        if shape[-1] == 1:
            strides = (*strides[:-1], layout.itemsize)
        return replace(layout, shape=shape, strides=strides)

    return [replace(a, layout=merged(i, a.layout)) for i, a in enumerate(arrays)] + tables


def reordered(arrays: Sequence[RowArray], order: Sequence[int]) -> list[RowArray]:
    """Put the axes of all arrays but the tables in another order."""

    def one(array: RowArray) -> RowArray:
        old = array.layout
        shape, strides = (tuple(each[i] for i in order) for each in (old.shape, old.strides))
        shared = array.shared and not any(strides[:-1])
        return replace(array, layout=replace(old, shape=shape, strides=strides), shared=shared)

    return [array if array.role == "table" else one(array) for array in arrays]


def access(array: RowArray, vector: int, anchor: RowArray | None) -> str:
    """Name the quickest `Access`. Vectors follow `anchor`'s alignment; with none, column 0."""
    if array.layout.is_number:
        return "kNumber"
    if not array.is_aligned:
        return "kBytewise"
    if not array.is_dense or not array.share:
        uniform = array.step == 0 and array.role == "row" and not array.written
        return "kUniform" if uniform else "kStrided"
    period = array.period(vector)
    if anchor is None:
        return "kLoose" if any(array.phases(period)) else "kPacked"
    # A shared array is loose even beside a single row, so that more rows need no new kernel.
    follows = array.role == "row" and not array.shared and period <= anchor.period(vector)
    return "kPacked" if follows and array.phases(period) == anchor.phases(period) else "kLoose"


def operand_type(dtype: str, how: str, shared: bool = False) -> str:
    return f"ck::Operand<{DEVICE_TYPES[dtype]}, ck::Access::{how}{', true' * shared}>"


def divisor(value: int) -> dict[str, int]:
    """Fill a `Divisor`."""
    if value == 1:
        return {"value": 1}
    return {"value": value, "multiplier": multiplier(value), "shift": (value - 1).bit_length() - 1}
