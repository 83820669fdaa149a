from ...author.declaration import Arguments, Data
from ...rows.cases import ROWS, WIDTH, row_cases


@row_cases(moved=lambda given: 2 * given["ids"].size * given["table"][0].nbytes)
def embedding(data: Data, rows: int = ROWS, n: int = WIDTH) -> Arguments:
    return {"table": data.normal(rows + 3, n), "ids": data.rng.permutation(rows + 4)[:rows]}
