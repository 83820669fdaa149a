"""`QuantizedWeight`: the arrays of a 4-bit weight, kept together."""

from collections.abc import Callable
from typing import Any, Literal

import numpy as np

from ...core.errors import FormatError
from ...core.typing import Array, DTypeLike, StreamLike
from ...runtime import buffers, ops
from ...runtime.array import DeviceArray, host_array

VERSION = 1  # of the arrays' order, which a pickle records


class QuantizedWeight:
    """A weight of 4 bits in the kernels' own order, for `linear`, `grouped_linear` and `moe`.

    Make one with a `from_` method. Its arrays are in the library and on the device of those that it
    was made from. Leading axes, such as one of experts, carry over.

    Attributes
    ----------
    packed, scale, zero, order
        Its arrays: the codes, the groups' scales, any zero points, and any order of its columns.
    """

    __slots__ = ("order", "packed", "scale", "zero")

    def __init__(
        self, packed: Array, scale: Array, zero: Array = None, order: Array = None
    ) -> None:
        self.packed, self.scale, self.zero, self.order = packed, scale, zero, order

    @classmethod
    def from_float(
        cls,
        weight: Array,
        format: Literal["int4", "mxfp4"],
        *,
        group: int | None = None,
        symmetric: bool = False,
    ) -> "QuantizedWeight":
        """Round a weight of shape `(..., n, k)` to the nearest. `group` is 128, or 32 for MXFP4."""
        packed, scale, zero = ops.quantize_weight(weight, format, group=group, symmetric=symmetric)
        return cls(packed, scale, None if symmetric or format == "mxfp4" else zero)

    @classmethod
    def from_gptq(
        cls, qweight: Array, qzeros: Array, scales: Array, g_idx: Array = None
    ) -> "QuantizedWeight":
        """Read GPTQ's tensors, whose zero points are stored less one. Waits to read `g_idx`."""
        made = cls(*ops.pack_weight(qweight, scales, qzeros, format="gptq"))
        if g_idx is None or _is_in_order(g_idx, made.shape, made.group):
            return made
        order = ops.sort_by_expert(g_idx, made.shape[-1] // made.group)[2]
        packed, scale, zero = ops.pack_weight(qweight, scales, qzeros, format="gptq", order=order)
        return cls(packed, scale, zero, order)

    @classmethod
    def from_awq(cls, qweight: Array, qzeros: Array, scales: Array) -> "QuantizedWeight":
        """Read the tensors of AWQ's version `gemm`."""
        return cls(*ops.pack_weight(qweight, scales, qzeros, format="awq"))

    @classmethod
    def from_compressed_tensors(
        cls, weight_packed: Array, weight_scale: Array, weight_zero_point: Array = None
    ) -> "QuantizedWeight":
        """Read the tensors of the format `pack-quantized`, with 4 bits."""
        packed, scale, zero = ops.pack_weight(
            weight_packed, weight_scale, weight_zero_point, format="compressed-tensors"
        )
        return cls(packed, scale, None if weight_zero_point is None else zero)

    @classmethod
    def from_mxfp4(cls, blocks: Array, scales: Array) -> "QuantizedWeight":
        """Read MXFP4's tensors, as gpt-oss stores them."""
        return cls(*ops.pack_weight(blocks, scales, format="mxfp4")[:2])

    @property
    def arrays(self) -> tuple[Array, Array, Array, Array]:
        return self.packed, self.scale, self.zero, self.order

    @property
    def shape(self) -> tuple[int, ...]:
        """`(..., n, k)`."""
        return (*self.packed.shape[:-1], 2 * self.packed.shape[-1])

    @property
    def format(self) -> str:
        return "mxfp4" if str(self.scale.dtype).endswith("uint8") else "int4"

    @property
    def group(self) -> int:
        """The columns that share a scale."""
        return int(self.shape[-1] // self.scale.shape[-2])

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in self.arrays if each is not None)

    def dequantize(
        self, dtype: DTypeLike = "float32", *, stream: StreamLike | None = None
    ) -> Array:
        """The values that `linear` multiplies an `x` of this dtype by."""
        return ops.dequantize_weight(self, dtype, stream=stream)

    def map(self, function: Callable[[Array], Array]) -> "QuantizedWeight":
        """With `function` applied to each array, such as `to_device` or `cupy.asarray`."""
        return QuantizedWeight(*(None if each is None else function(each) for each in self.arrays))

    def __repr__(self) -> str:
        return f"<QuantizedWeight {self.format} of shape {self.shape}, groups of {self.group}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return QuantizedWeight._restore, (VERSION, *self.arrays)

    @classmethod
    def _restore(cls, version: int, *arrays: Array) -> "QuantizedWeight":
        if version != VERSION:
            known = f"this release reads up to {VERSION}, so upgrade cuda_kernels"
            cause = f"is too new: its format is {version}, and {known}"
            raise FormatError("this QuantizedWeight", cause)
        return cls(*arrays)

    def _parts(self, op: str, name: str, others: tuple[Any, ...]) -> tuple[Array, ...]:
        """For an op's wrapper, given what it has for the inputs that these go to."""
        for part, other in zip(("scale", "zero", "order"), others, strict=False):
            if other is not None:
                raise TypeError(f"{op}: {name}_{part} must be None, as {name} is a QuantizedWeight")
        if self.order is not None and len(others) < 3:
            raise ValueError(f"{op}: {name} has shuffled columns, which only linear takes")
        return self.arrays[: 1 + len(others)]


def _is_in_order(g_idx: Array, shape: tuple[int, ...], group: int) -> bool:
    view = buffers.adopt(g_idx, "GPTQ: g_idx")
    groups = host_array(view) if view.device < 0 else DeviceArray(view).numpy()
    if groups.dtype not in (np.int32, np.int64):
        raise TypeError(f"GPTQ: g_idx has dtype {groups.dtype}; it must be int32 or int64")
    if groups.shape not in (shape[-1:], (*shape[:-2], shape[-1])):
        raise ValueError(f"GPTQ: g_idx has shape {groups.shape}; it must be {shape[-1:]}")
    usual = np.arange(shape[-1]) // group
    if (np.sort(groups) != usual).any():
        raise ValueError(f"GPTQ: g_idx must name each of the {usual[-1] + 1} groups {group} times")
    in_order = bool((groups == usual).all())
    if len(shape) > 2 and not in_order:
        raise ValueError("GPTQ: g_idx is shuffled (desc_act), which a stack of weights may not be")
    return in_order


QuantizedWeight.__module__ = __name__.rsplit(".", 3)[0]  # so that it pickles by its public name
ops._take_packed(QuantizedWeight)  # type: ignore[attr-defined]
