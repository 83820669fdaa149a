"""The batch tool's loop on 1,000 prompts, in a process of its own. It prints figures as JSON."""

import json
import os
from types import SimpleNamespace
from typing import Any

import generate
import numpy as np
from text.engine import Engine, Request
from tokenizers import Tokenizer, models

import cuda_kernels as ck

from .models import RandomModel

PROMPTS = 1000


def main() -> None:
    source, rng = RandomModel("1B"), np.random.default_rng(0)
    words = source.size("vocab_size")
    lengths, limits = (np.geomspace(16, most, PROMPTS).astype(int) for most in (1024, 512))
    pairs = enumerate(zip(rng.permutation(lengths), rng.permutation(limits).tolist(), strict=True))
    starts = {
        Request(rng.integers(0, words, length).tolist(), limit, 0.2, 50, 0.9, line): {"line": line}
        for line, (length, limit) in pairs
    }
    vocabulary = models.WordLevel({f"word{n}": n for n in range(words)}, "word0")
    chat: Any = SimpleNamespace(tokenizer=Tokenizer(vocabulary))
    engine = Engine(source, [*starts], True)
    with open(os.devnull, "w") as file, ck.profile() as taken:
        tokens, errors = generate.write(generate.records(engine.run(), starts, chat), PROMPTS, file)
    if errors:
        raise RuntimeError(f"{errors} prompts failed")
    counts = {"prompts": PROMPTS, "prompt tokens": int(lengths.sum()), "new tokens": tokens}
    print(json.dumps(counts | {"seconds": round(taken.seconds, 3), "busy": round(taken.busy, 3)}))


if __name__ == "__main__":
    main()
