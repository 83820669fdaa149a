"""How a job's rows are cut into vectors, whichever regime then shares them out."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from .arrays import MAX_AXES, RowArray, access, merge_axes, reordered
from .job import Job
from .regimes import ceil_div

LEAST_BAND = 4  # rows. Fewer are gathered, since most of a block would have none
WIDEST_BAND = 1 << 27  # beyond which the totals of sweeps.cuh would lose digits
WIDEST_JOINED = 16  # vectors
WIDEST_TINY = 16  # columns. Such rows have a kernel for each width


@dataclass(frozen=True)
class Packing:
    arrays: list[RowArray]
    leading: tuple[int, ...]
    width: int
    vector: int
    ragged: bool
    phase_mask: int
    accesses: Mapping[str, str]
    kind: str | None = None  # of staging: "transposed", "joined" or "tiny"

    @classmethod
    def of(cls, op: str, job: Job, ragged: bool) -> "Packing":
        arrays = merge_axes(_along_memory(job), columns_too=job.joinable)
        leading = arrays[0].layout.shape[:-1]
        width = arrays[0].layout.shape[-1] if job.joinable else job.width
        if len(leading) > MAX_AXES:
            raise ValueError(
                f"{op}: these strides leave {len(leading)} leading axes that cannot be merged, "
                f"and {MAX_AXES} is the limit; copy an array in parts, or drop an axis"
            )
        streamed = [a for a in arrays if a.role == "row" and a.step and not a.shared]
        widest = max((array.layout.itemsize for array in streamed), default=4)
        vector = job.vector or (8 if job.lane_columns > 128 else max(4, min(8, 16 // widest)))

        anchor = find_anchor(arrays)
        follows = anchor.role == "row" and anchor.is_dense and not job.aligned
        period = anchor.period(vector) if follows else 1
        edges = (width, job.width, job.half or 0, *job.edges)
        ragged = ragged or any(edge % vector for edge in edges) or any(anchor.phases(period))
        phase_mask = period - 1 if ragged else 0
        accesses = _accesses(job, arrays, vector, anchor if phase_mask else None)
        return cls(arrays, leading, width, vector, ragged, phase_mask, accesses)

    def staging(self, job: Job) -> "Packing | None":
        """For rows that should not simply be loaded and stored in vectors."""
        short = self._short(job)
        return short if short and short.tiny else self._transposed(job) or short

    def _transposed(self, job: Job) -> "Packing | None":
        """With a leading axis along which some inputs are contiguous, made the innermost."""
        inputs = [
            each
            for each in self.arrays
            if self.accesses[each.name] == "kStrided"
            and (each.role, each.written, each.share) == ("row", False, 1)
            and each.layout.itemsize <= 4
        ]
        if job.half is not None or self.width > WIDEST_BAND:
            return None
        axes = range(len(self.leading))
        for axis in reversed(axes):
            names = [a.name for a in inputs if a.layout.strides[axis] == a.layout.itemsize]
            if names and self.leading[axis] >= LEAST_BAND:
                arrays = reordered(self.arrays, [*(i for i in axes if i != axis), axis, len(axes)])
                accesses = {**self.accesses, **dict.fromkeys(names, "kTransposed")}
                leading = arrays[0].layout.shape[:-1]
                return replace(
                    self, arrays=arrays, leading=leading, accesses=accesses, kind="transposed"
                )
        return None

    def _short(self, job: Job) -> "Packing | None":
        """For tiny rows, and for short ones whose results would be stored mostly in pieces."""
        tiny = self.width <= WIDEST_TINY and job.half is None
        if len(self.leading) > 1 or self.width > WIDEST_JOINED * self.vector:
            return None
        if job.joinable and self.leading[0] == 1:  # its rows have become one, of any length
            return None

        def joins(array: RowArray) -> bool:
            layout = array.layout
            tight = array.is_dense and layout.strides[0] == self.width * layout.itemsize
            whole = 8 * layout.strides[0] % 16 == 0  # a warp has 8 rows, or a multiple
            return array.role == "row" and tight and whole and not layout.misalignment

        names = [each.name for each in self.arrays if self.ragged and each.written and joins(each)]
        if find_anchor(self.arrays).name not in names and not tiny:
            return None
        accesses = _accesses(job, self.arrays, self.vector, None) | dict.fromkeys(names, "kJoined")
        return replace(self, phase_mask=0, accesses=accesses, kind="tiny" if tiny else "joined")

    @property
    def tiny(self) -> bool:
        return self.kind == "tiny"

    @property
    def length(self) -> int:
        return ceil_div(self.width + self.phase_mask, self.vector)

    @property
    def streams(self) -> int:
        read = (each for each in self.arrays if each.role == "row" and not each.written)
        return sum(each.is_dense and not (each.shared or each.weight) for each in read)

    @property
    def gathered(self) -> bool:
        """Whether rows are read element by element, each from an address of its own."""
        read = (each for each in self.arrays if each.role in ("row", "table") and not each.written)
        return any(self.accesses[each.name] in ("kStrided", "kBytewise") for each in read)

    @property
    def staged(self) -> list[RowArray]:
        return [a for a in self.arrays if self.accesses[a.name] in ("kTransposed", "kJoined")]

    def words(self, weights: bool) -> int:
        """The registers that one vector of each input takes, with or without the weights."""
        copies = {"kPacked": 1, "kTransposed": 1, "kUniform": 0, "kNumber": 0}
        sizes = (
            array.share * array.layout.itemsize * copies.get(self.accesses[array.name], 2)
            for array in self.arrays
            if not array.written and (weights or not array.weight)
        )
        return math.ceil(self.vector * sum(sizes) / 4)


def find_anchor(arrays: list[RowArray]) -> RowArray:
    """The array whose alignment vectors follow: the first result, if it has the rows' width."""
    return min(arrays, key=lambda array: (array.role != "row", not array.written, array.shared))


def _along_memory(job: Job) -> list[RowArray]:
    """Where columns mean nothing, put the axes in the order in which the result lies."""
    arrays = job.arrays
    if not (job.stages and job.joinable) or job.aligned or find_anchor(arrays).is_dense:
        return arrays
    layout = find_anchor(arrays).layout
    if layout.shape[-1] == 1 or layout.itemsize not in layout.strides:
        return arrays
    order = sorted(range(len(layout.shape)), key=lambda axis: -abs(layout.strides[axis] or 1 << 62))
    return reordered(arrays, order)


def _accesses(
    job: Job, arrays: list[RowArray], vector: int, anchor: RowArray | None
) -> dict[str, str]:
    found = {array.name: access(array, vector, anchor) for array in arrays}
    if (job.half or 0) % vector:
        return {name: how.replace("kPacked", "kLoose") for name, how in found.items()}
    return found
