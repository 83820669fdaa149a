from ...author.declaration import Arguments, Data
from ...rows.cases import ROWS, WIDTH, row_cases


@row_cases(dtypes=("bfloat16", "float32", "float8_e4m3fn", "int32"))
def cast(data: Data, rows: int = ROWS, n: int = WIDTH) -> Arguments:
    return {"x": data.normal(rows, n), "dtype": "float16"}
