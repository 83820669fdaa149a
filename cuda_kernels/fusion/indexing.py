"""Slices, new axes and joins. An index moves down the graph until it makes views of arguments."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..core.layout import Layout, Shape
from .errors import refuse
from .primitives import common_dtype, converted, full
from .values import (
    ARGUMENT,
    COLUMN,
    SAME,
    SQUEEZE,
    Recursion,
    Stage,
    Value,
    layout_of,
    relabelled,
    unwind,
)

Axis = tuple[int, int, int | None]
FIXED: Axis = (0, 0, None)
JOIN = Stage("concatenate", lambda **parts: np.concatenate([*parts.values()], -1))
# The last axis of this input is that of the result, so a slice passes on to it.
FOLLOWS = "along"


@dataclass(frozen=True, eq=False)
class Index:
    """For each axis of an array: a start, a step, and which axis of the view runs along it.

    The view's axes are counted from its end. With None, only the start is taken.
    """

    axes: tuple[Axis, ...]
    shape: Shape  # of the view

    @classmethod
    def whole(cls, shape: Shape) -> "Index":
        return cls(tuple((0, 1, axis) for axis in range(-len(shape), 0)), shape)

    @classmethod
    def of(cls, shape: Shape, key: Sequence[Any]) -> "Index":
        """Read NumPy's basic indexing."""
        taken = sum(each is not None and each is not ... for each in key)
        if taken > len(shape) or sum(each is ... for each in key) > 1:
            raise IndexError(f"too many indices for an array of shape {shape}")
        at = next((i for i, each in enumerate(key) if each is ...), len(key))
        axes: list[Axis] = []
        sizes: list[int] = []
        for each in (*key[:at], *[slice(None)] * (len(shape) - taken), *key[at + 1 :]):
            size = 1 if each is None else shape[len(axes)]
            if each is None:
                sizes.append(1)
            elif not isinstance(each, slice):
                if not -size <= each < size:
                    raise IndexError(f"index {each} is out of bounds for an axis of size {size}")
                axes.append((int(each + size if each < 0 else each), 0, None))
            elif each == slice(None):
                axes.append((0, 1, len(sizes)))
                sizes.append(size)
            else:
                span = range(size)[each]
                axes.append((span.start if span else 0, span.step, len(sizes)))
                sizes.append(len(span))
        count = len(sizes)
        return cls(tuple((a, b, c if c is None else c - count) for a, b, c in axes), tuple(sizes))

    @property
    def key(self) -> tuple[Any, ...]:
        """Hashing a symbol would pin it."""
        return self.axes, tuple(n if type(n) is int else (id(n),) for n in self.shape)

    def is_whole(self, shape: Shape) -> bool:
        return self.axes == Index.whole(shape).axes and self.shape == shape

    def is_expansion(self, shape: Shape) -> bool:
        """Whether it only adds a last axis."""
        return self.axes == Index.whole((*shape, 1)).axes[:-1] and self.shape == (*shape, 1)

    def then(self, later: "Index") -> "Index":
        def one(start: int, step: int, axis: int | None) -> Axis:
            first, stride, to = FIXED if axis is None else later.axes[axis]
            return start + step * first, step * stride, to

        return Index(tuple(one(*each) for each in self.axes), later.shape)

    def for_operand(self, own: Shape, whole: Shape) -> "Index":
        """For an array of shape `own` that broadcasts to the indexed one, of shape `whole`."""
        places = range(-len(own), 0)
        axes = tuple(FIXED if own[i] == 1 and whole[i] != 1 else self.axes[i] for i in places)
        kept = {to for *_, to in axes if to is not None}
        return Index(
            axes, tuple(self.shape[i] if i in kept else 1 for i in range(min(kept, default=0), 0))
        )

    def with_columns(self, axis: Axis, count: int) -> "Index":
        """Add a last axis to both the array and the view."""
        axes = ((start, step, to and to - 1) for start, step, to in self.axes)
        return Index((*axes, axis), (*self.shape, count))

    def locate(self, layout: Layout) -> tuple[Layout, int]:
        """The view's layout, and the bytes from the array's first element to its own."""
        strides, offset = [0] * len(self.shape), 0
        for (start, step, to), stride in zip(self.axes, layout.strides, strict=True):
            offset = offset + start * stride if start else offset
            if to is not None:
                strides[to] = stride if step == 1 else step * stride
        misalignment = int((layout.misalignment + offset) % 16)
        return Layout(layout.dtype, self.shape, tuple(strides), misalignment), offset

    def take(self, array: np.ndarray) -> np.ndarray:
        places = np.indices(self.shape, sparse=True)
        key = tuple(a if to is None else a + step * places[to] for a, step, to in self.axes)
        return np.broadcast_to(array[key], self.shape)


def indexed(value: Value, index: Index) -> Value:
    return unwind(_indexed(value, index))


def sliced(value: Value, first: int, end: int) -> Value:
    return indexed(value, Index.of(value.shape, (..., slice(first, end))))


def expanded(value: Value) -> Value:
    """`value[..., None]`, which is never flat."""
    return indexed(value, Index.of(value.shape, (..., None)))


def squeezed(value: Value) -> Value:
    return indexed(value, Index.of(value.shape, (..., 0)))


def _indexed(value: Value, index: Index) -> Recursion[Value]:
    if index.is_whole(value.shape):
        return value
    if index.key not in value.views:
        value.views[index.key] = (yield _move_down(value, index)), index
    return value.views[index.key][0]  # type: ignore[no-any-return]


def _move_down(value: Value, index: Index) -> Recursion[Any]:
    stage, shape = value.stage, index.shape
    if stage is ARGUMENT:
        earlier = value.options.get("index")
        return value.having(shape, {}, index=earlier.then(index) if earlier else index)
    if any(size == 0 for size in shape):
        return full(shape, 0, value.dtype)
    if stage is SQUEEZE:
        return (yield _indexed(value["x"], Index((*index.axes, FIXED), shape)))
    if stage.reach == "product":  # each operand has the result's axes, and then the one summed over
        factors = {}
        for name in value.inputs:
            own = index.for_operand(value[name].shape[:-1], value.shape)
            factors[name] = yield _indexed(
                value[name], own.with_columns((0, 1, -1), value[name].columns)
            )
        return value.having(shape, factors)
    if stage.reach == "across" or not value.shape:
        return (yield _of_total(value, index))
    if stage.reach != "element":
        return (yield _of_rows(value, index))
    inputs = dict(value.inputs)
    for name, each in value.inputs.items():
        if each is not None and name not in stage.tables:
            inputs[name] = yield _indexed(each, index.for_operand(each.shape, value.shape))
    return value.having(shape, inputs)


def _of_total(value: Value, index: Index) -> Recursion[Value]:
    """Or of any value that has no axes."""
    if value.options.get("kept"):
        refuse(f"a view of a {value.op} over groups of rows", "index the result", value.line)
    if value.columns == 1:
        return SAME({"x": value.having((), value.inputs)}, {}, layout_of(value.dtype, index.shape))
    start, step, to = index.axes[-1]
    if to not in (None, -1):
        refuse(f"a new axis after a {value.op} across rows", "index the result", value.line)
    rows = Index.whole(value["x"].shape[:-1])
    columns = rows.with_columns((start, step or 1, -1), index.shape[-1] if to else 1)
    return value.having(index.shape, {"x": (yield _indexed(value["x"], columns))})


def _of_rows(value: Value, index: Index) -> Recursion[Any]:
    """A value that depends on whole rows. Its leading axes may change freely."""
    *leading, (start, step, to) = index.axes
    shape, stage = index.shape, value.stage
    if to is not None and shape[to] == 1:
        to = None if to != -1 else to
    if to not in (None, -1):
        refuse(f"moving the last axis of a {value.op}", "index its arguments instead")
    if to is None and (not shape or shape[-1] != 1 or any(each[2] == -1 for each in leading)):
        column = Index(tuple(leading), shape).with_columns((start, 1, -1), 1)
        inner = yield _indexed(value, column)
        stage = SQUEEZE if shape else SAME  # no axes broadcast as one axis of size 1 does
        return stage({"x": inner}, {}, layout_of(value.dtype, shape))

    rows = Index(tuple((a, b, c and c + 1) for a, b, c in leading), shape[:-1])
    columns, count = (start, step or 1, -1), shape[-1]
    whole = start == 0 and count == value.columns
    if stage is COLUMN:
        first, stride = value.options["start"], value.options["step"]
        return value.having(
            shape, {}, start=first + stride * start, step=stride * step, count=count
        )
    if stage is JOIN:
        return (yield _of_join(value, rows, range(start, start + count * columns[1], columns[1])))
    if stage.sliceable and not whole:
        return (yield _indexed(stage.sliceable(value), index))
    if not whole and FOLLOWS not in value.inputs:
        refuse(f"a slice of the result of {value.op}", "slice its input, or the function's result")

    inputs = dict(value.inputs)
    for name, each in value.inputs.items():
        if each is None or not each.shape:
            continue
        own = Index.whole(each.shape[:-1])
        if name not in stage.tables:
            own = rows.for_operand(each.shape[:-1], value.shape[:-1])
        last = (columns, count) if name == FOLLOWS else ((0, 1, -1), each.columns)
        inputs[name] = yield _indexed(each, own.with_columns(*last))
    return value.having(shape, inputs)


def _of_join(value: Value, rows: Index, wanted: range) -> Recursion[Value]:
    parts, first = [], 0
    for part in value.operands:
        end, (start, step) = first + part.columns, (wanted.start, wanted.step)
        near, far = (
            (first - start, end - start) if step > 0 else (start - end + 1, start - first + 1)
        )
        span = wanted[max(-(-near // abs(step)), 0) : max(-(-far // abs(step)), 0)]
        if span:
            parts.append(
                (yield _indexed(part, rows.with_columns((span.start - first, step, -1), len(span))))
            )
        first = end
    return joined(parts if wanted.step > 0 else parts[::-1])


def joined(parts: Sequence[Value]) -> Value:
    """`numpy.concatenate` along the last axis."""
    if not parts or any(not each.shape or each.shape[:-1] != parts[0].shape[:-1] for each in parts):
        shapes = ", ".join(str(each.shape) for each in parts)
        raise ValueError(f"arrays of shapes {shapes} cannot be joined along their last axis")
    if any(each.flat for each in parts):
        refuse("joining reductions that have lost their axis", "use numpy.stack, or keepdims=True")
    dtype = parts[0].dtype if len({each.dtype for each in parts}) == 1 else common_dtype(parts)
    shape = (*parts[0].shape[:-1], sum(each.columns for each in parts))
    kept = [converted(each, dtype) for each in parts if each.columns] or [full(shape, 0, dtype)]
    kept = [relabelled(each, dtype, each.shape) for each in kept]
    if len(kept) == 1:
        return kept[0]
    return JOIN({str(i): each for i, each in enumerate(kept)}, {}, layout_of(dtype, shape))


def column_numbers(count: int) -> Value:
    dtype = "int32" if count < 1 << 30 else "int64"
    return COLUMN({}, {"start": 0, "step": 1, "count": count}, layout_of(dtype, (count,)))
