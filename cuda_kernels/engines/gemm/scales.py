"""What the shapes of a GEMM's scales mean. weights.cuh is the device's side."""

from collections.abc import Sequence
from dataclasses import replace

from ...core.layout import Layout, Shape

NIBBLES = "uint8"  # the dtype of a weight that has two 4-bit codes in each element
BLOCK = 128  # columns, and rows of a weight, that share a scale of 8-bit numbers
CHUNK = 32  # columns of 4-bit codes that are stored together


def blocks(size: int) -> int:
    return (size + BLOCK - 1) // BLOCK


def is_along_k(dtype: str, n: int, scale: Shape) -> bool:
    """Whether a weight's scale of this shape is one that an epilogue cannot apply."""
    return dtype == NIBBLES or (len(scale) > 1 and (scale[-1] > 1 or scale[-2] not in (1, n)))


def transposed(layout: Layout) -> Layout:
    def swapped(axes: Sequence[int]) -> Shape:
        return (*axes[:-2], axes[-1], axes[-2])

    return replace(layout, shape=swapped(layout.shape), strides=swapped(layout.strides))
