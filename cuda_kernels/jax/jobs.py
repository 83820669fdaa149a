"""A job: one call as JAX holds it, with all but its arrays."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ..core import dtypes
from ..core.layout import Layout
from ..dispatch.instances import Instance
from ..dispatch.requests import Request


@dataclass(frozen=True)
class Job:
    """It takes the inputs that are arrays, and gives its results and then those that it changes."""

    instance: Instance
    numbers: tuple[Any, ...] = field(compare=False)  # for each input; None unless it is a number
    request: Request | None
    key: str = field(init=False)  # 0.0 and -0.0 differ, and a NaN is itself

    def __post_init__(self) -> None:
        vars(self)["key"] = repr(self.numbers)

    def __repr__(self) -> str:
        return self.instance.name

    @property
    def arrays(self) -> list[int]:
        return [i for i, each in enumerate(self.instance.signature) if each and not each.is_number]

    @property
    def changed(self) -> list[int]:
        return [i for i in self.arrays if self.instance.operation.changed >> i & 1]

    def layout(self, place: int) -> Layout:
        layout = self.instance.signature[place]
        assert layout is not None
        return layout

    @property
    def types(self) -> list[tuple[tuple[int, ...], Any]]:
        """The shape and dtype of all that it gives. A generator's state has 32-bit words."""
        found = [(e.shape, dtypes.numpy_dtype(e.dtype)) for e in self.instance.results.values()]
        for place in self.changed:
            layout, is_state = self.layout(place), self.instance.operation.generators >> place & 1
            shape, dtype = ((6,), "uint32") if is_state else (layout.shape, layout.dtype)
            found.append((shape, dtypes.numpy_dtype(dtype)))
        return found

    def inputs(self, arrays: Sequence[Any]) -> list[Any]:
        """All of them, given those that are arrays."""
        given = dict(zip(self.arrays, arrays, strict=True))
        return [given.get(place, number) for place, number in enumerate(self.numbers)]

    def of(self, instance: Instance, numbers: Sequence[Any] | None = None) -> "Job":
        own = self.numbers if numbers is None else numbers
        padded = (*own, *[None] * (len(instance.signature) - len(own)))
        return replace(self, instance=instance, numbers=padded)
