from ...author.declaration import Arguments, Data
from ...rows.cases import EDGES, ROWS, WIDTH, row_cases


@row_cases(edges=EDGES | {"n": (1024, 1, 2, 12, 64, 256, 320, 3584, 6144, 32768)})
def hadamard(data: Data, rows: int = ROWS, n: int = WIDTH) -> Arguments:
    return {"x": data.normal(rows, n)}
