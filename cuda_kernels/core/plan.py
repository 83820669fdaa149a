"""Plans: which kernels a call gets, and how they are launched."""

import hashlib
import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

from .gpus import Card
from .params import Struct
from .symbols import Symbol
from .units import Binary, Unit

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
    largest_cluster: int = 16  # lowered when the GPU cannot place one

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
    """How TMA sees an operand. Axes are listed innermost first."""

    field: str  # of the kernel's parameter
    operand: str
    element: str  # "uint8", "uint16", or "tfloat32", which rounds float32 as it loads
    sizes: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes, from the second axis on
    box: tuple[int, ...]  # what one instruction copies
    swizzle: int  # the bytes of a row within which chunks are permuted, or 0
    offset: int = 0  # in bytes, from the operand's first element to the map's origin


@dataclass(frozen=True)
class Workspace:
    """Global memory that a plan's launches share. Its address goes in the field `char* <name>`.

    By `kind`, a call finds in it:

    - "scratch": anything;
    - "cleared": zeros, which costs a memset in each call;
    - "counters": zeros, for free. The kernels must leave it all zero again.
    """

    name: str
    size: int  # bytes
    kind: Literal["scratch", "cleared", "counters"] = "scratch"

    def __post_init__(self) -> None:
        if self.kind not in ("scratch", "cleared", "counters"):
            raise ValueError(f"kind is {self.kind!r}; it must be scratch, cleared or counters")
        size = self.size if isinstance(self.size, Symbol) else operator.index(self.size)
        if not 0 <= size < 1 << 56:
            raise ValueError(f"the workspace {self.name} cannot have {self.size} bytes")


class Scratch(NamedTuple):
    """A plan's workspaces as one: their bytes, and how many of those start as zeros."""

    size: int
    zeroed: int


class Early(NamedTuple):
    """What a kernel can do before its wait for PDL, if a graph lets it. See ck/lookahead.h."""

    fields: tuple[str, ...]  # the arrays that it then loads
    weight: str | None = None  # that it reads whole, and which an earlier kernel may prefetch
    prefetches: bool = False


@dataclass(frozen=True)
class Launch:
    """One kernel, with its launch shape and the fields of its parameter that the plan fills."""

    kernel: str = ""  # the instance of its template
    grid: tuple[int, int, int] = (0, 0, 0)
    block: int = 0
    cluster: int = 1
    shared_memory: int = 0
    overlap: bool = False  # by programmatic dependent launch (PDL)
    unit: Unit | None = field(default=None, repr=False)
    params: Mapping[str, Any] = field(default_factory=dict, repr=False)
    maps: tuple[TensorMap, ...] = field(default=(), repr=False)
    # An exported kernel has no unit. Each argument is an offset in the op's struct, or its bytes.
    binary: Binary | None = field(default=None, repr=False)
    arguments: tuple[int | bytes, ...] = field(default=(0,), repr=False)
    # A field gets the array, scalar or workspace of its own name, or else the one named here.
    sources: Mapping[str, str] = field(default_factory=dict, repr=False)
    struct: Struct | None = field(default=None, repr=False)  # if it is another op's kernel
    shifts: Mapping[str, int] = field(default_factory=dict, repr=False)  # bytes, added to addresses
    early: Early | None = field(default=None, repr=False)  # for a built-in kernel
    flops: Callable[[], int] | None = field(default=None, repr=False, compare=False)

    def borrowed(self, struct: Struct, names: Mapping[str, str]) -> "Launch":
        """Serve another op. `names` has that op's name for each argument of this one's `struct`."""
        sources = {key: names.get(name, name) for key, name in self.sources.items()}
        return replace(self, struct=self.struct or struct, sources={**names, **sources})

    @property
    def source_hash(self) -> str:
        if self.unit:
            return self.unit.key("", "")[:16]
        return hashlib.sha256(self.binary.cubin if self.binary else b"").hexdigest()[:16]

    def __str__(self) -> str:
        cluster = f", clusters of {self.cluster}" if self.cluster > 1 else ""
        return f"grid {self.grid}, {self.block} threads{cluster}"


_POSITIONAL = (
    *("kernel", "grid", "block", "cluster", "shared_memory", "overlap", "scratch", "unit"),
    *("params", "maps", "tuned", "binary", "arguments"),
)


@dataclass(frozen=True, init=False)
class Plan:
    """What `explain` returns: launches in order, and the workspaces that they share.

    The fields of a `Launch` are also arguments and attributes of a plan, and mean those of its
    first launch. The regimes "host" and "empty" launch nothing.
    """

    op: str
    regime: str
    launches: tuple[Launch, ...]
    workspaces: tuple[Workspace, ...]
    tuned: Mapping[str, int] | None  # the values that a tuning table chose, if one did

    def __init__(
        self,
        op: str,
        regime: str,
        *listed: Any,
        launches: Sequence[Launch] = (),
        workspaces: Sequence[Workspace] = (),
        **first: Any,
    ) -> None:
        first |= dict(zip(_POSITIONAL[: len(listed)], listed, strict=True))
        if "scratch" in first:
            size, zeroed = first.pop("scratch") or (0, 0)
            workspaces = [each for each in workspaces if each.name != "scratch"]
            workspaces += [Workspace("scratch", size, "cleared" if zeroed else "scratch")]
        tuned = first.pop("tuned", None)
        if first:
            launches = [replace(launches[0] if launches else Launch(), **first), *launches[1:]]
        vars(self).update(
            op=op,
            regime=regime,
            launches=tuple(each for each in launches if each.kernel),
            workspaces=tuple(each for each in workspaces if each.size),
            tuned=tuned,
        )

    def __getattr__(self, name: str) -> Any:
        if name not in _POSITIONAL:
            raise AttributeError(f"a plan has no attribute {name!r}")
        return getattr(self.launches[0] if self.launches else Launch(), name)

    @property
    def scratch(self) -> Scratch | None:
        zeroed = sum(each.size for each in self.workspaces if each.kind != "scratch")
        size = sum(each.size for each in self.workspaces)
        return Scratch(size, zeroed) if size else None

    @property
    def units(self) -> list[Unit]:
        """What must be compiled."""
        return list(dict.fromkeys(each.unit for each in self.launches if each.unit))

    @property
    def source_hash(self) -> str:
        """Covers the kernels' sources, with their includes and template arguments."""
        return "+".join(each.source_hash for each in self.launches or [Launch()])

    @property
    def source(self) -> str:
        """The text of the files that hold the kernels."""
        return "\n".join(dict.fromkeys(unit.text for unit in self.units))

    def __str__(self) -> str:
        if not self.launches:
            return f"{self.op}: {self.regime}, no launch"
        tuned = "" if self.tuned is None else f", tuned to {dict(self.tuned)}"
        first, *later = self.launches
        lines = [f"{self.op}: {self.regime}, {first}{tuned}", first.kernel]
        lines += [f"then {each}\n{each.kernel}" for each in later]
        lines += [f"workspace {w.name}: {w.size} bytes, {w.kind}" for w in self.workspaces]
        return "\n".join(lines)
