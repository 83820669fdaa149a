"""The regimes of the row engine: how threads share a row, by its length and the number of rows.

Lengths count packs, which are 16 bytes of the widest streamed array. The tables come from
`benchmarks/sweep.py` on an H100; other cards use them unmeasured.
"""

from dataclasses import dataclass

from ..plan import Target

WARP = 32
MAX_THREADS = 1024
WORKING_REGISTERS = 28  # that a thread needs beside its inputs

# (longest row, packs for each thread), by regime. The last length is where the regime ends.
NARROW = ((64, 2), (128, 4))
ORDINARY = ((512, 2), (768, 3), (2048, 4))
FEW_ROWS = ((512, 1), (2048, 2))
WIDE = ((32768, 4), (1 << 17, 8))
WIDE_FEW_ROWS = ((16384, 2), (32768, 4), (1 << 17, 8))
WIDE_THREADS = 256
FEW_ROWS_FOR_EACH_MULTIPROCESSOR = 1

REDUCING = ("narrow", "ordinary", "few_rows", "wide", "general")
ELEMENTWISE = ("tiled", "general")


@dataclass(frozen=True)
class Geometry:
    regime: str
    team: str  # a `Team` of tile.cuh
    packs: int  # for each thread
    threads: int  # in a block
    lanes: int = WARP
    cluster: int = 1

    @property
    def team_size(self) -> int:
        return self.lanes if self.team == "kLanes" else self.threads

    @property
    def thread_bound(self) -> int:
        """The block size to compile for; few values, so that widths share kernels."""
        return max(256, _power_of_two(self.threads))

    def registers(self, words: int, target: Target) -> int:
        """A thread's budget, given the registers that one pack of each input takes.

        Left alone, the compiler spends twice as many, and fewer rows are in flight at once.
        """
        wanted = max(64, 8 * ceil_div(WORKING_REGISTERS + self.packs * words, 8))
        return min(target.tuning.get("registers", wanted), 255, 65536 // self.thread_bound)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def _packs(table: tuple[tuple[int, int], ...], length: int, target: Target) -> int:
    chosen = next((packs for longest, packs in table if length <= longest), table[-1][1])
    return target.tuning.get("packs", chosen)


def _threads(length: int, packs: int) -> int:
    return WARP * ceil_div(length, WARP * packs)


def _fit(regime: str, length: int, few: bool, target: Target) -> Geometry | None:
    """Shape one regime to a row, if it can hold it."""
    tuning = target.tuning
    if regime == "general":
        return Geometry(regime, "kLoop", tuning.get("packs", 2), tuning.get("threads", 512))
    if regime in ("narrow", "tiled"):
        packs = _packs(NARROW, length, target) if regime == "narrow" else tuning.get("packs", 2)
        lanes = _power_of_two(ceil_div(length, packs))
        if regime == "narrow" and lanes > WARP:
            return None
        return Geometry(regime, "kLanes", packs, tuning.get("threads", 128), min(lanes, WARP))
    if regime == "wide":
        packs = _packs(WIDE_FEW_ROWS if few else WIDE, length, target)
        largest = min(target.card.largest_cluster, target.largest_cluster)
        wanted = _power_of_two(max(2, ceil_div(length, packs * WIDE_THREADS)))
        cluster = min(tuning.get("cluster", wanted), largest)
        threads = _threads(ceil_div(length, cluster), packs)
        fits = cluster > 1 and threads <= (MAX_THREADS if packs <= 4 else MAX_THREADS // 2)
        return Geometry(regime, "kCluster", packs, threads, cluster=cluster) if fits else None
    packs = _packs(FEW_ROWS if regime == "few_rows" else ORDINARY, length, target)
    threads = _threads(length, packs)
    return Geometry(regime, "kBlock", packs, threads) if threads <= MAX_THREADS else None


def has_few_rows(rows: int, target: Target) -> bool:
    """Whether latency matters more than bandwidth."""
    return rows <= FEW_ROWS_FOR_EACH_MULTIPROCESSOR * target.card.multiprocessors


def choose(op: str, length: int, few: bool, reduces: bool, target: Target) -> Geometry:
    _check_tuning(op, target)
    offered = REDUCING if reduces else ELEMENTWISE
    wanted: tuple[str, ...]
    if target.regime is not None:
        wanted = (target.regime.removesuffix("_ragged"),)
        if wanted[0] not in offered:
            known = ", ".join(offered)
            raise ValueError(f"{op} has no regime {target.regime!r}; it has {known}")
    elif not reduces:
        wanted = ("tiled",)
    elif length <= (WARP if few else NARROW[-1][0]):
        wanted = ("narrow", "ordinary")
    elif length <= ORDINARY[-1][0]:
        wanted = ("few_rows" if few else "ordinary", "general")
    else:
        wanted = ("wide", "ordinary", "general")
    for regime in wanted:
        if geometry := _fit(regime, length, few, target):
            return geometry
    raise ValueError(f"{op}: the regime {wanted[0]} cannot take this width on {target.card.arch}")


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
