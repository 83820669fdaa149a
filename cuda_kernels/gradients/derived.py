"""The backward pass of a traced graph: its gradients, and the kernels that write them."""

import math
from collections.abc import Mapping, Sequence
from functools import partial, reduce
from itertools import combinations
from typing import Any

from ..core.layout import Layout, Shape
from ..dispatch.composite import Buffer
from ..fusion.arrays import Traced
from ..fusion.derivatives import Differentiation, Pairs, Parts, add_part
from ..fusion.errors import NoGradient
from ..fusion.gathers import GATHER, LOOKUP, PICK, REPEAT
from ..fusion.indexing import FOLLOWS, Index, column_numbers, expanded, joined
from ..fusion.primitives import apply, converted, full, where
from ..fusion.products import PRODUCT
from ..fusion.reductions import MOST_GROUPS, TOTAL, across_rows, along_rows, spread
from ..fusion.values import ARGUMENT, Value, ancestors, relabelled
from ..runtime import ops
from .products import Products
from .schedule import Schedule, Write, bare, names_in, view_of

LEAST_GROUP = 8  # rows, below which a second pass over them is quicker than totals for each group


def summed(schedule: Schedule, g: Value, shape: Shape) -> Value:
    """Sum over the axes along which `shape` was broadcast. The result may have more of size 1."""
    shape = (1,) * (len(g.shape) - len(shape)) + shape
    over = [axis for axis, size in enumerate(g.shape) if size != shape[axis]]
    if not over:
        return g
    g, last = schedule.stored(g) if g.total else g, len(shape) - 1
    if over == [last]:
        return along_rows("sum", g, "a gradient")
    kept = over[0] if math.prod(shape[:-1]) > 1 else 0
    groups, rows = math.prod(shape[:kept]), math.prod(g.shape[kept:-1])
    if groups == math.prod(shape[:-1]) <= MOST_GROUPS and (not kept or rows >= LEAST_GROUP):
        return across_rows("sum", g, "a gradient", kept, last not in over, shape)

    def write(out: Buffer) -> None:
        others = [axis for axis in range(len(shape)) if axis not in over]
        turned = schedule.buffer(g).transposed([*others, *over])
        rows = schedule.composite.reshape(turned, (*(shape[axis] for axis in others), -1))
        schedule.write([(along_rows("sum", schedule.read(rows), "a gradient"), out)])

    if last in over:
        g, over = along_rows("sum", g, "a gradient"), over[:-1]
    return schedule.promise(g.held, shape, write, alone=True)


def _reshaped(value: Value, shape: Shape) -> Value:
    """Add or drop axes of size 1."""
    return value if value.shape == shape else Traced(value).reshape(shape)._traced


class Derived(Differentiation):
    """`saved` has the arguments that stand for some values. Other products are recomputed."""

    def __init__(
        self, schedule: Schedule, op: str, wanted: Sequence[str], saved: Mapping[Value, Value]
    ) -> None:
        super().__init__(op, wanted)
        self.schedule, self.products = schedule, Products(schedule, self.is_active)
        self.replaced |= saved

    def differentiate(self, seeds: Pairs) -> None:
        """Flat values get their axis back, so that the last axis is always that of the columns."""
        seeds = [(expanded(v), expanded(g)) if v.flat else (v, g) for v, g in seeds]
        for each in ancestors(value for value, _ in seeds):
            if each.stage is PRODUCT and each not in self.replaced:
                self.replaced[each] = self.schedule.stored(each)
        self.run(seeds)
        self.run(self.products.gradients())

    def settled(self, g: Value) -> Value:
        return self.schedule.stored(g) if g.total else g

    def derive(self, value: Value, g: Value) -> Pairs:
        stage = value.stage
        if stage is PRODUCT:
            self.products.add(value, summed(self.schedule, g, value.shape))
            return ()
        own = {TOTAL: self._of_total, REPEAT: self._of_repeat, PICK: self._of_pick}
        if stage in own:
            return [own[stage](value, g)]
        if stage in (GATHER, LOOKUP):
            return [self._of_gather(value, g)]
        try:
            return super().derive(value, g)
        except NoGradient:
            raise
        except TypeError:  # it slices what cannot be sliced
            for each in value.operands:
                if not each.layout.is_number:
                    self.replaced[each] = self.schedule.stored(self.primal(each))
            return super().derive(value, self.schedule.stored(g))

    def _of_total(self, value: Value, g: Value) -> tuple[Value, Value]:
        x, options = self.primal(value["x"]), value.options
        kept, by_column = options["kept"], options["by_column"]
        shape = (*x.shape[:kept], *[1] * (len(x.shape) - kept - 1), x.columns if by_column else 1)

        def again(how: str, each: Any) -> Any:
            total = across_rows(how, each._traced, value.op, kept, by_column, shape)
            return Traced(self.schedule.stored(total))

        g = _reshaped(self.settled(summed(self.schedule, g, value.shape)), shape)
        result, rows = again(options["how"], Traced(x)), Traced(x)
        return value["x"], spread(Traced(g), result, rows, options["how"], again)._traced

    def _of_repeat(self, value: Value, g: Value) -> tuple[Value, Value]:
        x, schedule = value["x"], self.schedule

        def write(out: Buffer) -> None:
            groups = schedule.composite.reshape(schedule.buffer(g), (*g.rows, x.columns, -1))
            schedule.write([(along_rows("sum", schedule.read(groups), "a gradient"), out)])

        return x, schedule.promise(g.held, (*g.rows, x.columns), write)

    def _scattered(self, table: Value, places: Value, g: Value, by_rows: bool) -> Value:
        """Add the rows of `g`, or its elements, at these places of the flattened table."""
        schedule, width = self.schedule, table.columns if by_rows else 1

        def write(out: Buffer) -> None:
            ids, dy = schedule.buffer(places), schedule.buffer(g)
            ids, dy = (ids[..., 0], dy) if by_rows else (ids, dy[..., None])
            if dy.layout.itemsize == 1:
                dy = schedule.composite.copy(dy, schedule.composite.temporary("float32", dy.shape))
            rows = out.reshaped((-1, width)) if out.layout.itemsize > 1 else None
            made = rows or schedule.composite.temporary(
                table.held, (math.prod(out.shape) // width, width)
            )
            schedule.composite.call(ops.embedding_backward, made, ids, dy, out=made)
            if not rows:
                schedule.composite.copy(schedule.composite.reshape(made, out.shape), out)

        return schedule.promise(table.held, table.shape, write, alone=True)

    def _of_gather(self, value: Value, g: Value) -> tuple[Value, Value]:
        table, *indices = value.operands
        first, *later = (converted(self.primal(each), "int64") for each in indices)
        for size, index in zip(table.shape[1:], later, strict=False):
            first = apply("add", apply("multiply", first, size), index)
        return table, self._scattered(table, first, g, value.stage is LOOKUP)

    def _of_pick(self, value: Value, g: Value) -> tuple[Value, Value]:
        table, index, schedule = value["table"], self.primal(value[FOLLOWS]), self.schedule
        if index.columns == 1:
            columns = column_numbers(table.columns)
            chosen = relabelled(converted(index, columns.dtype), columns.dtype, index.shape)
            return table, where(apply("equal", columns, chosen), g, 0)
        numbers = schedule.buffer(column_numbers(math.prod(table.rows)))
        rows = converted(
            schedule.read(schedule.composite.reshape(numbers, (*table.rows, 1))), "int64"
        )
        places = apply("add", apply("multiply", rows, table.columns), converted(index, "int64"))
        return table, self._scattered(table, places, g, False)

    def views(self, name: str, shape: Shape) -> list[tuple[Index, Value]]:
        """Each view of an argument, with its gradient."""
        found: dict[Any, tuple[Index, Parts]] = {}
        for value, parts in self.reached.items():
            if value.options["name"] == name:
                index = value.options.get("index") or Index.whole(shape)
                sizes = [index.shape[to] if to else 1 for *_, to in index.axes]
                axes = zip(index.axes, sizes, strict=True)
                key = tuple((a, b, to, n) if n != 1 else a for (a, b, to), n in axes)
                for g in parts.values():
                    add_part(found.setdefault(key, (index, {}))[1], g)
        return [(index, self._sum(parts, index.shape)) for index, parts in found.values()]

    def _sum(self, parts: Parts, shape: Shape) -> Value:
        sums = [summed(self.schedule, each, shape) for each in parts.values()]
        if len(sums) > 1 and len({each.total and each.total.rows for each in sums}) > 1:
            sums = [self.settled(each) for each in sums]
        return reduce(partial(apply, "add"), sums)

    def _joined(self, views: Sequence[tuple[Index, Value]], shape: Shape) -> Value | None:
        """The whole gradient, if each view is only a run of the columns."""
        found = []
        for index, g in views:
            if (
                not shape
                or g.total
                or g.shape != (*shape[:-1], index.shape[-1] if index.shape else 0)
            ):
                return None
            first, step, to = index.axes[-1]
            if index.axes[:-1] != Index.whole(shape).axes[:-1] or (step, to) != (1, -1):
                return None
            before, after = ((*g.rows, n) for n in (first, shape[-1] - first - g.columns))
            found.append(joined([full(before, 0, g.dtype), g, full(after, 0, g.dtype)]))
        return reduce(partial(apply, "add"), found)

    def write(self, gradients: Mapping[str, Buffer]) -> None:
        schedule, writes, later = self.schedule, list[Write](), []
        for name, out in gradients.items():
            views, held = (
                self.views(name, out.shape),
                "float64" if out.dtype == "float64" else "float32",
            )
            whole = Buffer("", Layout.contiguous(out.dtype, out.shape))
            if _tile(whole, [view_of(whole, index) for index, _ in views]):
                writes += [(g, view_of(out, index)) for index, g in views]
            elif not views:
                writes.append((full(out.shape, 0, held), out))
            elif found := self._joined(views, out.shape):
                writes.append((found, out))
            else:
                total = schedule.composite.temporary(held, out.shape)
                parts = [schedule.composite.temporary(held, index.shape) for index, _ in views]
                writes += [(g, part) for (_, g), part in zip(views, parts, strict=True)]
                later.append((out, total, [view_of(total, index) for index, _ in views], parts))

        def waits(value: Value) -> bool:
            return any(name in self.products.names for name in names_in([value]))

        direct = [(g, out) for g, out in writes if self._is_promise(g, writes)]
        rest = [each for each in writes if not any(each[0] is g for g, _ in direct)]
        schedule.write([*self.products.writes, *(each for each in rest if not waits(each[0]))])
        for g, out in direct:
            schedule.promised.pop(bare(g).options["name"])[1](
                schedule.composite.reshape(out, g.shape)
            )
        schedule.write([each for each in rest if waits(each[0])])
        for out, total, places, parts in later:
            schedule.write([(full(total.shape, 0, total.dtype), total)])
            for place, part in zip(places, parts, strict=True):
                schedule.write([(apply("add", schedule.read(place), schedule.read(part)), place)])
            schedule.composite.copy(total, out)

    def _is_promise(self, g: Value, writes: Sequence[Write]) -> bool:
        """Whether its own calls can write it where it belongs, since nothing else reads it."""
        value = bare(g)
        if value.stage is not ARGUMENT or "index" in value.options:
            return False
        name = value.options["name"]
        return name in self.schedule.alone and sum(name in names_in([e]) for e, _ in writes) == 1


def _tile(whole: Buffer, parts: Sequence[Buffer]) -> bool:
    covered = sum(each.layout.nbytes for each in parts) == whole.layout.nbytes
    pairs = combinations(parts, 2)
    return covered and not any(a.layout.overlaps(b.layout, b.offset - a.offset) for a, b in pairs)
