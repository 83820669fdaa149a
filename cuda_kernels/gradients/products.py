"""The gradients of a product's two operands: a GEMM each, on transposed views."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ..core.layout import Shape
from ..dispatch.composite import Buffer, Composite
from ..fusion.arrays import Traced
from ..fusion.indexing import Index
from ..fusion.primitives import apply
from ..fusion.special import rsqrt
from ..fusion.values import ARGUMENT, Value
from ..runtime import ops
from .schedule import Schedule, Write, bare


def _padded(shape: Shape, count: int) -> Shape:
    return (1,) * (count - len(shape)) + shape


def contract(composite: Composite, dz: Buffer, other: Buffer, fast: bool, out: Buffer) -> None:
    """`out = Σ dz[..., None] · other`, over the axes along which `out` is broadcast."""
    count = len(dz.shape) + 1
    other, out = (composite.reshape(e, _padded(e.shape, count)) for e in (other, out))
    kinds = [(out.shape[axis] > 1, other.shape[axis] > 1) for axis in range(count - 1)]
    batch, summed = (
        [i for i, e in enumerate(kinds) if e == (kept, True)] for kept in (True, False)
    )
    own, depth = [i for i, (_, shared) in enumerate(kinds) if not shared], [count - 1]

    def matrices(buffer: Buffer, rows: list[int], columns: list[int]) -> tuple[Buffer, Shape]:
        order = [*batch, *rows, *columns]
        order += [axis for axis in range(len(buffer.shape)) if axis not in order]
        sizes = [math.prod(buffer.shape[i] for i in axes) for axes in (rows, columns)]
        return buffer.transposed(order), (*(buffer.shape[i] for i in batch), *sizes)

    a = composite.reshape(*matrices(dz, own, summed))
    b = composite.reshape(*matrices(other, summed, depth))
    turned, shape = matrices(out, own, depth)
    y = direct = turned.reshaped(shape)
    y = y or composite.temporary(out.dtype, shape)
    if b.dtype != a.dtype and (batch or a.dtype == "float32"):
        b = composite.copy(b, composite.temporary(a.dtype, b.shape))
    if a.dtype == b.dtype and y.layout.strides[-2] == y.layout.itemsize != y.layout.strides[-1]:
        a, b, y = b.T, a.T, y.T
    if batch:
        composite.call(ops.matmul, a, b, out_dtype=y.dtype, fast=fast, out=y)
    else:
        composite.call(ops.linear, a, b.T, out_dtype=y.dtype, fast=fast, out=y)
    if not direct:
        made = y if y.shape == shape and y.layout.is_contiguous else y.T
        composite.copy(composite.reshape(made, turned.shape), turned)


def _whole(halves: Sequence[Value]) -> Value | None:
    """The weight of which two products have the first half of the columns and the second."""
    first, second = (each["weight"] for each in halves)
    if halves[0]["x"] is not halves[1]["x"] and _key(halves[0]["x"]) != _key(halves[1]["x"]):
        return None
    if halves[0].options != halves[1].options or "index" not in first.options:
        return None
    index, columns = first.options["index"], halves[0].columns
    axes = tuple((a + b * columns * (to == -2), b, to) for a, b, to in index.axes)
    if _key(second) != (first.options["name"], axes, index.shape) or axes == index.axes:
        return None
    shape = (*index.shape[:-2], 2 * columns, index.shape[-1])
    return first.having(shape, {}, index=replace(index, shape=shape))


def _key(factor: Value) -> Any:
    index = factor.options.get("index") or Index.whole(factor.shape)
    return factor.options["name"], index.axes, index.shape


class Products:
    """Collects the gradients of products. Those that must be stored are among the `writes`."""

    def __init__(self, schedule: Schedule, is_active: Callable[[Value], bool]) -> None:
        self.schedule, self.is_active = schedule, is_active
        self.writes: list[Write] = []
        self.names: set[str] = set()  # of the arguments that need those
        self._sums: dict[Value, Value] = {}

    def add(self, product: Value, g: Value) -> None:
        self._sums[product] = apply("add", self._sums[product], g) if product in self._sums else g

    def gradients(self) -> Iterator[tuple[Value, Value]]:
        """The halves of a gated activation are one GEMM again."""
        products = [*self._sums]
        for halves in (products, products[::-1]) if len(products) == 2 else ():
            if weight := _whole(halves):
                yield from self._of(halves, weight)
                return
        for each in products:
            yield from self._of([each], each["weight"])

    def _of(self, parts: Sequence[Value], weight: Value) -> Iterator[tuple[Value, Value]]:
        schedule, first, x = self.schedule, parts[0], parts[0]["x"]
        dtype, eps = x.dtype if x.layout.itemsize > 1 else "bfloat16", first.options["eps"]
        sums: list[Any] = [Traced(self._sums[each]) for each in parts]
        rows: Any = Traced(x)
        if eps is not None:
            inverse: Any = rsqrt((rows * rows).mean(-1, keepdims=True) + eps)
            inverse = Traced(schedule.stored(inverse._traced))
            sums = [each * inverse[..., 0] for each in sums]
        given = bare(sums[0]._traced)
        if len(parts) == 1 and given.stage is ARGUMENT and given.dtype == dtype:
            dz = schedule.composite.reshape(schedule.buffer(given), first.shape)
        else:
            width = first.columns
            shape = (*first.rows, len(parts) * width) if first.shape else ()
            dz = schedule.composite.temporary(dtype, shape)
            for i, each in enumerate(sums):
                self.writes.append(
                    (each._traced, dz[..., i * width : (i + 1) * width] if shape else dz)
                )

        for own, other in ((x, weight), (weight, x)):
            if self.is_active(own):
                write = partial(
                    contract, schedule.composite, dz, schedule.buffer(other), first.options["fast"]
                )
                g: Any = schedule.promise("float32", own.shape, write, alone=True)
                self.names.add(g.options["name"])
                if own is x and eps is not None:
                    g = Traced(g)
                    g = (
                        g - rows * (np.square(inverse) * (g * rows).mean(-1, keepdims=True))
                    )._traced
                yield own, g
