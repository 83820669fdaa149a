"""A call of `linear` as matrices: its leading axes merged, and how each array can be reached."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from ...core.contract import Call
from ...core.dtypes import FLOAT8
from ...core.layout import Layout
from ..rows.arrays import RowArray, operand_type
from ..simple import LeadingAxes, has_aligned_rows, spell

GATED = ("swiglu", "geglu")
BY_ROW = ("x", "x_scale", "gate", "residual", "y")
PACKED_REACH = 16 << 31  # bytes; the mma regime keeps offsets in units of 16
LARGEST_TILED = 1 << 30  # sizes and counts of tiles, which all regimes but one keep in 32 bits


@dataclass(frozen=True)
class Matrices:
    call: Call
    arrays: Mapping[str, RowArray]  # those that are present
    m: int
    n: int  # the result's columns
    k: int
    activation: str | None
    fast: bool

    @classmethod
    def of(cls, call: Call) -> "Matrices":
        present = {name: RowArray(name, layout) for name, layout in call.arrays.items() if layout}
        axes = LeadingAxes.of("linear", [present[name] for name in BY_ROW if name in present])
        arrays = present | {array.name: array for array in axes.arrays}
        if "bias" in arrays:
            bias = call["bias"]
            arrays["bias"] = RowArray("bias", bias.broadcast_to((1, *bias.shape)))
        fast = call.options["fast"] and call["x"].dtype in ("float32", *FLOAT8)
        return cls(
            call,
            arrays,
            axes.count,
            call.sizes["p"],
            call.sizes["k"],
            call.options["activation"],
            fast,
        )

    def __getitem__(self, name: str) -> Layout:
        return self.arrays[name].layout

    @property
    def gated(self) -> bool:
        return self.activation in GATED

    @property
    def weight_rows(self) -> int:
        return self.n << self.gated

    @property
    def upcasts(self) -> bool:
        return self["weight"].itemsize < self["x"].itemsize

    @property
    def promotes(self) -> bool:
        """Whether wgmma's fp8 accumulators must be promoted to float32 as it goes."""
        return self["x"].dtype in FLOAT8 and not self.fast

    @property
    def suits_tensor_cores(self) -> bool:
        return self["weight"].dtype != "float32" or self.fast

    def pitch(self, name: str) -> int | None:
        """The bytes between rows, if TMA can take the array as one matrix."""
        layout = self[name]
        length = layout.shape[-1] * layout.itemsize
        axes = replace(layout, shape=layout.shape[:-1], strides=layout.strides[:-1]).axes
        pitch = axes[-1][1] if axes else length + -length % 16
        even = all(outer == size * inner for (_, outer), (size, inner) in zip(axes, axes[1:]))  # noqa: B905, RUF007
        return (
            pitch
            if even and has_aligned_rows(self.arrays[name]) and length <= pitch < 1 << 40
            else None
        )

    def access(self, name: str) -> str:
        array = self.arrays[name]
        layout = array.layout
        if layout.is_number:
            return "kNumber"
        if name in ("x", "weight"):
            packed = has_aligned_rows(array) and max(map(abs, layout.extent)) < PACKED_REACH
        else:
            paired = name in ("gate", "residual", "y") and self.n % 2 == 0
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
        options = spell(activation, self.fast, self.call.options["normalize"])
        return f"ck::linear::Problem<{spell(*types, options)}>"

    def params(
        self, row_tiles: int, column_tiles: int, band: int = 1, **more: int
    ) -> dict[str, Any]:
        product = LeadingAxes([self.arrays["x"]]).params() | {
            "m": self.m,
            "n": self.n,
            "k": self.k,
            "row_tiles": row_tiles,
            "column_tiles": column_tiles,
            "band": min(band, row_tiles),
        }
        return {"product": product | more} | {
            name: each.params() for name, each in self.arrays.items()
        }
