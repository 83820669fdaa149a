"""Find the NVRTC of the major in use, and compile with it."""

import atexit
import ctypes
import hashlib
import os
import re
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from ..core.errors import CompileError, install_hint
from ..core.gpus import ALSO_RUNS
from ..core.major import MAJOR
from ..core.units import OPTIONS, Binary, Unit
from . import worker

IN_PROCESS = 2  # compilations at once; more would mostly wait for each other, so they get workers
_WHEEL_FOLDERS = {12: "nvidia/cuda_nvrtc/lib", 13: "nvidia/cu13/lib"}
_END_BYTES = 1 << 16
_USAGE = re.compile(r"Function properties for (\S+)\D+(\d+) bytes stack .*\n.*Used (\d+) registers")


@dataclass(frozen=True)
class Compiler:
    api: Any
    path: str
    version: str  # down to the build, since the cache key holds it
    builtins: tuple[str, ...]  # the libraries to load before it


def _open_library() -> tuple[str, tuple[str, ...]]:
    """Load the library before cuda-bindings looks, since it may settle on the other major's."""
    name = f"libnvrtc.so.{MAJOR}"
    files = (Path(folder, _WHEEL_FOLDERS[MAJOR], name) for folder in sys.path)
    file = next((file for file in files if file.is_file()), None)
    # NVRTC opens these by name, and not every wheel tells it where.
    builtins = tuple(map(str, file.parent.glob("libnvrtc-builtins.so.*"))) if file else ()
    for each in (*builtins, str(file or name)):
        ctypes.CDLL(each)
    if file is None:  # the system's, wherever the loader found it
        mapped = re.search(
            rf"/.*/{re.escape(name)}[.\d]*$", Path("/proc/self/maps").read_text(), re.M
        )
        return mapped[0] if mapped else name, builtins
    return str(file), builtins


def _fingerprint(path: str) -> str:
    """Tell builds of one version apart. The library's ELF build id is near one of its ends."""
    try:
        with open(path, "rb") as file:
            head = file.read(_END_BYTES)
            file.seek(-len(head), os.SEEK_END)
            return hashlib.sha256(head + file.read()).hexdigest()[:12]
    except OSError:
        return "system"


class _Compilations:
    """Those in progress. At exit NVRTC destroys its globals, which would crash a daemon thread."""

    def __init__(self) -> None:
        self.reset()
        atexit.register(self._finish)
        os.register_at_fork(after_in_child=self.reset)

    def reset(self) -> None:
        self._changed, self._count = threading.Condition(), 0
        self._exiting: int | None = None  # the one thread that may still compile
        self.room = threading.Semaphore(IN_PROCESS)

    @contextmanager
    def one(self) -> Iterator[None]:
        with self._changed:
            self._changed.wait_for(lambda: self._exiting in (None, threading.get_ident()))
            self._count += 1
        try:
            yield
        finally:
            with self._changed:
                self._count -= 1
                self._changed.notify_all()

    def _finish(self) -> None:
        with self._changed:
            self._exiting = threading.get_ident()
            self._changed.wait_for(lambda: not self._count)


_compilations = _Compilations()


@cache
@_compilations.one()
def find() -> Compiler:
    hint = install_hint(f"cu{MAJOR}")
    try:
        path, builtins = _open_library()
        from cuda.bindings import nvrtc
    except (OSError, ImportError) as error:
        raise CompileError(f"Compiling a kernel needs NVRTC {MAJOR} ({error}). {hint}") from None
    _, major, minor = nvrtc.nvrtcVersion()
    if major != MAJOR:
        raise CompileError(
            f"NVRTC {major}.{minor} was loaded before this package could load NVRTC {MAJOR}. "
            f"Uninstall NVRTC {major}, or use the extra cu{major}."
        )
    return Compiler(nvrtc, path, f"{major}.{minor} ({_fingerprint(path)})", builtins)


def compile_unit(unit: Unit, arch: str) -> Binary:
    """Compile. A kernel may add the macro CK_SPILLED to its budget of registers.

    It is 0 at first, and while kernels spill it becomes what they lack, then all there are.
    """
    binary = _compile(unit, arch, 0)
    adapts = any("CK_SPILLED" in text for text in (unit.text, *unit.headers().values()))
    lacking = 8 * (max(binary.local_bytes.values(), default=0) // 32 + 1)
    for more in (lacking, 255):
        if adapts and any(binary.local_bytes.values()):
            binary = _compile(unit, arch, more)
    return binary


def _located(log: str, unit: Unit) -> str:
    """Give a project's files their paths, in the form that editors follow."""
    own = dict(unit.own)

    def place(found: re.Match[str]) -> str:
        return f"{Path(unit.folder, found[1])}:{found[2]}:" if found[1] in own else found[0]

    return re.sub(r"^(.+?)\((\d+)\):", place, log, flags=re.MULTILINE)


def _run(compiler: Compiler, unit: Unit, options: list[str]) -> worker.Output:
    source, room = (unit.name, unit.text, unit.headers(), unit.kernels), _compilations.room
    has_room = room.acquire(blocking=False)
    try:
        libraries = (*compiler.builtins, compiler.path)
        aside = None if has_room else worker.run_aside(libraries, source, options)
        return aside or worker.run(source, options)
    except RuntimeError as error:
        raise CompileError(str(error)) from None
    finally:
        if has_room:
            room.release()


@_compilations.one()
def _compile(unit: Unit, arch: str, spilled: int) -> Binary:
    compiler = find()
    _, known = compiler.api.nvrtcGetSupportedArchs()
    usable = [a for a in (arch, *ALSO_RUNS.get(arch, ())) if int(re.sub(r"\D", "", a)) in known]
    if not usable:
        raise CompileError(f"NVRTC {compiler.version} does not know {arch}; install a newer one.")
    arch = usable[0]
    options = [*OPTIONS, *unit.options, f"-DCK_SPILLED={spilled}", f"--gpu-architecture={arch}"]
    if compiler.api.nvrtcVersion()[1:] >= (12, 9):
        options.append("--no-cache")  # NVRTC's own cache would initialise the driver

    log, cubin, symbols = _run(compiler, unit, options)
    if cubin is None:
        raise CompileError(f"{unit.name} did not compile for {arch}:\n{_located(log, unit)}")
    usage = {symbol: (int(local), int(used)) for symbol, local, used in _USAGE.findall(log)}
    return Binary(
        cubin,
        symbols,
        registers={kernel: usage[symbol][1] for kernel, symbol in symbols.items()},
        local_bytes={kernel: usage[symbol][0] for kernel, symbol in symbols.items()},
    )
