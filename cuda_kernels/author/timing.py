"""The timer: replays of CUDA graphs over rotating inputs, with the contenders taking turns."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ..runtime.graphs import Graph
from ..runtime.streams import Event

ROTATED_BYTES = 400 << 20  # eight times an H100's L2 cache
REPLAYS = 15
REST = 0.01  # seconds before a replay of matrix work, so that none starts with another's heat
LEAST_NOISE = 0.02  # new allocations move a time by more than one run's samples show

Launch = Callable[[], Any]


def copies_needed(size: int) -> int:
    """How many sets of arrays to rotate through, if one has this many bytes."""
    return max(4, min(1024, -(-ROTATED_BYTES // max(size, 1))))


class Recording:
    """A graph of launches. It keeps their results, so that each writes to memory of its own."""

    def __init__(self, launches: Sequence[Launch]) -> None:
        launches[0]()
        self.launches = list(launches) * (2 if len(launches) < 8 else 1)
        self.replay = self.record()

    def record(self) -> Launch:
        """Return what queues the launches on the default stream."""
        with Graph() as graph:
            self.results = [launch() for launch in self.launches]
        return graph.launch

    def microseconds(self, rest: float = 0.0) -> float:
        """Rest for some seconds, replay twice and time the second, whose launch the first hides."""
        time.sleep(rest)
        start, end = Event(timing=True), Event(timing=True)
        self.replay()
        start.record()
        self.replay()
        end.record().synchronize()
        return 1e6 * end.seconds_since(start) / len(self.launches)


@dataclass(frozen=True)
class Timing:
    microseconds: float  # the median
    spread: float  # from the first decile to the last, over the median

    def __post_init__(self) -> None:
        if not (0 < self.microseconds < 1e12 and 0 <= self.spread < 1e12):
            raise ValueError(f"{self.microseconds} is no time, or {self.spread} no spread")

    @classmethod
    def of(cls, samples: Sequence[float]) -> "Timing":
        low, *_, high = statistics.quantiles(samples, n=10, method="inclusive")
        median = statistics.median(samples)
        return cls(median, (high - low) / median)

    def noise(self, other: "Timing") -> float:
        return max(LEAST_NOISE, self.spread + other.spread)

    def beats(self, other: "Timing") -> bool:
        """Whether it is quicker beyond the noise."""
        return self.microseconds * (1 + self.noise(other)) < other.microseconds


def race(
    recordings: Mapping[str, Recording], replays: int = REPLAYS, rest: float = 0.0
) -> dict[str, Timing]:
    """Time a launch of each. They take turns, so that drift affects all alike."""
    rounds = [
        {n: each.microseconds(rest) for n, each in recordings.items()} for _ in range(replays)
    ]
    return {name: Timing.of([each[name] for each in rounds]) for name in recordings}
