"""Turn a traced graph into the terms of a row kernel, and a job for the row engine."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from .. import runtime
from ..core.dtypes import DEVICE_TYPES, ITEMSIZES
from ..core.layout import Layout
from ..engines.rows.arrays import RowArray
from ..engines.rows.job import LANE_COLUMNS, MOST_REDUCTIONS, Job
from .arrays import EXACT_IN_FLOAT32
from .errors import refuse
from .gathers import LOOKUP, PICK, REPEAT
from .indexing import FOLLOWS, JOIN, Index, sliced
from .primitives import WHERE, c_type, stage_of, unrounded
from .reductions import COMBINED_BY, REDUCE, neutral
from .shaping import Shaping, computed_inputs, is_lane_local
from .terms import Fields, Term, Translation
from .values import ARGUMENT, COLUMN, Recursion, Value

__all__ = ["EXACT_IN_FLOAT32", "MOST_REDUCTIONS", "Lowering", "spell_operand"]

Place = tuple[int, int]  # a value's first column in the tile, and the columns for each element
START: Place = (0, 1)


def spell_operand(field: str) -> str:
    return f"{field.capitalize()}{{p.{field}}}"


def literal(text: str) -> str:
    """As part of a term's text."""
    return text.replace("{", "{{").replace("}", "}}")


def combiner(value: Value, how: str) -> str:
    """Spell the `math::Reduction` of values like this one."""
    kind, first = c_type(value.held), neutral(how, value.held)
    start = (
        f"{int(first) % (1 << 64)}ull" if math.isfinite(first) else f"{'-' * (first < 0)}infinity()"
    )
    code = stage_of(COMBINED_BY[how], value.held).code.format("a", "b")
    code = "a + b" if how == "sum" and "float" in value.held else code
    return (
        f"math::reduction({kind}({start}), []({kind} a, {kind} b) -> {kind} {{ return {code}; }})"
    )


class Lowering(Translation):
    """The public methods are also for stages, to spell themselves with.

    A term varies, in the sense of its `axes`, if it may differ from column to column.
    """

    def __init__(
        self, shaping: Shaping, operands: Mapping[str, str], given: Mapping[str, Layout]
    ) -> None:
        structs = runtime.generated("contracts").STRUCTS
        self._array_struct = structs["ck::Array"]
        names = [*operands.values(), *(name for name in given if name not in operands.values())]
        start = [("rows", structs["ck::Rows"]), *((name, self._array_struct) for name in names)]
        super().__init__(Fields(start), operands, given)
        self.shaping, self.width, self.leading = shaping, shaping.width, shaping.leading
        self.job = Job([], self.width)
        self.paired = any(each.stage.pairs for each in shaping.stages)
        self.headers = sorted({each.stage.header for each in shaping.values} - {""})
        self.foreign: set[str] = set()  # operands of which a thread reads what others could write
        self.sinks: list[Term] = []
        self._fields: dict[Any, str] = {}
        for name, value in shaping.stored.items():
            self._store(name, value)

    def array(self, name: str, key: Any, layout: Layout, offset: int = 0, **how: Any) -> str:
        """Give the engine a view of an operand, once for each `key`. Return its field."""
        if (name, key) not in self._fields:
            count = sum(each == name for each, _ in self._fields)
            field = self._fields[name, key] = f"{name}_{count}" if count else name
            self.fields.kinds[field], self.fields.sources[field] = self._array_struct, name
            begin, end = self.given[name].extent
            extent = begin - offset, end - offset
            self.job.arrays.append(RowArray(field, layout, offset=offset, extent=extent, **how))
        return self._fields[name, key]

    def viewed(self, value: Value) -> tuple[str, Any, Layout, int]:
        """An argument's operand, a key for this view of it, and the view's layout and offset."""
        name, layout, offset = self.located(value)
        index = value.options.get("index")
        key = index and (index.axes, tuple(n if type(n) is int else None for n in index.shape))
        if not layout.shape:
            layout = replace(layout, shape=(1,), strides=(0,))
        return name, key, layout, offset

    def by_row(self, layout: Layout, columns: int | None = None) -> Layout:
        own = layout.broadcast_to((*self.leading, layout.shape[-1]))
        if columns is None:
            return own
        return replace(own, shape=(*self.leading, columns))

    def _window(self, first: int, count: int) -> str:
        if first == 0 and count == self.width:
            return ""
        self.job.stages = False
        ends = (self.fields.add("constant", "q", each) for each in (first, first + count))
        return literal("Columns{{p.{}, p.{}}}".format(*ends))

    def _is_own(self, value: Value, place: Place) -> bool:
        """Whether the thread that reads an element would also write it, in a result like it."""
        index, shape = value.options.get("index"), self.given[self.located(value)[0]].shape
        if index is None:
            return place == START
        *leading, (first, step, to) = index.axes or [(0, 1, -1)]
        same_rows = leading == [*Index.whole(shape).axes[:-1]] and index.shape[:-1] == shape[:-1]
        aligned = place[1] == 1 and (first - place[0]) % self.width == 0
        return same_rows and aligned and (step, to) == (1, -1)

    def _load(self, value: Value, place: Place) -> Term:
        name, key, layout, offset = self.viewed(value)
        (first, grain), kind, columns = place, c_type(value.dtype), value.columns
        how: dict[str, Any] = {"shared": len(layout.shape) == 1}
        if columns == 1 and (not value.shape or not self.shaping.has_rows_only):
            field = self.array(name, key, self.by_row(layout, self.width), offset, **how)
            index: Any = value.options.get("index")
            if not (self._is_own(value, place) or index.is_expansion(self.given[name].shape)):
                self.foreign.add(name)
            return self.term(
                literal(f"row.value({spell_operand(field)})"), type=kind, more={"operand": name}
            )
        if not self._is_own(value, place) or (columns == 1 and self.width > 1):
            self.foreign.add(name)
        if grain > 1:
            self.job.aligned = True
            field = self.array(
                name, (key, place), self.by_row(layout), offset, role="side", share=0, **how
            )
            text = f"row.template load_groups<{grain}>({spell_operand(field)})"
            return self.term(literal(text), type=kind, axes=1, kind="load", more={"words": 0.25})

        window = self._window(first, columns) if columns > 1 else ""
        which, layout, offset = (
            self._in_pairs(name, layout, offset) if not first else (None, layout, offset)
        )
        if first:
            back = first * layout.strides[-1]
            offset, layout = (
                offset - back,
                replace(layout, misalignment=int((layout.misalignment - back) % 16)),
            )
        key = (key, place) if which is None else (key[0][:-1], key[1], int(offset))
        field = self.array(name, key, self.by_row(layout, self.width), offset, **how)
        operand = literal(spell_operand(field))
        cached = len(layout.shape) <= len(self.leading) or any(
            n == 1 != m for n, m in zip(layout.shape[-2::-1], self.leading[::-1], strict=False)
        )
        text, streams = f"row.load({operand})", self.job.streams
        if window:
            text = f"load_in(row, {operand}, row.start({operand}), {window})"
        elif self.shaping.late and not cached:
            streams += [field] * (field not in streams)
            text = f"load_stream<{streams.index(field)}>(row, {operand})"
        more = {
            "words": layout.itemsize / 4 * (columns > 1),
            "field": field,
            "cached": cached and not window and columns > 1,
        }
        tile = self.term(
            text,
            type=c_type(layout.dtype) if which is not None else kind,
            axes=1,
            kind="load",
            more=more,
        )
        if which is None:
            return tile
        return self.term(
            f"math::of_pair<{DEVICE_TYPES[value.dtype]}, {which}>({{0}})", tile, type=kind, cost=1
        )

    def _in_pairs(self, name: str, layout: Layout, offset: int) -> tuple[int | None, Layout, int]:
        """Take every other element as half of a wider one, which can be loaded in vectors."""
        size = layout.itemsize
        if size > 4 or layout.shape[-1] == 1 or layout.strides[-1] != 2 * size:
            return None, layout, offset
        which, (begin, end) = layout.misalignment // size % 2, self.given[name].extent
        wide = replace(
            layout, dtype=f"uint{16 * size}", misalignment=layout.misalignment - which * size
        )
        start = offset - which * size
        inside = begin <= start + wide.extent[0] and start + wide.extent[1] <= end
        if not inside or not RowArray(name, wide).is_aligned:
            return None, layout, offset
        return which, wide, start

    def _lookup(self, value: Value, place: Place) -> Recursion[Term]:
        indices = []
        for each in computed_inputs(value):
            indices.append((yield self.visit(each, START)))
        if value.columns == 1:
            return self.peek(value[FOLLOWS], indices)
        name, key, layout, offset = self.viewed(value[FOLLOWS])
        self.tables.add(name)
        self.job.looks_up = True
        back = place[0] * layout.strides[-1]
        layout = replace(layout, misalignment=int((layout.misalignment - back) % 16))
        field = self.array(name, (key, place, "table"), layout, offset - back, role="table")
        start = self.address(name, offset - back, *zip(indices, layout.strides, strict=False))
        operand, window = literal(spell_operand(field)), self._window(place[0], value.columns)
        pointer = "reinterpret_cast<const char*>({0})"
        text = (
            f"load_in(row, {operand}, {pointer}, {window})"
            if window
            else f"row.load({operand}, Pick{{{{{pointer}, true}}}})"
        )
        more = {"words": layout.itemsize / 4}
        return self.term(text, start, type=c_type(value.dtype), axes=1, kind="load", more=more)

    def _pick(self, value: Value, place: Place) -> Recursion[Term]:
        index = yield self.visit(value[FOLLOWS], self.inner(value[FOLLOWS], place))
        name, key, layout, offset = self.viewed(value["table"])
        self.tables.add(name)
        first = self.by_row(replace(layout, shape=(*layout.shape[:-1], 1)))
        field = self.array(name, (key, "start"), first, offset, role="side", share=0)
        start = self.term(
            literal(f"reinterpret_cast<i64>(row.start({spell_operand(field)}))"), type="i64"
        )
        step = self.constant(layout.strides[-1])
        return self.element(layout, self.term("{0} + {1} * {2}", start, index, step, type="i64"))

    def _column(self, dtype: str) -> Term:
        return self.term("row.column(slot) + i", type=c_type(dtype), axes=1, cost=1)

    def _numbered(self, value: Value, place: Place) -> Term:
        start, step = value.options["start"], value.options["step"]
        if value.columns == 1:
            return self.constant(start, value.dtype)
        column, kind = self._column(value.dtype), c_type(value.dtype)
        if (start, step, place) == (0, 1, START):
            return column
        first, stride = (self.constant(n, value.dtype) for n in (start - step * place[0], step))
        return self.term("{0} + {1} * {2}", first, column, stride, type=kind, cost=1)

    def _join(self, value: Value, place: Place) -> Recursion[Term]:
        dtype, end = "int32" if self.width < 1 << 30 else "int64", place[0] + value.columns
        found = None
        for part in reversed(value.operands):
            term = yield self.visit(part, self.inner(part, (end - part.columns, 1)))
            if found is not None:
                before = self.term(
                    "{0} < {1}", self._column(dtype), self.constant(end, dtype), type="bool", cost=1
                )
                term = self.term(WHERE.code, before, term, found, type=term.type, cost=1)
            found, end = term, end - part.columns
        return found  # type: ignore[return-value]

    def pieces(self, value: Value) -> list[Value]:
        if value.columns <= self.width:
            return [value]
        return [sliced(value, at, at + self.width) for at in range(0, value.columns, self.width)]

    def folded(self, x: Value, how: str, user: Value) -> Recursion[tuple[Term, str]]:
        """Combine a value's pieces. Return that, and the window of its columns."""
        if self.shaping.is_grouped(x):
            refuse(f"{user.op} over the scales of groups", "reduce them in another call", user.line)
        found, stage = None, stage_of(COMBINED_BY[how], x.held)
        for piece in self.pieces(x):
            term = yield self.visit(piece, START)
            found = (
                term
                if found is None
                else self.term(stage.code, found, term, type=term.type, cost=1)
            )
        assert found is not None
        return found, (
            self._window(0, piece.columns) if piece.columns > 1 else None
        ) or "AllColumns{{}}"

    def _reduce(self, value: Value) -> Recursion[Term]:
        x, how = value["x"], value.options["how"]
        term, window = yield self.folded(x, how, value)
        if x.columns == 1 or self.width == 1:
            return term  # type: ignore[no-any-return]
        op = self.term(literal(combiner(x, how)))
        more = {"reductions": 1, "short": ITEMSIZES[x.held] <= 4}
        self.job.reduces = True
        text = f"fold_in(row, {{0}}, {window}, {{1}})"
        return self.term(text, op, term, type=c_type(x.held), kind="fold", more=more)

    def inner(self, operand: Value, place: Place) -> Place:
        return START if operand.columns == 1 else place

    def other(self, value: Value, place: Place) -> Recursion[Any]:
        stage = value.stage
        if stage is ARGUMENT:
            return self._load(value, place)
        if stage is REDUCE:
            return (yield self._reduce(value))
        grain = self.width // value.columns if self.shaping.is_grouped(value) else 1
        if place[1] != grain and value.columns > 1:
            refuse(
                f"{value.op} for groups of columns", "pass its result as an argument", value.line
            )
        if stage is COLUMN:
            return self._numbered(value, place)
        if stage is REPEAT:
            return (yield self.visit(value["x"], (0, value.options["count"])))
        if made := {LOOKUP: self._lookup, PICK: self._pick, JOIN: self._join}.get(stage):
            return (yield made(value, place))
        if stage.spell is None:
            refuse(f"{value.op} in this place", "use two calls", value.line)
        operands = []
        for each in computed_inputs(value):
            operands.append((yield self.visit(each, START)))
        self.job.floats = max(self.job.floats, stage.floats)
        return stage.spell(self, value, *operands)

    def tile(self, term: Term) -> Term:
        """An operand that a stage takes whole."""
        if not term.axes:
            return self.term(
                "filled<S>({0})", term, type=term.type, axes=1, kind="tile", more={"words": 0}
            )
        term.more["kept"] = True
        return term

    def step(
        self, text: str, *operands: Term, varies: bool = True, type: str = "float", **more: Any
    ) -> Term:
        """A call of a stage's device function. Say how many `reductions` it makes at most."""
        term = self.term(text, *operands, type=type, kind="tile", more=more)
        term.axes = int(varies)
        self.job.reduces |= bool(more.get("reductions"))
        return term

    def member(self, whole: Term, name: str) -> Term:
        return self.term(f"{{0}}{name}", whole, type="float")

    def group(self, value: Value) -> str:
        """Spell the `group` of a stage."""
        group = value.options["group"]
        if (group or self.width) == self.shaping.unit:
            return "kWholeRow"
        if not is_lane_local(group):
            advice = f"beside other row ops a group must be a power of two up to {LANE_COLUMNS}"
            refuse(f"quantize with group={group}", advice, value.line)
        self.job.aligned, self.job.lane_columns = True, max(self.job.lane_columns, group)
        return str(group)

    def _store(self, name: str, value: Value) -> None:
        layout, grain = self.given[name], self.shaping.grain(value)
        if len(layout.shape) < max(len(value.shape), 1):
            layout = replace(layout, shape=(*layout.shape, 1), strides=(*layout.strides, 0))
        for index, piece in enumerate(self.pieces(value)):
            own, offset = layout, 0
            if piece is not value:
                at = slice(index * self.width, (index + 1) * self.width)
                own, offset = Index.of(layout.shape, (..., at)).locate(layout)
            term = self.translate(unrounded(piece), self.inner(piece, (0, grain)))
            full = piece.columns == self.width or (piece.columns > 1 and grain == 1)
            own = self.by_row(own, self.width if full else None)
            field = self.array(
                name,
                index,
                own,
                offset,
                written=True,
                role="row" if full else "side",
                share=int(full),
            )
            to = literal(spell_operand(field))
            if not full:
                whole = self.width // piece.columns == self.shaping.unit
                self.job.aligned |= not whole
                text = f"row.template store_groups<{'kWholeRow' if whole else grain}>({to}, {{0}})"
            elif window := self._window(0, piece.columns):
                text = f"store_in(row, {to}, {{0}}, {window})"
            else:
                text = f"row.store({to}, {{0}})"
            self.sinks.append(
                self.term(text, term, kind="sink", more={"result": name, "full": full})
            )

    def finish(self) -> Job:
        job, shaping = self.job, self.shaping
        if job.half is not None:
            groups = [extent for extent in shaping.extents if 1 < extent < self.width]
            grouped = any(each.stage is REPEAT for each in shaping.stages)
            run = math.lcm(8 if job.exchanges or grouped else 1, job.lane_columns)
            if job.half % run or (self.width - 2 * job.half) % (2 * run):
                what = "hadamard" if job.exchanges else f"groups of {max(groups)}"
                line = next(each.line for each in shaping.stages if each.stage.pairs)
                refuse(
                    f"half-split rope with {what}", f"each half must be a multiple of {run}", line
                )
        if job.vector == 4 and job.lane_columns > LANE_COLUMNS // 2:
            line = next(each.line for each in shaping.stages if each.stage.span == "block")
            refuse(
                "a hadamard block this short beside a group or block of 256", "use two calls", line
            )
        job.joinable = (
            shaping.has_rows_only
            and not (job.reduces or job.exchanges or job.in_order)
            and all(array.role == "row" for array in job.arrays)
        )
        job.arrays.sort(key=lambda array: array.role != "row")
        return job.split(shaping.unit)
