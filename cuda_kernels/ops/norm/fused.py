"""The norms within `fuse`: NumPy on two primitives, whose sums neither overflow nor vanish."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from ...fusion.arrays import Traced
from ...fusion.lowering import Lowering
from ...fusion.terms import Term
from ...fusion.values import Stage, Value

SAFE_EPS = 2.0**-100  # from which `rms_of` scales no row up


def _reference(centres: bool, x: np.ndarray, eps: np.ndarray, member: str, **_: Any) -> Any:
    mean = x.mean(-1, keepdims=True) if centres else 0.0
    if member == "inverse":
        return 1 / np.sqrt(np.square(x - mean).mean(-1, keepdims=True) + eps)
    return {"scale": 1.0, "mean": mean, "error": 0.0}[member]


def _statistics(op: str, function: str, reductions: int) -> Callable[..., Any]:
    """Make what gives a member of the struct that `function`, of stages.cuh, returns."""

    def spell(lowering: Lowering, value: Value, x: Term, eps: Term) -> Term:
        call = f"{function}(row, {{0}}, {{1}})"
        whole = lowering.step(call, lowering.tile(x), eps, varies=False, reductions=reductions)
        return lowering.member(whole, f".{value.options['member']}")

    def derivative(
        g: Any, result: Any, x: Any, eps: Any, member: str, unscaled: bool
    ) -> dict[str, Any]:
        """The normalised row does not depend on the other two members."""
        if unscaled:
            return {"x": -(g * result * result * (1 / x.shape[-1])) * (x * result)}
        share = of(x, eps, "scale") / x.shape[-1]
        if member == "inverse":
            normalised = layer_norm(x, None, None, eps) if centres else rms_norm(x, None, eps)
            return {"x": -(g * result * result * share) * normalised}
        return {"x": g * share} if member == "mean" else {}

    def of(x: Traced, eps: Any, member: str, unscaled: bool = False) -> Any:
        return x._through(stage, 1, options={"member": member, "unscaled": unscaled}, eps=eps)

    centres = op == "layer_norm"
    stage = Stage(
        op, partial(_reference, centres), "norm/stages.cuh", spell=spell, derivative=derivative
    )
    return of


_rms, _moments = _statistics("rms_norm", "rms_of", 2), _statistics("layer_norm", "moments_of", 6)


_GAIN = Stage(
    "gain",
    lambda x, scale: x * (1 + scale),
    reach="element",
    code="fmaf({0}, {1}, {0})",
    derivative=lambda g, result, x, scale: {"x": g * scale + g, "scale": g * x},
)


def _factors(x: Traced, eps: Any) -> tuple[Any, Any]:
    """Whose product is the normalised row."""
    if isinstance(eps, float) and eps >= SAFE_EPS:
        return x, _rms(x, eps, "inverse", unscaled=True)
    return x * _rms(x, eps, "scale"), _rms(x, eps, "inverse")


def rms_norm(x: Traced, weight: Any, eps: Any, weight_offset: Any = 0.0) -> Any:
    x, inverse = _factors(x, eps)
    y = x * inverse
    return y if weight is None else y * (weight + weight_offset)


def layer_norm(x: Traced, weight: Any, bias: Any, eps: Any) -> Any:
    scale, mean, error, inverse = (
        _moments(x, eps, e) for e in ("scale", "mean", "error", "inverse")
    )
    y = (x * scale - mean - error) * inverse
    y = y if weight is None else y * weight
    return y if bias is None else y + bias


def add_rms_norm(x: Any, residual: Any, **others: Any) -> tuple[Any, Any]:
    h = x + residual
    return rms_norm(h, **others), h


def add_layer_norm(x: Any, residual: Any, **others: Any) -> tuple[Any, Any]:
    h = x + residual
    return layer_norm(h, **others), h


def adaln(x: Traced, scale: Any, shift: Any, norm: str, eps: Any) -> Any:
    if norm == "layer":
        return layer_norm(x, None, None, eps) * (1.0 + scale) + shift
    x, inverse = _factors(x, eps)
    return x * inverse._through(_GAIN, scale.shape[-1] if scale.ndim else 1, scale=scale) + shift
