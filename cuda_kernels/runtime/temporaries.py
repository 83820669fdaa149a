"""The memory of arrays that are made while a graph is recorded.

The graph keeps each block, or its replays would overwrite later arrays. Once a block's array is
dropped, later work on the same stream of that graph may have it.
"""

import sys
import weakref
from bisect import bisect, insort
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from . import buffers
from .memory import Foreign
from .streams import Stream

_Idle = list[tuple[int, Any]]  # blocks, each after its size


class Lease:
    """Lives as long as an array uses a block."""

    def __init__(self, size: int, block: Any, pool: "Temporaries", place: Hashable) -> None:
        self.block, self._size, self._pool, self._place = block, size, weakref.ref(pool), place

    def __del__(self) -> None:
        if pool := self._pool():
            pool.idle[self._place].append((self._size, self.block))


class Temporaries:
    def __init__(self, device: int) -> None:
        self.device = device
        self.idle: dict[Hashable, _Idle] = {}  # by library and stream
        self._blocks: list[Any] = []
        self._spans: list[tuple[int, int]] = []  # of those, in order
        self._torch = _TorchSegments(device)

    def _lease(self, place: Hashable, size: int, make: Callable[[], Any]) -> Lease:
        """Take the smallest idle block that fits, unless over half of it would go unused."""
        idle = self.idle.setdefault(place, [])
        fitting = [
            (have, index) for index, (have, _) in enumerate(idle) if size <= have <= 2 * size
        ]
        if fitting:
            return Lease(*idle.pop(min(fitting)[1]), self, place)
        self._blocks.append(block := make())
        insort(self._spans, (block.ptr, block.ptr + size))
        return Lease(size, block, self, place)

    def ours(self, size: int, stream: Stream) -> Lease:
        """Its block is a `View`."""
        return self._lease(
            stream.handle, size, lambda: buffers.empty((size,), "uint8", size, self.device, stream)
        )

    def cupys(self, size: int) -> Any:
        """An allocator. A `MemoryPool` would free where its last array dies, even in a capture."""
        cuda = sys.modules["cupy"].cuda
        device = cuda.get_device_id()
        place = device, cuda.get_current_stream().ptr
        lease = self._lease(place, size, lambda: Foreign(cuda.Memory(size), device))
        return cuda.MemoryPointer(cuda.UnownedMemory(lease.block.ptr, size, lease, device), 0)

    def lending(self, library: str) -> AbstractContextManager[object]:
        """A block in which a library's new arrays are temporaries. torch's graphs have a pool."""
        if library == "cupy":
            return sys.modules["cupy"].cuda.using_allocator(self.cupys)  # type: ignore[no-any-return]
        return nullcontext()

    def has(self, address: int, of_torch: bool) -> bool:
        """Whether memory lasts as long as the graph, whatever becomes of its array."""
        index = bisect(self._spans, (address + 1,))
        if index and address < self._spans[index - 1][1]:
            return True
        return of_torch and self._torch.in_graphs_pool(address)


class _TorchSegments:
    """Tells which of torch's memory lies in the private pool that it is now allocating from."""

    def __init__(self, device: int) -> None:
        self._device = device
        self._pool: object = None  # until it is known
        self._segments: list[tuple[int, int, object]] = []

    def _pool_of(self, address: int) -> object:
        for fresh in (False, True):
            if fresh:
                self._segments = [
                    (each["address"], each["address"] + each["total_size"], each["segment_pool_id"])
                    for each in sys.modules["torch"].cuda.memory_snapshot()
                ]
            for begin, end, pool in self._segments:
                if begin <= address < end:
                    return pool
        return (0, 0)

    def in_graphs_pool(self, address: int) -> bool:
        torch = sys.modules["torch"]
        if self._pool is None:
            self._pool = (0, 0)  # torch's ordinary one
            if torch.cuda.get_allocator_backend() == "native":
                probe = torch.empty(1, device=f"cuda:{self._device}")
                self._pool = self._pool_of(probe.data_ptr())
        return self._pool != (0, 0) and self._pool_of(address) == self._pool
