"""Reductions across rows: what they add to the row kernel, and the launch that finishes them."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ..core.dtypes import DEVICE_TYPES, ITEMSIZES
from ..core.layout import Layout, Shape
from ..core.plan import Launch, Target
from .errors import refuse
from .lowering import Lowering, combiner, literal, spell_operand
from .primitives import c_type
from .shaping import is_total
from .terms import Term, Translation, contract, in_order, statements
from .values import ARGUMENT, Recursion, Value, alike

MOST_TOTALS = 12
MOST_EARLY = 4  # whose parts are loaded together
THREADS = 512  # as in totals.cuh
LEAST_COLUMNS = 16  # for each block of the second launch


class Totals(Translation):
    """It adds the sums to `lowering`, and itself translates the results that follow them."""

    def __init__(self, lowering: Lowering) -> None:
        super().__init__(lowering.fields, lowering.operands, lowering.given)
        self.lowering, late = lowering, lowering.shaping.late
        self.before: list[str] = []  # the row kernel's loop over rows
        self.after: list[str] = []
        self.width = max(each.columns for each in late.values())
        self.rows = self._grouping([*lowering.shaping.totals], [*late.values()])
        self._early: list[Term] = []
        self._sums: dict[tuple[Term, str, str], Term] = {}
        self._reads: dict[Term, tuple[str, bool]] = {}  # an operand, and whether it is read whole
        self.fields.kinds |= {"parts": "q", "column_parts": "q", "columns": "q"}
        self.stores = {name: self._store(name, each) for name, each in late.items()}
        contract([*self.stores.values()])
        if not lowering.job.arrays:  # the engine needs one to count its rows by
            name = next(iter(late))
            layout = replace(self.given[name], shape=(1,), strides=(0,))
            lowering.array(name, "rows", lowering.by_row(layout, lowering.width))

    def _grouping(self, totals: list[Value], late: list[Value]) -> Shape:
        """The leading axes of the results. Each of their rows has a group of the kernel's."""
        found = max((each.rows for each in totals), key=len, default=())
        for each in (*totals, *late):
            if not alike(each.rows, found):
                what = f"{each.op} of shape {each.shape} beside totals for groups of rows"
                refuse(what, "use two calls", each.line)
        self.lowering.job.groups = math.prod(found)
        return found

    def _group(self, axis: int) -> Term:
        """The index along one of `rows`, counted from their end."""
        inner, size = (self.constant(n) for n in (math.prod(self.rows[axis:][1:]), self.rows[axis]))
        return self.term("u32(blockIdx.y) / u32({0}) % u32({1})", inner, size, type="i64")

    def _column(self, count: int) -> Term:
        last = self.constant(count - 1)
        return self.term("min(column, {0})", last, type="i64")

    def _at(self, name: str, layout: Layout, offset: int) -> Term:
        many = layout.shape and layout.shape[-1] > 1
        steps = [(self._column(layout.shape[-1]), layout.strides[-1])] if many else []
        rows = enumerate(layout.shape[:-1], 1 - len(layout.shape))
        steps += [(self._group(axis), layout.strides[axis - 1]) for axis, size in rows if size != 1]
        return self.address(name, offset, *steps)

    def _store(self, name: str, value: Value) -> Term:
        layout, kind = self.given[name], DEVICE_TYPES[value.dtype]
        aligned = not any(n % layout.itemsize for n in (layout.misalignment, *layout.strides))
        write = f"store_element<{kind}, {str(aligned).lower()}>"
        text = (
            f"if (column < {{2}}) {write}(reinterpret_cast<char*>({{0}}), narrow<{kind}>({{1}}));"
        )
        return self.term(
            text, self._at(name, layout, 0), self.translate(value), self.constant(value.columns)
        )

    def other(self, value: Value, place: Any) -> Recursion[Term]:
        if value.stage is ARGUMENT:
            name, layout, offset = self.located(value)
            term = self.element(layout, self._at(name, layout, offset))
            self._reads[term] = name, "index" not in value.options
            return term
        if not is_total(value):
            advice = "only elementwise work may follow; use two calls"
            refuse(f"{value.op} beside a reduction across rows", advice, value.line)
        x, how = self.lowering.shaping.totals[value], value.options["how"]
        term, window = yield self.lowering.folded(x, how, value)
        by_column = value.columns > 1
        key = term, how, "by column" * by_column + f"{window} {x.columns == 1}"
        if key not in self._sums:
            self._sums[key] = self._add(value, term, window, x.columns > 1)
        return self._sums[key]

    def _add(self, value: Value, term: Term, window: str, wide: bool) -> Term:
        lowering, job, by_column = self.lowering, self.lowering.job, value.columns > 1
        if len(job.totals) == MOST_TOTALS:
            refuse("a further reduction across rows", f"the limit is {MOST_TOTALS}", value.line)
        name, kind = f"total{len(job.totals)}", c_type(value.held)
        op, size = combiner(value, value.options["how"]), max(ITEMSIZES[value.held], 4)
        self.fields.kinds[name], job.totals[name] = "q", (size, by_column)
        job.aligned |= by_column
        job.kept += size // 4 * by_column
        start, parts = f"{kind}({name}_op.neutral)", f"reinterpret_cast<char*>(p.{name})"
        self.before += [
            f"const auto {name}_op = {op};",
            f"auto {name} = {f'filled<S>({start})' if by_column else start};",
        ]
        leave = "leave_columns" if by_column else "leave_total"
        self.after.append(f"{leave}(row, {name}_op, {name}, {parts}, part, wanted);")
        if by_column:
            text = f"add_columns(row, {name}_op, {name}, {{0}})"
        elif wide or lowering.shaping.has_rows_only:
            text = f"{name} = {name}_op.f({name}, fold_in(row, {name}_op, {window}, {{0}}))"
        else:
            text = f"if (row.leads()) {name} = {name}_op.f({name}, {{0}}(0, 0))"
        lowering.sinks.insert(0, lowering.term(text, term, kind="sink", more={"each": True}))

        start = literal(f"Parts({op}, {parts}, ")
        if by_column:
            pitch = self.constant(lowering.width + -lowering.width % 8)
            text = start + "p.column_parts, {0}, {1}, p.columns)"
            own = self.term(text, pitch, self._column(value.columns))
        else:
            own = self.term(start + "p.parts, 1, 0, 1)")
        self._early.append(own)
        return self.term("join_parts({0})", own, type=kind)

    def reads(self, roots: list[Term]) -> list[tuple[str, bool]]:
        return [self._reads[each] for each in in_order(roots) if each in self._reads]

    def may_overwrite(self, result: str, operand: str) -> bool:
        """The row kernel has ended by then, but all blocks read a value that has one column."""
        late = self.lowering.shaping.late
        if operand in self.tables:
            return False
        for name, store in self.stores.items():
            whole = [each for read, each in self.reads([store]) if read == operand]
            if whole and not (all(whole) and late[name].shape == late[result].shape):
                return False
        return True

    def text(self) -> Mapping[str, str]:
        stores, job = [*self.stores.values()], self.lowering.job
        early = self._early[:MOST_EARLY]
        lines, names = statements([*early, *(e for store in stores for e in store.operands)], {})
        del names[: len(early)]
        writes = [store.text.format(*names[3 * i : 3 * i + 3]) for i, store in enumerate(stores)]
        return {
            "before": "\n  ".join(self.before),
            "after": "\n    ".join(self.after),
            "traversal": ", ".join(str(each).lower() for each in (job.in_order, job.groups > 1)),
            "streams": "".join(f", {spell_operand(each)}" for each in job.streams),
            "joins": "\n  ".join(lines),
            "writes": "\n  ".join(writes),
        }

    def launch(self, first: Launch, kernel: str, target: Target) -> Launch:
        """Its blocks take so many columns that all run at once."""
        columns, groups = LEAST_COLUMNS, self.lowering.job.groups
        most = max(target.card.multiprocessors // groups, 1)
        while columns < THREADS and -(-self.width // columns) > most:
            columns *= 2
        return replace(
            first,
            kernel=kernel,
            grid=(-(-self.width // columns), groups, 1),
            block=THREADS,
            cluster=1,
            shared_memory=0,
            params={**first.params, "columns": columns},
        )
