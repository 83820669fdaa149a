"""An activation, named or the caller's own, as an op by itself, and its derivative."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np

from ...core.layout import Layout
from ...dispatch.composite import Buffer, Composite
from ...dispatch.instances import instance_of
from ...dispatch.specialized import MOST_KEPT
from ...fusion.arrays import Traced
from ...fusion.operation import FusedOperation
from ...fusion.trace import evaluate
from ...gradients.backward import Backward, backward_of
from ..linear.fused import ACTIVATIONS
from ..linear.reference import activate

Activation = str | Callable[[Any], Any]


@lru_cache(MOST_KEPT)
def operation_of(activation: Activation) -> FusedOperation:
    function = ACTIVATIONS[activation] if isinstance(activation, str) else activation

    def apply(arguments: dict[str, Any]) -> Any:
        made = function(arguments["h"])
        if not isinstance(made, Traced):
            raise TypeError(f"moe: activation gave {type(made).__name__}; it must give one array")
        return made.astype(arguments["h"].dtype)

    return FusedOperation("activation", ["h"], apply)


def _backward(activation: Activation, dtype: str, shape: tuple[int, ...]) -> Backward:
    forward = instance_of(operation_of(activation), (), (Layout.contiguous(dtype, shape),))
    return backward_of(forward, (True,), (True,), False)


def add(composite: Composite, activation: Activation, h: Buffer) -> Buffer:
    return composite.add(operation_of(activation), {"h": h}, (), None)[0]


def add_gradient(composite: Composite, activation: Activation, h: Buffer, da: Buffer) -> Buffer:
    backward = _backward(activation, h.dtype, h.shape)
    inputs = {backward.names[0]: h, backward.names[-1]: da}
    return composite.add(backward, inputs, (), None)[0]


def value(activation: Activation, h: np.ndarray) -> np.ndarray:
    """In float64, as is the next."""
    if isinstance(activation, str):
        return activate(h, activation)
    traced = operation_of(activation).traced([Layout.contiguous("float64", h.shape)])
    return np.asarray(evaluate(traced.results, {"h": h})[0])


def gradient(activation: Activation, h: np.ndarray, da: np.ndarray) -> np.ndarray:
    backward, row = _backward(activation, "float64", h.shape), [h, None, da]
    return np.asarray(backward.instance(*(row[place] for place in backward.reads))[0])
