"""The loss and its gradients in NumPy, and how far the kernels' may err."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ...core.cases import Arguments
from ...core.dtypes import exact
from ..softmax.reference import cross_entropy

_ROUNDING = {"float32": 2.0**-22, "float16": 2.0**-11, "bfloat16": 2.0**-8}


def _factors(given: Arguments) -> tuple[np.ndarray, np.ndarray]:
    """As in `linear`, a float32 weight is rounded to the dtype of `x`."""
    x = given["x"]
    return exact(x), exact(given["weight"].astype(x.dtype))


def _logits(given: Arguments) -> tuple[np.ndarray, Any]:
    """With their slopes."""
    x, weight = _factors(given)
    if given["softcap"] is None:
        return x @ weight.T, 1.0
    share = np.tanh(x @ weight.T / given["softcap"])
    return given["softcap"] * share, 1 - np.square(share)


def linear_cross_entropy(**given: Any) -> Any:
    logits, _ = _logits(given)
    loss = cross_entropy(logits, given["targets"], given["ignore_index"])
    top = logits.max(-1)
    lse = top + np.log(np.exp(logits - top[..., None]).sum(-1))
    return (loss, np.broadcast_to(lse, loss.shape)) if given["return_lse"] else loss


def _terms(given: Arguments, sloped: bool = True) -> tuple[np.ndarray, np.ndarray]:
    """The two parts of the logits' gradients: from the sum, and from the target."""
    (logits, slopes), targets = _logits(given), given["targets"][..., None]
    slopes = slopes if sloped else 1.0
    valid = (targets >= 0) & (targets < logits.shape[-1])
    of_target = np.where(valid, exact(given["dloss"])[..., None], np.nan)
    of_target = np.where(targets == given["ignore_index"], 0, of_target)
    of_all = of_target + (0 if given["dlse"] is None else exact(given["dlse"])[..., None])
    chosen = np.where(targets == np.arange(logits.shape[-1]), of_target, 0)
    return np.exp(logits - exact(given["lse"])[..., None]) * of_all * slopes, chosen * slopes


def _products(g: np.ndarray, x: np.ndarray, weight: np.ndarray) -> dict[str, np.ndarray]:
    x, rows = np.broadcast_to(x, (*g.shape[:-1], x.shape[-1])), range(g.ndim - 1)
    return {"dx": g @ weight, "dweight": np.tensordot(g, x, ([*rows], [*rows]))}


def linear_cross_entropy_backward(**given: Any) -> Any:
    found = _products(np.subtract(*_terms(given)), *_factors(given))
    return tuple(found.values()) if given["weight_gradient"] else found["dx"]


def _of_logits(given: Arguments, typical: bool) -> Any:
    """The error of each row's."""
    x, weight = _factors(given)
    sizes = (np.abs(x) @ np.abs(weight).T).max(-1, keepdims=True)
    error = 2e-5 * max(1, x.shape[-1] / 256) / (100 if typical else 1) * sizes
    cap = 0 if given["softcap"] is None else given["softcap"]
    return error + (2e-7 if typical else 2e-6) * (4 + sizes) + 1e-5 * cap


def bound(
    arguments: Arguments, results: Mapping[str, np.ndarray], typical: bool = False
) -> Arguments:
    of_logits = _of_logits(arguments, typical)
    if "loss" in results:
        return dict.fromkeys(results, 2 * of_logits[..., 0])
    (of_all, of_target), (x, weight) = _terms(arguments), map(np.abs, _factors(arguments))
    sizes = sum(map(np.abs, _terms(arguments, sloped=False)))
    dtype, g = arguments["x"].dtype.name, np.abs(of_all - of_target)
    of_slopes = 0 if arguments["softcap"] is None else 2 * of_logits / arguments["softcap"]
    of_sums = 2e-5 * max(1, max(g.size // g.shape[-1], g.shape[-1]) / 256) / (100 if typical else 1)
    tiny = (
        2.0**-36 * np.nanmax(np.abs(of_all) + np.abs(of_target), initial=0) * (dtype == "float16")
    )
    errors = of_logits * np.abs(of_all) + of_slopes * sizes + tiny
    errors += (_ROUNDING[dtype] / (2 if typical else 1) + of_sums) * g
    if not typical:
        return _products(errors, x, weight)
    squares = _products(*map(np.square, (errors, x, weight)))
    return {name: np.sqrt(squares[name]) + of_sums * np.abs(each) for name, each in results.items()}


def noise(arguments: Arguments, results: Mapping[str, np.ndarray]) -> Arguments:
    return bound(arguments, results, typical=True)
