"""How far `linear` may err: in the worst element, and typically. docs/linear.md has the table."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ...core.cases import Arguments, Bound
from ...core.dtypes import FLOAT8, exact
from ...dispatch.registry import named
from . import reference, weights

_FACTORS = ("x", "weight", "x_scale", "weight_scale")
_BARE: Arguments = dict.fromkeys(("bias", "activation", "gate", "residual"))


def error_of_sum(dtype: str, k: int, fast: bool) -> float:
    """The table of docs/linear.md: the error of a sum over the sum of its terms' sizes."""
    base = named("linear").contract.error or 0
    if dtype == "int8":
        return base
    extra = 0.0
    if dtype in FLOAT8:
        extra = 2.0**-13 * (k if fast else min(k, 128))
    elif dtype == "float32" and fast:
        extra = 1e-3
    return base * max(1, k / 256) + extra


def _size(arguments: Arguments, name: str, otherwise: Any = None) -> Any:
    return otherwise if arguments[name] is None else np.abs(exact(arguments[name]))


def _through_epilogue(arguments: Arguments, error: np.ndarray) -> Any:
    """Carry an error in the activation's argument to the result."""
    activation = arguments["activation"]
    error = error * (1.13 if activation else 1)  # the steepest that any of them is
    if activation in reference.GATED:
        affine: Arguments = arguments | _BARE | {"bias": arguments["bias"]}
        gate, up = np.split(np.abs(reference.linear(**affine)), 2, -1)
        of_gate, of_up = np.split(error, 2, -1)
        error = of_gate * (up + of_up) + of_up * gate
    return error * _size(arguments, "gate", 1) + 2.0**-23 * _size(arguments, "residual", 0)


def _terms(arguments: Arguments) -> np.ndarray:
    """The sum of the terms' sizes."""
    return reference.linear(**arguments | _BARE | {n: _size(arguments, n) for n in _FACTORS})


def _plain(arguments: Arguments) -> Arguments:
    """With any scales along k gone into the operands."""
    parts = {name: arguments.get(name) for name in ("weight_zero", "weight_order")}
    operands = weights.applied(*(arguments[name] for name in _FACTORS), *parts.values())
    promoted = arguments["x"].dtype.name in FLOAT8 and any(
        operands[name] is not arguments[name] for name in ("x", "weight")
    )
    return (
        arguments | operands | dict.fromkeys(parts) | {"fast": arguments["fast"] and not promoted}
    )


def bound(arguments: Arguments, results: Mapping[str, np.ndarray]) -> Arguments:
    x, arguments = arguments["x"], _plain(arguments)
    error = _terms(arguments) + _size(arguments, "bias", 0)
    error *= error_of_sum(x.dtype.name, x.shape[-1], arguments["fast"])
    return {"y": _through_epilogue(arguments, error * (1.5 if arguments["normalize"] else 1))}


def noise(arguments: Arguments, results: Mapping[str, np.ndarray]) -> Arguments:
    """Rounding errors add up like a random walk. Those of truncation, in tensor cores, add up."""
    x, arguments = arguments["x"], _plain(arguments)
    k, fast = x.shape[-1], arguments["fast"]
    total = np.abs(reference.linear(**arguments | _BARE))
    squares: Arguments = {"normalize": False}
    squares |= {n: _size(arguments, n) ** 2 for n in _FACTORS if arguments[n] is not None}
    walk = np.sqrt(reference.linear(**arguments | _BARE | squares))
    if arguments["normalize"]:
        walk /= np.sqrt(np.mean(squares["x"], -1, keepdims=True) + arguments["eps"])

    # 1 if the terms have one sign. Equal ones then round alike, so their errors add up too.
    alike = np.nan_to_num(total / _terms(arguments)) ** 1.5
    steps = 0 if x.dtype.name == "int8" else k**0.5 + k / 16 + alike * k / 8  # int8's are exact
    error = 2.0**-24 * (4 + steps) * (walk + total)
    if x.dtype.name in FLOAT8:  # each term is cut to 14 bits of the accumulator
        run = k if fast else min(k, 128)
        error += 2.0**-15 * run**0.5 * (walk + total) + 2.0**-14 * run * alike * total
    elif x.dtype.name == "float32" and fast:
        error += 3e-4 * (walk + total)
    bias = _size(arguments, "bias", 0)
    error += 2.0**-23 * bias + (1e-5 * (total + bias) if arguments["activation"] else 0)
    return {"y": _through_epilogue(arguments, error)}


def of_matmul(error: Bound, arguments: Arguments, results: Mapping[str, np.ndarray]) -> Arguments:
    """`bound` or `noise`, for that op."""
    a, b = arguments["a"], arguments["b"]
    operands = {"x": np.atleast_2d(a), "weight": b[None] if b.ndim == 1 else b.swapaxes(-1, -2)}
    absent: Arguments = dict.fromkeys(("x_scale", "weight_scale", "out_dtype", "eps", "normalize"))
    found = error(_BARE | absent | operands | {"fast": arguments["fast"]}, results)
    return {"y": found["y"].reshape(results["y"].shape)}
