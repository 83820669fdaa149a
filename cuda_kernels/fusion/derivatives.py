"""Reverse-mode differentiation of a traced graph. The gradients are more values of that graph.

A gradient keeps any axes along which its value was broadcast. Sums over those are linear, so they
wait until an argument is reached, where they are reductions across rows.
"""

from collections.abc import Collection, Iterable, Iterator
from typing import Any, NoReturn

from ..core.layout import Shape
from ..dispatch.requests import Request, asking
from .arrays import Traced
from .errors import NoGradient
from .indexing import JOIN, sliced
from .primitives import apply, common_shape, converted, full
from .reductions import along_rows
from .trace import Tracer
from .values import ARGUMENT, Value, ancestors, rebuilt, relabelled, traced

Pairs = Iterable[tuple[Value, Value]]  # values, each with a part of its gradient
Parts = dict[Shape, Value]  # of one gradient, by their shapes


def add_part(parts: Parts, g: Value) -> None:
    parts[g.shape] = apply("add", parts[g.shape], g) if g.shape in parts else g


class Differentiation:
    """For the `wanted` arguments. A subclass can store values, and so take every stage."""

    def __init__(self, op: str, wanted: Collection[str]) -> None:
        self.op, self.wanted = op, wanted
        self.reached: dict[Value, Parts] = {}  # the views of those arguments
        self.replaced: dict[Value, Value] = {}  # what derivatives read in place of a value
        self._active: dict[Value, bool] = {}

    def is_active(self, value: Value) -> bool:
        """Whether it depends on a wanted argument. An integer does only through `quantize`."""
        for each in ancestors([value], lambda e: () if e in self._active else e.operands):
            if each not in self._active:
                before = [one for one in each.operands if self._active[one]]
                own = each.stage is ARGUMENT and each.options["name"] in self.wanted
                opaque = each.stage.spell and not each.stage.derivative
                whole = each.dtype != "bool" and any(opaque or "int" in e.dtype for e in before)
                self._active[each] = own or (bool(before) and "float" in each.dtype) or whole
        return self._active[value]

    def run(self, seeds: Pairs) -> None:
        seeds = list(seeds)
        pending: dict[Value, Parts] = {}
        order = ancestors(value for value, _ in seeds)
        known = set(order)

        def give(value: Value, g: Value) -> None:
            if not (self.is_active(value) and value.layout.nbytes):
                return
            if value not in known:  # a derivative has made it
                return self.run([(value, g)])
            g = converted(g, value.held) if "float" in value.dtype else g
            g = relabelled(g, g.dtype, common_shape(self.op, [value, g]))
            waits = value.stage.reach == "element" and (
                g.total or value.layout.nbytes == value.layout.itemsize
            )
            if value.columns == 1 != g.columns and not waits:
                g = along_rows("sum", self.settled(g), "a gradient")
            add_part(
                (self.reached if value.stage is ARGUMENT else pending).setdefault(value, {}), g
            )

        for pair in seeds:
            give(*pair)
        for value in reversed(order):
            for g in pending.pop(value, {}).values():
                if "float" not in value.dtype:
                    self.refuse(
                        [e for e in ancestors([value]) if self.is_active(e) and e.stage.spell][-1]
                    )
                for pair in self.derive(
                    value, g if value.stage.reach == "element" else self.settled(g)
                ):
                    give(*pair)

    def refuse(self, value: Value) -> NoReturn:
        within = f", in {self.op}," * (value.op != self.op)
        raise NoGradient(f"{value.op}{within} has no gradient{value.line or '' if within else ''}")

    def settled(self, g: Value) -> Value:
        """The same, fit to be used along rows."""
        return g

    def primal(self, value: Value) -> Value:
        return rebuilt([value], self.replaced)[0]

    def derive(self, value: Value, g: Value) -> Pairs:
        return list(self._by_stage(value, g))

    def _by_stage(self, value: Value, g: Value) -> Iterator[tuple[Value, Value]]:
        if value.stage is JOIN:
            first = 0
            for part in value.operands:
                if self.is_active(part):
                    yield part, sliced(g, first, first + part.columns)
                first += part.columns
            return
        if value.stage.derivative is None:
            self.refuse(value)
        given: dict[str, Any] = {n: e and Traced(self.primal(e)) for n, e in value.inputs.items()}
        found = value.stage.derivative(
            g=Traced(g), result=Traced(self.primal(value)), **given, **value.options
        )
        # A function stands for work that may be refused. It yields parts of its input instead.
        for name, each in found.items():
            if self.is_active(value[name]):
                pairs = each() if callable(each) else [(value[name], each)]
                yield from ((traced(one, self.op), traced(own, self.op)) for one, own in pairs)


def slope_of(result: Value, name: str, op: str) -> Value:
    """The derivative of one number by the argument `name`."""
    differentiation = Differentiation(op, [name])
    found = full((), 0, "float32")
    with asking(Request(tracer=Tracer())):
        differentiation.run([(result, full((), 1, "float32"))])
        parts = [g for each in differentiation.reached.values() for g in each.values()]
        for index, g in enumerate(parts):
            found = apply("add", found, g) if index else g
    return found
