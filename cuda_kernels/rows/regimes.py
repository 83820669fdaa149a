"""The regimes of the row engine: how threads share a row, by its length and the number of rows.

Lengths count packs, which are 16 bytes of the widest streamed array. The tables come from
`benchmarks/sweep.py` on an H100; other cards use them unmeasured.
"""

from dataclasses import dataclass

from ..plan import Target

WARP = 32
MAX_THREADS = 1024
WORKING_REGISTERS = 28  # that a thread needs beside its inputs

REDUCING = ("narrow", "ordinary", "few_rows", "wide", "general")
EXCHANGING = ("narrow", "ordinary", "general")
ELEMENTWISE = ("tiled", "general")

NARROW_LENGTH = 128  # the longest row that goes to lanes of a warp
BLOCK_LENGTH = 2048  # and to one block
FEW_ROWS_FOR_EACH_MULTIPROCESSOR = 1
WIDE_THREADS = 256
PREFERRED_WORDS = 64  # a thread takes fewer packs rather than hold more input than this

# (longest row, packs for each thread), by regime
Table = tuple[tuple[int, int], ...]
PACKS: dict[str, Table] = {
    "narrow": ((64, 2), (128, 4)),
    "ordinary": ((512, 2), (768, 3), (2048, 4)),
    "few_rows": ((512, 1), (2048, 2)),
    "wide": ((32768, 4), (1 << 17, 8)),
    "wide, few rows": ((16384, 2), (32768, 4), (1 << 17, 8)),
    "exchanging": ((128, 4), (256, 4), (4096, 8)),
    "tiled": ((1, 2),),
    "general": ((1, 2),),
}


@dataclass(frozen=True)
class Demand:
    """A row, as far as the choice of regime depends on it."""

    op: str
    length: int
    words: int  # registers that one pack of each input takes
    reduces: bool = False
    paired: bool = False
    least_lanes: int = 1
    exchanged: int = 0  # elements in a pack, if the row passes through shared memory

    @property
    def regimes(self) -> tuple[str, ...]:
        return EXCHANGING if self.exchanged else REDUCING if self.reduces else ELEMENTWISE


@dataclass(frozen=True)
class Geometry:
    regime: str
    team: str  # a `Team` of tile.cuh
    packs: int  # for each thread
    threads: int  # in a block
    lanes: int = WARP
    cluster: int = 1
    shared_memory: int = 0

    @property
    def team_size(self) -> int:
        return self.lanes if self.team == "kLanes" else self.threads

    @property
    def thread_bound(self) -> int:
        """The block size to compile for; few values, so that widths share kernels."""
        return max(256, _power_of_two(self.threads))

    @property
    def most_registers(self) -> int:
        return min(255, 65536 // self.thread_bound)

    def registers(self, words: int, target: Target) -> int:
        """A thread's budget, given the registers that one pack of each input takes.

        Left alone, the compiler spends twice as many, and fewer rows are in flight at once.
        """
        wanted = max(64, 8 * ceil_div(WORKING_REGISTERS + self.packs * words, 8))
        return min(target.tuning.get("registers", wanted), self.most_registers)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def _shape(regime: str, packs: int, row: Demand, target: Target) -> Geometry | None:
    """Lay a row out with so many packs for each thread, if the regime can."""
    tuning, threads = target.tuning, ceil_div(row.length, packs)
    if regime in ("narrow", "tiled"):
        lanes = max(row.least_lanes, _power_of_two(threads))
        if regime == "narrow" and lanes > WARP:
            return None
        threads = tuning.get("threads", 128)
        shared = 4 * threads * (packs * row.exchanged + 4) if row.exchanged else 0
        return Geometry(regime, "kLanes", packs, threads, min(lanes, WARP), shared_memory=shared)
    if regime == "wide":
        wanted = _power_of_two(max(2, ceil_div(threads, WIDE_THREADS)))
        largest = min(target.card.largest_cluster, target.largest_cluster)
        cluster = min(tuning.get("cluster", wanted), largest)
        threads = WARP * ceil_div(threads, WARP * cluster)
        return Geometry(regime, "kCluster", packs, threads, WARP, cluster) if cluster > 1 else None
    if regime == "general" and not row.exchanged:
        threads = tuning.get("threads", 512 if packs * row.words <= PREFERRED_WORDS else 256)
        return Geometry(regime, "kLoop", packs, threads)
    # The general regime exchanges one element of each pack at a time.
    threads = WARP * ceil_div(threads, WARP)
    floats = threads * packs * (min(1, row.exchanged) if regime == "general" else row.exchanged)
    shared = 4 * (floats + ceil_div(floats, 32))
    return Geometry(regime, "kBlock", packs, threads, shared_memory=shared)


def _fit(regime: str, row: Demand, few: bool, target: Target) -> Geometry | None:
    """Find the number of packs, nearest to the table's, with which a regime holds the row."""
    name = (
        "exchanging" if row.exchanged else "wide, few rows" if regime == "wide" and few else regime
    )
    table = PACKS[name]
    wanted = next((packs for longest, packs in table if row.length <= longest), table[-1][1])
    if not row.exchanged:
        wanted = min(wanted * (2 if row.words < 4 else 1), PREFERRED_WORDS // max(1, row.words))
    choices = [1, 2, 4, 8, 16] if row.exchanged else [1, 2, 3, 4, 5, 6, 8]
    choices.sort(key=lambda packs: abs(packs - wanted))
    for packs in [target.tuning["packs"]] if "packs" in target.tuning else choices:
        geometry = None if row.paired and packs % 2 else _shape(regime, packs, row, target)
        if (
            geometry is not None
            and geometry.threads <= MAX_THREADS
            and geometry.shared_memory <= target.card.dynamic_shared_memory
            and (
                WORKING_REGISTERS + packs * row.words <= geometry.most_registers
                or (regime in ("general", "tiled") and packs <= 2 and not row.exchanged)
            )
        ):
            return geometry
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
            known = ", ".join(row.regimes)
            raise ValueError(f"{row.op} has no regime {target.regime!r} here; it has {known}")
    elif row.regimes == ELEMENTWISE:
        wanted = ("tiled",)
    elif row.exchanged:
        wanted = EXCHANGING[row.length > NARROW_LENGTH :]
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
    accepted = {
        "packs": range(1, 17),
        "threads": range(WARP, MAX_THREADS + 1, WARP),
        "cluster": (2, 4, 8, 16),
        "registers": range(32, 256),
        "overlap": (0, 1),
    }
    for name, value in target.tuning.items():
        if value not in accepted.get(name, ()):
            raise ValueError(f"{op} cannot be forced to {name}={value!r}; it takes {accepted}")
