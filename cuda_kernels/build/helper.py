"""The one way to a cubin: a pack, else the cache, else NVRTC."""

import os
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor

from ..errors import CompileError
from ..runtime import MAJOR
from . import cache, nvrtc, pack
from .units import Binary, Unit

Job = tuple[Unit, str]  # with its architecture


def build(unit: Unit, arch: str) -> Binary:
    for path in pack.in_use():
        if packed := pack.read(path, unit, arch):
            return packed
    try:
        if os.environ.get("CUDA_KERNELS_COMPILE") == "0":
            raise CompileError("CUDA_KERNELS_COMPILE=0 forbids compiling it.")
        nvrtc.find()
    except CompileError as error:
        raise CompileError(f"{_missing(unit, arch)} {error}") from None
    return compiled(unit, arch)


def _missing(unit: Unit, arch: str) -> str:
    def described(path: object, facts: pack.Manifest) -> str:
        too_new = f", but it needs CUDA {facts.cuda}" * (facts.cuda > MAJOR)
        return f"\n  {path}, for {', '.join(facts.archs)}{too_new}"

    packs = "".join(described(path, pack.manifest(path)) for path in pack.in_use())
    advice = f"\nLooked in:{packs}\nTo pack it, record this call with CUDA_KERNELS_RECORD."
    kernels = "".join(f"\n  {kernel}" for kernel in unit.kernels)
    return f"No pack has this variant of {unit.name} for {arch}:{kernels}{packs and advice}\n"


def compiled(unit: Unit, arch: str) -> Binary:
    """Build with this installation's compiler, whatever the packs hold."""
    key = unit.key(arch, nvrtc.find().version)
    binary = cache.read(key)
    if binary is None:
        binary = nvrtc.compile_unit(unit, arch)
        cache.write(key, binary)
    return binary


def on_all_cores(
    make: Callable[[Unit, str], Binary], jobs: Iterable[Job]
) -> Generator[tuple[Job, "Future[Binary]"], None, None]:
    """Start each distinct job, and yield them in order. Closing this drops those not begun."""
    pool = ThreadPoolExecutor(len(os.sched_getaffinity(0)))
    try:
        yield from [(job, pool.submit(make, *job)) for job in dict.fromkeys(jobs)]
    except GeneratorExit:
        pool.shutdown(cancel_futures=True)
        raise
    pool.shutdown()
