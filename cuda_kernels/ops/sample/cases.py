import numpy as np

from ...author.declaration import Arguments, Data, cases


@cases(edges={"rows": (5, 1, 300), "n": (1000, 1, 33, 4096, 4097, 50257), "greedy": (0, 1)})
def sample(data: Data, rows: int = 64, n: int = 128256, greedy: int = 0) -> Arguments:
    """One logit of each row stands so high that the draw is certain, and so can be judged."""
    logits = data.normal(rows, n)
    logits[np.arange(rows), data.integers(n, rows)] = 40
    temperature = np.full(rows, 0 if greedy else 0.8, np.float32)
    return {"logits": logits, "temperature": temperature, "top_k": 50, "top_p": 0.9}
