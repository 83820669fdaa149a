"""Draw CuPy and torch into the capture of a `Graph`.

Their work must go to the capturing stream, or it would run once and not be recorded. Their
temporaries must come from a pool that the graph keeps, or its replays would overwrite later arrays.
"""

import sys
import weakref
from contextlib import ExitStack
from typing import Any

from .memory import Foreign
from .streams import Stream


class _Lease:
    """Lives as long as CuPy uses a block."""


class _CupyPool:
    """`cupy.cuda.MemoryPool` frees blocks where their last array dies, even in a capture."""

    def __init__(self, cupy: Any, stream: Stream, device: int, undo: ExitStack) -> None:
        self._cuda = cuda = cupy.cuda
        self._idle: dict[tuple[int, int, int], list[Foreign]] = {}  # by device, stream and size
        with cuda.Device(device):
            if hasattr(cuda.Stream, "from_external"):
                undo.enter_context(cuda.Stream.from_external(stream))
            else:  # before CuPy 14
                undo.enter_context(cuda.ExternalStream(stream.handle, device))
        undo.enter_context(cuda.using_allocator(self._allocate))

    def _allocate(self, size: int) -> Any:
        cuda, lease = self._cuda, _Lease()
        device = cuda.get_device_id()
        idle = self._idle.setdefault((device, cuda.get_current_stream().ptr, size), [])
        block = idle.pop() if idle else Foreign(cuda.Memory(size), device)
        weakref.finalize(lease, idle.append, block).atexit = False
        return cuda.MemoryPointer(cuda.UnownedMemory(block.ptr, size, lease, device), 0)


class _TorchPool:
    """`torch.cuda.MemPool` would do, but it aborts the process if it is dropped in a capture."""

    def __init__(self, torch: Any, stream: Stream, device: int, undo: ExitStack) -> None:
        undo.enter_context(torch.cuda.stream(torch.cuda.ExternalStream(stream.handle, device)))
        pool = torch.cuda.graph_pool_handle()
        torch._C._cuda_beginAllocateCurrentStreamToPool(device, pool)
        undo.callback(torch._C._cuda_endAllocateToPool, device, pool)
        weakref.finalize(self, torch._C._cuda_releasePool, device, pool).atexit = False


def recording(stream: Stream, device: int) -> tuple[ExitStack, list[object]]:
    """Return what restores the libraries that are in use, and the pools for the graph to keep."""
    cupy, torch = sys.modules.get("cupy"), sys.modules.get("torch")
    pools: list[object] = []
    with ExitStack() as undo:
        if cupy and cupy.is_available():
            pools.append(_CupyPool(cupy, stream, device, undo))
        if torch and torch.cuda.is_initialized():
            pools.append(_TorchPool(torch, stream, device, undo))
        return undo.pop_all(), pools
