from collections.abc import Mapping

import numpy as np

from ... import dispatch
from ...author.bounds import by_contract
from ...author.declaration import Arguments, Data
from ...dtypes import exact
from ...rows.cases import ROWS, WIDTH, row_cases


def _with_bias(arguments: Arguments, results: Mapping[str, np.ndarray]) -> Arguments:
    """If a bias or a shift cancels the rest of a row, the size is that of the bias."""
    bias = arguments.get("shift", arguments.get("bias"))
    size = np.maximum(np.abs(results["y"]), 0 if bias is None else np.abs(exact(bias)))
    op = "adaln" if "shift" in arguments else "add_" * ("residual" in arguments) + "layer_norm"
    return {"y": by_contract(dispatch.named(op), arguments, "y", size)}


@row_cases()
def rms_norm(data: Data, rows: int = ROWS, n: int = WIDTH) -> Arguments:
    return {"x": data.normal(rows, n), "weight": data.normal(n)}


@row_cases()
def add_rms_norm(data: Data, rows: int = ROWS, n: int = WIDTH) -> Arguments:
    return rms_norm.make(data, rows, n) | {"residual": data.normal(rows, n)}


@row_cases(bound=_with_bias)
def layer_norm(data: Data, rows: int = ROWS, n: int = WIDTH) -> Arguments:
    return rms_norm.make(data, rows, n) | {"bias": data.normal(n)}


@row_cases(bound=_with_bias)
def add_layer_norm(data: Data, rows: int = ROWS, n: int = WIDTH) -> Arguments:
    return add_rms_norm.make(data, rows, n) | {"bias": data.normal(n)}


@row_cases(bound=_with_bias)
def adaln(data: Data, rows: int = ROWS, n: int = WIDTH) -> Arguments:
    return {"x": data.normal(rows, n), "scale": data.normal(n), "shift": data.normal(n)}
