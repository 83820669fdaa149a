"""Time kernels as replays of CUDA graphs over rotating inputs."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

ROTATED_BYTES = 400 << 20  # eight times an H100's L2 cache
REPLAYS = 15

Launch = Callable[[], Any]


def copies_needed(moved: int) -> int:
    """How many sets of arrays to rotate through, for a kernel that moves this many bytes."""
    return max(4, min(1024, -(-ROTATED_BYTES // moved)))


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


class Recording:
    """A graph of launches. It keeps their results, so that each writes to memory of its own."""

    def __init__(self, launches: Sequence[Launch]) -> None:
        launches[0]()
        self.launches = list(launches) * (2 if len(launches) < 8 else 1)
        self.graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.graph):
            self.results = [launch() for launch in self.launches]

    def microseconds(self, rest: float = 0.0) -> float:
        """Rest for some seconds, replay twice and time the second, whose launch the first hides."""
        time.sleep(rest)
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        self.graph.replay()
        start.record()
        self.graph.replay()
        end.record()
        end.synchronize()
        return float(1000 * start.elapsed_time(end) / len(self.launches))


def race(
    recordings: Mapping[str, Recording], replays: int = REPLAYS, rest: float = 0.0
) -> dict[str, float]:
    """Return each one's median time for a launch. They take turns, so drift affects all alike."""
    rounds = [
        {n: each.microseconds(rest) for n, each in recordings.items()} for _ in range(replays)
    ]
    times = {name: statistics.median(each[name] for each in rounds) for name in recordings}
    if "memcpy" in times:
        times["copy"] = min(times.pop("memcpy"), times.pop("negation"))
    return times
