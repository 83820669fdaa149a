import numpy as np

from ...core.dtypes import convert, exact
from ..linear.weights import E2M1, pack, products

Arrays = tuple[np.ndarray, np.ndarray, np.ndarray]
_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]  # that hold a word's columns


def _e2m1_codes(x: np.ndarray) -> np.ndarray:
    middles = (E2M1[:7] + E2M1[1:8]) / 2
    down, up = (np.searchsorted(middles, np.abs(x), side) for side in ("left", "right"))
    return np.asarray(np.where(down % 2, up, down) + 8 * (x < 0))


def quantize_weight(
    weight: np.ndarray, format: str, group: int | None, symmetric: bool, scale_dtype: str | None
) -> Arrays:
    """In float32, step by step as the kernel, since a code is right or wrong."""
    length = group or (32 if format == "mxfp4" else 128)
    x = weight.astype(np.float32).reshape(*weight.shape[:-1], weight.shape[-1] // length, length)
    above, below = (np.maximum(each, 0).max(-1, keepdims=True) for each in (x, -x))
    largest = np.maximum(above, below)
    if format == "mxfp4":
        fraction, exponent = np.frexp(np.maximum(largest / np.float32(6), 2.0**-126))
        stored = np.where(np.isfinite(largest), exponent + 127 - (fraction == 0.5), 255)
        scale = np.where(stored == 255, np.nan, 2.0 ** (stored - 127)).astype(np.float32)
    else:
        step = largest / 7 if symmetric else above / 15 + below / 15
        dtype = scale_dtype or ("float16" if weight.dtype == np.float16 else "bfloat16")
        step = np.where(np.isfinite(largest), step, np.nan)
        stored = scale = convert(step, dtype).astype(np.float32)
    steps, zero = (np.where(scale > 0, each / scale, 0) for each in (x, below))
    zero = np.full(zero.shape, 8) if symmetric or format == "mxfp4" else np.rint(zero).clip(0, 15)
    codes = _e2m1_codes(steps) if format == "mxfp4" else (np.rint(steps) + zero).clip(0, 15)
    stored, zero = (each[..., 0].swapaxes(-1, -2) for each in (stored, zero.astype(np.uint8)))
    return pack(codes.reshape(weight.shape)), stored, zero


def _nibbles(words: np.ndarray, order: list[int] | slice = slice(None)) -> np.ndarray:
    """Along the last axis."""
    shifts = np.arange(0, 8 * words.itemsize, 4, dtype=words.dtype)[order]
    return np.asarray(
        (words[..., None] >> shifts & 15).astype(np.uint8).reshape(*words.shape[:-1], -1)
    )


def pack_weight(
    codes: np.ndarray,
    scales: np.ndarray,
    zeros: np.ndarray | None,
    format: str,
    order: np.ndarray | None,
) -> Arrays:
    within = _AWQ_NIBBLES if format == "awq" else slice(None)
    if format == "mxfp4":
        codes = codes.reshape(*codes.shape[:-2], -1)
    codes = _nibbles(codes.mT if format == "gptq" else codes, within)
    codes = codes.mT if format == "awq" else codes
    if order is not None:
        codes = np.where((order >= 0) & (order < len(order)), codes.take(order, -1, mode="clip"), 0)
    by_rows = format in ("compressed-tensors", "mxfp4")
    scale = scales.mT if by_rows else scales
    zero: np.ndarray = np.full(scale.shape, 8, np.uint8)
    if zeros is not None:
        zero = _nibbles(zeros.mT if by_rows else zeros, within)[..., : scale.shape[-1]]
        zero = zero + (format == "gptq") & 15
    return pack(codes), scale, zero


def dequantize_weight(
    weight: np.ndarray,
    dtype: str,
    weight_scale: np.ndarray,
    weight_zero: np.ndarray | None,
    weight_order: np.ndarray | None,
) -> np.ndarray:
    if weight_scale.shape == weight.shape[:-1]:
        weight_scale = weight_scale[..., None]
    values = exact(products(weight, weight_scale, weight_zero))
    return values if weight_order is None else values[..., weight_order.argsort()]
