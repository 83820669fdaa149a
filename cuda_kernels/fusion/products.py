"""A product in a traced function, and the GEMM that it is."""

import string
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from ..core.contract import FLOAT32_LARGEST, Call
from ..core.layout import Layout
from ..core.plan import Plan, Target
from ..core.units import Unit
from ..dispatch.registry import named
from ..engines.gemm.matrices import Matrices
from ..engines.gemm.planner import plan_matrices
from ..engines.rows.arrays import RowArray
from ..engines.simple import LeadingAxes
from .arrays import Traced, note_novelty
from .epilogues import Epilogue
from .errors import refuse
from .kernels import fill, kernel_name
from .primitives import apply, common_shape
from .values import ARGUMENT, SAME, Stage, Value, ancestors, layout_of

MOST_RESULTS = 4


def _product(x: np.ndarray, weight: np.ndarray, eps: float | None, **_: Any) -> Any:
    """Sum over the last axis, as a GEMM where the axes allow it."""
    x, weight = (each.astype(np.float64) for each in (x, weight))
    sizes = np.broadcast_shapes(x.shape, weight.shape)
    letters = string.ascii_letters[: len(sizes)]
    axes = [
        [a for a, n in zip(letters[-e.ndim :], e.shape, strict=True) if n != 1] for e in (x, weight)
    ]
    kept = [a for a, n in zip(letters, sizes[:-1], strict=False) if n != 1]
    formula = "{},{}->{}".format(*map("".join, (*axes, kept)))
    z = np.einsum(formula, x.squeeze(), weight.squeeze(), optimize=True).reshape(sizes[:-1])
    if eps is None:
        return z
    squares = np.square(x).sum(-1)
    squares = np.where(squares > FLOAT32_LARGEST, np.nan, squares)
    return z / np.sqrt(squares / max(x.shape[-1], 1) + eps)


def _unscaled(value: Value, later: list[tuple[str, Any]]) -> Value:
    """Take numbers off an operand, since Python reads `2 * x @ y` as `(2 * x) @ y`."""
    while value.op in ("multiply", "divide", "negative") or value.stage is SAME:
        array, *number = value.operands
        if value.op == "multiply" and not array.shape:
            array, number = number[0], [array]
        if (array.dtype, array.shape) != (value.dtype, value.shape) or any(e.shape for e in number):
            break
        later += [(value.op, number)] * (value.stage is not SAME)
        value = array
    return value


def product(
    op: str, x: Traced, weight: Traced, of_x: Any, of_weight: Any, fast: bool, eps: Any
) -> Traced:
    """The two keys give the operands the result's axes, before the one that is summed over."""
    note_novelty()
    later: list[tuple[str, Any]] = []
    if isinstance(eps, Traced):
        refuse(f"{op} with eps={eps!r}", "make it a constant of the function")
    factors = {"x": x[of_x]._traced, "weight": weight[of_weight]._traced}
    for name, each in factors.items():
        scalable = "float" in each.dtype and (eps is None or name != "x")
        factors[name] = _unscaled(each, later) if scalable else each
        if factors[name].stage is not ARGUMENT:
            advice = "a product is of arguments or their views, so compute that in an earlier call"
            refuse(f"{op} of the result of {each.op}", advice)
    shape = common_shape(op, [*factors.values()])[:-1]
    dtype = "int32" if factors["x"].dtype == "int8" else "float32"
    z = PRODUCT(dict(factors), {"op": op, "fast": fast, "eps": eps}, layout_of(dtype, shape))
    for name, numbers in later:
        z = apply(name, z, *numbers)
    return Traced(z)


class ProductKernel:
    """A GEMM whose epilogue is the rest of the function."""

    def __init__(
        self, results: Mapping[str, Value], operands: Mapping[str, str], given: Mapping[str, Layout]
    ) -> None:
        self.operands, self.given = operands, given
        products = [each for each in ancestors(results.values()) if each.stage is PRODUCT]
        self.product = first = products[0]
        if len(results) > MOST_RESULTS:
            refuse(
                f"a product with {len(results)} results", f"the limit is {MOST_RESULTS}", first.line
            )
        self.shape = first.shape or (1,)
        for each in results.values():
            if each.shape != first.shape and not each.total:
                what = f"a result of shape {each.shape} beside a product of shape {first.shape}"
                refuse(what, "only elementwise work may follow a product; use two calls", each.line)
        x, weight, halves = self._halves(products)
        self.epilogue = Epilogue(
            self.shape, self._batches(weight), halves, results, operands, given
        )
        self.matrices = self._matrices(x, weight, len({*halves.values()}) > 1)
        self.struct = self.epilogue.finish(self.matrices, named("linear").contract.struct)

    def _factor(self, value: Value) -> tuple[str, RowArray]:
        """An operand, with all the axes of the result."""
        name, index = self.operands[value.options["name"]], value.options.get("index")
        layout, offset = index.locate(self.given[name]) if index else (self.given[name], 0)
        padding = (1,) * (len(self.shape) + 1 - len(layout.shape))
        return name, RowArray("", layout.broadcast_to(padding + layout.shape), offset=offset)

    def _factors(self, value: Value) -> list[tuple[str, RowArray]]:
        """First the one that all columns share."""
        factors = [self._factor(each) for each in value.operands]
        if factors[0][1].layout.shape[-2] == 1:
            return factors
        x, weight = value.operands
        if weight.shape[-2:-1] not in ((), (1,)) or x.dtype != weight.dtype or value.options["eps"]:
            refuse(f"this view of a {value.op}", "index the function's result instead", value.line)
        return factors[::-1]

    def _halves(self, products: list[Value]) -> tuple[RowArray, RowArray, dict[Value, int]]:
        """Two products are one gated GEMM, if they are the halves of its columns."""
        found = {each: self._factors(each) for each in products}
        (x_name, x), (weight_name, weight) = min(found.values(), key=lambda e: e[1][1].offset)
        self.sources = {"x": x_name, "weight": weight_name}
        apart = self.shape[-1] * weight.layout.strides[-2]
        halves = {}
        for value, (own_x, (name, own)) in found.items():
            same = (
                own_x == (x_name, x)
                and name == weight_name
                and value.options == self.product.options
            )
            same &= (own.layout.shape, own.layout.strides) == (
                weight.layout.shape,
                weight.layout.strides,
            )
            if not same or own.offset - weight.offset not in (0, apart):
                advice = "a function has one, whose columns may be split in halves; use two calls"
                refuse("a second product, or this slice of the first,", advice, value.line)
            halves[value] = int(own.offset != weight.offset)
        return x, weight, halves

    def _batches(self, weight: RowArray) -> int:
        """How many of the result's axes number matrices. With any, at most one counts rows."""
        varies = [size != 1 for size in weight.layout.shape[:-2]]
        return len(varies) - (not varies[-1]) if any(varies) else 0

    def _matrices(self, x: RowArray, weight: RowArray, gated: bool) -> Matrices:
        (*leading, n), k, count = self.shape, x.layout.shape[-1], self.epilogue.batches

        def without(array: RowArray, name: str, axes: slice, shape: tuple[int, ...]) -> RowArray:
            sizes, strides = [*array.layout.shape], [*array.layout.strides]
            del sizes[axes], strides[axes]
            layout = replace(array.layout, shape=(*sizes,), strides=(*strides,))
            return replace(array, name=name, layout=layout.broadcast_to(shape))

        by_row = [without(x, "x", slice(-2, -1), (*leading, k)), *self.epilogue.arrays]
        weight = without(weight, "weight", slice(count, -2), (*leading[:count], n, k))
        stacked = (*leading[:count], n << gated, k)
        weight = replace(weight, layout=replace(weight.layout, shape=stacked))
        eps, linear = self.product.options["eps"], named("linear").contract
        options = {"fast": self.product.options["fast"], "normalize": eps is not None}
        options["activation"] = "halves" if gated else None
        contract = replace(linear, name=self.product.op)
        call = Call(contract, {}, {"x": x.layout}, (), {"k": k, "p": n}, options, {})
        if not count:
            axes = LeadingAxes.of(contract.name, by_row)
            matrices = Matrices.bare(call, {e.name: e for e in (*axes.arrays, weight)}, axes.count)
        else:
            by_row = [_with_one_row(each) if count == len(leading) else each for each in by_row]
            matrices = Matrices.batched(call, [*by_row, weight])
        return replace(matrices, function=self.epilogue.function(matrices))

    def may_overwrite(self, result: str, operand: str) -> bool:
        return operand not in (*self.sources.values(), *self.epilogue.tables)

    def plan(self, call: Call, target: Target) -> Plan:
        plan, epilogue = plan_matrices(self.matrices, target), self.epilogue
        *copies, gemm = plan.launches
        assert gemm.unit
        text = fill(
            "epilogue.cu", self.struct, [gemm.unit.name, *epilogue.headers], **epilogue.text
        )
        params = {
            **gemm.params,
            **epilogue.fields.values,
            "eps": self.product.options["eps"] or 0.0,
        }
        unit = Unit(f"{kernel_name(call.contract.name)}.cu", text, gemm.unit.kernels)
        gemm = replace(gemm, unit=unit, params=params)
        launches = [
            each.borrowed(self.matrices.call.contract.struct, self.sources) for each in copies
        ]
        launches += [gemm.borrowed(self.struct, self.sources | epilogue.fields.sources)]
        return replace(plan, op=call.contract.name, launches=tuple(launches))


def _with_one_row(array: RowArray) -> RowArray:
    old = array.layout
    shape, strides = (*old.shape[:-1], 1, old.shape[-1]), (*old.strides[:-1], 0, old.strides[-1])
    return replace(array, layout=replace(old, shape=shape, strides=strides))


PRODUCT = Stage("product", _product, reach="product", kernel=ProductKernel)
