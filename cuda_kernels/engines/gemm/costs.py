"""What a tile and a split of k cost on Hopper, from the waves that they make and the bytes moved.

The constants are a least-squares fit to the times of up to 18 choices on each of 450 shapes of the
sweep, on an H100. All rates but the memory's are for one SM, so other numbers of SMs need no refit.
Nothing here branches on the number of rows; see core/symbols.py.
"""

from typing import NamedTuple

from ...core.symbols import below, least, most, norm, root
from .matrices import Matrices
from .schedules import Schedule

# Microseconds. A line is 128 bytes, and results count in tiles of 128 x 256.
LAUNCH = 2.86
MEMORY_LINE = 4.36e-5
L2_LINE = 1.31e-3  # with every SM loading
SM_LINE = 6.2e-4
TILE_END, LAST_END = 1.44, 1.53
CROWDED_LAST_END = 3.44  # of a tile of more than 128 x 256
SPLIT, SPLIT_RESULTS, PART, PART_RESULTS = 0.92, 2.75, 0.23, 0.83
# Under PDL the first weights are waiting, so this limit of a lone warp's instructions shows too.
SHORTEST_STEP = 0.14
SQUARES, SQUARED_ROW = 0.13, 0.0026  # a step of the warps that sum squares, under `normalize`
POWER = 0.07  # the share of a step that an otherwise idle GPU saves, through its higher clock
UNSHARED = 0.1  # the share that a long run loses without multicast


class Shape(NamedTuple):
    rows: int
    columns: int
    down: int
    across: int
    step: float  # the tensor cores' time for a line of k


class Costs:
    """For one call. Limits of about one size do not hide entirely, so they add as a 4-norm."""

    def __init__(self, call: Matrices, multiprocessors: int) -> None:
        self.sixteens = (call.m + 15) // 16  # of rows. Neighbouring counts so share one choice
        self.count, self.columns, self.steps = call.count, call.weight_rows, call.steps
        self.multiprocessors, self.upcasts = multiprocessors, call.upcasts
        self.normalizes, self.shortest_step = call.normalizes, SHORTEST_STEP * call.chains
        self.memory_line = MEMORY_LINE / (2 if call.terms[0] > 1 else 1)
        # Where rows do not start at lines of the L2 cache, each load touches two.
        pitches = (call.pitch(name) or call.column_pitch(name) or 0 for name in ("x", "weight"))
        self.x_line, self.weight_line = (L2_LINE * (2 if each % 128 else 1) for each in pitches)

    def tiles(self, shape: Shape) -> int:
        down = (self.sixteens - 1) // (shape.rows * shape.down // 16) + 1
        return self.count * ((self.columns - 1) // (shape.columns * shape.across) + 1) * down

    def slots(self, shape: Shape) -> int:
        return max(self.multiprocessors // (shape.down * shape.across), 1)

    def _results(self, shape: Shape) -> float:
        return least(shape.rows, 16 * self.sixteens) * shape.columns / 32768

    def best_splits(self, shape: Shape, tiles: int) -> int:
        """Parts shorten the main loop, but one block must add them all."""
        best = round(root(self.steps * shape.step / (PART + PART_RESULTS * self._results(shape))))
        return most(least(best, Schedule.most_splits(tiles, self.slots(shape), self.steps)), 1)

    def microseconds(self, shape: Shape, tiles: int, splits: int) -> float:
        rows, columns, down, across, step = shape
        m = 16 * self.sixteens
        slots, loaded, results = self.slots(shape), least(rows, m), self._results(shape)
        step = max(step, self.shortest_step)
        if self.normalizes:
            step = most(step, SQUARES + SQUARED_ROW * loaded)
        lines = self.count * (m + self.columns / (1 + self.upcasts)) * self.steps
        from_l2 = loaded * self.x_line / across + columns * self.weight_line / down
        into_sm = SM_LINE * (loaded + columns)

        def each_step(busy: float) -> float:
            return norm(norm(step * (1 - POWER * (1 - busy)), into_sm), busy * from_l2)

        waves, rest = divmod(tiles, slots)
        main = waves * (self.steps * each_step(1))
        if down * across == 1:
            main *= 1 + UNSHARED / 8 * least(waves, 8)
        main += below(0, rest) * -(-self.steps // splits) * each_step(rest * splits / slots)
        # Warpgroups that take turns hide each other's epilogues.
        ends = (waves - below(rest, 1)) * ((rows > 64) * TILE_END * rows * columns / 32768)
        parts = SPLIT + SPLIT_RESULTS * results + (splits - 1) * (PART + PART_RESULTS * results)
        last = CROWDED_LAST_END if rows * columns > 32768 else LAST_END
        overheads = LAUNCH + ends + last * results + below(1, splits) * parts
        return norm(main, self.memory_line * lines) + overheads
