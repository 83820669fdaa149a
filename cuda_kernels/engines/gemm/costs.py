"""What a tile and a split of k cost on Hopper, from the waves that they make and the bytes moved.

The constants are a least-squares fit to the times of some 20 choices on each of 274 shapes of the
sweep, on an H100. Rates are for one SM, so that the model carries over to other numbers of them.
"""

from dataclasses import dataclass

from .matrices import Matrices
from .schedules import Schedule

# Microseconds. A line is 128 bytes, and `results` count in tiles of 128 x 256.
LAUNCH = 2.86
MEMORY_LINE = 4.36e-5  # for the whole GPU
L2_LINE = 1.31e-3  # with every SM loading
SM_LINE = 6.2e-4
TILE_END, LAST_END = 1.44, 1.53  # for each of the results
SPLIT, SPLIT_RESULTS, PART, PART_RESULTS = 0.92, 2.75, 0.23, 0.83
POWER = 0.07  # the share of a step that an otherwise idle GPU saves, through its higher clock
UNSHARED = 0.1  # what a long run loses without multicast, as a share of its steps


def _slowest(*times: float) -> float:
    """Limits that are near each other are not hidden entirely."""
    return float(sum(each**4 for each in times) ** 0.25)


@dataclass(frozen=True)
class Cost:
    """For one tile on one call."""

    call: Matrices
    rows: int
    columns: int
    down: int
    across: int
    step: float  # the tensor cores' time for a line of k
    tiles: int
    multiprocessors: int

    @property
    def slots(self) -> int:
        return max(self.multiprocessors // (self.down * self.across), 1)

    def _step(self, busy: float) -> float:
        """With this share of the SMs at work."""
        rows = min(self.rows, self.call.m)
        from_l2 = busy * L2_LINE * (rows / self.across + self.columns / self.down)
        return _slowest(
            self.step * (1 - POWER * (1 - busy)), from_l2, SM_LINE * (rows + self.columns)
        )

    def _results(self) -> float:
        return min(self.rows, self.call.m + -self.call.m % 16) * self.columns / 32768

    def best_splits(self, steps: int) -> int:
        """Parts shorten the main loop, but one block must add them all."""
        best = round((steps * self.step / (PART + PART_RESULTS * self._results())) ** 0.5)
        return max(min(best, Schedule.most_splits(self.tiles, self.slots, steps)), 1)

    def microseconds(self, steps: int, splits: int) -> float:
        call, (waves, rest) = self.call, divmod(self.tiles, self.slots)
        alone = UNSHARED * (self.down * self.across == 1) * min(waves / 8, 1)
        main = waves * steps * self._step(1) * (1 + alone)
        main += bool(rest) * -(-steps // splits) * self._step(rest * splits / self.slots)
        lines = call.count * (call.m + call.weight_rows / (1 + call.upcasts)) * steps
        memory = MEMORY_LINE * lines / (2 if call.terms[0] > 1 else 1)
        # Warpgroups that take turns hide each other's epilogues.
        ends = (waves - (not rest)) * (self.rows > 64) * TILE_END * self.rows * self.columns / 32768
        results = self._results()
        parts = SPLIT + SPLIT_RESULTS * results + (splits - 1) * (PART + PART_RESULTS * results)
        return LAUNCH + _slowest(main, memory) + ends + LAST_END * results + (splits > 1) * parts
