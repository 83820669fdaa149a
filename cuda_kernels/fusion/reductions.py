"""Reductions along the row and across rows."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..core.layout import Shape
from .errors import refuse
from .indexing import column_numbers, expanded, squeezed
from .primitives import apply, cast, common_dtype, converted, full, where
from .values import Stage, Value, layout_of, relabelled

COMBINED_BY = {"sum": "add", "prod": "multiply", "max": "maximum", "min": "minimum"}


def _reduce(x: np.ndarray, how: str, op: str) -> Any:
    return getattr(np, how)(x, axis=-1, keepdims=True)


def _total(x: np.ndarray, how: str, op: str, by_column: bool, kept: int) -> Any:
    return getattr(np, how)(x, axis=tuple(range(kept, x.ndim - by_column)))


def spread(g: Any, result: Any, x: Any, how: str, again: Callable[[str, Any], Any]) -> Any:
    """The gradient of a reduction's `x`. `again` reduces another value over the same axes."""
    if how == "sum":
        return g
    if how != "prod":  # equal extremes share it
        found = x == result
        return np.where(found, g / again("sum", found.astype("float32")), 0)
    zero = x == 0
    others = np.where(zero, 1, x)
    elsewhere = again("sum", zero.astype("float32")) > zero
    return g * np.where(elsewhere, 0, again("prod", others) / others)


def _of_reduction(g: Any, result: Any, x: Any, how: str, op: str) -> dict[str, Any]:
    return {"x": spread(g, result, x, how, lambda how, v: getattr(v, how)(-1, keepdims=True))}


REDUCE = Stage("reduce", _reduce, derivative=_of_reduction)
# Over all but the first `kept` axes, and `by_column` the last.
TOTAL = Stage("total", _total, reach="across")
MOST_GROUPS = 65535  # of rows, with totals of their own


def neutral(how: str, dtype: str) -> Any:
    if dtype == "bool":
        return how == "min"
    if how in ("sum", "prod"):
        return int(how == "prod")
    if "float" in dtype:
        return -math.inf if how == "max" else math.inf
    return np.iinfo(dtype).min if how == "max" else np.iinfo(dtype).max


def _of_nothing(how: str, x: Value, shape: Sequence[int]) -> Value:
    if how in ("max", "min") and x.dtype != "bool":
        raise ValueError(f"{how} of an empty axis has no value")
    return full(tuple(shape), neutral(how, x.dtype), x.dtype)


def along_rows(how: str, x: Value, op: str) -> Value:
    """One of `COMBINED_BY` in the dtype of `x`, keeping the axis. Errors call it `op`."""
    shape = (*x.shape[:-1], 1)
    if x.columns == 0:
        return _of_nothing(how, x, shape)
    return REDUCE({"x": x}, {"how": how, "op": op}, layout_of(x.dtype, shape))


def across_rows(how: str, x: Value, op: str, kept: int, by_column: bool, shape: Shape) -> Value:
    if (groups := math.prod(x.shape[:kept])) > MOST_GROUPS:
        refuse(f"{op} over the rows of each of {groups} groups", f"the limit is {MOST_GROUPS}")
    options = {"how": how, "op": op, "by_column": by_column, "kept": kept}
    return TOTAL({"x": x}, options, layout_of(x.dtype, shape))


class Over:
    """The axes of one reduction."""

    def __init__(self, op: str, x: Value, axis: Any, keepdims: bool) -> None:
        self.op, self.keepdims, count = op, keepdims, len(x.shape)
        every = range(count)
        axes = every if axis is None else axis if isinstance(axis, tuple | list) else [axis]
        if any(not -count <= each < count for each in axes):
            raise np.exceptions.AxisError(max(axes, key=abs), count)
        chosen = sorted(int(each) % count for each in axes)
        self.size = math.prod(x.shape[each] for each in chosen)
        self.shape = tuple(
            1 if each in chosen else x.shape[each]
            for each in every
            if keepdims or each not in chosen
        )
        self.along = chosen == [count - 1] and not x.flat
        self.kept = chosen[0] if chosen and chosen[-1] < count - 1 else 0
        self.by_column = chosen == [*every[self.kept : -1]] and not x.flat
        self.nothing = not chosen
        if not (self.along or self.by_column or self.nothing or chosen == [*every]):
            advice = (
                "reduce over the last axis, those just before it, or all; or pass a transposed view"
            )
            refuse(f"{op} over axis {axis} of shape {x.shape}", advice)

    def __call__(self, how: str, x: Value) -> Value:
        """Along rows the axis stays until `finish`."""
        if self.along:
            return along_rows(how, x, self.op)
        if self.nothing:
            return x
        if self.size == 0:
            return _of_nothing(how, x, self.shape)
        rows = expanded(x) if x.flat else x
        return across_rows(how, rows, self.op, self.kept, self.by_column, self.shape)

    def finish(self, value: Value) -> Value:
        return squeezed(value) if self.along and not self.keepdims else value

    def require_rows(self) -> None:
        if not self.along:
            advice = "it may go along the last axis; across rows, return sums or means instead"
            refuse(f"{self.op} across rows", advice)


def _real(x: Value) -> Value:
    dtype = common_dtype([x], real=True)
    return relabelled(converted(x, dtype), dtype, x.shape)


def _summed(x: Value) -> Value:
    if "float" in x.dtype:
        return _real(x)
    return converted(x, "uint64" if x.dtype[0] == "u" else "int64")


def plain(how: str, x: Value, over: Over, dtype: str | None = None) -> Value:
    """`sum`, `prod`, `max` or `min`."""
    if how in ("max", "min"):
        return over(how, x)
    if dtype == "bool":
        refuse(f"{how} with dtype=bool", "use any or all")
    if x.dtype == "bool" and how == "sum" and dtype is None and over.size < 1 << 31:
        return cast(over(how, converted(x, "int32")), "int64")
    return over(how, _summed(x) if dtype is None else cast(x, dtype))


def mean(x: Value, over: Over, dtype: str | None = None) -> Value:
    return apply("divide", over("sum", _real(x if dtype is None else cast(x, dtype))), over.size)


def var(x: Value, over: Over, dtype: str | None = None, ddof: Any = 0) -> Value:
    over.require_rows()
    x = x if dtype is None else cast(x, dtype)
    apart = apply("subtract", x, mean(x, over))
    count = (
        max(over.size - ddof, 0) if isinstance(ddof, int) else apply("subtract", over.size, ddof)
    )
    return apply("divide", over("sum", apply("multiply", apart, apart)), count)


def position(how: str, x: Value, over: Over) -> Value:
    """`argmax` or `argmin`: the first column that has the extreme, or a NaN."""
    over.require_rows()
    found = apply("equal", x, over(how, x))
    if "float" in x.dtype:
        found = apply("bitwise_or", found, apply("isnan", x))
    return cast(over("min", where(found, column_numbers(x.columns), x.columns)), "int64")


def norm(x: Value, over: Over, order: Any) -> Value:
    x = _real(x)
    if order in (None, 2, "fro"):
        return apply("sqrt", over("sum", apply("multiply", x, x)))
    if not isinstance(order, int | float):
        refuse(f"norm with ord={order!r}", "give a constant number")
    if order == 0:
        return over("sum", cast(apply("not_equal", x, 0), x.dtype))
    size = apply("absolute", x)
    if math.isinf(order):
        return over("max" if order > 0 else "min", size)
    return apply("power", over("sum", apply("power", size, order)), 1 / order)
