"""Attention's backward pass in NumPy, dense or packed, and how far a kernel's may err."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...core.cases import Arguments
from ...core.dtypes import exact
from .errors import ERRORS, NOISE, largest
from .reference import all_scores, sequences

_TINY = {"float16": 2.0**-25}  # by which a weight or its gradient is rounded, however small


@dataclass
class Block:
    """Some queries of one head, and all their keys. Each matrix has a row for each query."""

    q: np.ndarray
    k: np.ndarray
    v: np.ndarray
    y: np.ndarray
    dy: np.ndarray
    lse: np.ndarray
    dlse: Any
    weights: np.ndarray
    slopes: Any  # of the scores, by the dot products

    @property
    def apart(self) -> Any:
        """The gradient of each weight, less their weighted mean."""
        return self.dy @ self.v.T - ((self.dy * self.y).sum(-1, keepdims=True) - self.dlse)


# Given a block: the factors of k and q, of dy, and the gradient of the mask.
Terms = Callable[[Block], tuple[Any, Any, Any]]


def _places(given: Arguments) -> Iterator[tuple[int, Any, Any, bool]]:
    """Each sequence's number, its queries and keys, and whether those are in range."""
    if "key_start" not in given:
        yield from ((i, i, i, True) for i in range(len(given["q"])))
        return
    for i, queries in sequences(given["query_start"], len(given["q"])):
        first, end = given["key_start"][i : i + 2].tolist()
        yield i, queries, slice(max(first, 0), max(end, 0)), 0 <= first <= end <= len(given["k"])


def _sums(given: Arguments, terms: Terms, size: Callable[[Any], Any]) -> dict[str, np.ndarray]:
    """Add up the terms, each times the `size` of a row of k, q or dy."""
    q, k, v, y, dy, lse = (exact(given[name]) for name in ("q", "k", "v", "y", "dy", "lse"))
    dlse = np.zeros(lse.shape) if given["dlse"] is None else exact(given["dlse"])
    found = {"dq": np.zeros(q.shape), "dk": np.zeros(k.shape), "dv": np.zeros(k.shape)}
    square = (len(q), *q.shape[-2:-4:-1], k.shape[-3])
    found |= {"dmask": np.zeros(square)} if given.get("mask_gradient") else {}
    options = {name: each for name, each in given.items() if name not in ("q", "k", "mask")}
    for i, queries, keys, valid in _places(given):
        dq, dk, dv = found["dq"][queries], found["dk"][keys], found["dv"][keys]
        if not valid:
            dq[...] = dk[...] = dv[...] = np.nan
            continue
        mask = None if given.get("mask") is None else np.broadcast_to(given["mask"], square)[i]
        for own, head, kv_head, scores, slopes in all_scores(
            q[queries], k[keys], mask, batch=i, **options
        ):
            rows = [
                each[queries][own, head] for each in (q, y, dy, lse[..., None], dlse[..., None])
            ]
            seen = scores != -np.inf
            weights = np.where(seen, np.exp(scores - rows[3]), 0)
            columns = k[keys][:, kv_head], v[keys][:, kv_head]
            block = Block(rows[0], *columns, *rows[1:], weights, slopes)  # type: ignore[call-arg]
            of_dots, of_values, of_mask = (np.where(seen, each, 0) for each in terms(block))
            dq[own, head] = of_dots @ size(block.k)
            dk[:, kv_head] += of_dots.T @ size(block.q)
            dv[:, kv_head] += of_values.T @ size(block.dy)
            if "dmask" in found:
                found["dmask"][i, head, own] = of_mask
    return found


def reference(**given: Any) -> tuple[np.ndarray, ...]:
    def terms(block: Block) -> tuple[Any, Any, Any]:
        of_scores = block.weights * block.apart
        return of_scores * block.slopes, block.weights, of_scores

    return tuple(_sums(given, terms, lambda rows: rows).values())


def _errors(given: Arguments, typical: bool) -> Terms:
    """Of each term: its rounding, and the errors of its weight and of its `apart`."""
    dtype, dim = given["q"].dtype.name, given["q"].shape[-1]
    kind = "tf32" if dtype == "float32" and given["fast"] else dtype
    rounding, of_product = NOISE[kind] if typical else ERRORS[kind][::2]
    of_product /= dim**0.5 if typical and kind == "tf32" else 1
    if given["dy"].dtype.name != dtype:  # it is rounded too
        of_product += rounding
    count = max(given["k"].shape[-3], given["q"].shape[-3] * given["q"].shape[-2])
    rounding += 2.0**-24 * (16 + count / 64) if typical else 2e-5 * max(1, count / 256)
    scale, cap = abs(dim**-0.5 if given["scale"] is None else given["scale"]), given["softcap"] or 0

    def terms(block: Block) -> tuple[Any, Any, Any]:
        q, k, v, y, dy = (
            np.linalg.norm(each, axis=-1, keepdims=True)
            for each in (block.q, block.k, block.v, block.y, block.dy)
        )
        of_score = of_product * scale * q * largest(k) + 1e-5 * cap + 2e-7 * (4 + np.abs(block.lse))
        of_weight = block.weights * np.expm1(np.minimum(np.nan_to_num(of_score, posinf=0), 40))
        apart, slopes = np.abs(block.apart), np.abs(block.slopes)
        of_apart = of_product * dy * (v.T + y) + 2e-7 * np.abs(block.dlse)
        of_mask = of_weight * apart + block.weights * of_apart
        of_slope = rounding * slopes + 2e-5 * scale * bool(cap)
        tiny = _TINY.get(kind, 0)
        of_dots = of_mask * slopes + block.weights * apart * of_slope + tiny * scale
        found = of_dots, of_weight + rounding * block.weights + tiny, of_mask
        return (*map(np.square, found),) if typical else found

    return terms


def bound(arguments: Arguments, results: Mapping[str, np.ndarray]) -> Arguments:
    found = _sums(arguments, _errors(arguments, False), np.abs)
    factor = 2 if arguments["fast"] or arguments["dy"].dtype != arguments["q"].dtype else 1
    return {name: factor * each for name, each in found.items()}


def noise(arguments: Arguments, results: Mapping[str, np.ndarray]) -> Arguments:
    """Each term is rounded by itself, but an error of a row's sums is in all its terms."""
    squares = _sums(arguments, _errors(arguments, True), np.square)
    shared = 2.0**-22 * (4 + largest(np.abs(exact(arguments["lse"]))))
    return {name: np.sqrt(each) + shared * np.abs(results[name]) for name, each in squares.items()}
