"""Change the sizes of a traced graph: add a batch axis, or cut the axes that are independent."""

from collections import Counter
from collections.abc import Collection, Hashable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from ..core.layout import Shape
from .errors import refuse
from .gathers import GATHER, LOOKUP
from .indexing import JOIN, Index, expanded
from .reductions import REDUCE, TOTAL, across_rows
from .trace import Trace
from .values import (
    ARGUMENT,
    SAME,
    SQUEEZE,
    Recursion,
    Value,
    ancestors,
    layout_of,
    relabelled,
    unwind,
)

Axis = tuple[Hashable, int]  # a value or an argument's name, and an axis counted from the end
Labels = tuple[Hashable | None, ...]  # for each axis; those with one label are cut together


def batched(found: Trace, names: Collection[str], size: int, numbers: str) -> Trace:
    """For arguments of these `names` that have a new first axis. `numbers` is an arange of it.

    The results have that axis too, but perhaps further ones of size 1.
    """
    results = [expanded(each) if each.flat else each for each in found.results]
    values, varying = ancestors(results), set[Value]()
    for each in values:
        if varying & {*each.operands} or (each.stage is ARGUMENT and each.options["name"] in names):
            varying.add(each)
    made: dict[tuple[Value, int], Value] = {}

    def grown(shape: Shape, count: int) -> Shape:
        return (size, *[1] * (count - len(shape)), *shape)

    def lift(value: Value, count: int) -> Recursion[Value]:
        """With the new axis, and `count` after it."""
        if value in varying and (value, count) not in made:
            made[value, count] = yield make(value, count)
        return made.get((value, count), value)

    def make(value: Value, count: int) -> Recursion[Value]:
        shape, stage, inputs = grown(value.shape, count), value.stage, dict[str, Any]()
        if stage is ARGUMENT:
            index = value.options.get("index") or Index.whole(value.shape)
            return value.having(shape, {}, index=Index(((0, 1, -1 - count), *index.axes), shape))
        for name, each in value.inputs.items():
            rank = len(each.shape) if each and name in stage.tables else count
            inputs[name] = each and (yield lift(each, rank + (stage.reach == "product")))
        if stage is JOIN:
            inputs = {
                n: relabelled(e, e.dtype, (*shape[:-1], e.columns)) for n, e in inputs.items()
            }
        if stage is TOTAL:
            how, op, by_column, kept = (
                value.options[n] for n in ("how", "op", "by_column", "kept")
            )
            kept = 1 + (kept and kept + count - len(value["x"].shape))
            return across_rows(how, inputs["x"], op, kept, by_column, shape)
        if any(value[name] in varying for name in stage.tables):
            if stage not in (GATHER, LOOKUP):
                refuse(f"{value.op} with a table for each item")
            index = Index(((0, 1, -1 - count),), grown((), count))
            first = ARGUMENT({}, {"name": numbers, "index": index}, layout_of("int32", index.shape))
            (name, table), *others = inputs.items()
            indices = [first, *(each for _, each in others)]
            inputs = {name: table, **{str(i): each for i, each in enumerate(indices)}}
        return value.having(shape, inputs)

    count = max(len(each.shape) for each in results if each in varying) if varying else 0
    count = max(count, 1, *(len(e.shape) for e in values if e.stage.reach in ("row", "tile")))
    count = max(count, *(len(e["x"].shape) for e in values if e.stage is TOTAL), 1)
    lifted = (unwind(lift(each, count)) for each in results)
    whole = (
        relabelled(e, e.dtype, grown(own.shape, count))
        for e, own in zip(lifted, results, strict=True)
    )
    return replace(found, results=tuple(whole))


def _summed(result: Value) -> Value | None:
    """The sum that a result is a multiple of. Parts of it add up to the whole."""
    value = result
    while value.stage in (SAME, SQUEEZE) or value.op in ("cast", "multiply", "divide", "negative"):
        first, *others = value.operands
        if value.op == "multiply" and first.layout.is_number:
            first, others = others[0], [first]
        constants = all(
            not any(e.stage is ARGUMENT and not e.layout.is_number for e in ancestors([o]))
            for o in others
        )
        if (
            not constants
            or value.layout.itemsize == 1
            or ("float" in value.dtype) != ("float" in first.dtype)
        ):
            return None
        value = first
    if value.stage.reach == "product":
        return value if value.options["eps"] is None else None
    return value if value.stage in (TOTAL, REDUCE) and value.options["how"] == "sum" else None


class Cuts:
    """Finds the axes along which a graph can be computed in parts, each from the arguments' parts.

    A result either has such an axis or is a sum over it.
    """

    def __init__(self, found: Trace, shapes: Mapping[str, Shape]) -> None:
        self.found, self.shapes, self.values = found, shapes, ancestors(found.results)
        self._joined: dict[Axis, Axis] = {}
        self._fixed: list[Axis] = []
        self._lost: dict[Value, list[Axis]] = {}  # the axes that each sum goes over
        for each in self.values:
            self._follow(each)
        fixed = {self._root(each) for each in self._fixed}
        for each in self.values:
            counts = Counter(self._roots(each, each.shape))
            fixed |= {root for root, count in counts.items() if count > 1}
        every = {root for name, shape in shapes.items() for root in self._roots(name, shape)}
        for result in found.results:
            own, total = {*self._roots(result, result.shape)}, _summed(result)
            for each in ancestors([result]):
                lost = {self._root(axis) for axis in self._lost.get(each, ())}
                own, fixed = (own | lost, fixed) if each is total else (own, fixed | lost)
            fixed |= every - own
        self._labels = {
            root: index for index, root in enumerate(r for r in self._order() if r in every - fixed)
        }

    def _order(self) -> list[Axis]:
        return [
            *dict.fromkeys(
                r for name, shape in self.shapes.items() for r in self._roots(name, shape)
            )
        ]

    def _root(self, axis: Axis) -> Axis:
        while axis in self._joined:
            axis = self._joined[axis]
        return axis

    def _roots(self, owner: Hashable, shape: Shape) -> Iterator[Axis]:
        return (self._root((owner, i)) for i in range(-len(shape), 0) if shape[i] != 1)

    def _join(self, a: Axis, b: Axis) -> None:
        if (a := self._root(a)) != (b := self._root(b)):
            self._joined[a] = b

    def _align(self, value: Value, operand: Value, axes: range, shift: int = 0) -> None:
        for axis in axes:
            if -axis + shift <= len(operand.shape) and operand.shape[axis - shift] != 1:
                self._join((value, axis), (operand, axis - shift))

    def _follow(self, value: Value) -> None:
        stage, axes = value.stage, range(-len(value.shape), 0)
        if stage is ARGUMENT and not value.layout.is_number:
            name = value.options["name"]
            shape, index = self.shapes[name], value.options.get("index") or Index.whole(value.shape)
            for axis, (start, step, to) in enumerate(index.axes, -len(shape)):
                if to and (start, step, shape[axis]) == (0, 1, value.shape[to]):
                    self._join((name, axis), (value, to))
                else:
                    self._fixed += [(name, axis), *[(value, to or 0)] * bool(to)]
            return
        if stage is TOTAL:
            x, kept = value["x"], value.options["kept"]
            for axis in range(kept):
                own = (
                    next((i for i in axes[:-1] if value.shape[i] != 1), 0)
                    if x.shape[axis] != 1
                    else 0
                )
                if own and sum(size != 1 for size in x.shape[:kept]) == 1:
                    self._join((value, own), (x, axis - len(x.shape)))
                else:
                    self._fixed += [(x, axis - len(x.shape)), *[(value, own)] * bool(own)]
            by_column = value.options["by_column"]
            self._align(value, x, axes[-1:] if by_column else range(0))
            self._lost[value] = [(x, i) for i in range(kept - len(x.shape), -by_column)]
            return
        by_rows = stage.reach in ("row", "tile") and stage is not SQUEEZE
        shift = int(stage.reach == "product" or stage is SQUEEZE)
        self._fixed += [(value, -1)] * (by_rows and value.columns != 1)
        for name, each in value.inputs.items():
            if each and name in stage.tables:
                self._fixed += [(each, axis) for axis in range(-len(each.shape), 0)]
            elif each:
                self._align(value, each, axes[:-1] if by_rows else axes, shift)
                self._fixed += [(each, -1)] * (by_rows and stage is not REDUCE)
        if stage is REDUCE:
            self._lost[value] = [(value["x"], -1)]
        elif stage.reach == "product":
            self._join((value["x"], -1), (value["weight"], -1))
            self._lost[value] = [(value["x"], -1)]

    def labels(self, owner: Hashable, shape: Shape) -> Labels:
        """Of an argument, by its name, or of a value."""
        axes = range(-len(shape), 0)
        return tuple(
            self._labels.get(self._root((owner, i))) if shape[i] != 1 else None for i in axes
        )

    def cut(self, parts: Mapping[Hashable, int]) -> Trace:
        """The graph of one part. A mean still divides by the whole count."""
        made: dict[Value, Value] = {}
        for each in self.values:
            labels = self.labels(each, each.shape)
            shape = tuple(
                n // parts.get(label, 1) for n, label in zip(each.shape, labels, strict=True)
            )
            inputs = {name: one and made[one] for name, one in each.inputs.items()}
            index = each.options.get("index")
            options = {"index": replace(index, shape=shape)} if index else {}
            made[each] = each if each.layout.is_number else each.having(shape, inputs, **options)
        return replace(self.found, results=tuple(made[each] for each in self.found.results))
