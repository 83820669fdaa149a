"""How far the ops of experts may err."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ...core.cases import Arguments, Bound
from ...core.dtypes import exact
from ..linear import errors
from . import reference

Results = Mapping[str, np.ndarray]
_ROUNDING = {"float32": 2.0**-24, "float16": 2.0**-11, "bfloat16": 2.0**-8}
_TRIES = 4
_WORST = 12  # times the typical error


def of_groups(error: Bound, arguments: Arguments, results: Results) -> Arguments:
    """`bound` or `noise` of `linear`, for each group."""
    return {"y": reference.each_group(arguments, lambda own: error(own, {})["y"])}


def of_outer(error: Bound, arguments: Arguments, results: Results) -> Arguments:
    a, b, found = arguments["a"], arguments["b"], np.zeros(results["y"].shape)
    for expert, rows in reference.groups(arguments["offsets"], len(a)):
        own = {"a": a[rows].T, "b": b[rows], "fast": arguments["fast"]}
        if len(own["b"]):
            found[expert] = errors.of_matmul(error, own, {"y": found[expert]})["y"]
    return {"y": found}


def noise(compute: Callable[..., Any], arguments: Arguments, results: Results) -> Arguments:
    """What rounding the arrays between the steps does, found by moving each at random as far."""
    x, rng = arguments["x"], np.random.default_rng(0)
    longest = max(max(np.shape(each), default=1) for each in arguments.values())
    summing = 2.0**-23 * (4 + longest**0.5 + longest / 16) + 1e-3 * (
        x.itemsize == 4 and arguments.get("fast", 0)
    )

    def spoil(values: np.ndarray) -> np.ndarray:
        sizes = np.nan_to_num(np.square(values))
        typical = np.sqrt(sizes + sizes.sum(-1, keepdims=True) / max(values.shape[-1], 1))
        moves = _ROUNDING[x.dtype.name] * values, summing * typical
        return exact(values + sum(each * rng.uniform(-1, 1, values.shape) for each in moves))

    found = {name: np.zeros(each.shape) for name, each in results.items()}
    for _ in range(_TRIES):
        made = compute(**arguments, spoil=spoil)
        for name, each in zip(results, made if isinstance(made, tuple) else [made], strict=True):
            found[name] += np.square(np.nan_to_num(each - results[name])) / _TRIES
    # So few tries say little of one element, so its row's count too. The last sum errs as well.
    for name, squares in found.items():
        squares += np.square(summing * np.nan_to_num(results[name]))
        rest = tuple(range(-1 - (name == "dweights" and squares.ndim > 1), 0))
        found[name] = (
            np.sqrt((squares + squares.mean(rest, keepdims=True)) / 2) if squares.size else squares
        )
    return found


def bound(compute: Callable[..., Any], arguments: Arguments, results: Results) -> Arguments:
    return {name: _WORST * each for name, each in noise(compute, arguments, results).items()}
