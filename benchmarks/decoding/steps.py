"""One decoding step of examples/text, sampling included, replayed as the batch tool replays it."""

import statistics
from typing import Any

import numpy as np
from text.model import PAGE, Cache, Model
from text.steps import Steps

import cuda_kernels as ck

from .models import noise


def weight_bytes(model: Model) -> int:
    linears = [e for layer in model.layers for parts in layer.linears.values() for e in parts]
    return int(sum(each.weight.nbytes for each in [*linears, model.head]))


def recorded(model: Model, batch: int, cached: int) -> ck.Graph:
    pages = cached // PAGE + 1
    steps = Steps(model, batch * pages, cached + 1, batch, greedy=True)
    for cache in (each for pair in steps.cache.layers for each in pair):
        one = cache.reshape(batch, -1)
        one[...] = 50 * noise("weights")[: one.shape[1]].astype("float32")
    step = steps.blank(batch, None)
    own = {name: each[:batch] for name, each in step.fields.items()}
    own["table"][:] = np.random.default_rng(0).permutation(batch * pages).reshape(batch, pages)
    own["tokens"][:], own["positions"][:], own["lengths"][:] = ~np.arange(batch), cached, cached + 1
    own["slots"][:] = own["table"][:, -1] * PAGE + cached % PAGE
    if steps.start(step)().min() < 0:
        raise RuntimeError("the logits are not finite")
    return steps.graphs[step.rows][0]


def seconds(graph: ck.Graph, replays: int = 10) -> float:
    def once() -> float:
        graph.launch()
        start = ck.Event(timing=True).record()
        for _ in range(replays):
            graph.launch()
        return ck.Event(timing=True).record().seconds_since(start) / replays

    return statistics.median(once() for _ in range(5))


def measure(model: Model, batch: int, cached: int) -> dict[str, Any]:
    with ck.force(overlap=0):
        plain = seconds(recorded(model, batch, cached))
    taken = seconds(graph := recorded(model, batch, cached))
    with ck.profile() as profile:
        graph.launch()
    ops = dict.fromkeys((row.op for row in profile.rows), 0.0)
    for row in profile.rows:
        ops[row.op] += 1e6 * row.seconds
    return {
        "bytes": weight_bytes(model) + batch * cached * Cache.page_bytes(model) // PAGE,
        "microseconds": round(1e6 * taken, 1),
        "without PDL": round(1e6 * plain, 1),
        "ops": {op: round(time, 1) for op, time in ops.items()},
    }
