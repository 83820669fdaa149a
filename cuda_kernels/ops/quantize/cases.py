from ...author.declaration import Arguments, Data
from ...rows.cases import ROWS, WIDTH, row_cases


@row_cases(bound=lambda arguments, results: {"q": 0})  # the reference has rounded it already
def quantize(data: Data, rows: int = ROWS, n: int = WIDTH) -> Arguments:
    return {"x": data.normal(rows, n), "dtype": "float8_e4m3fn"}


@row_cases()
def dequantize(data: Data, rows: int = ROWS, n: int = WIDTH) -> Arguments:
    scale = data.normal(rows, 1, dtype="float32")
    return {"q": data.normal(rows, n), "scale": scale, "dtype": "bfloat16"}
