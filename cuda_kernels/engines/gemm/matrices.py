"""A call of `linear` as matrices: its leading axes merged, and how each array can be reached."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from typing import Any

from ...core.contract import Call
from ...core.dtypes import FLOAT8
from ...core.layout import Layout, Shape
from ..rows.arrays import MAX_AXES, RowArray, merge_axes, operand_type
from ..simple import LeadingAxes, has_aligned_rows, leading, spell

GATED = ("swiglu", "geglu")
BY_ROW = ("x", "x_scale", "gate", "residual", "y")
PACKED_REACH = 16 << 31  # bytes; the mma regime keeps offsets in units of 16
LARGEST_TILED = 1 << 30  # sizes and counts of tiles, which all regimes but one keep in 32 bits


@dataclass(frozen=True)
class Function:
    """A fused function in place of the usual epilogue; see functions.cuh. Arrays go by field."""

    row_words: int = 1
    column_words: int = 2
    results: tuple[str, ...] = ()  # beside `y`
    boxed: tuple[str, ...] = ()  # those of them that have tensor maps
    loaded: tuple[str, ...] = ()  # element by element, beside `gate` and `residual`

    @property
    def is_heavy(self) -> bool:
        """Whether it needs registers that the largest tiles lack."""
        return bool(self.results or self.loaded) or self.row_words + self.column_words > 4


@dataclass(frozen=True)
class Matrices:
    call: Call
    arrays: Mapping[str, RowArray]  # those that are present
    m: int
    n: int  # the result's columns
    k: int
    activation: str | None
    fast: bool
    batches: Shape = ()  # under `matmul`, the axes that each array has before its rows
    may_repack: bool = True
    copies: Mapping[str, int] = field(default_factory=dict)  # the terms of each that is repacked
    function: Function | None = None

    @classmethod
    def of(cls, call: Call) -> "Matrices":
        present = {name: RowArray(name, layout) for name, layout in call.arrays.items() if layout}
        axes = LeadingAxes.of(
            call.contract.name, [present[name] for name in BY_ROW if name in present]
        )
        arrays = present | {array.name: array for array in axes.arrays}
        if "bias" in arrays:
            bias = call["bias"]
            arrays["bias"] = RowArray("bias", bias.broadcast_to((1, *bias.shape)))
        return cls.bare(call, arrays, axes.count)

    @classmethod
    def batched(cls, call: Call, arrays: Sequence[RowArray]) -> "Matrices":
        """From arrays with the same batch axes, which are merged, and then a matrix."""
        outer = [
            replace(
                a,
                layout=replace(a.layout, shape=a.layout.shape[:-1], strides=a.layout.strides[:-1]),
            )
            for a in arrays
        ]
        merged = {}
        for array, each in zip(arrays, merge_axes(outer, False), strict=True):
            own, batches = array.layout, each.layout.shape[:-1]
            step = own.strides[-1] if own.shape[-1] > 1 else own.itemsize
            strides = (*each.layout.strides[:-1], own.strides[-2], step)
            layout = replace(own, shape=(*batches, *own.shape[-2:]), strides=strides)
            merged[array.name] = replace(array, layout=layout)
        if len(batches) >= MAX_AXES:
            raise ValueError(
                f"{call.contract.name}: these strides leave {len(batches)} batch axes that cannot "
                f"be merged, and {MAX_AXES - 1} is the limit; copy an array, or drop an axis"
            )
        return cls.bare(call, merged, merged["y"].layout.shape[-2], batches)

    @classmethod
    def bare(
        cls, call: Call, arrays: Mapping[str, RowArray], m: int, batches: Shape = ()
    ) -> "Matrices":
        """From arrays whose axes are already merged."""
        fast = call.options["fast"] and call["x"].dtype in ("float32", *FLOAT8)
        n, k = call.sizes["p"], call.sizes["k"]
        return cls(call, arrays, m, n, k, call.options["activation"], fast, batches)

    def __getitem__(self, name: str) -> Layout:
        return self.arrays[name].layout

    @cached_property
    def gated(self) -> bool:
        return self.activation in (*GATED, "halves")

    @cached_property
    def weight_rows(self) -> int:
        return self.n << self.gated

    @cached_property
    def upcasts(self) -> bool:
        return self["weight"].itemsize < self["x"].itemsize

    @cached_property
    def count(self) -> int:
        return math.prod(self.batches)

    @property
    def terms(self) -> tuple[int, int]:
        return self.copies.get("x", 1), self.copies.get("weight", 1)

    @property
    def promotes(self) -> bool:
        """Whether wgmma's accumulators must be added into others as it goes."""
        return (self["x"].dtype in FLOAT8 and not self.fast) or self.terms != (1, 1)

    @property
    def suits_tensor_cores(self) -> bool:
        return self["weight"].dtype != "float32" or self.fast

    @cached_property
    def steps(self) -> int:
        """Of a main loop that takes 128 bytes of each row of x at a time; see terms.cuh."""
        products = 6 if self.terms[0] > 1 else self.terms[1]
        return -(-self.k * self["x"].itemsize // 128) * products

    @property
    def normalizes(self) -> bool:
        return bool(self.call.options["normalize"])

    def _row_axes(self, name: str) -> list[tuple[int, int]]:
        axes = [*zip(self[name].shape, self[name].strides, strict=True)]
        return [axis for axis in axes[len(self.batches) : -1] if axis[0] != 1]

    def _in_boxes(self, name: str, length: int, pitch: int) -> int | None:
        """Return `pitch`, if TMA can take the array as lines of `length` bytes that far apart."""
        layout, axes = self[name], self._row_axes(name)
        even = all(outer == size * inner for (_, outer), (size, inner) in pairwise(axes))
        strides = (pitch, layout.misalignment, *layout.strides[: len(self.batches)])
        aligned = all(each % 16 == 0 and 0 <= each < 1 << 40 for each in strides)
        return pitch if even and aligned and length <= pitch and len(self.batches) <= 2 else None

    @cached_property
    def _pitches(self) -> dict[str, int | None]:
        found: dict[str, int | None] = dict.fromkeys(self.arrays)
        for name in (name for name, array in self.arrays.items() if array.is_dense):
            length, axes = self[name].shape[-1] * self[name].itemsize, self._row_axes(name)
            found[name] = self._in_boxes(
                name, length, axes[-1][1] if axes else length + -length % 16
            )
        return found

    def pitch(self, name: str) -> int | None:
        """The bytes between rows, if TMA can take the array as K-major matrices."""
        return self._pitches[name]

    def column_pitch(self, name: str) -> int | None:
        """The bytes between columns, if TMA can take the array as M- or N-major matrices."""
        layout, axes = self[name], self._row_axes(name)
        if not axes or axes[-1][1] != layout.itemsize:
            return None
        length = math.prod(size for size, _ in axes) * layout.itemsize
        return self._in_boxes(name, length, layout.strides[-1])

    def copied(self, name: str) -> int:
        """The `Copies` of mma_loads.cuh that bring an operand in as it lies, or else 0."""
        layout, axes, array = self[name], self._row_axes(name), self.arrays[name]
        if layout.itemsize != 2 or len(axes) > 1 or not array.is_aligned:
            return 0
        stride = axes[0][1] if axes else 0
        along = stride == 2 and not array.is_dense and not (name == "x" and self.normalizes)
        if not (along or array.is_dense) or self.access(name) == "kPacked":
            return 0
        starts = [layout.misalignment, *layout.strides[: len(self.batches)]]
        starts += (
            [array.step, 2 * self.n * (self.gated and name == "weight")] if along else [stride]
        )
        in_words = not along or any(each % 16 for each in starts)
        return 0 if any(each % 4 for each in starts) else in_words + 2 * along

    @property
    def is_ragged(self) -> bool:
        """Whether some row of x or of the weight starts or ends within a vector."""
        packed = self.access("x") == self.access("weight") == "kPacked"
        return not packed or self.k * self["weight"].itemsize % 16 > 0

    @property
    def results(self) -> tuple[str, ...]:
        return ("y", *(self.function.results if self.function else ()))

    def takes_boxes(self, name: str) -> bool:
        """Whether TMA can write a result; see store_box."""
        return self[name].itemsize == 2 and self.pitch(name) is not None and not self.n % 8

    @property
    def stores_boxes(self) -> bool:
        return self.takes_boxes("y")

    @property
    def stores_lines(self) -> bool:
        """Or else whether its rows are at least contiguous and evenly spaced."""
        dense = self["y"].itemsize == 2 and self.arrays["y"].is_dense
        return dense and not self.stores_boxes and len(self._row_axes("y")) <= 1

    def access(self, name: str) -> str:
        array = self.arrays[name]
        layout = array.layout
        if layout.is_number:
            return "kNumber"
        if name in ("x", "weight"):
            packed = has_aligned_rows(array) and max(map(abs, layout.extent)) < PACKED_REACH
        else:
            paired = name in ("gate", "residual", *self.results) and self.n % 2 == 0
            packed = paired and has_aligned_rows(array, 2 * layout.itemsize)
        if packed:
            return "kPacked"
        dense = array.is_dense and name in ("x", "weight")
        return "kLoose" if dense else "kStrided" if array.is_aligned else "kBytewise"

    @property
    def problem(self) -> str:
        """Spell the `Problem` of problem.cuh."""
        types = [
            operand_type(self[each.name].dtype, self.access(each.name))
            if each.name in self.arrays
            else operand_type("float32", "kAbsent")
            for each in self.call.contract.operands
        ]
        activation = f"ck::linear::Activation::{self.activation or 'none'}"
        options = spell(activation, self.fast, self.normalizes, bool(self.batches), *self.terms)
        fused = ["ck::linear::Fused", "ck::linear::Params"] * bool(self.function)
        return f"ck::linear::Problem<{spell(*types, options, *fused)}>"

    def params(self, **product: int) -> dict[str, Any]:
        rows, sizes = (
            self["x"].shape[len(self.batches) : -1],
            {"m": self.m, "n": self.n, "k": self.k},
        )
        axes = {"leading": leading(rows), "batches": leading(self.batches)}
        arrays = {name: each.params() for name, each in self.arrays.items()}
        return {"product": axes | sizes | product} | arrays
