"""The rows of a fused kernel: their leading axes, their width, and who has which columns."""

import math
from collections.abc import Iterable, Mapping, Sequence

from ..core.layout import Shape
from ..engines.rows.job import LANE_COLUMNS
from .errors import refuse
from .gathers import LOOKUP, PICK, REPEAT
from .indexing import JOIN, expanded
from .reductions import REDUCE, TOTAL
from .values import COLUMN, Value, alike, ancestors

MOST_PIECES = 4
_ANYWHERE = (JOIN, COLUMN, REDUCE, LOOKUP, PICK)  # stages that may have only some of the columns


def is_lane_local(extent: int) -> bool:
    return extent.bit_count() == 1 and extent <= LANE_COLUMNS


def computed_inputs(value: Value) -> list[Value]:
    named = value.inputs.items()
    return [each for name, each in named if each and name not in value.stage.gathered]


def is_total(value: Value) -> bool:
    """In the last launch, the sum of a 1-D array is a total like any other."""
    return value.stage is TOTAL or (value.stage is REDUCE and len(value["x"].shape) == 1)


def _largest(shapes: Iterable[Shape]) -> Shape:
    return max(shapes, key=lambda shape: (math.prod(shape), len(shape)), default=())


class Shaping:
    """Every value is a tile of the rows' width, or one number for each row.

    A narrower value has the first columns, or in a join later ones. But where the widths are all
    multiples of one `piece`, and there are few, that is the rows' width and a thread has the same
    columns of each piece. A value with one number for each group of columns repeats it.

    Of the `results`, those that follow a reduction across rows are `late`: a second launch makes
    them of the `totals`. The others are `stored`, with an axis for the columns if they lack one.
    """

    def __init__(self, results: Mapping[str, Value], novel: bool = True) -> None:
        self.late = {name: each for name, each in results.items() if each.total}
        self.stored = {n: expanded(e) if e.flat else e for n, e in results.items() if not e.total}
        summed = [each["x"] for each in ancestors(self.late.values()) if each.stage is TOTAL]
        self.leading = _largest(each.shape[:-1] for each in (*self.stored.values(), *summed))
        for name, value in [*self.stored.items()]:
            if fitted := self._fitted(value):
                self.stored[name] = fitted
            elif len(value.shape) <= bool(summed):
                self.late[name] = self.stored.pop(name)
            else:
                what = f"a result of shape {results[name].shape} beside rows of {self.leading}"
                refuse(what, "all results must have the same leading axes", value.line)
        last = ancestors(self.late.values(), lambda e: () if is_total(e) else e.operands)
        self.totals = {each: self._summed(each) for each in last if is_total(each)}

        sinks = [*self.stored.values(), *self.totals.values()]
        self.values = ancestors(sinks, computed_inputs)
        self.stages = [each for each in self.values if each.stage.reach != "element"]
        whole = [each for each in self.stages if each.stage not in _ANYWHERE]
        tiles = [*sinks, *(each["x"] for each in self.stages if "x" in each.inputs)]
        self.width = max(each.columns for each in tiles)
        self._grouped: set[Value] = set()
        for each in self.values:
            follows = each.stage.reach == "element" and self._grouped & {*each.operands}
            if each.columns > 1 and (follows or each.stage.span == "group"):
                self._grouped.add(each)
        self._cut(tiles, whole)
        self._split(sinks, whole)
        self.has_rows_only = all(each.columns == self.width for each in sinks) and all(
            each.columns == self.width and each.stage not in (*_ANYWHERE, REPEAT)
            for each in self.stages
        )
        if novel:
            self._check_repeats(tiles)

    @property
    def is_plain(self) -> bool:
        """Whether no op's own stage works along the rows."""
        return not any(each.stage.spell for each in self.stages)

    def _fitted(self, value: Value) -> Value | None:
        if alike(value.shape[:-1], self.leading):
            return value
        return expanded(value) if value.shape and alike(value.shape, self.leading) else None

    def _summed(self, total: Value) -> Value:
        x, by_column = total["x"], total.options.get("by_column")
        fitted = self._fitted(x)
        if fitted is None or (by_column and fitted is not x):
            what = f"{total.op} of shape {x.shape} beside rows of {self.leading}"
            refuse(what, "all sums must go over the same rows; use two calls", total.line)
        return fitted

    def _cut(self, tiles: Sequence[Value], whole: Sequence[Value]) -> None:
        joins = (part for each in self.stages if each.stage is JOIN for part in each.operands)
        widths = [each.columns for each in tiles if each.columns > 1] + [e.columns for e in joins]
        if all(each == self.width for each in widths) or self._grouped:
            return
        piece = math.gcd(*widths)
        by_column = any(each.options.get("by_column") for each in self.totals)
        uncut = all(each.stage is not REPEAT and each["x"].columns == piece for each in whole)
        if self.width <= MOST_PIECES * piece and uncut and not by_column:
            self.width = piece

    def _split(self, sinks: Sequence[Value], whole: Sequence[Value]) -> None:
        """Settle `unit`, the columns that a team of threads takes."""
        runs = []
        for each in whole:
            columns = each.columns if each.stage is REPEAT else each["x"].columns
            if columns != self.width:
                shape = (each if each.stage is REPEAT else each["x"]).shape
                what = f"{each.op} of shape {shape} beside rows of width {self.width}"
                refuse(what, "row ops must share one width", each.line)
            if each.stage.reach == "row" and each.stage is not REPEAT:
                runs.append(each.options.get(each.stage.span) or self.width)
        repeats = [each.options["count"] for each in whole if each.stage is REPEAT]
        narrow = [each.columns for each in sinks if each.columns != self.width]
        fixed = self.totals or any(each.stage in _ANYWHERE for each in self.stages)
        self.extents, self.unit = [*runs, *repeats], self.width
        if not (fixed or any(self.width % each for each in narrow)):
            self.extents += [self.width // each for each in narrow]
            if not all(each == self.width or is_lane_local(each) for each in runs):
                self.unit = math.lcm(*self.extents)

    def _check_repeats(self, tiles: Sequence[Value]) -> None:
        """Rows that exist only by broadcasting reductions would each compute those anew."""
        reduced = [e for e in self.stages if "x" in e.inputs and e.columns < e["x"].columns]
        rows = (each for each in tiles if each.columns > 1)
        if reduced and not any(alike(each.shape[:-1], self.leading) for each in rows):
            what = f"broadcasting the {reduced[0].op} of each row across other rows"
            refuse(
                what,
                "pass keepdims=True if it is meant for its own row; or use two calls",
                reduced[0].line,
            )

    def grain(self, value: Value) -> int:
        """The columns for each element of a value that is stored."""
        spread = value in self._grouped or self.unit != self.width
        return self.width // value.columns if spread else 1

    def is_grouped(self, value: Value) -> bool:
        return value in self._grouped
