from ...author.declaration import Arguments, Data
from ...rows.cases import ROWS, WIDTH, row_cases


@row_cases()
def silu(data: Data, rows: int = ROWS, n: int = WIDTH) -> Arguments:
    return {"x": data.normal(rows, n, scale=3)}


@row_cases()
def swiglu(data: Data, rows: int = ROWS, n: int = WIDTH) -> Arguments:
    return {"gate": data.normal(rows, n, scale=3), "up": data.normal(rows, n)}


gelu, geglu = silu, swiglu
