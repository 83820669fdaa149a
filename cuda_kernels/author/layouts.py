"""The awkward layouts that `check` gives an op's arrays. `index` tells the arrays apart."""

from collections.abc import Callable
from dataclasses import replace

from ..core.layout import Layout


def _pitched(layout: Layout, step: int, pitch: int) -> Layout:
    rows = Layout.contiguous("uint8", (*layout.shape[:-1], pitch))
    return replace(layout, strides=(*rows.strides[:-1], step))


def _padded(layout: Layout, index: int) -> Layout:
    length = layout.shape[-1] * layout.itemsize
    return _pitched(layout, layout.itemsize, length + -length % 16 + 16 * (1 + index))


def _shifted(layout: Layout, index: int) -> Layout:
    size = layout.itemsize
    moved = replace(layout, misalignment=size * (1 + 2 * index) % 16)
    return _pitched(moved, size, (layout.shape[-1] + 1 + index) * size)


def _transposed(layout: Layout, index: int) -> Layout:
    turned = Layout.contiguous(layout.dtype, layout.shape[::-1])
    return replace(
        layout, strides=tuple(stride * (1 + index % 2) for stride in turned.strides[::-1])
    )


AWKWARD: dict[str, Callable[[Layout, int], Layout]] = {
    "padded": _padded,
    "shifted": _shifted,
    "unaligned": lambda layout, _: replace(layout, misalignment=1),
    "transposed": _transposed,
    "reversed": lambda layout, _: replace(layout, strides=tuple(-s for s in layout.strides)),
}
