"""What an op, or a fused chain of them, asks of the row engine."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Any

from ...core.contract import Call
from .arrays import RowArray

LANE_COLUMNS = 256  # that one slot of a warp's lanes can hold
MAX_PAIRED_WIDTH = 1 << 26
MOST_REDUCTIONS = 64


@dataclass
class Job:
    arrays: list[RowArray]
    width: int
    reduces: bool = False  # over whole rows
    joinable: bool = False  # a row may be joined to the next
    aligned: bool = False  # vectors must start at column 0
    half: int | None = None  # slots are paired, this many columns apart
    edges: list[int] = field(
        default_factory=list
    )  # columns where the work changes, besides the end
    lane_columns: int = 1  # runs of this many columns must lie within one slot of a team's lanes
    exchanges: bool = False  # the row passes through shared memory
    whole_packs: bool = False  # and cannot do so one element of each vector at a time
    vector: int | None = None  # elements in a vector, if not by the dtypes
    floats: int = 0  # tiles of floats that are alive at once
    constants: tuple[Any, ...] = ()  # further template arguments
    reductions: int = 6  # the most that one run of the body makes
    looks_up: bool = False  # a row's loads wait for its index, so more rows must be in flight
    waits: bool = False  # for several of those in turn, and then stores no whole row
    stages: bool = True  # all threads reach its loads and stores, which may so share memory
    # Reductions across rows, by the workspace of each: the bytes of a total, and whether each
    # column has its own. See totals.cuh.
    totals: dict[str, tuple[int, bool]] = field(default_factory=dict)
    streams: list[str] = field(default_factory=list)  # that pipeline.cuh may copy ahead
    kept: int = 0  # words that those hold for each column
    groups: int = 1  # of neighbouring rows, each with totals of its own

    @property
    def by_column(self) -> bool:
        return any(own for _, own in self.totals.values())

    @property
    def in_order(self) -> bool:
        """Whether a thread has the same columns in all its rows."""
        return self.by_column or self.groups > 1

    @classmethod
    def of(cls, call: Call, *names: str, weights: Collection[str] = (), **needs: Any) -> "Job":
        """Start from the operands `names`, by default all, which have the rows' full shape.

        `weights` are those that the kernel reads with `load_weight`.
        """
        arrays = [
            RowArray.of(call, operand.name, operand.name in weights)
            for operand in call.contract.operands
            if call.arrays[operand.name] and (operand.name in names or not names)
        ]
        return cls(arrays, arrays[0].layout.shape[-1], **needs)

    def split(self, unit: int) -> "Job":
        """Make each run of `unit` columns a row of its own."""
        if unit == self.width:
            return self
        arrays = [array.split(self.width // unit) for array in self.arrays]
        return replace(self, arrays=arrays, width=unit)
