"""The batch tool's loop on 1,000 prompts."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any

import generate
import numpy as np
from text.engine import Engine, Request
from tokenizers import Tokenizer, models

import cuda_kernels as ck
from cuda_kernels.profiling.cupti import Activity, Recorder
from cuda_kernels.profiling.timeline import covered, slices
from cuda_kernels.runtime import devices

from .models import RandomModel

PROMPTS = 1000


@contextmanager
def timeline() -> Iterator[list[Activity]]:
    """CUPTI's records alone. `ck.profile` also describes each call, which would slow the host."""
    recorder = Recorder(devices.driver_version() // 1000)
    recorder.start()
    try:
        yield recorder.activities
    finally:
        ck.synchronize()
        recorder.stop()


def measure() -> dict[str, Any]:
    source, rng = RandomModel("1B"), np.random.default_rng(0)
    words = source.size("vocab_size")
    lengths, limits = (np.geomspace(16, most, PROMPTS).astype(int) for most in (1024, 512))
    pairs = enumerate(zip(rng.permutation(lengths), rng.permutation(limits).tolist(), strict=True))
    prompt: Any = partial(rng.integers, 0, words, dtype=np.int32)
    starts = {
        Request(prompt(length), limit, 0.2, 50, 0.9, line): {"line": line}
        for line, (length, limit) in pairs
    }
    vocabulary = models.WordLevel({f"word{n}": n for n in range(words)}, "word0")
    chat: Any = SimpleNamespace(tokenizer=Tokenizer(vocabulary))
    engine = Engine(source, [*starts], True)
    with open(os.devnull, "w") as file, timeline() as activities:
        began = time.perf_counter()
        tokens, errors = generate.write(generate.records(engine.run(), starts, chat), PROMPTS, file)
        seconds = round(time.perf_counter() - began, 3)
    if errors:
        raise RuntimeError(f"{errors} prompts failed")
    counts = {"prompts": PROMPTS, "prompt tokens": int(lengths.sum()), "new tokens": tokens}
    return counts | {"seconds": seconds, "busy": round(covered(slices(activities, {})) / 1e9, 3)}
