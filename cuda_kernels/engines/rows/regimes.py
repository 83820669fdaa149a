"""The regimes of the row engine: how threads share a row, by its length and the number of rows.

Lengths count vectors, which are 16 bytes of the widest streamed array. The tables come from timing
every shape on an H100; other GPUs use them unmeasured.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product

from ...core.plan import Target, UnknownRegime
from ...runtime import sizes

WARP = 32
MAX_THREADS = 1024
WORKING_REGISTERS = 28  # that a thread needs beside its inputs
LOOP_REGISTERS = 20  # and further, to take many rows in turn

REDUCING = ("narrow", "ordinary", "few_rows", "wide", "general")
EXCHANGING = ("narrow", "ordinary", "general")
ELEMENTWISE = ("tiled", "general")

LEAST_LANES = 4  # fewer would use only part of each memory transaction
NARROW_LENGTH = 128  # the longest row that goes to lanes of a warp
BLOCK_LENGTH = 2048  # and to one block
FEW_ROWS_FOR_EACH_MULTIPROCESSOR = 1
WIDE_THREADS = ((128, 256), (512, 512))  # in a block: for many rows and few, aligned and ragged
PREFETCH_MEGABYTES = 4
PREFERRED_WORDS = 64  # a thread takes fewer vectors rather than hold more input than this

# The vectors that a thread may take, by regime. The choice wastes least, and is then the earliest.
# Aligned rows have fewer, since it matters less and widths then share kernels.
PACKS = {
    "narrow": (2, 4),
    "narrow, totals": (2, 3, 4),
    "narrow, ragged": (1, 2, 3, 4, 5),
    "ordinary": (4,),
    "ordinary, several streams": (2,),
    "ordinary, ragged": (3, 4, 5),
    "ordinary, looked up": (3, 4, 5),
    "few_rows": (2,),
    "wide": (8,),
    "wide, waiting": (8,),
    "wide, ragged": (5,),
    "wide, few rows": (4,),
    "exchanging": (4, 8),
    "tiled": (2,),
    "tiled, many streams": (1,),
    "general": (4,),
    "general, ragged": (8,),
    "general, gathered": (4,),  # the loop keeps every element's offset in registers
    "general, unshared": (2,),
}
# Rows that pass through shared memory, as lanes for each and vectors for each of those.
BAND_THREADS, JOINED_THREADS = 256, 128
BANDS = ((4, 1), (4, 2), (4, 3), (4, 4), (8, 3), (8, 4), (8, 5), (8, 6), (8, 8), (16, 6), (16, 8))
JOINED = (*((1, packs) for packs in range(1, 5)), (2, 3), (2, 4), (2, 5), (4, 3), (4, 4))


@dataclass(frozen=True)
class Demand:
    """A row, as far as the choice of regime depends on it."""

    op: str
    length: int
    words: int  # registers that one vector of each input takes
    frugal_words: int  # the same, without the weights
    streams: int  # inputs that are read from memory row by row
    ragged: bool
    reduces: bool = False
    paired: bool = False
    least_lanes: int = 1
    exchanged: int = 0  # elements in a vector, if the row passes through shared memory
    whole_packs: bool = False  # which the general regime cannot exchange
    staged: str | None = None  # "transposed" or "joined" (staging.cuh), or "tiny"
    staged_bytes: tuple[int, int] = (0, 0)  # of such an element, and elements in a vector
    shares_rows: bool = True  # among blocks, in the general regime
    gathered: bool = False
    totals: bool = False  # a block takes many rows, and has four warps if those share them
    waits: bool = False  # these two are as in `Job`
    looks_up: bool = False

    @property
    def regimes(self) -> tuple[str, ...]:
        if self.exchanged:
            return EXCHANGING[:-1] if self.whole_packs else EXCHANGING
        return REDUCING if self.reduces else ELEMENTWISE


@dataclass(frozen=True)
class Geometry:
    regime: str
    team: str  # a `Team` of tile.cuh
    packs: int  # for each thread
    threads: int  # in a block
    lanes: int = WARP
    cluster: int = 1
    shared_memory: int = 0
    few: bool = False  # made for few rows
    frugal: bool = False
    ahead: int = 0  # bytes from a block's row to the one that it prefetches
    band: bool = False  # a block takes a band of rows

    @property
    def team_size(self) -> int:
        return self.lanes if self.team == "kLanes" or self.band else self.threads

    @property
    def thread_bound(self) -> int:
        """The block size to compile for; few values, so that widths share kernels."""
        return max(256, _power_of_two(self.threads))

    @property
    def most_registers(self) -> int:
        return min(255, 65536 // self.thread_bound)

    def needed_registers(self, row: Demand) -> int:
        return WORKING_REGISTERS + self.packs * (row.frugal_words if self.frugal else row.words)

    def holds(self, row: Demand) -> bool:
        """Whether the row is sure to stay in registers. An exchange has no other way to run."""
        safe = WORKING_REGISTERS + 5 * self.packs * row.words // 4
        return (self.needed_registers(row) if row.exchanged else safe) <= self.most_registers

    def registers(self, row: Demand, target: Target) -> int:
        """A thread's budget.

        Left alone, the compiler spends twice as many, and fewer rows are in flight at once.
        """
        wanted = max(64, 8 * ceil_div(self.needed_registers(row), 8))
        wanted -= 16 * (row.looks_up and self.regime == "ordinary" and self.packs < 4)
        if row.totals and self.team != "kLoop":  # a spill would cost a block, and so a second wave
            blocks = self.resident(self.needed_registers(row) + LOOP_REGISTERS)
            wanted = 512 // ceil_div(blocks * self.threads, 4 * WARP) // 8 * 8
        return min(target.tuning.get("registers", wanted), self.most_registers)

    def resident(self, registers: int) -> int:
        """The blocks on an SM, each quarter of which has 512 registers for each lane."""
        warps = min(4 * (512 // (8 * ceil_div(registers, 8))), 64)
        return max(warps * WARP // self.threads, 1)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def _shape(regime: str, packs: int, row: Demand, few: bool, target: Target) -> Geometry | None:
    """Lay a row out with so many vectors for each thread, if the regime can."""
    tuning, threads = target.tuning, ceil_div(row.length, packs)
    if regime in ("narrow", "tiled"):
        lanes = max(
            row.least_lanes,
            _power_of_two(
                max(threads, min(LEAST_LANES, row.length // 2) * ("packs" not in tuning))
            ),
        )
        if regime == "narrow" and lanes > WARP:
            return None
        threads = tuning.get("threads", 128)
        if row.totals and threads != 128:
            raise ValueError(f"{row.op}: with totals, the regime {regime} has 128 threads")
        shared = 4 * threads * sizes.lane_floats(packs * row.exchanged) if row.exchanged else 0
        return Geometry(regime, "kLanes", packs, threads, min(lanes, WARP), shared_memory=shared)
    if regime == "wide":
        wanted = _power_of_two(max(2, ceil_div(threads, WIDE_THREADS[few][row.ragged])))
        largest = min(target.card.largest_cluster, target.largest_cluster)
        cluster = min(tuning.get("cluster", wanted), largest)
        threads = WARP * ceil_div(threads, WARP * cluster)
        return Geometry(regime, "kCluster", packs, threads, WARP, cluster) if cluster > 1 else None
    if regime == "general" and not row.exchanged:
        alone = not row.shares_rows and packs * row.words <= PREFERRED_WORDS
        threads = tuning.get("threads", 512 if alone else 128 if packs == 8 else 256)
        return Geometry(regime, "kLoop", packs, threads)
    # The general regime exchanges one element of each vector at a time.
    threads = WARP * ceil_div(threads, WARP)
    floats = threads * packs * (min(1, row.exchanged) if regime == "general" else row.exchanged)
    shared = 4 * sizes.padded_place(floats)
    return Geometry(regime, "kBlock", packs, threads, shared_memory=shared)


def _with_habits(geometry: Geometry, row: Demand, few: bool, target: Target) -> Geometry:
    """Where a multiprocessor holds too few rows to keep memory busy, make up for it."""
    needed = geometry.needed_registers(row)
    few = few and geometry.regime in ("few_rows", "wide")  # the others have one kernel for both
    crowded = needed > 64 and not few and (not row.ragged or 2 * needed * geometry.threads > 65536)
    frugal = (crowded and row.streams <= 1) or needed > geometry.most_registers
    # Several streams have enough in flight, and their prefetches would push each other out of L2.
    slow = row.streams <= 1 and (needed > 64 or (row.ragged and row.reduces))
    scarce = slow or geometry.team == "kCluster"
    able = geometry.regime in ("narrow", "ordinary", "wide") and not row.paired
    able = able and geometry.lanes > LEAST_LANES and not row.totals  # which have a pipeline
    ahead = target.tuning.get("ahead", PREFETCH_MEGABYTES * (scarce and not few))
    return replace(
        geometry,
        few=few,
        frugal=bool(target.tuning.get("frugal", frugal and row.frugal_words < row.words)),
        ahead=(ahead << 20) // max(1, row.streams) if able and target.card.capability >= 90 else 0,
    )


def _fit(regime: str, row: Demand, few: bool, target: Target) -> Geometry | None:
    """Find the best layout with which a regime holds the row."""
    names = ["exchanging" * bool(row.exchanged), f"{regime}, few rows" * few]
    names += [f"{regime}, unshared" * (not row.shares_rows), f"{regime}, gathered" * row.gathered]
    names += [f"{regime}, looked up" * row.looks_up]
    names += [f"{regime}, waiting" * row.waits, f"{regime}, many streams" * (row.streams > 3)]
    names += [f"{regime}, ragged" * row.ragged, f"{regime}, totals" * row.totals]
    names += [f"{regime}, several streams" * (row.streams > 1), regime]
    listed = next(PACKS[name] for name in names if name in PACKS)
    if regime == "tiled" and row.words < 4:
        listed = (4,)  # 8-bit input needs more loads in flight
    others = (1, 2, 16) if row.exchanged else (1, 2, 3, 4, 5, 6, 8)

    def cost(each: Geometry) -> tuple[float, ...]:
        heavy = each.needed_registers(row) > WORKING_REGISTERS + PREFERRED_WORDS
        distance = min(abs(each.packs - packs) for packs in listed)
        work = each.team_size * each.cluster * (1 + each.packs)  # a thread's set-up costs a vector
        return heavy and not row.exchanged, each.threads > MAX_THREADS // 2, distance, work

    fitting = []
    for packs in [target.tuning["packs"]] if "packs" in target.tuning else (*listed, *others):
        geometry = None if row.paired and packs % 2 else _shape(regime, packs, row, few, target)
        if geometry is None or geometry.threads > MAX_THREADS:
            continue
        geometry = _with_habits(geometry, row, few, target)
        last_resort = regime in ("general", "tiled") and packs <= 2 and not row.exchanged
        if geometry.shared_memory <= target.card.dynamic_shared_memory and (
            geometry.holds(row) or last_resort
        ):
            fitting.append(geometry)
    return min(fitting, key=cost, default=None)


def _staged_shapes(row: Demand, few: bool, target: Target) -> Iterator[Geometry]:
    """Each layout of a row that passes through shared memory, the best first."""
    size, vector = row.staged_bytes
    if row.staged != "transposed":
        regime = "narrow" if row.reduces else "tiled"
        shapes = [(1, row.length)] if row.staged == "tiny" else JOINED
        for lanes, packs in (each for each in shapes if math.prod(each) >= row.length):
            shared = JOINED_THREADS * packs * vector * size
            yield Geometry(regime, "kLanes", packs, JOINED_THREADS, lanes, shared_memory=shared)
        return

    def band(regime: str, team: str, lanes: int, packs: int, cluster: int = 1) -> Geometry:
        shared = sizes.band_bytes(BAND_THREADS // lanes, size, lanes * packs, vector)
        return Geometry(regime, team, packs, BAND_THREADS, lanes, cluster, shared, band=True)

    largest = min(target.card.largest_cluster, target.largest_cluster)
    for lanes, packs in BANDS:
        if row.length <= lanes * packs <= (32 if row.reduces else 16):
            yield band("narrow" if row.reduces else "tiled", "kLanes", lanes, packs)
    # Clusters of more than 8 blocks leave more SMs idle.
    for most, (lanes, packs) in product((8, 16), BANDS[5:] * row.reduces):
        if 1 < (cluster := ceil_div(row.length, lanes * packs)) <= min(most, largest):
            yield band("wide", "kCluster", lanes, packs, cluster)
    for regime, team, lanes in (("tiled", "kLanes", 4), ("general", "kLoop", 8)):
        for packs in (4, 2, 1) * (regime in row.regimes):
            yield band(regime, team, target.tuning.get("lanes", 16 if few else lanes), packs)


def choose_staged(row: Demand, few: bool, target: Target) -> Geometry | None:
    """None if no such layout holds the row in the regime and with the values that are forced."""
    _check_tuning(row.op, target)
    regime = (target.regime or "").removesuffix("_ragged")
    forced = {
        n: v for n, v in target.tuning.items() if n in ("packs", "threads", "lanes", "cluster")
    }
    for shape in _staged_shapes(row, few, target):
        each = replace(_with_habits(shape, row, few, target), few=False, ahead=0)
        light = each.needed_registers(row) <= WORKING_REGISTERS + PREFERRED_WORDS
        fits = light and each.shared_memory <= target.card.dynamic_shared_memory
        wanted = regime in ("", each.regime) and all(getattr(each, n) == forced[n] for n in forced)
        if (
            fits
            and wanted
            and each.lanes >= row.least_lanes
            and not (row.paired and each.packs % 2)
        ):
            return each
    return None


def has_few_rows(rows: int, target: Target) -> bool:
    """Whether latency matters more than bandwidth."""
    return rows <= FEW_ROWS_FOR_EACH_MULTIPROCESSOR * target.card.multiprocessors


def choose(row: Demand, few: bool, target: Target) -> Geometry:
    _check_tuning(row.op, target)
    wanted: tuple[str, ...]
    if target.regime is not None:
        wanted = (target.regime.removesuffix("_ragged"),)
        if wanted[0] not in row.regimes:
            raise UnknownRegime(row.op, target.regime, row.regimes)
    elif row.regimes == ELEMENTWISE:
        wanted = ("tiled",)
    elif row.exchanged:
        wanted = row.regimes[row.length > NARROW_LENGTH :]
    elif row.length <= (WARP if few else NARROW_LENGTH):
        wanted = ("narrow", "ordinary", "general")
    elif row.length <= BLOCK_LENGTH:
        wanted = ("few_rows" if few else "ordinary", "wide", "general")
    else:
        wanted = ("wide", "ordinary", "general")
    for regime in wanted:
        if geometry := _fit(regime, row, few, target):
            return geometry
    if target.regime is None:
        raise ValueError(
            f"{row.op}: hadamard needs the row in one block, and it is too wide for that"
        )
    raise ValueError(
        f"{row.op}: the regime {wanted[0]} cannot take this width on {target.card.arch}"
    )


def _check_tuning(op: str, target: Target) -> None:
    target.check_tuning(
        op,
        packs=range(1, 17),
        threads=range(WARP, MAX_THREADS + 1, WARP),
        cluster=(2, 4, 8, 16),
        registers=range(32, 256),
        frugal=(0, 1),
        ahead=range(64),
        staged=(0, 1),
        lanes=(1, 2, 4, 8, 16),
        helpers=range(1, 1 << 12),
        run=range(1, 257),
        stages=(0, 2, 3),
    )
