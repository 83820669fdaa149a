"""`Generator`: the state that `sample` draws from."""

import operator
import os
from functools import cache

import numpy as np

from ..core.typing import Array
from . import buffers
from .array import DeviceArray


class Generator:
    """A source of random numbers for `sample`, from a seed below 2^64 or else from the system.

    It counts its calls where they run, so a graph's replays draw afresh. The host and each GPU
    have a count of their own, which starts at 0.
    """

    def __init__(self, seed: int | None = None) -> None:
        if seed is None:
            seed = int.from_bytes(os.urandom(8))
        if isinstance(seed, bool) or not hasattr(seed, "__index__"):
            raise TypeError(f"seed is {seed!r}; it must be an integer or None")
        if not 0 <= seed < 1 << 64:
            raise ValueError(f"seed is {seed}; it must be at least 0 and below 2^64")
        self._seed = operator.index(seed)
        self._states: dict[int, Array] = {}

    @property
    def seed(self) -> int:
        return self._seed

    def __repr__(self) -> str:
        return f"Generator({self._seed})"

    def _state(self, device: int) -> Array:
        """The seed, the calls so far, and the blocks of the running call that have read those."""
        if device not in self._states:
            start = np.array([self._seed, 0, 0], np.uint64)
            made = start if device < 0 else DeviceArray(buffers.words(start.tobytes(), device))
            self._states.setdefault(device, made)
        return self._states[device]


class Lent(Generator):
    """Draws from a state that a framework made, in an array of its own."""

    def __init__(self, state: Array) -> None:
        self._lent = state

    def _state(self, device: int) -> Array:
        return self._lent


@cache
def default_generator() -> Generator:
    return Generator()


os.register_at_fork(after_in_child=default_generator.cache_clear)
