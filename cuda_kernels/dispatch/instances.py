"""An op with its scalars and shapes settled, as transformations and compilers need it."""

from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache
from typing import Any

from ..core.contract import Call
from ..core.layout import Layout
from ..core.plan import Plan
from ..runtime import callers
from .operation import Operation

Signature = tuple[Layout | None, ...]  # of each input: contiguous, or a number's
MOST_KEPT = 4096


@lru_cache(MOST_KEPT)
def _caller(operation: Operation) -> Callable[..., Any]:
    names = (*operation.input_names, *(each.name for each in operation.scalars))
    return callers.Loaded(operation, names, len(names), {})


class Instance:
    """It is called with all its inputs by position, and returns a tuple of what it makes."""

    def __init__(self, operation: Operation, values: Sequence[Any], signature: Signature) -> None:
        self.operation, self.values, self.signature = operation, tuple(values), signature
        self.name = operation.name
        self.scalars = {s.name: s.decode(v) for s, v in zip(operation.scalars, values, strict=True)}

    def __repr__(self) -> str:
        return self.name

    @cached_property
    def call(self) -> Call:
        return self.operation.bind(self.signature, None, self.operation.options(self.values))

    @cached_property
    def results(self) -> dict[str, Layout]:
        """Without those that an input stands in for."""
        given = self.call.given
        return {e.name: own for e in self.call.contract.outputs if (own := given[e.name])}

    def __call__(self, *inputs: Any, out: Sequence[Any] | None = None, stream: Any = None) -> Any:
        contract, given = self.call.contract, None
        if out is not None:
            outs = dict(zip(self.results, out, strict=True))
            listed = tuple(outs.get(each.name) for each in contract.outputs)
            given = listed if contract.returns_tuple else listed[0] if listed else None
        made = _caller(self.operation)(*inputs, *self.scalars.values(), out=given, stream=stream)
        if isinstance(made, Plan):  # within `explain`
            return made
        pairs = zip(contract.outputs, made if contract.returns_tuple else [made], strict=False)
        return tuple(array for each, array in pairs if each.name in self.results)

    def returned(self, made: Sequence[Any], inputs: Sequence[Any]) -> list[Any]:
        """The op's own results, given what this made of these inputs."""
        named = dict(zip(self.results, made, strict=False))
        named |= zip(self.operation.input_names, inputs, strict=True)
        outputs = self.call.contract.outputs
        return [named[e.name] if e.name in self.results else named[e.given or ""] for e in outputs]

    def under(self, signature: Signature) -> "Instance":
        return instance_of(self.operation, self.values, signature)


class _Values(tuple[Any, ...]):
    """Scalars as a key. None reaches a kernel as NaN, which is not equal to itself."""

    def __hash__(self) -> int:
        return hash(repr(self))

    def __eq__(self, other: object) -> bool:
        return repr(self) == repr(other)


_kept = lru_cache(MOST_KEPT)(Instance)


def instance_of(operation: Operation, values: Sequence[Any], signature: Signature) -> Instance:
    """Equal arguments give the same object, so that what is derived from it can be kept."""
    return _kept(operation, _Values(values), signature)
