"""The `cuda-kernels` command."""

import argparse
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path

from .. import __version__, runtime
from ..build import cache, nvrtc, pack
from ..core.errors import CompileError, CudaError
from ..dispatch import tuning
from ..runtime import devices
from ..runtime.bindings import version_text
from . import commands as authoring
from . import hub
from .projects import SETTINGS_FILE


def _line(topic: str, text: str) -> None:
    print(f"{topic:<9}{text}")


def _cache_summary() -> str:
    sizes = [entry.stat().st_size for entry in cache.entries()]
    used = f"{sum(sizes) / 2**20:.1f} of {cache.limit() >> 20} MiB"
    text = f"{cache.folder()}: {len(sizes)} entries, {used}"
    if cache.is_writable():
        return text
    return f"{text}. Not writable, so each process compiles anew; set CUDA_KERNELS_CACHE."


def _report_gpus() -> bool:
    usable = False
    try:
        _line("driver", f"supports CUDA {version_text(devices.driver_version())}")
        for index in range(devices.count()):
            gpu = devices.describe(index)
            facts = f"{gpu.arch}, {gpu.multiprocessors} SMs, {gpu.memory / 2**30:.0f} GiB"
            too_old = "" if gpu.is_supported else ". Too old: the kernels need sm_75 or later."
            _line(f"GPU {index}", f"{gpu.name}, {facts}{too_old}")
            usable |= gpu.is_supported
    except CudaError as error:
        _line("GPUs", f"none. {error}")
    return usable


def info() -> int:
    _line("version", __version__)
    _line("major", f"CUDA {runtime.MAJOR}, generated from the {runtime.TOOLKIT} headers")
    usable = _report_gpus()
    packed = [*dict.fromkeys(arch for path in pack.in_use() for arch in pack.manifest(path).archs)]
    try:
        compiler = nvrtc.find()
        _line("NVRTC", f"{compiler.version.split()[0]}, {compiler.path}")
    except CompileError as error:
        _line("NVRTC", f"none. {error}")
        usable &= bool(packed)
    _line("packed", ", ".join(packed) or "no kernels; each is compiled at its first use")
    _line("cache", _cache_summary())
    if (table := tuning.users_table()).exists():
        _line("tuning", f"{table}: {len(tuning.read(table).entries)} entries")
    print("Device arrays are ready to run." if usable else "Only NumPy arrays will run.")
    return 0


def show_cache(clear: bool) -> int:
    if clear:
        entries = cache.entries()
        try:
            for entry in entries:
                entry.unlink(missing_ok=True)
        except OSError as error:
            print(f"cuda-kernels: cannot clear the cache: {error}", file=sys.stderr)
            return 1
        print(f"Removed {len(entries)} entries.")
    print(_cache_summary())
    return 0


def export(options: argparse.Namespace) -> int:
    folder = options.hub
    try:
        hub.export(folder, options.project, options.arch, options.workload)
    except OSError as error:
        print(f"cuda-kernels: cannot export: {error}", file=sys.stderr)
        return 1
    print(f"Load it with kernels.get_local_kernel(Path({str(folder)!r})).")
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="cuda-kernels", description="Fused CUDA kernels.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("info", help="report driver, GPUs, NVRTC and cache, and what to mend")
    caching = commands.add_parser("cache", help="show or clear the cache of compiled kernels")
    caching.add_argument("action", nargs="?", choices=("show", "clear"), default="show")
    caching.add_argument("--clear", action="store_true", help="the same as the action clear")
    exporting = commands.add_parser(
        "export", help="write this package, or a project, for another loader"
    )
    exporting.add_argument(
        "--hub", type=Path, required=True, metavar="DIR", help="a folder for Hugging Face's kernels"
    )
    exporting.add_argument("project", type=Path, nargs="?", help="a project's folder or its wheel")
    authoring.add_building_options(exporting)
    authoring.add_commands(commands)
    exporting.set_defaults(run=export)
    caching.set_defaults(run=lambda given: show_cache(given.clear or given.action == "clear"))
    parser.set_defaults(run=lambda _: info())
    options = parser.parse_args(argv)
    options.words = list(sys.argv[1:] if argv is None else argv)
    try:
        status: int = options.run(options)
    except (CompileError, CudaError, ImportError, OSError, TypeError, ValueError) as error:
        print(f"cuda-kernels: {_place(error)}{error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("cuda-kernels: interrupted", file=sys.stderr)
        return 130
    return status


def _place(error: Exception) -> str:
    """The line of a project's Python that an error last passed through."""
    frames = traceback.extract_tb(error.__traceback__)
    own = [each for each in frames if Path(each.filename).with_name(SETTINGS_FILE).exists()]
    return f"{own[-1].filename}:{own[-1].lineno}: " if own else ""
