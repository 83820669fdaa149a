"""An op's cases: how to make its arguments, what to try, and how far results may err."""

import inspect
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from . import dtypes

Arguments = dict[str, Any]
Sizes = dict[str, int]
Bound = Callable[[Arguments, Mapping[str, np.ndarray]], Mapping[str, Any]]
Axes = int | tuple[int, ...]  # a size may stand for several axes, as `rows` does for `...`
EDGES = (96, 1, 2, 31, 32, 33, 255, 256, 257)


def _flat(shape: Sequence[Axes]) -> list[int]:
    return [size for axes in shape for size in (axes if isinstance(axes, tuple) else [axes])]


class Data:
    """Seeded arrays for one case. `dtype` is the one being tried, and `rng` is NumPy's."""

    def __init__(self, dtype: str, seed: int = 0) -> None:
        self.dtype, self.rng = dtype, np.random.default_rng(seed)

    def normal(self, *shape: Axes, dtype: str | None = None, scale: float = 1.0) -> np.ndarray:
        name = dtype or self.dtype
        values = (
            self.rng.standard_normal(_flat(shape), np.float32)
            * (40 if "int" in name else 1)
            * scale
        )
        return dtypes.convert(np.asarray(values), name)

    def integers(self, high: int, *shape: Axes, dtype: str = "int32") -> np.ndarray:
        """From 0 to `high - 1`."""
        return np.asarray(self.rng.integers(0, high, _flat(shape))).astype(dtype)


@dataclass(frozen=True)
class Cases:
    make: Callable[..., Arguments]
    edges: Mapping[str, Sequence[int]] = field(default_factory=dict)
    dtypes: Sequence[str] = ()
    space: Mapping[str, Sequence[int | None]] = field(default_factory=dict)
    where: Callable[..., bool] | None = None
    bound: Bound | None = None
    spills: int = 0
    operations: Callable[..., float] | None = None
    moved: Callable[[Arguments], int] | None = None
    noise: Bound | float = 1.0
    variants: Mapping[str, Sizes] = field(default_factory=dict)

    @property
    def typical(self) -> Sizes:
        _, *sizes = inspect.signature(self.make).parameters.values()
        for each in sizes:
            if not isinstance(each.default, int):
                raise TypeError(f"cases: the size {each.name} needs an integer as its default")
        return {each.name: int(each.default) for each in sizes}

    def shapes(self) -> list[Sizes]:
        """Start from each size's first edge, vary one at a time, and then try each variant."""
        switches = {name for variant in self.variants.values() for name in variant}
        edges = {
            name: self.edges.get(name, [default] if name in switches else EDGES)
            for name, default in self.typical.items()
        }
        for name in (self.edges.keys() | switches) - edges.keys():
            raise TypeError(f"cases: {name} has edges or variants, but is not among the sizes")
        first = {name: values[0] for name, values in edges.items()}
        varied = [{name: each} for name, values in edges.items() for each in values[1:]]
        return [first | change for change in [{}, *varied, *self.variants.values()]]

    def tunings(self) -> Iterator[dict[str, int]]:
        for values in itertools.product(*self.space.values()):
            point = dict(zip(self.space, values, strict=True))
            if self.where is None or self.where(**point):
                yield {name: value for name, value in point.items() if value is not None}


def cases(
    *,
    edges: Mapping[str, Sequence[int]] | None = None,
    dtypes: Sequence[str] = (),
    space: Mapping[str, Sequence[int | None]] | None = None,
    where: Callable[..., bool] | None = None,
    bound: Bound | None = None,
    spills: int = 0,
    operations: Callable[..., float] | None = None,
    moved: Callable[[Arguments], int] | None = None,
    noise: Bound | float = 1.0,
    variants: Mapping[str, Sizes] | None = None,
) -> Callable[[Callable[..., Arguments]], Cases]:
    """Decorate a function that makes an op's keyword arguments from a `Data` and some sizes.

    The sizes' defaults are the shape that `bench` and `tune` take.

    Parameters
    ----------
    edges
        For each size, the values that `check` tries. The first is kept while others vary.
    dtypes
        Those to try, the usual one first. By default, those of the op's first array.
    space, where
        For `tune`: the values of each setting, with None to leave it to the plan, and a function
        of them all that says which combinations to try.
    bound
        Given the arguments and the exact results by name, the error allowed in each element of
        any of those results, in place of the contract's `error`.
    spills
        The bytes of local memory that a kernel may use.
    operations, moved
        For `bench`: the matrix operations from the sizes, and the bytes from the arguments where
        that is not the size of all arrays.
    noise
        The root mean square error that right arithmetic leaves in an element, before rounding: as
        a share of its bound, or from a function like `bound`.
    variants
        Named settings of the sizes that switch options on. Each is checked too.
    """
    return lambda make: Cases(
        make,
        edges or {},
        dtypes,
        space or {},
        where,
        bound,
        spills,
        operations,
        moved,
        noise,
        variants or {},
    )
