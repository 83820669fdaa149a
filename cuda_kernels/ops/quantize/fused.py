"""Quantising within `fuse`."""

from typing import Any

import numpy as np

from ...core.dtypes import DEVICE_TYPES
from ...fusion.arrays import Traced
from ...fusion.lowering import Lowering
from ...fusion.terms import Term
from ...fusion.values import Stage, Value
from . import reference


def _spell_scales(lowering: Lowering, value: Value, x: Term) -> Term:
    group = lowering.group(value)
    call = f"scales_for<{DEVICE_TYPES[value.options['dtype']]}, {group}>(row, {{0}})"
    varies, reductions = value.columns > 1, int(group == "kWholeRow")
    scales = lowering.step(call, lowering.tile(x), varies=varies, reductions=reductions, words=0.25)
    return scales if varies else lowering.member(scales, "(0, 0)")


def _spell_quantize(lowering: Lowering, value: Value, x: Term, scale: Term) -> Term:
    """A scale that was made for these values needs no saturation."""
    how = "fitted" if value.options["fitted"] else "saturating"
    call = f"quantize_{how}<{DEVICE_TYPES[value.dtype]}>({{0}}, {{1}})"
    tiles = lowering.tile(x), lowering.tile(scale)
    return lowering.step(call, *tiles, type="i8" if value.dtype == "int8" else "float", words=0.25)


def _quantized(x: np.ndarray, scale: np.ndarray, dtype: str, fitted: bool) -> np.ndarray:
    return reference.quantize(x, dtype, scale, None)[0]


_HEADER = "quantize/stages.cuh"
_SCALES = Stage(
    "quantize",
    lambda **given: reference.quantize(**given, scale=None)[1],
    _HEADER,
    spell=_spell_scales,
    span="group",
)
_QUANTIZE = Stage("quantize", _quantized, _HEADER, "tile", spell=_spell_quantize)


def _spread(scale: Any, width: int) -> Any:
    groups = scale.shape[-1] if scale.shape else 1
    return scale if groups in (0, 1) else np.repeat(scale, width // groups, axis=-1)


def quantize(x: Traced, dtype: str, scale: Any, group: int | None) -> tuple[Any, Any]:
    width, options = x.shape[-1], {"dtype": dtype, "fitted": scale is None}
    if scale is None:
        groups = width // group if group else 1
        scale = x._through(_SCALES, groups, options={"dtype": dtype, "group": group})
    return x._through(_QUANTIZE, None, dtype, options, scale=_spread(scale, width)), scale


def dequantize(q: Traced, scale: Any, dtype: str) -> Any:
    return q.astype("float32") * _spread(scale, q.shape[-1])
