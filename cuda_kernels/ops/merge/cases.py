from collections.abc import Mapping

import numpy as np

from ...author.declaration import Arguments, Data, cases
from ...dtypes import exact
from . import reference


def _bound(arguments: Arguments, results: Mapping[str, np.ndarray]) -> Arguments:
    sizes = {name: np.abs(exact(arguments[name])) for name in ("out_a", "out_b")}
    weighted, _ = reference.merge_attention(**arguments | sizes)
    return {"y": 1e-5 * weighted, "lse": 1e-5 * np.maximum(np.abs(results["lse"]), 1)}


@cases(edges={"rows": (70, 1, 16, 17), "d": (64, 1, 7, 128, 129, 1000)}, bound=_bound)
def merge_attention(data: Data, rows: int = 1 << 18, d: int = 128) -> Arguments:
    parts = {f"out_{part}": data.normal(rows, d) for part in "ab"}
    return parts | {f"lse_{part}": data.normal(rows, dtype="float32", scale=3) for part in "ab"}
