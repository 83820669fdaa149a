"""Order the terms of a row kernel, choose which tiles stay in registers, and write the body.

A term that varies along the row is computed anew within each reduction or store that needs it,
unless it is kept as a tile. All others are computed once for the row.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

from ..engines.rows.job import Job
from .terms import Term, contract, in_order, statements

CHEAP = 5  # instructions, up to which computing a term again is better than keeping it
COSTLY = 80  # and beyond which a thread's vectors are computed in turn


def _is_declared(term: Term) -> bool:
    return term.kind != "scalar" or not term.axes or "kept" in term.more


def _cone(term: Term) -> list[Term]:
    """What a declared term computes for each element, and the declared terms that it reads."""
    return in_order(term.operands, _is_declared)


def _keep_costly(terms: Sequence[Term]) -> None:
    """Keep what several passes need, if it is dear and the last of what they share."""
    while True:
        passes: dict[Term, set[Term]] = {}
        for term in filter(_is_declared, terms):
            for each in _cone(term):
                passes.setdefault(each, set()).add(term)
        for term in reversed(terms):
            if _is_declared(term) or len(passes[term]) < 2:
                continue
            cone = [each for each in _cone(term) if not _is_declared(each)]
            if term.cost + sum(each.cost for each in cone) > CHEAP:
                term.more["kept"] = True
                break
        else:
            return


def _levels(terms: Sequence[Term]) -> dict[Term, tuple[int, int]]:
    """The reductions before each term, and its turn after those: loads come as soon as they can."""
    found: dict[Term, tuple[int, int]] = {}
    for term in terms:
        before = max((found[each] for each in term.operands), default=(0, 0))
        if term.more.get("reductions"):
            found[term] = before[0] + 1, 0
        else:
            turn = 2 if term.axes and term.kind != "load" else int(bool(term.operands))
            found[term] = max(before, (before[0], turn))
    return found


class Body:
    """The lines of the function that `for_each_row` calls. Making it completes the job."""

    def __init__(self, sinks: Sequence[Term], job: Job) -> None:
        contract(sinks)
        terms = in_order(sinks)
        _keep_costly(terms)
        levels = _levels(terms)
        declared = [each for each in terms if _is_declared(each) and each.kind != "sink"]
        self.order = [*sorted(declared, key=levels.__getitem__), *sinks]
        self.names = {term: f"v{index}" for index, term in enumerate(self.order)}
        self.readers: dict[Term, list[Term]] = {each: [] for each in self.order}
        for term in self.order:
            for each in filter(_is_declared, _cone(term)):
                self.readers[each].append(term)
        self.late = [
            each
            for each, readers in self.readers.items()
            if each.more.get("cached")
            and len(readers) == 1
            and levels[readers[0]][0]
            > (readers[0].kind == "fold" or "reductions" in readers[0].more)
        ]
        fields = {each.more["field"] for each in self.late}
        job.arrays = [replace(each, weight=each.name in fields) for each in job.arrays]
        job.reductions = sum(each.more.get("reductions", 0) for each in terms)
        stores = any(each.written and each.role == "row" for each in job.arrays)
        job.waits = max(level for level, _ in levels.values()) > 1 and not stores
        job.floats = max(job.floats, self._most_words())

        self.lines: list[str] = []
        for (kind, _), run in groupby(
            self.order, lambda each: (each.kind, levels[each][0] * (each.kind == "fold"))
        ):
            group = [*run]
            if kind == "sink":  # since a store may overwrite what is loaded late
                self._make_ready(group)
            for term in group:
                self._declare(term)
            if kind == "fold":
                self._reduce(group)

    def _most_words(self) -> int:
        """For each column, at the times when a tile of computed values is alive."""
        place, most = {term: index for index, term in enumerate(self.order)}, 0.0
        tiles = [each for each in self.order if each.axes and each.kind != "sink"]
        for kept in (each for each in tiles if each.kind == "scalar"):
            if all(each.kind == "tile" and each.axes for each in self.readers[kept]):
                continue  # a stage takes it at once
            alive = (
                each.more.get("words", 2 if each.type[-2:] in ("64", "le") else 1)
                for each in tiles
                if place[each] <= place[kept] < max(map(place.__getitem__, self.readers[each]))
                and each not in self.late
            )
            most = max(most, sum(alive))
        return math.ceil(most)

    def _make_ready(self, readers: Sequence[Term]) -> None:
        for term in self.late:
            if self.readers[term][0] in readers and self.names[term][0] == "v":
                self.lines.append(f"const auto w{self.names[term]} = ready({self.names[term]});")
                self.names[term] = f"w{self.names[term]}"

    def _function(self, term: Term, own: bool = False) -> str:
        """Spell a function of a slot and an element. With `own`, it computes a kept term."""
        cone = _cone(term) if own else in_order([term], _is_declared)
        known = {
            each: self.names[each] + "(slot, i)" * bool(each.axes)
            for each in cone
            if _is_declared(each)
        }
        lines, (name,) = statements([term], known)
        return "\n      ".join(["[&](int slot, int i) {", *lines, f"return {name};"]) + "\n    }"

    def _operand(self, user: Term, term: Term) -> str:
        if user.more.get("each") or user.kind == "fold":
            return self.names[term] if term is not user.operands[-1] else self._function(term)
        if user.kind != "sink" or (term.axes and _is_declared(term)):
            return self.names[term]
        cost = sum(each.cost for each in in_order([term], _is_declared) if not _is_declared(each))
        start = "generate_in_turn(row, " if cost > COSTLY and user.more["full"] else "generate<S>("
        return f"{start}{self._function(term)})"

    def _declare(self, term: Term) -> None:
        self._make_ready([term])
        name = self.names[term]
        if term.kind == "scalar" and term.axes:
            self.lines.append(f"auto {name} = generate<S>({self._function(term, own=True)});")
            return
        text = term.text.format(*(self._operand(term, each) for each in term.operands))
        if term in self.late:
            text = text.replace("row.load(", "row.load_weight(")
        kind = f"const {term.type}" if term.kind == "scalar" else "auto"
        self.lines.append(f"{text};" if term.kind == "sink" else f"{kind} {name} = {text};")

    def _reduce(self, folds: list[Term]) -> None:
        """Those that do not depend on each other go in pairs."""
        short = [each for each in folds if each.more["short"]]
        paired = short[: len(short) // 2 * 2]
        for pair in zip(paired[::2], paired[1::2], strict=True):
            given = (f"{self.names[each.operands[0]]}, {self.names[each]}" for each in pair)
            self.lines.append(f"over_row(row, {', '.join(given)});")
        for each in (each for each in folds if each not in paired):
            name, op = self.names[each], self.names[each.operands[0]]
            self.lines.append(f"{name} = over_row(row, {op}, {name});")
