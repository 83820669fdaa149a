"""A call of `linear` as matrices: its leading axes merged, and how each array can be reached."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from typing import Any, Literal

from ...core.contract import Call
from ...core.dtypes import FLOAT8
from ...core.layout import Layout, Shape
from ...core.symbols import least, most
from ..rows.arrays import MAX_AXES, RowArray, divisor, merge_axes, operand_type
from ..simple import LeadingAxes, has_aligned_rows, leading, plain_type, spell
from . import scales

GATED = ("swiglu", "geglu", "geglu_tanh")
# Those of `Problem` in problem.cuh.
OPERANDS = ("x", "weight", "bias", "x_scale", "weight_scale", "gate", "residual", "y")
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
class Groups:
    """The offsets that cut a grouped GEMM into its batches; see groups.cuh."""

    cut: Literal["rows", "depth"]
    offsets: RowArray
    total: int  # of what they cut


def arrays_of(call: Call) -> dict[str, RowArray]:
    """A call's operands, with a row or a scale for each row of the weight where they have one."""
    found = {name: layout for name, layout in call.arrays.items() if layout}
    for name in found.keys() & {"bias", "weight_order", "offsets"}:
        *outer, columns = found[name].shape
        *strides, step = found[name].strides
        found[name] = replace(found[name], shape=(*outer, 1, columns), strides=(*strides, 0, step))
    for name in found.keys() & {"weight_scale", "weight_zero"}:
        if found["weight"].dtype == scales.NIBBLES:
            found[name] = scales.transposed(found[name])  # each group's are stored together
    return {name: RowArray(name, layout) for name, layout in found.items()}


@dataclass(frozen=True)
class Matrices:
    call: Call
    arrays: Mapping[str, RowArray]  # those that are present
    m: int  # where groups cut the rows, a guess at each one's
    n: int  # the result's columns
    k: int
    activation: str | None
    fast: bool
    batches: Shape = ()  # under `matmul`, the axes that each array has before its rows
    may_repack: bool = True
    copies: Mapping[str, int] = field(default_factory=dict)  # the terms of each that is repacked
    function: Function | None = None
    groups: Groups | None = None
    overlaps: bool = False  # it is launched with PDL

    @classmethod
    def of(cls, call: Call) -> "Matrices":
        present = arrays_of(call)
        axes = LeadingAxes.of(
            call.contract.name, [present[name] for name in BY_ROW if name in present]
        )
        arrays = present | {array.name: array for array in axes.arrays}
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
    def grouped(cls, call: Call, cut: Literal["rows", "depth"]) -> "Matrices":
        """The groups are a batch, through which the arrays that they cut do not step."""
        arrays = arrays_of(call)
        offsets = arrays.pop("offsets")
        count = offsets.layout.shape[-1] - 1
        whole = cls.batched(
            call,
            [
                replace(each, layout=each.layout.broadcast_to((count, *each.layout.shape[-2:])))
                for each in arrays.values()
            ],
        )
        if cut == "depth":
            return replace(whole, groups=Groups(cut, offsets, whole.k), may_repack=False)
        mean = -(-whole.m // least(count, whole.m))
        uneven = least(mean + mean // 8, whole.m)
        return replace(whole, m=uneven, groups=Groups(cut, offsets, whole.m))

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

    @property
    def chains(self) -> bool:
        """Whether it is planned as a link in a chain of short kernels, such as a decoding step."""
        return self.overlaps and not self.batches

    @property
    def has_nibbles(self) -> bool:
        return self["weight"].dtype == scales.NIBBLES

    @cached_property
    def along_k(self) -> tuple[bool, bool]:
        """Whether the scales of x, and those of the weight, change along k."""
        x, weight = (self.arrays.get(name) for name in ("x_scale", "weight_scale"))
        own = weight and scales.is_along_k(
            self["weight"].dtype, self.weight_rows, weight.layout.shape
        )
        return bool(x and x.layout.shape[-1] > 1), bool(own)

    @property
    def dequantizes(self) -> bool:
        return self.upcasts and self.along_k[1]

    @property
    def scales_blocks(self) -> bool:
        return not self.upcasts and any(self.along_k)

    @property
    def group(self) -> int:
        """The columns that share a scale of the weight."""
        count = self["weight_scale"].shape[-1] if "weight_scale" in self.arrays else 1
        if self.has_nibbles:
            return self.k // count
        return scales.BLOCK if count > 1 or self.scales_blocks else most(self.k, 2)

    @property
    def has_block_rows(self) -> bool:
        """Whether 128 rows of the weight share each scale."""
        return self.along_k[1] and self["weight_scale"].shape[-2] != self.weight_rows

    @property
    def cut(self) -> str | None:
        return self.groups.cut if self.groups else None

    @property
    def rows(self) -> int:
        """Of x, in all groups."""
        return self.groups.total if self.groups and self.cut == "rows" else self.m

    @cached_property
    def count(self) -> int:
        """Of matrices. A group without rows makes none."""
        count = math.prod(self.batches)
        return least(count, self.rows) if self.cut == "rows" else count

    def row_tiles(self, height: int) -> int:
        """Of a matrix, or the most that all groups can have."""
        return (self.rows + (self.count if self.cut == "rows" else 1) * (height - 1)) // height

    @property
    def terms(self) -> tuple[int, int]:
        return self.copies.get("x", 1), self.copies.get("weight", 1)

    @property
    def promotes(self) -> bool:
        """Whether wgmma's accumulators must be added into others as it goes."""
        return (
            self.scales_blocks
            or (self["x"].dtype in FLOAT8 and not self.fast)
            or self.terms != (1, 1)
        )

    @property
    def suits_tensor_cores(self) -> bool:
        return self["weight"].dtype != "float32" or self.fast

    @cached_property
    def steps(self) -> int:
        """Of a main loop that takes 128 bytes of each row of x at a time; see terms.cuh."""
        products = 6 if self.terms[0] > 1 else self.terms[1]
        k = most(self.k // self.count, 1) if self.cut == "depth" else self.k
        return -(-k * self["x"].itemsize // 128) * products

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
        if self.cut == ("rows" if along and name == "x" else "depth" if not along else ""):
            return 0  # a group may start anywhere along its lines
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
            packed &= self.cut != "depth"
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
            operand_type(self[name].dtype, self.access(name))
            if name in self.arrays
            else operand_type("float32", "kAbsent")
            for name in OPERANDS
        ]
        activation = f"ck::linear::Activation::{self.activation or 'none'}"
        options = spell(activation, self.fast, self.normalizes, bool(self.batches), *self.terms)
        fused = ["ck::linear::Fused", "ck::linear::Params"] * bool(self.function)
        if self.groups or any(self.along_k):
            kind = spell(*self.along_k, "weight_zero" in self.arrays)
            if self.groups:
                kind += f", ck::linear::Grouping::{self.cut}, {plain_type(self.groups.offsets)}"
            fused = ["void", "ck::Linear", f"ck::linear::Kind<{kind}>"]
        return f"ck::linear::Problem<{spell(*types, options, *fused)}>"

    def params(self, **product: int) -> dict[str, Any]:
        rows, sizes = (
            self["x"].shape[len(self.batches) : -1],
            {"m": self.rows, "n": self.n, "k": self.k},
        )
        axes = {"leading": leading(rows), "batches": leading(self.batches)}
        arrays = {name: each.params() for name, each in self.arrays.items()}
        if self.groups:
            arrays["offsets"] = self.groups.offsets.params()
        if any(self.along_k):
            axes |= {"group": divisor(self.group)}
            sizes["block_bits"] = 7 * self.has_block_rows
        return {"product": axes | sizes | product} | arrays
