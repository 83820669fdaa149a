"""Tuning tables: what `cuda-kernels tune` found, and how a plan picks it up."""

import fcntl
import math
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path

from ..build import cache
from ..core.contract import Call
from ..core.errors import FormatError
from ..core.families import Family
from ..core.formats import Format, read_text
from ..core.gpus import Card
from ..core.plan import Plan, Target


@dataclass(frozen=True)
class Entry:
    card: Card
    op: str
    shapes: str  # the class of calls
    source: str  # the hash of the kernel that the untuned plan takes
    regime: str | None
    tuning: dict[str, int]
    tuned_source: str
    dtype: str  # this and the rest are of the case that was timed
    sizes: dict[str, int]
    microseconds: float
    untuned_microseconds: float

    @property
    def key(self) -> tuple[object, ...]:
        return self.card.name, self.card.capability, self.op, self.shapes, self.source


@dataclass(frozen=True)
class Table:
    entries: tuple[Entry, ...] = ()


FORMAT = Format("tuning table", 1, Table, 16 << 20)


def users_table() -> Path:
    chosen = os.environ.get("CUDA_KERNELS_TUNING")
    return Path(chosen).expanduser() if chosen else cache.folder() / "tuning.json"


def shape_class(call: Call) -> str:
    """Calls are of one class if their sizes round up to the same powers of two."""
    sizes = {"...": math.prod(call.leading), **call.sizes}
    words = [f"{name}<={1 << max(size - 1, 0).bit_length()}" for name, size in sizes.items()]
    words += [f"{name}:{each.dtype}" for name, each in call.given.items() if each]
    return " ".join(words + [f"{name}={value}" for name, value in call.options.items()])


@lru_cache(maxsize=16)
def _read(path: Path, *version: int) -> Table:
    return read(path)


def read(path: Path) -> Table:
    """A file with nothing in it, as `touch` or `mktemp` leaves one, is a table with no entries."""
    try:
        text = read_text(path, FORMAT.limit)
        return FORMAT.parse(path, text) if text.strip() else Table()
    except FormatError as error:
        advice = "It only makes calls quicker: delete it, and `cuda-kernels tune` writes another."
        raise FormatError(path, f"{error.args[1]}. {advice}") from None


def entries(family: Family) -> Iterator[Entry]:
    for path in filter(None, (users_table(), family.table)):
        try:
            found = path.stat()
        except OSError:
            continue
        yield from _read(path, found.st_ino, found.st_mtime_ns, found.st_size).entries


def improve(plan: Plan, call: Call, target: Target, make: Callable[[Call, Target], Plan]) -> Plan:
    """Return the tuned plan for this GPU, class and source, or else `plan`."""
    gpu = target.card
    known = [each for each in entries(call.contract.family) if each.op == plan.op]
    key = known and (gpu.name, gpu.capability, plan.op, shape_class(call), plan.source_hash)
    for entry in (each for each in known if each.key == key):
        with suppress(ValueError):  # it need not suit every call of its class
            tuned = make(call, replace(target, regime=entry.regime, tuning=entry.tuning))
            if tuned.source_hash == entry.tuned_source:
                return replace(tuned, tuned=entry.tuning)
    return plan


def store(path: Path, entry: Entry) -> None:
    """Add an entry. Other processes may be adding theirs, and any may be interrupted."""
    path.parent.mkdir(parents=True, exist_ok=True)
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        fcntl.flock(folder, fcntl.LOCK_EX)
        earlier = read(path).entries if path.exists() else ()
        FORMAT.write(path, Table((*(each for each in earlier if each.key != entry.key), entry)))
    finally:
        os.close(folder)
