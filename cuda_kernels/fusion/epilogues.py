"""Write the work that follows a product as a function for the GEMM's epilogue."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from .. import runtime
from ..core.layout import Layout, Shape
from ..core.params import Struct
from ..engines.gemm.matrices import Function, Matrices
from ..engines.rows.arrays import RowArray, operand_type
from .errors import refuse
from .gathers import LOOKUP
from .indexing import FOLLOWS
from .primitives import c_type, unrounded
from .shaping import computed_inputs
from .terms import Fields, Term, Translation, as_words, contract, in_order, read_words, statements
from .values import ARGUMENT, Recursion, Value, ancestors

ROW, COLUMN, SUM = 1, 2, 4  # a term's axes
MOST_WORDS = 8  # for a row, and for a column
MOST_BOXED = 2  # results beside the first that go out by TMA


class Epilogue(Translation):
    """`gemm/functions.cuh` has the form. The first `batches` axes of `shape` number matrices.

    `halves` says of each product which of a gated GEMM's two sums it is.
    """

    def __init__(
        self,
        shape: Shape,
        batches: int,
        halves: Mapping[Value, int],
        results: Mapping[str, Value],
        operands: Mapping[str, str],
        given: Mapping[str, Layout],
    ) -> None:
        super().__init__(Fields(), operands, given)
        self.shape, self.batches, self.halves = shape, batches, halves
        self.line, self.gated = next(iter(halves)).line, any(halves.values())
        self.quick = all(e.held == "float32" != e.dtype for e in results.values())
        self.headers = sorted({each.stage.header for each in ancestors(results.values())} - {""})
        self.arrays: list[RowArray] = []
        self._loads: dict[Any, Term] = {}
        self._elements: dict[Term, int] = {}  # the place in `arrays` of each of the result's shape
        self._norm = self.term("1.0f", type="float", axes=ROW)

        names = sorted(results, key=lambda name: given[name].itemsize != 2)
        for name, field in zip(names, ("y", *names[1:]), strict=True):
            if given[name].itemsize > 4:
                what = f"a result of {given[name].dtype} beside a product"
                refuse(what, "give it 32 bits or fewer with astype", results[name].line)
            self._array(field, name, given[name], 0)
        self.results, self.roots = names[1:], [self.translate(unrounded(results[n])) for n in names]
        contract(self.roots)
        self.loaded = self._place_elements()
        self.row_terms, self.column_terms = self._hoist()

    def _array(self, field: str, operand: str, layout: Layout, offset: int) -> None:
        self.fields.sources[field] = operand
        self.arrays.append(RowArray(field, layout.broadcast_to(self.shape), offset=offset))

    def _load(self, value: Value) -> Term:
        (name, layout, offset), index = self.located(value), value.options.get("index")
        sizes = zip(value.shape[::-1], self.shape[::-1], strict=False)
        varies = [ours == whole for ours, whole in sizes] + [False] * len(self.shape)
        by_row = any(varies[1 : len(self.shape) - self.batches])
        axes = COLUMN * varies[0] | ROW * (by_row or (not varies[0] and any(varies)))
        if index or value.shape != self.shape:
            self.tables.add(name)
        key = name, index and index.key
        if key not in self._loads:
            field = f"array{len(self._loads)}"
            self._array(field, name, layout, offset)
            text = f"reinterpret_cast<i64>(p.{field}.data)"
            text += f" + batch_offset<Batches>(p.product, p.{field}, batch)" * (axes > 0)
            text += f" + row_offset(p.product.leading, p.{field}, row)" * (axes == ROW)
            text += f" + column * p.{field}.step" * (axes == COLUMN)
            term = self._loads[key] = self.element(layout, self.term(text, type="i64", axes=axes))
            if axes == ROW | COLUMN:
                self._elements[term] = len(self.arrays) - 1
        return self._loads[key]

    def other(self, value: Value, place: Any) -> Recursion[Term]:
        if value.stage is ARGUMENT:
            return self._load(value)
        if value in self.halves:
            term = self.term(f"e.sums[{self.halves[value]}]", type=c_type(value.dtype), axes=7)
            if value.options["eps"] is None:
                return term
            return self.term("{0} * {1}", term, self._norm, type="float")
        if value.stage is not LOOKUP:
            advice = "only elementwise work may follow a product; use two calls"
            refuse(f"{value.op} beside a product", advice, value.line)
        indices = []
        for each in computed_inputs(value):
            indices.append((yield self.visit(each, place)))
        column = [self.term("column", type="i64", axes=COLUMN)] * (value.columns > 1)
        return self.peek(value[FOLLOWS], [*indices, *column])

    def _place_elements(self) -> list[str]:
        """Two arrays can take the quick ways of the gate and the residual. Return the others."""
        free, loaded = ["residual", "gate"], list[str]()
        by_size = sorted(self._elements.items(), key=lambda e: -self.arrays[e[1]].layout.itemsize)
        for term, place in by_size:
            array = self.arrays[place]
            if array.layout.itemsize > 4 or not free:
                start = f"e.starts.others[{len(self.results) + len(loaded)}]"
                term.operands[
                    0
                ].text = f"reinterpret_cast<i64>({start}) + column * p.{array.name}.step"
                loaded.append(array.name)
                continue
            repeats = array.layout.strides[-2:-1] == (0,)  # which the gate is made for
            slot = free.pop(-repeats)
            self.fields.sources[slot] = self.fields.sources.pop(array.name)
            self.arrays[place] = replace(array, name=slot)
            term.text, term.operands = f"e.{slot}", ()
        return loaded

    def _hoist(self) -> tuple[list[Term], list[Term]]:
        """The last terms that vary only by row or by column, and those that read one number."""

        def is_apart(term: Term) -> bool:
            return term.axes in (ROW, COLUMN) and term.text != "column"

        found = in_order(self.roots, lambda term: term.axes in (0, ROW, COLUMN))
        rows, columns = ([e for e in found if is_apart(e) and e.axes == a] for a in (ROW, COLUMN))
        rows.sort(key=lambda term: term is not self._norm)
        for term in found:
            if not term.axes and any(each.name == "gather" for each in in_order([term])):
                (columns if len(columns) < 2 << self.gated or rows else rows).append(term)
        if max(len(as_words(rows)), len(as_words(columns)) >> self.gated) > MOST_WORDS:
            what = "a product with so many values for each row or column"
            refuse(what, f"the limit is {4 * MOST_WORDS} bytes of either", self.line)
        return rows, columns

    def function(self, matrices: Matrices) -> Function:
        boxed = [name for name in self.results if matrices.takes_boxes(name)][:MOST_BOXED]
        columns = -(-len(as_words(self.column_terms)) // (1 + self.gated))
        arrays = (tuple(each) for each in (self.results, boxed, self.loaded))
        return Function(len(as_words(self.row_terms)), columns, *arrays)

    def finish(self, matrices: Matrices, base: Struct) -> Struct:
        """Settle `text`, the parts of epilogue.cu, and return the kernel's parameter."""
        function, structs = matrices.function, runtime.generated("contracts").STRUCTS
        assert function is not None
        maps = {
            f"{n}{e}_map": structs["ck::TensorMap"] for n in function.boxed for e in ("", "_rest")
        }
        arrays = {e.name: structs["ck::Array"] for e in self.arrays if e.name not in base.offsets}
        self.fields.kinds = maps | arrays | self.fields.kinds

        def other(index: int, name: str) -> str:
            kind = operand_type(matrices[name].dtype, matrices.access(name))
            if name not in function.boxed:
                return f"visit(OtherResult<{index}, {kind}>{{}});"
            return (
                f"visit(OtherResult<{index}, {kind}, true>{{&p.{name}_map, &p.{name}_rest_map}});"
            )

        count = 1 + self.gated
        known = read_words(self.row_terms, lambda i: f"e.row.at[{i}]")
        known |= read_words(self.column_terms, lambda i: f"e.columns[{i % count}].at[{i // count}]")
        self.text = {
            "fields": self.fields.declarations(),
            "batched": str(bool(self.batches)).lower(),
            "gated": str(self.gated).lower(),
            "row_words": function.row_words,
            "column_words": function.column_words,
            "results": len(self.roots),
            "count": len(self.results) + len(self.loaded),
            "arrays": "".join(
                f"i == {i} ? p.{n} : " for i, n in enumerate([*self.results, *self.loaded])
            ),
            "others": "\n    ".join(other(*each) for each in enumerate(self.results)),
            "of_row": _body(self.row_terms, {}),
            "of_column": _body(self.column_terms, {}, self.gated),
            "apply": _body(self.roots, known),
        }
        return self.fields.struct("ck::linear::Params", base)


def _body(terms: Sequence[Term], known: Mapping[Term, str], halves: bool = False) -> str:
    """Return the terms as `Words`. With `halves`, a column and its partner share them out."""
    lines, names = statements(terms, known)
    words = [f"math::word<{part}>({names[terms.index(term)]})" for term, part in as_words(terms)]
    if halves:
        words = [
            f"up ? {b} : {a}" for a, b in zip(words[::2], [*words[1::2], "0.0f"], strict=False)
        ]
    return "\n    ".join([*lines, f"return {{{', '.join(words)}}};"])
