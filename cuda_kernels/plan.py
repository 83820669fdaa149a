"""Plans: which kernel a call gets, and how it is launched."""

import hashlib
import operator
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .build.units import Binary, Unit
from .cards import Card

_LARGEST_GRID = ((1 << 31) - 1, 65535, 65535)


class UnknownRegime(ValueError):
    """Its arguments are the op, the regime asked for, and those that the op has."""

    def __str__(self) -> str:
        op, regime, known = self.args
        return f"{op} has no regime {regime!r} here; it has {', '.join(known)}"


def check_grid(op: str, grid: Any) -> tuple[int, int, int]:
    """Read a number of blocks, or up to three of them."""
    try:
        sizes = [*map(operator.index, grid if isinstance(grid, tuple | list) else [grid])]
    except TypeError:
        sizes = []
    if not 1 <= len(sizes) <= 3:
        raise TypeError(f"{op}: the grid is {grid!r}; it must be one to three integers")
    x, y, z = sizes + [1] * (3 - len(sizes))
    if min(sizes) < 0 or x > _LARGEST_GRID[0] or max(y, z) > _LARGEST_GRID[1]:
        raise ValueError(f"{op}: the grid is {grid}; it must be from 0 to {_LARGEST_GRID}")
    return x, y, z


@dataclass(frozen=True)
class Target:
    """All that a plan may depend on, besides the call."""

    card: Card
    regime: str | None = None  # forced
    tuning: Mapping[str, int] = field(default_factory=dict)  # forced
    largest_cluster: int = 16  # lowered when the card cannot place one

    @property
    def overlaps(self) -> bool:
        return self.card.overlaps_launches and bool(self.tuning.get("overlap", 1))

    def check_tuning(self, op: str, **accepted: Collection[int]) -> None:
        """Refuse forced values other than these and `overlap`."""
        accepted["overlap"] = (0, 1)
        for name, value in self.tuning.items():
            if value not in accepted.get(name, ()):
                raise ValueError(f"{op} cannot be forced to {name}={value!r}; it takes {accepted}")

    def choose(self, op: str, regimes: Collection[str], usual: str) -> str:
        """Return the forced regime, which must be one of the op's, or else the usual one."""
        if self.regime is not None and self.regime not in regimes:
            raise UnknownRegime(op, self.regime, tuple(regimes))
        return self.regime or usual


@dataclass(frozen=True)
class TensorMap:
    """How the copy engine sees an operand. Axes are listed innermost first."""

    field: str  # of the kernel's parameter
    operand: str
    element: str  # "uint8", "uint16", or "tfloat32", which rounds float32 as it loads
    sizes: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes, from the second axis on
    box: tuple[int, ...]  # what one instruction copies
    swizzle: int  # the bytes of a row within which chunks are permuted, or 0
    offset: int = 0  # in bytes, from the operand's first element to the map's origin


class Scratch(NamedTuple):
    """Memory for one launch alone, in bytes."""

    size: int
    zeroed: int  # at its start. The kernel must leave these zero, for a graph's next replay


@dataclass(frozen=True)
class Plan:
    """What `explain` returns. The regimes "host" and "empty" launch nothing."""

    op: str
    regime: str
    kernel: str = ""  # the instance of its template
    grid: tuple[int, int, int] = (0, 0, 0)
    block: int = 0
    cluster: int = 1
    shared_memory: int = 0
    overlap: bool = False  # may start while the kernel ahead is ending
    scratch: Scratch | None = None
    unit: Unit | None = field(default=None, repr=False)
    params: Mapping[str, Any] = field(default_factory=dict, repr=False)
    maps: tuple[TensorMap, ...] = field(default=(), repr=False)
    tuned: Mapping[str, int] | None = None  # the values that a tuning table chose, if one did
    # An exported kernel has no unit. Each argument is an offset in the op's struct, or its bytes.
    binary: Binary | None = field(default=None, repr=False)
    arguments: tuple[int | bytes, ...] = field(default=(0,), repr=False)

    @property
    def source_hash(self) -> str:
        """Covers the kernel's source, with its includes and template arguments."""
        if self.unit:
            return self.unit.key("", "")[:16]
        return hashlib.sha256(self.binary.cubin if self.binary else b"").hexdigest()[:16]

    @property
    def source(self) -> str:
        """The text of the file that holds the kernel."""
        return self.unit.text if self.unit else ""

    def __str__(self) -> str:
        if not self.kernel:
            return f"{self.op}: {self.regime}, no launch"
        cluster = f", clusters of {self.cluster}" if self.cluster > 1 else ""
        shape = f"grid {self.grid}, {self.block} threads{cluster}"
        shape += "" if self.tuned is None else f", tuned to {dict(self.tuned)}"
        return f"{self.op}: {self.regime}, {shape}\n{self.kernel}"
