"""A call that is checked now and run later, as a framework's compiler needs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ..core import dtypes
from ..core.contract import Call
from ..core.layout import NUMBER, Layout
from .operation import Operation
from .requests import Request, asking

GENERATOR_STATE = Layout.contiguous("uint64", (3,))


def is_number(value: object) -> bool:
    """Whether an operand reaches the kernel by value."""
    if isinstance(value, np.generic):
        return dtypes.is_number(value)
    return isinstance(value, int | float) and not isinstance(value, bool)


class Deferred:
    """An op's or a fused function's arguments, taken where they would have been viewed."""

    inlines = False  # a fused function stays whole

    def __init__(self, op: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
        with asking(Request(tracer=self)):
            op(*args, **kwargs)

    def record(
        self, operation: Operation, arrays: Sequence[Any], values: Sequence[Any], passes_out: bool
    ) -> None:
        if passes_out:
            raise TypeError(f"{operation.name}: the compiler chooses out and stream; pass neither")
        self.operation, self.values = operation, values
        given = zip(operation.input_names, arrays, strict=True)
        self.inputs = {name: value for name, value in given if value is not None}

    @property
    def generators(self) -> list[str]:
        names = enumerate(self.operation.input_names)
        return [name for index, name in names if self.operation.generators >> index & 1]

    def label(self, name: str) -> str:
        return f"{self.operation.name}: {name}"

    def is_exact(self, name: str) -> bool:
        return bool(self.operation.exact >> self.operation.input_names.index(name) & 1)

    def _number(self, name: str) -> tuple[Layout, float]:
        """As `view_number` makes them."""
        value = self.inputs[name]
        if not self.is_exact(name):
            return NUMBER, float(np.float32(value)) if is_number(value) else 0.0
        whole = isinstance(value, int | np.integer)
        return replace(NUMBER, dtype="int64" if whole else "float64"), float(value)

    def layouts(self, arrays: Mapping[str, Layout]) -> list[Layout | None]:
        """Of all inputs, given that of each which is no number."""
        numbers = {name: self._number(name)[0] for name in self.inputs if name not in arrays}
        return [arrays.get(name) or numbers.get(name) for name in self.operation.input_names]

    def bind(self, arrays: Mapping[str, Layout]) -> Call:
        """Check the call, given the layout of each input that is no number."""
        operation = self.operation
        call = operation.bind(self.layouts(arrays), None, operation.options(self.values))
        for operand, name in zip(call.contract.inputs, operation.input_names, strict=True):
            if bound := call.bounds.get(operand.name):
                bound.check(self.label(name), self._number(name)[1])
        call.review(self.values)
        return call
