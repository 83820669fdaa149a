"""Keep a stream busy, so that a missing dependency gives a wrong result and not a lucky one."""

from functools import cache

from cuda_kernels.build import helper
from cuda_kernels.core.units import Unit
from cuda_kernels.runtime import devices, launch

SOURCE = """
__global__ void spin(long long cycles) {
  for (const long long start = clock64(); clock64() - start < cycles;) {}
}
"""


@cache
def _spin():
    device = devices.get(0)
    binary = helper.build(Unit("spin.cu", SOURCE, ("spin",)), device.card.arch)
    module, cycles = launch.Module(device, binary.cubin), (400_000_000).to_bytes(8, "little")
    return launch.Launch(module, binary.symbols["spin"], cycles, (1, 1, 1), 1)


def stall(stream):
    """Queue about a fifth of a second of waiting."""
    _spin()(stream)
