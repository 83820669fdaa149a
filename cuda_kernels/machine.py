"""Questions to the machine as a whole."""

from .errors import CudaError
from .runtime import buffers, devices, memory


def is_available() -> bool:
    """Say whether device arrays can be used. `cuda-kernels info` says why not."""
    try:
        return any(devices.describe(index).is_supported for index in range(devices.count()))
    except CudaError:
        return False


def synchronize(device: int | None = None) -> None:
    """Wait on the host for all work on a card, by default the current one."""
    buffers.synchronize(device)


def trim_memory(device: int | None = None) -> None:
    """Wait for a card, then give the memory of dropped arrays back to the driver."""
    synchronize(device)
    memory.trim(device)
