"""A weight with its scales, as `linear` and the ops of experts take it: checks, and its values."""

from dataclasses import replace
from typing import Any

import numpy as np

from ...core.contract import Binding, Operand
from ...core.dtypes import FLOAT8, convert, exact
from ...engines.gemm.scales import BLOCK, CHUNK, NIBBLES, blocks, is_along_k

_FLOATS = ("float32", "float16", "bfloat16")
# For each dtype of `x`, those of `weight`.
PARTNERS = {
    "float32": ("float32", NIBBLES),
    **{half: (half, "int8", *FLOAT8, "float32", NIBBLES) for half in _FLOATS[1:]},
    **dict.fromkeys(FLOAT8, FLOAT8),
    "int8": ("int8",),
}
E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)
# Which nibble of a chunk holds each of its columns; see weights.cuh.
PLACES = np.array([c // 2 % 4 * 8 + c // 8 + c % 2 * 4 for c in range(CHUNK)])


def input_named(binding: Binding, name: str) -> Operand:
    return next(each for each in binding.contract.inputs if each.name == name)


def _take_nibbles(binding: Binding, weight: Operand) -> None:
    (*outer, n, k), name, given = weight.shape, weight.name, binding.given
    codes, scale = given[name], given[f"{name}_scale"]
    if codes is None or scale is None or scale.is_number:
        raise TypeError(
            f"{binding.labels[name]} has dtype uint8, which is only for the codes of a "
            "QuantizedWeight; pass that whole. Its from_gptq and the like read checkpoints"
        )
    if codes.shape and binding.sizes.setdefault(k, 2 * codes.shape[-1]) != 2 * codes.shape[-1]:
        whole = (*codes.shape[:-1], 2 * codes.shape[-1])
        raise ValueError(
            f"{binding.labels[name]} has shape {whole}; it must have {binding.sizes[k]} columns"
        )
    binding.take(replace(weight, shape=(*outer, n, f"{name}_bytes")))
    shape = (*outer, f"{name}_groups", n)
    for part in (f"{name}_scale", f"{name}_zero"):
        binding.take(replace(input_named(binding, part), shape=shape, broadcast=False))
    groups, columns = binding.sizes[f"{name}_groups"], binding.sizes[k]
    if not groups or not columns or columns % (CHUNK * groups):
        accepted = f"its groups must cut the {columns} columns into equal multiples of {CHUNK}"
        raise binding.wrong_shape(f"{name}_scale", accepted)
    if scale.dtype == "uint8" and given[f"{name}_zero"]:
        raise TypeError(f"{binding.labels[f'{name}_zero']} must be None, as MXFP4 has none")
    if f"{name}_order" in given:
        binding.take(input_named(binding, f"{name}_order"))


def _take_scale(binding: Binding, weight: Operand) -> None:
    name, layout = f"{weight.name}_scale", binding.given[weight.name]
    assert layout is not None
    if (scale := binding.given[name]) is None:
        return
    operand = replace(input_named(binding, name), dtypes=_FLOATS, broadcast=True)
    (*outer, n, k), dtype = layout.shape, layout.dtype
    if scale.shape == (*outer, n):
        scale = replace(scale, shape=(*scale.shape, 1), strides=(*scale.strides, 0))
        binding.given[name] = scale
    # A stack's scale of fewer axes could be meant for either its matrices or their rows.
    is_clear = len(scale.shape) in (0, len(layout.shape)) or (scale.shape == (1,) and not outer)
    if is_clear and not is_along_k(dtype, n, scale.shape):
        return binding.take(replace(operand, shape=(*weight.shape[:-1], "1")))
    x = binding.given.get("x")
    has_blocks = layout.itemsize == 1 and not (x and x.dtype == "int8")
    shapes = [(*outer, rows, blocks(k)) for rows in (blocks(n), n)]
    if not (has_blocks and scale.shape in shapes):
        accepted = f"it must be one scale, or {(*outer, n, 1)} with one for each row"
        if has_blocks:
            accepted += (
                f", or {shapes[0]} for blocks of {BLOCK} x {BLOCK}, or {shapes[1]} for groups"
            )
        raise binding.wrong_shape(name, accepted if has_blocks else f"{accepted} and no groups")
    axes = (*weight.shape[:-2], f"{name}_rows", f"{name}_columns")
    return binding.take(replace(operand, shape=axes, broadcast=False))


def take_weight(binding: Binding, weight: Operand) -> None:
    """Take it with its scale, zero points and order. Its last axis is then settled too."""
    layout = binding.given[weight.name]
    if layout and layout.dtype == NIBBLES and NIBBLES in weight.dtypes:
        return _take_nibbles(binding, weight)
    usual = tuple(each for each in weight.dtypes if each != NIBBLES)
    binding.take(replace(weight, dtypes=usual))
    for part in ("zero", "order"):
        if binding.given.get(name := f"{weight.name}_{part}"):
            raise TypeError(f"{binding.labels[name]} is only for a QuantizedWeight; leave it out")
    return _take_scale(binding, weight)


def unpack(packed: np.ndarray) -> np.ndarray:
    """The codes, one for each column."""
    nibbles = np.stack([packed & 15, packed >> 4], -1).reshape(*packed.shape[:-1], -1, CHUNK)
    return nibbles[..., PLACES].reshape(*packed.shape[:-1], -1)


def pack(codes: np.ndarray) -> np.ndarray:
    *outer, k = codes.shape
    nibbles = codes.astype(np.uint8).reshape(*outer, k // CHUNK, CHUNK)[..., PLACES.argsort()]
    return np.asarray(nibbles[..., ::2] | nibbles[..., 1::2] << 4).reshape(*outer, k // 2)


def spread(scale: np.ndarray, shape: tuple[int, ...], axes: int = 2) -> np.ndarray:
    """Give each element of an 8-bit array its block's scale, along the last `axes`."""
    for axis in range(-min(axes, scale.ndim), 0):
        if scale.shape[axis] not in (1, shape[axis]):
            scale = scale.take(np.arange(shape[axis]) // BLOCK, axis)
    return scale


def products(weight: np.ndarray, scale: np.ndarray, zero: np.ndarray | None) -> np.ndarray:
    """Each weight times its scale, in float32."""
    if weight.dtype != NIBBLES:
        return np.asarray(
            weight.astype(np.float32) * spread(scale, weight.shape).astype(np.float32)
        )

    def each(array: np.ndarray) -> np.ndarray:
        return array.swapaxes(-1, -2).repeat(2 * weight.shape[-1] // array.shape[-2], -1)

    codes = unpack(weight)
    if scale.dtype == np.uint8:
        powers = np.where(scale == 255, np.nan, 2.0 ** (exact(scale) - 127)).astype(np.float32)
        return np.asarray(E2M1[codes] * each(powers))
    centred = codes.astype(np.float32) - (8 if zero is None else each(zero))
    return np.asarray(centred * each(scale.astype(np.float32)))


def applied(
    x: np.ndarray, weight: np.ndarray, x_scale: Any, scale: Any, zero: Any, order: Any = None
) -> dict[str, Any]:
    """The operands with any scales along k gone into them, and the scales that remain."""
    dtype, upcasts = x.dtype.name, weight.itemsize < x.itemsize
    if order is not None:
        x = np.where((order >= 0) & (order < len(order)), x.take(order, -1, mode="clip"), np.nan)
    if np.shape(x_scale)[-1:] > (1,):
        x, x_scale = exact(x) * spread(exact(x_scale), x.shape, 1), None
    if np.shape(scale) == weight.shape[:-1]:
        scale = scale[..., None]
    if scale is not None and is_along_k(weight.dtype.name, weight.shape[-2], np.shape(scale)):
        if upcasts:
            weight, scale = convert(products(weight, scale, zero), dtype), None
        else:
            weight, scale = exact(weight) * spread(exact(scale), weight.shape), None
    return {"x": x, "weight": weight, "x_scale": x_scale, "weight_scale": scale}
