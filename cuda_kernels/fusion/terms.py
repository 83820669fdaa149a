"""From values to C++: terms, each an expression of others, and the fields that they read."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from ..core import dtypes
from ..core.layout import Layout
from ..core.params import Field, Struct
from .errors import refuse
from .gathers import GATHER
from .primitives import INLINED, c_type
from .values import ARGUMENT, CONSTANT, SAME, Recursion, Stage, Value, ancestors, unwind

MOST_BYTES, MOST_SOURCES = 4096, 64  # of a kernel's parameter, and the addresses in it
_CODES = {"float": "f", "double": "d"}
_TYPES = {"f": "float", "d": "double", "q": "long long"}


@dataclass(eq=False)
class Term:
    """`text` has {0} and on for its operands. Equal terms are one object.

    `axes` has a bit for each way in which it varies; what those are is the kernel's own affair.
    """

    text: str
    operands: tuple["Term", ...] = ()
    type: str = "auto"
    axes: int = 0
    cost: int = 0
    name: str = ""  # of its primitive
    kind: Literal["scalar", "load", "tile", "fold", "sink"] = "scalar"
    more: dict[str, Any] = field(default_factory=dict)


def in_order(
    roots: Iterable[Term], known: Callable[[Term], bool] = lambda term: False
) -> list[Term]:
    """The roots and what they need, each after its operands, stopping at `known` terms."""
    return ancestors(roots, lambda term: () if known(term) else term.operands)


def contract(roots: Sequence[Term]) -> None:
    """Make one instruction of a sum and a product that has no other use.

    Left to the compiler, two copies of a term could differ in their last bit, and `x == x.max()`
    find nothing.
    """
    terms, uses = in_order(roots), dict.fromkeys(roots, 1)
    for each in (operand for term in terms for operand in term.operands):
        uses[each] = uses.get(each, 0) + 1
    for term in terms:
        if term.name not in ("add", "subtract") or term.type not in _CODES:
            continue
        for side, product in enumerate(term.operands):
            if product.name == "multiply" and uses[product] == 1 and product.axes == term.axes:
                signs = ["", "-" * (term.name == "subtract")]
                term.text = f"fma({signs[side]}{{0}}, {{1}}, {signs[1 - side]}{{2}})"
                term.operands, term.name = (*product.operands, term.operands[1 - side]), "fma"
                break


def statements(roots: Sequence[Term], known: Mapping[Term, str]) -> tuple[list[str], list[str]]:
    """Declare what the roots need beyond the `known` terms. Return the lines, and their names."""
    names: dict[Term, str] = {}
    lines: list[str] = []
    for term in in_order(roots, known.__contains__):
        text = known.get(term) or term.text.format(*(names[each] for each in term.operands))
        names[term] = text if text.isidentifier() else f"t{len(lines)}"
        lines += [f"const {term.type} {names[term]} = {text};"] * (names[term] != text)
    return lines, [names[each] for each in roots]


def as_words(terms: Sequence[Term]) -> list[tuple[Term, int]]:
    """Each with the parts that `math::word` cuts it into."""
    wide = ("double", "i64", "u64")
    return [(term, part) for term in terms for part in range(1 + (term.type in wide))]


def read_words(terms: Sequence[Term], word: Callable[[int], str]) -> dict[Term, str]:
    """Spell the terms from their words, given the text of each."""
    words = as_words(terms)
    parts = {t: ", ".join(word(i) for i, (own, _) in enumerate(words) if own is t) for t in terms}
    return {term: f"math::from_words<{term.type}>({text})" for term, text in parts.items()}


class Fields:
    """What a generated kernel adds to its parameter: numbers, addresses and other structs."""

    def __init__(self, start: Iterable[tuple[str, str | Struct]] = ()) -> None:
        self.kinds = dict(start)
        self.values: dict[str, Any] = {}
        self.sources: dict[str, str] = {}  # the operand whose address is added to a field
        self._names: dict[Any, str] = {}

    def add(self, stem: str, code: str, value: Any, source: str = "") -> str:
        plain = isinstance(value, int | float)
        key = code, source, repr(value) if plain else id(value)  # a symbol must not be looked at
        if key not in self._names:
            count = sum(name.startswith(stem) for name in self._names.values())
            name = self._names[key] = f"{stem}{count}"
            self.kinds[name], self.values[name] = code, value
            self.sources |= {name: source} if source else {}
        return self._names[key]

    def _ordered(self) -> list[tuple[str, str | Struct]]:
        return sorted(self.kinds.items(), key=lambda each: each[1] == "f")

    def struct(self, name: str, base: Struct | None = None) -> Struct:
        """With a `base`, which must be a multiple of 64 bytes, the struct derives from that."""
        fields, offset = [*base.fields] if base else [], base.size if base else 0
        for key, kind in self._ordered():
            fields.append(Field(key, offset, kind, None))
            offset += kind.size if isinstance(kind, Struct) else 4 if kind == "f" else 8
        size = offset + -offset % (64 if base else 8)
        if size > MOST_BYTES or len(self.sources) > MOST_SOURCES:
            refuse("so many slices and constants", "a kernel takes 4096 bytes; use two calls")
        return Struct(name, size, tuple(fields))

    def declarations(self) -> str:
        types = ((k.name if isinstance(k, Struct) else _TYPES[k], n) for n, k in self._ordered())
        return "\n  ".join(f"{kind} {name};" for kind, name in types)


class Translation:
    """Makes the terms of elementwise values. A kernel's subclass knows how to read its arguments.

    `operands` has the contract's name for each argument, and `given` the layouts by those names.
    """

    quick = False  # use the primitives' quick forms

    def __init__(
        self, fields: Fields, operands: Mapping[str, str], given: Mapping[str, Layout]
    ) -> None:
        self.fields, self.operands, self.given = fields, operands, given
        self.tables: set[str] = set()  # operands that are read at computed places
        self._terms: dict[Any, Term] = {}
        self._made: dict[tuple[Value, Any], Term] = {}

    def term(
        self, text: str, *operands: Term, type: str = "auto", axes: int = 0, **more: Any
    ) -> Term:
        key = text, operands, type
        if key not in self._terms:
            for each in operands if more.get("kind") != "fold" else ():
                axes |= each.axes
            self._terms[key] = Term(text, operands, type, axes, **more)
        return self._terms[key]

    def constant(self, number: Any, dtype: str = "int64") -> Term:
        kind = c_type(dtype)
        if kind == "bool":
            return self.term(str(bool(number)).lower(), type=kind)
        if kind not in _CODES and isinstance(number, int | float):
            number = (int(number) + (1 << 63)) % (1 << 64) - (1 << 63)
        elif isinstance(number, int):
            number = float(number)
        name = self.fields.add("constant", _CODES.get(kind, "q"), number)
        return self.term(f"p.{name}", type=kind)

    def located(self, value: Value) -> tuple[str, Layout, int]:
        """An argument's operand, and the layout and offset of this view of it."""
        name = self.operands[value.options["name"]]
        index, layout = value.options.get("index"), self.given[name]
        layout, offset = index.locate(layout) if index else (layout, 0)
        return name, layout, offset

    def address(self, name: str, offset: int, *steps: tuple[Term, int]) -> Term:
        """Of an operand's element: `steps` has indices, each with its stride."""
        found = self.term(f"p.{self.fields.add('address', 'q', offset, name)}", type="i64")
        for index, stride in sorted(steps, key=lambda each: each[0].axes):
            found = self.term(
                "{0} + {1} * {2}", found, index, self.constant(stride), type="i64", cost=2
            )
        return found

    def element(self, layout: Layout, address: Term) -> Term:
        aligned = not any(n % layout.itemsize for n in (layout.misalignment, *layout.strides))
        reader = f"math::element_at<{dtypes.DEVICE_TYPES[layout.dtype]}, {str(aligned).lower()}>"
        return self.term(
            reader + "({0})", address, type=c_type(layout.dtype), cost=8, name="gather"
        )

    def peek(self, table: Value, indices: Sequence[Term]) -> Term:
        name, layout, offset = self.located(table)
        self.tables.add(name)
        return self.element(
            layout, self.address(name, offset, *zip(indices, layout.strides, strict=False))
        )

    def translate(self, value: Value, place: Any = None) -> Term:
        return unwind(self.visit(value, place))

    def visit(self, value: Value, place: Any) -> Recursion[Term]:
        if (value, place) not in self._made:
            self._made[value, place] = yield self._make(value, place)
        return self._made[value, place]

    def _make(self, value: Value, place: Any) -> Recursion[Any]:
        stage = value.stage
        if stage is CONSTANT:
            return self.constant(value.options["value"], value.held)
        if stage is ARGUMENT and value.layout.is_number:
            bits = self.address(name := self.operands[value.options["name"]], 0)
            if self.given[name].dtype == "float32":  # as the ops take theirs
                return self.term("__uint_as_float({0})", bits, type="double")
            return self.term("math::number<double>({0})", bits, type="double")
        if stage.reach != "element" or stage is ARGUMENT:
            return (yield self.other(value, place))
        operands = []
        for name, each in value.inputs.items():
            if each is not None and name not in stage.gathered:
                operands.append((yield self.visit(each, self.inner(each, place))))
        if stage is SAME:
            return operands[0]
        if stage is GATHER:
            return self.peek(value["table"], operands)
        if stage.name in INLINED and value["1"].stage is CONSTANT and "int" in value.held:
            number = value["1"].options["value"]
            if isinstance(number, int) and abs(number) < 1 << 63:
                operands[1] = self.term(str(number), type=operands[1].type)
        return self.term(
            self.code(stage, operands),
            *operands,
            type=c_type(value.held),
            cost=stage.cost,
            name=stage.name,
        )

    def code(self, stage: Stage, operands: Sequence[Term]) -> str:
        return (self.quick and stage.quick) or stage.code

    def inner(self, operand: Value, place: Any) -> Any:
        """The place of an operand of an elementwise value."""
        return place

    def other(self, value: Value, place: Any) -> Recursion[Term]:
        """An array argument, or a value that is not elementwise."""
        raise NotImplementedError
