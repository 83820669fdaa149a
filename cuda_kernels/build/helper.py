"""The one way to a cubin: the wheel's pack, else the cache, else NVRTC."""

from . import cache, nvrtc, pack
from .units import Binary, Unit


def build(unit: Unit, arch: str) -> Binary:
    if packed := pack.read(pack.BUILT_IN, unit, arch):
        return packed
    key = unit.key(arch, nvrtc.find().version)
    binary = cache.read(key)
    if binary is None:
        binary = nvrtc.compile_unit(unit, arch)
        cache.write(key, binary)
    return binary
