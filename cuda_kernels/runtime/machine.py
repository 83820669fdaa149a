"""Questions to the machine as a whole."""

from ..core.errors import CudaError
from . import buffers, devices, memory, workspaces


def is_available() -> bool:
    """Say whether device arrays can be used. `cuda-kernels info` says why not."""
    try:
        return any(devices.describe(index).is_supported for index in range(devices.count()))
    except CudaError:
        return False


def synchronize(device: int | None = None) -> None:
    """Wait on the host for all work on a GPU, by default the current one."""
    buffers.synchronize(device)


def available_memory(device: int | None = None) -> int:
    """Return the bytes of a GPU that no process or pool holds. `trim_memory` may free more."""
    return memory.free_bytes(device)


def trim_memory(device: int | None = None) -> None:
    """Wait for a GPU, then give dropped arrays' and workspaces' memory back to the driver."""
    synchronize(device)
    workspaces.release(device)
    memory.trim(device)
