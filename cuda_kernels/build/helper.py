"""The one way to a cubin: a pack, else the cache, else NVRTC."""

import functools
import os
import threading
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress

from ..core.errors import CompileError
from ..core.major import MAJOR
from ..core.units import Binary, Unit
from . import cache, nvrtc, pack

Job = tuple[Unit, str]  # with its architecture

_running: dict[str, "Future[Binary]"] = {}  # by key, for the threads that want the same
_started: dict[Job, "Future[Binary]"] = {}  # ahead of the calls that need them
os.register_at_fork(after_in_child=_running.clear)
os.register_at_fork(after_in_child=_started.clear)


def _cores() -> int:
    return len(os.sched_getaffinity(0))


@functools.cache
def _turns(process: int) -> threading.Semaphore:
    return threading.Semaphore(_cores())


def load_compiler() -> None:
    """Start loading NVRTC, which takes about as long as opening a GPU."""

    def load() -> None:
        with suppress(CompileError):  # a pack may do, or else a call will say so
            nvrtc.find()

    threading.Thread(target=load, daemon=True).start()


def start(unit: Unit, arch: str) -> "Future[Binary]":
    """Build in the background, for a later `build`. The process may end without waiting for it."""
    mine: Future[Binary] = Future()

    def run() -> None:
        with _turns(os.getpid()):
            try:
                mine.set_result(_build(unit, arch))
            except Exception as error:
                _started.pop((unit, arch), None)  # the cause may be gone when a call needs it
                mine.set_exception(error)

    if (first := _started.setdefault((unit, arch), mine)) is mine:
        threading.Thread(target=run, daemon=True).start()
    return first


def build(unit: Unit, arch: str) -> Binary:
    early = _started.pop((unit, arch), None)
    return early.result() if early and early.done() else _build(unit, arch)


def _build(unit: Unit, arch: str) -> Binary:
    for path in pack.in_use():
        if packed := pack.read(path, unit, arch):
            return packed
    try:
        if os.environ.get("CUDA_KERNELS_COMPILE") == "0":
            raise CompileError("CUDA_KERNELS_COMPILE=0 forbids compiling it.")
        nvrtc.find()
    except CompileError as error:
        raise CompileError(f"{error}\n{_missing(unit, arch)}") from None
    return compiled(unit, arch)


def _missing(unit: Unit, arch: str) -> str:
    def described(path: object, facts: pack.Manifest) -> str:
        too_new = f", but it needs CUDA {facts.cuda}" * (facts.cuda > MAJOR)
        return f"\n  {path}, for {', '.join(facts.archs)}{too_new}"

    packs = "".join(described(path, pack.manifest(path)) for path in pack.in_use())
    advice = f"\nLooked in:{packs}\nTo pack it, record this call with CUDA_KERNELS_RECORD."
    kernels = "".join(f"\n  {kernel}" for kernel in unit.kernels)
    opening = "No pack has" if packs else "The call needs"
    return f"{opening} this variant of {unit.name} for {arch}:{kernels}{packs and advice}"


def compiled(unit: Unit, arch: str) -> Binary:
    """Build with this installation's compiler, whatever the packs hold."""
    key = unit.key(arch, nvrtc.find().version)
    mine: Future[Binary] = Future()
    if (first := _running.setdefault(key, mine)) is not mine:
        return first.result()
    try:
        binary = cache.read(key)
        if binary is None:
            binary = nvrtc.compile_unit(unit, arch)
            cache.write(key, binary)
        mine.set_result(binary)
    except BaseException as error:
        mine.set_exception(error)
        raise
    finally:
        _running.pop(key, None)
    return binary


def on_all_cores(
    make: Callable[[Unit, str], Binary], jobs: Iterable[Job]
) -> Generator[tuple[Job, "Future[Binary]"], None, None]:
    """Start each distinct job, and yield them in order. Closing this drops those not begun."""
    pool = ThreadPoolExecutor(_cores())
    try:
        yield from [(job, pool.submit(make, *job)) for job in dict.fromkeys(jobs)]
    except GeneratorExit:
        pool.shutdown(cancel_futures=True)
        raise
    pool.shutdown()
