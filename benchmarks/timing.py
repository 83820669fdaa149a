"""The package's timer, for launches that include torch's."""

from collections.abc import Mapping
from typing import Any

import torch

from cuda_kernels.author import timing
from cuda_kernels.author.timing import REPLAYS, REST, ROTATED_BYTES, Launch, copies_needed

__all__ = [
    "REST",
    "ROTATED_BYTES",
    "Launch",
    "Recording",
    "copies_needed",
    "plain_copies",
    "race",
    "random",
]


def random(*shape: int, dtype: Any = torch.bfloat16) -> Any:
    return torch.randn(shape, device="cuda", dtype=dtype)


def plain_copies(moved: int) -> dict[str, list[Launch]]:
    """Two ways to move `moved` bytes. The quicker is the limit for an op that moves as many."""
    size = moved // 4 // 8 * 8
    pairs = [(random(size), random(size)) for _ in range(copies_needed(moved))]
    return {
        "negation": [lambda x=x, y=y: torch.neg(x, out=y) for x, y in pairs],  # type: ignore[misc]
        "memcpy": [lambda x=x, y=y: y.copy_(x) for x, y in pairs],  # type: ignore[misc]
    }


class Recording(timing.Recording):
    def record(self) -> Launch:
        """torch must do the recording, or its allocator would reuse the graph's memory."""
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            self.results = [launch() for launch in self.launches]
        replay: Launch = graph.replay
        return replay


def race(
    recordings: Mapping[str, Recording], replays: int = REPLAYS, rest: float = 0.0
) -> dict[str, float]:
    """Return each one's median time for a launch, with the quicker plain copy as "copy"."""
    times = {n: each.microseconds for n, each in timing.race(recordings, replays, rest).items()}
    if "memcpy" in times:
        times["copy"] = min(times.pop("memcpy"), times.pop("negation"))
    return times
