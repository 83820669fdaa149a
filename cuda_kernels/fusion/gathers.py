"""Indexing with traced integers. A kernel cannot raise, so an index out of range gives NaN or 0."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from . import reductions
from .errors import refuse
from .indexing import FOLLOWS, Index, column_numbers, expanded, indexed
from .primitives import apply, common_shape, converted, where
from .values import ARGUMENT, Stage, Value, layout_of, relabelled


def _take(table: np.ndarray, **indices: np.ndarray) -> np.ndarray:
    return table[tuple(indices.values())]  # type: ignore[no-any-return]


def _take_rows(along: np.ndarray, **indices: np.ndarray) -> np.ndarray:
    return _take(along, **{name: np.atleast_1d(each)[..., 0] for name, each in indices.items()})


def _pick(table: np.ndarray, along: np.ndarray) -> np.ndarray:
    count = max(table.ndim, along.ndim)
    table, along = (each[(None,) * (count - each.ndim)] for each in (table, along))
    return np.take_along_axis(table, along, -1)


def _repeat(x: np.ndarray, count: int) -> np.ndarray:
    return np.repeat(x, count, axis=-1)


# Their indices are in range. A lookup has one for each axis but the last, and a pick for that.
GATHER = Stage("gather", _take, reach="element", gathered=("table",), tables=("table",))
LOOKUP = Stage("lookup", _take_rows, gathered=(FOLLOWS,), tables=(FOLLOWS,))
PICK = Stage("gather", _pick, gathered=("table",))
REPEAT = Stage("repeat", _repeat)


def _checked(index: Value, size: int, wraps: bool) -> tuple[Value, Value]:
    """Return an index that is safe to read at, and whether it was in range."""
    if "int" not in index.dtype:
        advice = "use numpy.where" if index.dtype == "bool" else "an index must be an integer"
        refuse(f"an index of dtype {index.dtype}", advice)
    if size == 0:
        raise IndexError("an axis of size 0 cannot be indexed")
    short = (index.layout.itemsize < 4 or index.dtype == "int32") and size < 1 << 30
    wraps, dtype = wraps and index.dtype[0] != "u", "int32" if short else "int64"
    index = relabelled(converted(index, dtype), dtype, index.shape)
    if wraps:
        index = where(apply("less", index, 0), apply("add", index, size), index)
    valid = apply("less", converted(index, f"u{dtype}"), size)
    return where(valid, index, 0), valid


def _or_missing(valid: Sequence[Value], value: Value) -> Value:
    missing = np.nan if "float" in value.dtype else False
    inside = valid[0]
    for each in valid[1:]:
        inside = apply("bitwise_and", inside, each)
    return relabelled(where(inside, value, missing), value.dtype, value.shape)


def require_argument(value: Value, user: str) -> Value:
    if value.stage is not ARGUMENT or value.layout.is_number:
        refuse(f"{user} with a computed table or index", "pass that as an array argument")
    return value


def gather(table: Value, indices: Sequence[Value], wraps: bool = True) -> Value:
    """`table[i, j, ...]`, which may leave the last axis."""
    require_argument(table, "indexing")
    shape = common_shape("indexing", indices)
    safe, valid = zip(*map(_checked, indices, table.shape, [wraps] * len(indices)), strict=False)
    left = table.shape[len(indices) :]
    if len(left) > 1:
        refuse(f"a gather that leaves {len(left)} axes", "index all axes, or all but the last")
    layout = layout_of(table.dtype, (*shape, *left))
    if not left:
        inputs = {str(i): each for i, each in enumerate(safe)}
        return _or_missing(valid, GATHER({"table": table, **inputs}, {}, layout))
    inputs = {str(i): expanded(each) for i, each in enumerate(safe)}
    return _or_missing([*map(expanded, valid)], LOOKUP({FOLLOWS: table, **inputs}, {}, layout))


def take_along(x: Value, index: Value, wraps: bool = True) -> Value:
    """`numpy.take_along_axis` on the last axis, but `index` may lack leading axes."""
    if x.flat or index.flat:
        refuse("a gather along an axis that counts rows")
    safe, valid = _checked(index, x.columns, wraps)
    rows = common_shape("take_along_axis", [indexed(x, Index.of(x.shape, (..., slice(1)))), index])
    if x.stage is ARGUMENT:
        return _or_missing([valid], PICK({"table": x, FOLLOWS: safe}, {}, layout_of(x.dtype, rows)))
    if index.columns != 1:
        require_argument(x, "a gather of several columns")
    chosen = where(apply("equal", column_numbers(x.columns), safe), x, False)
    found = reductions.along_rows("max" if x.dtype == "bool" else "sum", chosen, "gather")
    return _or_missing([valid], relabelled(found, x.dtype, found.shape))


def repeat(x: Value, count: Any) -> Value:
    """Each column, `count` times."""
    if x.columns == 1 or count == 1:
        return x if count == 1 else relabelled(x, x.dtype, (*x.shape[:-1], count))
    return REPEAT(
        {"x": x}, {"count": count}, layout_of(x.dtype, (*x.shape[:-1], x.columns * count))
    )
