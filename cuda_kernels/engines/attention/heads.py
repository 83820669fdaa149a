"""A call of any op of attention, in the terms that the kernels share."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from ...core.contract import Call
from ...core.layout import Layout
from ..rows.arrays import RowArray, divisor, operand_type
from ..simple import has_aligned_rows, plain_type, spell

NO_WINDOW = 1 << 30
SLICE = 256  # columns of results that a warp can hold
# The operands of `Problem` in problem.cuh, by their names in the three contracts.
ROLES = (
    *(("q",), ("k", "k_cache"), ("v", "v_cache"), ("mask",)),
    *(("q_scale",), ("k_scale",), ("v_scale",)),
    *(("query_start",), ("key_start", "seq_lens"), ("block_table",), ("y",), ("lse",)),
)
# Which of an array's `strides` each named axis goes to. Any other is its `step`.
_STRIDES = {
    "queries": 0,
    "keys": 0,
    "page_size": 0,
    "heads": 1,
    "kv_heads": 1,
    "batch": 2,
    "pages": 2,
}


@dataclass(frozen=True)
class Mods:
    """What a plan must know of a call's score and mask functions."""

    scores: bool
    masks: bool
    mask_reads: tuple[str, ...]  # of "batch" and "head"
    tables: int  # terms that could be tabled by distance
    table_reads: tuple[str, ...]
    listed: bool = False
    tabled: bool = False


@dataclass(frozen=True)
class Heads:
    call: Call
    few: int = 0  # as in contract.h
    mods: Mods | None = None

    @property
    def listed(self) -> bool:
        return bool(self.mods and self.mods.listed)

    @property
    def is_masked(self) -> bool:
        return any(map(self.call.arrays.get, ("mask", "dmask")))

    @property
    def sizes(self) -> Mapping[str, int]:
        return self.call.sizes

    @property
    def paged(self) -> bool:
        return "block_table" in self.call.arrays

    @property
    def packed(self) -> bool:
        """Whether the sequences' queries lie end to end, at offsets that the device reads."""
        return self.call.arrays.get("query_start") is not None

    @property
    def gathers(self) -> bool:
        """Whether TMA cannot bring the cache's pages as wgmma needs them."""
        return self.paged and (self.layout("k").itemsize == 1 or self.sizes["page_size"] % 8 > 0)

    @property
    def batch(self) -> int:
        return self.sizes["offsets"] - 1 if self.packed else self.sizes["batch"]

    @property
    def group(self) -> int:
        return self.sizes["heads"] // self.sizes["kv_heads"]

    @property
    def keys(self) -> int:
        return self.sizes["width"] * self.sizes["page_size"] if self.paged else self.sizes["keys"]

    @property
    def ahead(self) -> int:
        """The `radius`, if it hides anything."""
        radius = self.call.options.get("radius") or 0
        return radius * (radius < max(self.keys, self.sizes["queries"]))

    @property
    def window(self) -> int:
        if self.ahead:
            return 2 * self.ahead + 1
        return min(self.call.options["window"] or NO_WINDOW, NO_WINDOW)

    @property
    def causal(self) -> bool:
        return bool(self.call.options["causal"] or self.call.options["window"] or self.ahead)

    @property
    def queries(self) -> int:
        """Of a sequence; their mean where they are packed."""
        spread = self.batch if self.packed or self.paged else 1
        return -(-self.sizes["queries"] // max(spread, 1))

    @property
    def seen(self) -> int:
        """The keys that a sequence's queries see, as far as the host can tell."""
        spread = max(self.batch, 1) if self.packed and not self.paged else 1
        return min(self.keys // spread, self.window + self.queries)

    @property
    def fast(self) -> bool:
        return bool(self.call.options["fast"]) and self.layout("q").itemsize == 4

    @property
    def rows(self) -> int:
        return math.prod(self.layout("y").shape[:-1])

    @property
    def dim(self) -> int:
        """The size of head that the kernel is made for."""
        return next(size for size in (32, 64, 128, 256, 512, 576) if self.sizes["dim"] <= size)

    @property
    def v_dim(self) -> int:
        """The values' own."""
        return self.sizes.get("v_dim", self.sizes["dim"])

    @property
    def is_wide(self) -> bool:
        """Whether a warp has no room for all columns of its results."""
        return self.dim > SLICE

    def layout(self, role: str) -> Layout:
        return self.call[role if role in self.call.arrays else f"{role}_cache"]

    def is_packed(self, role: str) -> bool:
        return has_aligned_rows(RowArray(role, self.layout(role)))

    def tiles(self, rows: int, group: int) -> int:
        """Count a head's tiles of `rows`: in each sequence, or in all if they are packed."""
        if self.packed:
            return self.sizes["queries"] * group // rows + self.batch + 2  # see find_tile
        return -(-(1 if self.paged else self.sizes["queries"]) * group // rows)

    def mask_kind(self, mixes_heads: bool) -> Literal[None, "keys", "tiles", "elements"]:
        """How the mask is read, by a kernel whose warps have rows of several heads or of one."""
        mask = self.call.arrays.get("mask")
        if mask is None:
            return None
        if not (mask.strides[2] or (mixes_heads and self.group > 1 and mask.strides[1])):
            return "keys"
        return "tiles" if RowArray("", mask).is_dense and mask.itemsize <= 4 else "elements"

    def operand(self, names: tuple[str, ...]) -> str:
        layout = next(filter(None, map(self.call.arrays.get, names)), None)
        if names == ("lse",):  # it may be absent at run time
            layout = layout or Layout.contiguous("float32", (1,))
        # Results are stored in whole chunks of 16 bytes.
        stored = names[0] in ("y", "dq", "dk", "dv") and self.v_dim % 8 == 0
        by_rows = names[0] in ("q", "k", "v", "dy") or stored
        return plain_type(RowArray("", layout, "row" if by_rows else "side") if layout else None)

    @property
    def sinks(self) -> list[str]:
        """Their `Operand`, if there are any."""
        return [self.operand(("sinks",))] * bool(self.call.arrays.get("sinks"))

    def problem(self, mixes_heads: bool, splits: int = 1, tf32: bool = False) -> str:
        """Spell the `Problem` of problem.cuh."""
        types, kind = (
            {names[0]: self.operand(names) for names in ROLES},
            self.mask_kind(mixes_heads),
        )
        if kind == "tiles":
            mask = self.layout("mask")
            even = self.keys % 2 == 0 and self.window == NO_WINDOW
            paired = even and has_aligned_rows(RowArray("", mask), 2 * mask.itemsize)
            types["mask"] = operand_type(mask.dtype, "kPacked" if paired else "kLoose")
        flags = kind == "keys", self.ahead > 0, splits > 1
        params = self.call.contract.struct.name
        more = [tf32, "ck::attention::NoMods", *self.sinks] if self.sinks else [True] * tf32
        if self.mods:
            params = "ck::attention::Params"
            mods = f"ck::attention::Mods<{spell(self.mods.listed, self.mods.tabled)}>"
            more = [tf32, mods, *self.sinks]
        arguments = spell(params, *types.values(), *flags, *more)
        return f"ck::attention::Problem<{arguments}>"

    def _array(self, name: str, axes: tuple[str, ...]) -> dict[str, Any]:
        layout, strides, step = self.call[name], [0, 0, 0], 0
        for axis, stride in zip(axes, layout.strides, strict=True):
            if axis == "queries" and self.paged and not self.packed:
                axis = "batch"
            if axis in _STRIDES and name != "seq_lens" and not (axis == "keys" and "mask" in name):
                strides[_STRIDES[axis]] = stride
            elif axis != "1":
                step = stride
        begin, end = layout.extent
        return {"strides": strides, "step": step, "begin": begin, "end": end}

    def params(self, splits: int = 1, **shares: int) -> dict[str, Any]:
        shares["splits"] = splits
        if splits > 1:
            shares |= {"rows": self.rows, "sequence_tokens": 0 if self.packed else self.queries}
        sizes = {name: self.sizes[name] for name in ("queries", "heads", "kv_heads", "dim")}
        derived = ("batch", "keys", "group", "causal", "window", "ahead", "few", "v_dim")
        pages = {
            "pages": self.sizes.get("pages", 0),
            "page_size": divisor(self.sizes.get("page_size", 1)),
            "by_group": divisor(self.group),
        }
        return {"sizes": {**sizes, **{n: getattr(self, n) for n in derived}, **pages, **shares}} | {
            each.name: self._array(each.name, each.shape)
            for each in self.call.contract.operands
            if self.call.arrays[each.name]
        }
