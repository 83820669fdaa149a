"""A call as it was queued, for a graph's history and for watchers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ..core.layout import Layout
from .views import View

Span = tuple[int, int]  # the addresses that an array lies between


@dataclass(frozen=True, eq=False, slots=True)
class Queued:
    """It keeps no array alive but the `indices`."""

    prepared: Any  # of dispatch/prepared.py; its sizes may be those of another call
    device: int
    layouts: Sequence[Layout | None]  # of what was passed: the inputs, and then `out` or its items
    many: bool
    scalars: Sequence[Any]
    spans: Sequence[Span | None]  # of the operands
    written: Sequence[Span]
    indices: dict[int, View]  # the integer inputs that may say how much work it was
    kernels: Sequence[tuple[str, int]]  # the symbol and the blocks of each launch

    @property
    def name(self) -> str:
        return str(self.prepared.operation.name)

    @classmethod
    def of(
        cls,
        prepared: Any,
        device: int,
        views: Sequence[View | None],
        passed: int,
        many: bool,
        scalars: Sequence[Any],
        extents: Sequence[Span],
        writes: Sequence[bool],
        kernels: Sequence[tuple[str, int]],
    ) -> "Queued":
        arrays = [None if each is None or each.is_number else each for each in views]
        pairs = zip(arrays, extents, strict=False)
        spans = [(each.ptr + low, each.ptr + high) if each else None for each, (low, high) in pairs]
        written = [span for span, its in zip(spans, writes, strict=True) if span and its]
        inputs = enumerate(arrays[: len(prepared.operation.input_names)])
        indices = {i: each for i, each in inputs if each and each.dtype in ("int32", "int64")}
        if prepared.operation.work is None:
            indices = {}
        layouts = [Layout.of(each) if each else None for each in views[:passed]]
        return cls(prepared, device, layouts, many, scalars, spans, written, indices, kernels)
