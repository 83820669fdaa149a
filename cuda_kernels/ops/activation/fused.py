"""The activations within `fuse`. These keep their digits far into the negative tail."""

import math
from functools import partial
from typing import Any

import numpy as np

from ...fusion.arrays import Traced
from ...fusion.special import erf, sigmoid
from ...fusion.values import Stage
from . import reference


def _of_sigmoid(x: Any, t: Any, slope: Any) -> Any:
    """The derivative of `x · sigmoid(t)`, where `t` has this slope."""
    share = sigmoid(t)
    return share + share * (1 - share) * (x * slope)


def _of_gelu(approximate: bool, g: Any, result: Any, x: Any) -> dict[str, Any]:
    if approximate:
        linear, cubic = 2 * math.sqrt(2 / math.pi), 2 * math.sqrt(2 / math.pi) * 0.044715
        square = x * x
        return {"x": g * _of_sigmoid(x, x * (linear + cubic * square), linear + 3 * cubic * square)}
    density = np.exp2(x * x * (-0.5 / math.log(2))) * (2 * math.pi) ** -0.5
    return {"x": g * (0.5 + 0.5 * erf(x * 0.5**0.5) + x * density)}


_stage = partial(Stage, header="activation/functions.cuh", reach="element")
_SILU = _stage(
    "silu",
    reference.silu,
    code="times_sigmoid({0}, {0})",
    quick="quick_silu({0})",
    cost=12,
    derivative=lambda g, result, x: {"x": g * _of_sigmoid(x, x, 1)},
)
_GELU = {
    approximate: _stage(
        "gelu",
        partial(reference.gelu, approximate=approximate),
        code=f"times_{form}_distribution({{0}})",
        quick=f"quick_gelu{'_tanh' * approximate}({{0}})",
        cost=16,
        derivative=partial(_of_gelu, approximate),
    )
    for approximate, form in ((False, "normal"), (True, "tanh"))
}


def silu(x: Traced) -> Any:
    return x._through(_SILU)


def gelu(x: Traced, approximate: bool) -> Any:
    return x._through(_GELU[approximate])


def swiglu(gate: Traced, up: Traced) -> Any:
    return silu(gate) * up


def geglu(gate: Traced, up: Traced, approximate: bool) -> Any:
    return gelu(gate, approximate) * up
