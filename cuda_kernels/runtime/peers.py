"""Draw CuPy and torch into the capture of a `Graph`.

Their work must go to the capturing stream, or it would run once and not be recorded. Their
temporaries must come from a pool that the graph keeps, or its replays would overwrite later arrays.
"""

import sys
import weakref
from contextlib import ExitStack
from typing import Any

from .streams import Stream
from .temporaries import Temporaries


def _draw_cupy_in(cupy: Any, stream: Stream, device: int, undo: ExitStack) -> None:
    with cupy.cuda.Device(device):
        if hasattr(cupy.cuda.Stream, "from_external"):
            undo.enter_context(cupy.cuda.Stream.from_external(stream))
        else:  # before CuPy 14
            undo.enter_context(cupy.cuda.ExternalStream(stream.handle, device))


class _TorchPool:
    """`torch.cuda.MemPool` would do, but it aborts the process if it is dropped in a capture."""

    def __init__(self, torch: Any, stream: Stream, device: int, undo: ExitStack) -> None:
        undo.enter_context(torch.cuda.stream(torch.cuda.ExternalStream(stream.handle, device)))
        pool = torch.cuda.graph_pool_handle()
        torch._C._cuda_beginAllocateCurrentStreamToPool(device, pool)
        undo.callback(torch._C._cuda_endAllocateToPool, device, pool)
        weakref.finalize(self, torch._C._cuda_releasePool, device, pool).atexit = False


def recording(stream: Stream, temporaries: Temporaries) -> tuple[ExitStack, list[object]]:
    """Return what restores the libraries that are in use, and the pools for the graph to keep."""
    cupy, torch = sys.modules.get("cupy"), sys.modules.get("torch")
    device, pools = temporaries.device, list[object]()
    with ExitStack() as undo:
        if cupy and cupy.is_available():
            _draw_cupy_in(cupy, stream, device, undo)
            undo.enter_context(temporaries.lending("cupy"))
        if torch and torch.cuda.is_initialized():
            pools.append(_TorchPool(torch, stream, device, undo))
        return undo.pop_all(), pools
