from ...author.declaration import Arguments, Data
from ...rows.cases import ROWS, WIDTH, row_cases


@row_cases()
def softmax(data: Data, rows: int = ROWS, n: int = WIDTH) -> Arguments:
    return {"x": data.normal(rows, n, scale=3), "scale": 0.75}


@row_cases()
def cross_entropy(data: Data, rows: int = ROWS, n: int = WIDTH) -> Arguments:
    return {"logits": data.normal(rows, n, scale=3), "targets": data.integers(n, rows)}


log_softmax = softmax
