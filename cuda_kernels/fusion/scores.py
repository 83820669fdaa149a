"""Trace attention's score and mask functions, and write them for its kernels."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from ..core.params import Struct
from ..core.units import Unit
from ..engines.attention.heads import Mods
from .arrays import Traced
from .derivatives import slope_of
from .errors import refuse
from .kernels import fill
from .operation import signature_of
from .primitives import converted, full
from .terms import Fields, Term, Translation, as_words, in_order, read_words, statements
from .trace import Trace, Tracer, evaluate, trace_with
from .values import ARGUMENT, Recursion, Stage, Value, ancestors, layout_of

# A term's axes. One that varies by DISTANCE reads the query and the key only through `k - q`.
BATCH, HEAD, QUERY, KEY, DISTANCE, SCORE = (1 << bit for bit in range(6))
_GIVEN = {
    "score": ("score", SCORE),
    "batch": ("row.batch", BATCH),
    "head": ("row.head", HEAD),
    "q_index": ("row.query", QUERY),
    "k_index": ("key", KEY),
}
_BY_KEY = KEY | DISTANCE | SCORE
_SIGNS = {"add": (1, 1), "subtract": (1, -1), "negative": (-1,)}
_PLAIN = {"add": "{0} + {1}", "subtract": "{0} - {1}", "multiply": "{0} * {1}"}
# What ranges.cuh has for integers and for bools.
_COMPARING = ("less", "less_equal", "greater", "greater_equal", "equal", "not_equal")
_OF_EITHER = (*_COMPARING, "maximum", "minimum", "where")
_OF_INTEGERS = (*_OF_EITHER, *_SIGNS, "absolute")
_OF_BOOLS = (*_OF_EITHER, "invert", "bitwise_and", "bitwise_or")
MOST_TABLES = MOST_BY_KEY = 2
CHEAP = 4  # instructions, up to which a term is computed for each score


def _trace(op: str, name: str, function: Callable[..., Any], added: Mapping[str, Any]) -> Trace:
    given = {key: layout_of("float32" if key == "score" else "int32") for key in _GIVEN}
    if name == "mask_mod":
        del given["score"]

    def call(arguments: dict[str, Any]) -> Any:
        copies = (Traced(e._traced) if key in given else e for key, e in arguments.items())
        returned = function(*copies)
        return Traced(full((), returned, "bool")) if isinstance(returned, bool) else returned

    found = trace_with(Tracer(), f"{op}: {name}", call, {**given, **added})
    value = found.results[0]
    if found.updates:
        refuse(f"changing {found.updates[0]} in {name}", "it may only read", found.results[-1].line)
    if found.returns_tuple or value.shape or (value.dtype == "bool") != (name == "mask_mod"):
        wanted = "a bool, such as a comparison" if name == "mask_mod" else "a number"
        made = "a tuple" if found.returns_tuple else repr(Traced(value))
        raise TypeError(f"{op}: {name} returned {made}; for each score it must return {wanted}")
    return found


def _cost(term: Term, known: Callable[[Term], bool] = lambda term: False) -> int:
    return sum(each.cost for each in in_order([term], known) if not known(each))


def _last(roots: Iterable[Term], suits: Callable[[Term], bool]) -> list[Term]:
    """Those that suit, and that the roots need other than through another such."""
    return [*filter(suits, in_order(roots, suits))]


def _reads(terms: Iterable[Term]) -> tuple[str, ...]:
    axes = [each.axes for each in terms]
    return tuple(name for name in ("batch", "head") if any(a & _GIVEN[name][1] for a in axes))


def _by_key(term: Term) -> bool:
    return term.axes & ~BATCH == KEY


def _has_range(term: Term) -> bool:
    return term.type not in ("float", "double", "u64")


class ScoreFunctions(Translation):
    """`functions` has `score_mod` and `mask_mod`, and `added` the layouts of their arguments."""

    def __init__(
        self,
        op: str,
        functions: Mapping[str, Any],
        added: Mapping[str, Any],
        base: Struct,
        quick: bool,
        backward: bool = False,
    ) -> None:
        super().__init__(Fields(), {name: name for name in added}, added)
        self.quick, self._slopes = quick, dict[Term, tuple[int, int] | None]()
        shapes = dict(zip(added, signature_of([*added.values()]), strict=True))
        traces = {
            n: _trace(op, n, each, shapes) for n, each in functions.items() if each is not None
        }
        self.bounds = [bound for each in traces.values() for bound in each.bounds]
        self.results = {name: each.results[0] for name, each in traces.items()}
        if "score_mod" in traces:
            self.results["score_mod"] = converted(self.results["score_mod"], "float32")
            if backward:
                self.results["slope"] = slope_of(self.results["score_mod"], "score", op)
        self.score, self.mask, self.slope = (
            self.translate(self.results[name]) if name in self.results else self.term(otherwise)
            for name, otherwise in (("score_mod", "score"), ("mask_mod", "true"), ("slope", "1.0f"))
        )
        self.reads = _reads([self.score, self.mask])
        by_row = _last([self.score, self.mask], lambda term: not term.axes & _BY_KEY)
        dear = (each for each in by_row if _cost(each) > 2)
        self.kept = {term: f"row.kept{index}" for index, term in enumerate(dear)}
        self.tabled = [
            each
            for each in _last([self.score], lambda t: t.axes & (QUERY | _BY_KEY) == DISTANCE)
            if each.type in ("float", "i32", "bool")
            and _cost(each, lambda t: not t.axes & _BY_KEY) > CHEAP
        ][:MOST_TABLES]
        self.by_key = [e for e in _last([self.mask], _by_key) if _cost(e) > CHEAP][:MOST_BY_KEY]
        self.mods = Mods(
            scores="score_mod" in traces,
            masks="mask_mod" in traces,
            mask_reads=_reads([self.mask]),
            tables=len(self.tabled),
            table_reads=_reads(self.tabled),
        )
        self.base, self.struct = base, self.fields.struct("ck::attention::Params", base)

    def term(self, text: str, *operands: Term, **more: Any) -> Term:
        """Follow sums of the two indices, to find those in which only their distance is left."""
        term = super().term(text, *operands, **more)
        if term not in self._slopes:
            slopes: Any = [self._slopes[each] for each in operands]
            slope: Any = None if operands else (int(term.axes == QUERY), int(term.axes == KEY))
            if term.name in _SIGNS and term.type in ("i32", "i64") and None not in slopes:
                slope = tuple(np.dot(_SIGNS[term.name], slopes).tolist())
                if any(slope) and not sum(slope):
                    term.axes = term.axes & ~(QUERY | KEY) | DISTANCE
            self._slopes[term] = slope if term.axes & (QUERY | KEY) else (0, 0)
        return term

    def code(self, stage: Stage, operands: Sequence[Term]) -> str:
        """Only what follows from the score is contracted, and quick: the rest may be an index."""
        if not any(each.axes & SCORE for each in operands):
            return stage.code
        plain = stage.name in _PLAIN and operands[0].type == "float"
        return _PLAIN[stage.name] if plain else super().code(stage, operands)

    def other(self, value: Value, place: Any) -> Recursion[Term]:
        yield from ()
        if value.stage is not ARGUMENT or value.shape:
            what = "an array" if value.stage is ARGUMENT else f"{value.op} along an axis"
            advice = "it works on one score, so give an array an index for each axis"
            refuse(f"{what} in a score or mask function", advice, value.line)
        if (name := value.options["name"]) not in _GIVEN:
            return self.peek(value, [])
        text, axes = _GIVEN[name]
        return self.term(text, type="float" if axes == SCORE else "i32", axes=axes)

    def _bound(self) -> dict[str, object]:
        """The mask in intervals, from those of the terms that vary only by row or only by key."""

        def by_row(term: Term) -> bool:
            return not term.axes & _BY_KEY

        def is_followed(term: Term) -> bool:
            kinds = {each.type for each in term.operands[term.name == "where" :]}
            known = _OF_BOOLS if kinds == {"bool"} else _OF_INTEGERS
            casts = term.name == "cast" and term.type != "bool"
            able = (term.name in known or casts) and all(map(_has_range, (term, *term.operands)))
            return able and not by_row(term) and not _by_key(term)

        terms = in_order([self.mask], lambda term: not is_followed(term))
        rows, keys = [*filter(by_row, terms)], [*filter(_by_key, terms)]
        names = {term: f"r{index}" for index, term in enumerate(terms)}
        lines = []
        for term in terms:
            text = f"Range::any<{term.type}>()"
            if is_followed(term):
                operands = ", ".join(names[each] for each in term.operands)
                text = f"ranges::{term.name}({operands}).as<{term.type}>()"
            elif term in rows or term in keys:
                text = f"rows[{rows.index(term)}]" if term in rows else f"keys[{keys.index(term)}]"
            lines.append(f"const Range {names[term]} = {text};")
        return {
            "row_ranges": len(rows),
            "key_ranges": len(keys),
            "add_row": self._body(rows, "ranges[{i}].add({0});", self.kept),
            "add_key": self._body(keys, "ranges[{i}].add({0});", {}),
            "bound": "\n    ".join([*lines, f"return {names[self.mask]};"]),
        }

    def _body(self, roots: Sequence[Term], use: str, known: Mapping[Term, str]) -> str:
        lines, names = statements(roots, known)
        return "\n    ".join([*lines, *(use.format(name, i=i) for i, name in enumerate(names))])

    def unit(self, file: str, kernels: tuple[str, ...]) -> Unit:
        looked_up = {
            t: f"math::from_words<{t.type}>(tabled[{i}])" for i, t in enumerate(self.tabled)
        }
        headers = sorted({each.stage.header for each in ancestors(self.results.values())} - {""})
        mods, words = self.mods, as_words(self.by_key)
        lines, names = statements([term for term, _ in words], {})
        lines += [
            f"words[{i}] = math::word<{part}>({names[i]});" for i, (_, part) in enumerate(words)
        ]
        shuffled = read_words(self.by_key, "words[{}]".format)
        text = fill(
            "scores.cu",
            self.struct,
            [file, *headers],
            base=self.base.name,
            fields=self.fields.declarations(),
            scores=str(mods.scores).lower(),
            masks=str(mods.masks).lower(),
            tables=mods.tables,
            table=" + ".join(
                [
                    "0",
                    *({"batch": "batch * survey.table_heads"}.get(n, n) for n in mods.table_reads),
                ]
            ),
            kept="\n    ".join(f"{term.type} kept{index};" for index, term in enumerate(self.kept)),
            of_row=self._body([*self.kept], "row.kept{i} = {0};", {}),
            of_distance=self._body(self.tabled, "values[{i}] = math::word<0>({0});", self.kept),
            tabled_score=self._body([self.score], "return {0};", self.kept | looked_up),
            score=self._body([self.score], "return {0};", self.kept),
            slope=self._body([self.slope], "return {0};", self.kept),
            key_words=len(words),
            of_key="\n    ".join(lines),
            mask=self._body([self.mask], "return {0};", self.kept | shuffled),
            **self._bound(),
        )
        return Unit(file.replace("/", "_"), text, kernels)

    def evaluate(self, added: Mapping[str, Any], *given: Any) -> tuple[Any, Any, Any]:
        """On the host, for arrays of scores and indices: new scores, which attend, and slopes."""
        arguments = {**added, **dict(zip(_GIVEN, given, strict=True))}
        found = dict(
            zip(self.results, evaluate([*self.results.values()], arguments, True), strict=True)
        )
        scores = np.broadcast_to(found.get("score_mod", given[0]), given[0].shape)
        return scores, found.get("mask_mod", True), found.get("slope", 1.0)
