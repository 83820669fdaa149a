"""Tell each kernel of a graph what it may do before its wait for PDL; see ck/lookahead.h.

A built-in kernel lets the next one start only once its own wait has ended. So where one follows
another and nothing else, all earlier work is done, and only what that one writes is unsettled.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..core.params import Struct
from . import graphs
from .queued import Queued, Span

# From timing decoding steps on an H100.
PREFETCHED_BYTES = 20_000_000  # about as much as the L2 cache keeps until it is read
BYTES_PER_CYCLE = 2100  # of all blocks together, which is a little more than memory gives
MOST_BLOCKS = 256  # that can be waiting at once
PITCH = 16384  # for each 8 MB of a weight


class Reach(NamedTuple):
    """A plan's `Early`, with its operands by number, and where the kernel's `Lookahead` lies."""

    operands: tuple[int, ...]
    weight: int | None
    prefetches: bool
    size: int  # of the parameter
    offset: int
    struct: Struct


@dataclass
class _Node:
    handle: int
    reach: Reach
    values: dict[str, Any]
    budget: int = 0  # bytes that it may still be told to prefetch
    strips: list[dict[str, int]] = field(default_factory=list)

    def prefetch(self, weight: Span) -> None:
        """Take the same part of each stretch of it, so that hits and misses mix when it is read."""
        first = weight[0] + -weight[0] % 16
        pitch = max((weight[1] - first) // 8_000_000, 1) * PITCH + 512  # no multiple of a row
        count = max(weight[1] - first, 0) // pitch
        size = min(self.budget // max(count, 1) // 512 * 512, pitch)
        cycles = size * self.values["blocks"] // BYTES_PER_CYCLE
        self.strips.append(
            {
                "first": first,
                "count": count * (size > 0),
                "bytes": size,
                "pitch": pitch,
                "cycles": cycles,
            }
        )
        self.budget = 0 if size < pitch or len(self.strips) == 2 else self.budget - size * count

    def write(self) -> None:
        part = self.reach.struct.pack(self.values | {"strips": self.strips})
        graphs.rewrite(self.handle, self.reach.size, self.reach.offset, part)


def _meet(some: list[Span], others: Any) -> bool:
    return any(low < end and begin < high for low, high in some for begin, end in others)


class History:
    """The calls of one capture."""

    def __init__(self) -> None:
        self.calls: list[Queued] = []
        self._last: list[int] | None = []  # the node of the latest call
        self._written: set[Span] = set()
        self._complete = True  # no other work has been seen, which might have written anything
        self._prefetcher: _Node | None = None

    @contextmanager
    def adding(self, call: Queued, stream: int) -> Iterator[None]:
        follows = (before := graphs.last_nodes(stream)) is not None and before == self._last
        earlier, self._last = self.calls[-1] if follows and before else None, None
        self._complete &= follows
        yield
        after, reach = graphs.last_nodes(stream), call.prepared.reach
        if earlier and reach and after and len(after) == 1:
            self._look_ahead(call, earlier, _Node(after[0], reach, {}))
        self.calls.append(call)
        self._written.update(call.written)
        if call.prepared.is_built_in:
            self._last = after

    def _look_ahead(self, call: Queued, earlier: Queued, node: _Node) -> None:
        reach = node.reach
        early = [span for index in reach.operands if (span := call.spans[index])]
        if _meet(early, earlier.written):
            return
        node.values = {"settled": 1, "stale": not self._complete or _meet(early, self._written)}
        if reach.weight is not None and (weight := call.spans[reach.weight]):
            if self._prefetcher and self._prefetcher.budget:
                self._prefetcher.prefetch(weight)
                self._prefetcher.write()
            behind = earlier.prepared.reach
            if reach.prefetches and behind and behind.weight is None:  # which leaves memory idle
                node.values["blocks"] = min(call.kernels[0][1], MOST_BLOCKS)
                node.budget, self._prefetcher = PREFETCHED_BYTES, node
                node.prefetch(weight)
        node.write()
