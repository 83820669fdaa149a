"""How a GEMM's tiles are shared among blocks. scheduler.cuh is the device's side."""

from dataclasses import dataclass

from ...core.plan import Workspace
from ...core.symbols import below, least, most

LONGEST_SPLIT = 1 << 22  # steps, so that a part's bounds fit in 32 bits
MOST_SPLITS = 128


@dataclass(frozen=True)
class Schedule:
    """The first `whole` tiles have a block or a cluster each. Split-K gives the `shared` more."""

    whole: int
    shared: int = 0
    splits: int = 1

    @classmethod
    def of(cls, tiles: int, slots: int, splits: int) -> "Schedule":
        """Split the tiles of the last wave, where `slots` run at once."""
        shared = tiles % slots * (splits > 1)
        return cls(tiles - shared, shared, splits)

    @staticmethod
    def most_splits(tiles: int, slots: int, steps: int) -> int:
        """The parts must make one wave, and each have a step."""
        if not 0 < steps <= LONGEST_SPLIT:
            return 1
        rest = tiles % slots
        return most(below(0, rest) * least(slots // most(rest, 1), least(steps, MOST_SPLITS)), 1)

    @property
    def items(self) -> int:
        return self.whole + self.shared * self.splits

    def workspaces(self, elements: int) -> list[Workspace]:
        """For tiles of this many accumulators, which up to 16 warps hold."""
        return [
            Workspace("partials", 4 * elements * self.shared * (self.splits - 1)),
            Workspace("counters", 4 * 16 * self.shared, "counters"),
        ]
