"""The families of the sweep, and the timing of one shape."""

import random
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

import torch

import cuda_kernels as ck

from . import attention, gemm, rows
from .harness import Arrays, Recording, race, rotation

Shape = gemm.Gemm | attention.Attention | rows.Rows


@dataclass(frozen=True)
class Family:
    draws: Callable[[random.Random], Iterator[Shape]]
    count: int
    goals: tuple[float, float, float] | None  # the geometric mean, the 95th percentile, the worst
    like: str | None = None  # an architecture whose plans are forced

    def shapes(self, seed: str) -> list[Shape]:
        return list(islice(self.draws(random.Random(seed)), self.count))


FAMILIES = {
    "GEMM, bf16 and fp8": Family(partial(gemm.draws, kinds=gemm.PLAIN), 120, (0.93, 1.1, 1.3)),
    "GEMM, other layouts": Family(partial(gemm.draws, kinds=gemm.OTHERS), 120, (1.0, 1.1, 1.3)),
    "dense attention": Family(
        partial(attention.draws, kinds=attention.DENSE), 60, (0.95, 1.1, 1.3)
    ),
    "paged prefill": Family(partial(attention.draws, kinds=("prefill",)), 30, (1.08, 1.15, 1.3)),
    "paged decode": Family(partial(attention.draws, kinds=("decode",)), 30, (1.08, 1.2, 1.3)),
    "row ops": Family(rows.draws, 40, (1.04, 1.15, 1.3)),
    "GEMM as on sm_86": Family(partial(gemm.draws, kinds=gemm.HALVES), 30, None, "sm_86"),
    "attention as on sm_86": Family(
        partial(attention.draws, kinds=attention.DENSE[:-1]), 15, None, "sm_86"
    ),
}


def compile_ahead(shapes: list[tuple[Shape, str | None]]) -> None:
    """Call each once, on all cores. Their results overlap, and are not looked at."""
    calls = [
        ck.force(like=like)(partial(each.contenders()[0], **each.arguments(Arrays())))
        for each, like in shapes
    ]
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda call: call(), calls))


def measure(shape: Shape, like: str | None) -> dict[str, Any]:
    """Time it beside the quickest of the peers that take it."""
    sets, (ours, peers) = rotation(shape.arguments), shape.contenders()

    def record(function: Callable[..., Any]) -> Recording:
        return Recording([partial(function, **each) for each in sets])

    with ck.force(like=like):
        recordings = {"with PDL": record(ours)}
    with ck.force(like=like, overlap=0):
        recordings["ours"] = record(ours)
        for name, peer in peers.items():
            try:
                with warnings.catch_warnings(action="ignore"):
                    recordings[name] = record(peer)
            except torch.OutOfMemoryError:
                raise  # leaving the peer out would flatter us
            except RuntimeError:
                continue  # it refuses this shape
    times = race(recordings)
    best = min(peers.keys() & times.keys(), key=times.__getitem__, default=None)
    own = {name: times[name] for name in ("ours", "with PDL")}
    return {"name": shape.name, "peer": best, "theirs": best and times[best], **own}
