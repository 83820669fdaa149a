"""The activations within `fuse`. These keep their digits far into the negative tail."""

from functools import partial
from typing import Any

from ...fusion.arrays import Traced
from ...fusion.values import Stage
from . import reference

_stage = partial(Stage, header="activation/functions.cuh", reach="element")
_SILU = _stage(
    "silu", reference.silu, code="times_sigmoid({0}, {0})", quick="quick_silu({0})", cost=12
)
_GELU = {
    approximate: _stage(
        "gelu",
        partial(reference.gelu, approximate=approximate),
        code=f"times_{form}_distribution({{0}})",
        quick=f"quick_gelu{'_tanh' * approximate}({{0}})",
        cost=16,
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
