"""Time hundreds of shapes in a minute: arrays are cut from pools that are filled once."""

import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import torch

from ..timing import Launch

POOL_BYTES = 6 << 30
LARGEST_SET = POOL_BYTES // 3
ROTATED_BYTES = 150 << 20  # three times an H100's L2 cache
MOST_SETS = 512


@cache
def _room() -> Any:
    return torch.empty(POOL_BYTES, dtype=torch.uint8, device="cuda")


@cache
def _pool(dtype: Any, written: bool) -> Any:
    if written:
        return _room().view(dtype)
    pool = torch.empty(POOL_BYTES // dtype.itemsize, dtype=dtype, device="cuda")
    for part in pool.chunk(64):  # torch draws no fp8
        part.copy_(torch.randn(len(part), device="cuda"))
    return pool


class Arrays:
    """Distinct arrays of normal numbers, and of room for results."""

    def __init__(self) -> None:
        self.used = 0  # bytes

    def __call__(self, *shape: int, dtype: Any = torch.bfloat16, written: bool = False) -> Any:
        start, count = self.used // dtype.itemsize, math.prod(shape)
        self.used += -(-count * dtype.itemsize // 512) * 512
        return _pool(dtype, bool(written))[start : start + count].view(shape)


def rotation(make: Callable[[Arrays], Any]) -> list[Any]:
    """Enough sets of arguments that none is still in the L2 cache at its next turn."""
    arrays = Arrays()
    sets = [make(arrays), make(arrays)]
    while arrays.used < ROTATED_BYTES and len(sets) < MOST_SETS:
        sets.append(make(arrays))
    return sets


def copy_of(moved: int, beside: Any) -> Any:
    """Move this many bytes in all, from where an array starts, so that copies rotate too."""
    own = slice(beside.storage_offset(), beside.storage_offset() + moved // 4)
    return torch.neg(_pool(beside.dtype, False)[own], out=_pool(beside.dtype, True)[own])


@cache
def _stream() -> Any:
    return torch.cuda.Stream()


class Recording:
    """Unlike `torch.cuda.graph`, this does not collect garbage and empty torch's cache."""

    def __init__(self, launches: Sequence[Launch]) -> None:
        self.graph = torch.cuda.CUDAGraph()
        launches = list(launches) * (2 if len(launches) < 4 else 1)
        self.count = len(launches)
        torch.cuda.synchronize()
        with torch.cuda.stream(_stream()):
            launches[0]()
            self.graph.capture_begin()
            try:
                for launch in launches:
                    launch()
            finally:
                self.graph.capture_end()
        torch.cuda.synchronize()

    def microseconds(self) -> float:
        """Replay twice and time the second. Then rest as long, so that no power limit is met."""
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        self.graph.replay()
        start.record()
        self.graph.replay()
        end.record()
        end.synchronize()
        milliseconds: float = start.elapsed_time(end)
        time.sleep(min(2e-3 * milliseconds, 0.01))
        return 1e3 * milliseconds / self.count


def race(recordings: Mapping[str, Recording], replays: int = 3) -> dict[str, float]:
    rounds = [
        {name: each.microseconds() for name, each in recordings.items()} for _ in range(replays)
    ]
    return {name: round(statistics.median(r[name] for r in rounds), 2) for name in recordings}
