import numpy as np

from ...author.declaration import Arguments, Data
from ...dtypes import convert
from ...rows.cases import EDGES, ROWS, WIDTH, row_cases

rope_cases = row_cases(edges=EDGES | {"interleaved": (0, 1)})


@rope_cases
def rope(data: Data, rows: int = ROWS, n: int = WIDTH, interleaved: int = 0) -> Arguments:
    angles = data.normal(rows, n // 2, dtype="float32", scale=3)
    cos, sin = (convert(each(angles), data.dtype) for each in (np.cos, np.sin))
    return {"x": data.normal(rows, n), "cos": cos, "sin": sin, "interleaved": bool(interleaved)}


@rope_cases
def rms_norm_rope(data: Data, rows: int = ROWS, n: int = WIDTH, interleaved: int = 0) -> Arguments:
    return rope.make(data, rows, n, interleaved) | {"weight": data.normal(n)}
