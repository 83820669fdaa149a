"""The kernel author's commands. Each imports what it needs only when it runs."""

import argparse
import os
import re
import shlex
import sys
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

if TYPE_CHECKING:
    from .findings import Report

TARGET = "a project's folder, a built package or a built-in op; by default this folder"


def _size(text: str) -> tuple[str, list[int]]:
    if not re.fullmatch(r"\w+=[0-9]+(,[0-9]+)*", text):
        raise argparse.ArgumentTypeError(f"{text!r} must be like n=4096 or n=1024,4096")
    name, _, values = text.partition("=")
    return name, [*dict.fromkeys(map(int, values.split(",")))]


def _seconds(text: str) -> float:
    if not re.fullmatch(r"[0-9]*\.?[0-9]+", text) or not float(text):
        raise argparse.ArgumentTypeError(f"{text!r} must be a positive number of seconds")
    return float(text)


def _words(text: str) -> list[str]:
    return text.replace(",", " ").split()


def add_building_options(parser: argparse.ArgumentParser) -> None:
    many: dict[str, Any] = {"action": "extend", "default": []}
    parser.add_argument(
        "--arch", type=_words, help="such as sm_80,sm_90a; by default the project's", **many
    )
    about = "also pack what was recorded there under CUDA_KERNELS_RECORD"
    parser.add_argument(
        "--workload", type=Path, action="append", default=[], metavar="FILE", help=about
    )


def add_commands(commands: Any) -> None:
    def add(run: Any, on_ops: bool = False) -> argparse.ArgumentParser:
        parser: argparse.ArgumentParser = commands.add_parser(
            run.__name__, help=run.__doc__, description=run.__doc__
        )
        parser.set_defaults(run=run)
        if on_ops:
            parser.add_argument("target", nargs="?", default=".", help=TARGET)
            parser.add_argument("--op", help="only this one of its ops")
            parser.add_argument(
                "--dtype", type=_words, action="extend", default=[], help="such as bfloat16,float32"
            )
        return parser

    add(new).add_argument("name", type=Path, metavar="NAME", help="the folder to make")
    checking, benching, tuning = (add(run, on_ops=True) for run in (check, bench, tune))
    checking.add_argument("--no-sanitizer", action="store_true", help="leave out compute-sanitizer")
    for parser in (checking, tuning):
        parser.add_argument(
            "--replays", type=Path, default="replays", metavar="DIR", help="where failures go"
        )
    for parser in (benching, tuning):
        parser.add_argument(
            "--size",
            type=_size,
            nargs="+",
            action="extend",
            default=[],
            metavar="NAME=N[,N]",
            help="in place of its cases' defaults",
        )
    benching.add_argument("--json", type=Path, metavar="FILE", help="write the results")
    benching.add_argument("--plot", type=Path, metavar="FILE", help="draw them, as .png or .svg")
    benching.add_argument(
        "--against",
        type=Path,
        metavar="FILE",
        help="an earlier --json; exit 1 if slower beyond noise",
    )
    tuning.add_argument(
        "--budget", type=_seconds, default=60.0, help="seconds to search, over all cases; 60"
    )
    tuning.add_argument("--dry-run", action="store_true", help="store nothing")
    tuning.add_argument("--resume", type=Path, help=argparse.SUPPRESS)

    replaying = add(replay)
    replaying.add_argument("file", type=Path)
    replaying.add_argument("--project", help="where the op now is, if it has moved")
    building = add(build)
    building.add_argument("project", type=Path, nargs="?", help="by default this folder")
    add_building_options(building)
    building.add_argument(
        "--pack", type=Path, metavar="FILE", help="write only the workloads' pack, with no project"
    )
    building.add_argument("--out", type=Path, metavar="DIR", help="by default the project's dist")


def new(options: argparse.Namespace) -> int:
    """write a working project"""
    from .starting import create

    name = create(options.name)
    print(f"Wrote the op {name}. Next: cuda-kernels check {shlex.quote(str(options.name))}")
    return 0


def _abandon(status: int) -> NoReturn:
    """Leave at once, since Python's own exit would wait for a kernel that never ends."""
    sys.stdout.flush()
    os._exit(status)


def _resume(words: list[str], progress: str) -> NoReturn:
    """Go on as a new program, since only that gets a new CUDA context and ends a hung kernel."""
    with tempfile.NamedTemporaryFile("w", suffix=".json", delete=False) as file:
        file.write(progress)
    sys.stdout.flush()
    package, name, rest = __name__.rsplit(".", 2)[0], words[0], words[1:]
    rest = [word for word in rest if not word.startswith("--resume=")]
    os.execv(
        sys.executable, [sys.executable, "-P", "-m", package, name, f"--resume={file.name}", *rest]
    )


def _conclude(report: "Report") -> int:
    print(report)
    if report.hung:
        _abandon(1)
    return 1 if report.failures else 0 if report.ran else 3


def check(options: argparse.Namespace) -> int:
    """qualify ops against their references; exit 1 on a failure, and 3 if no kernel could run"""
    from . import checking

    sanitize = not options.no_sanitizer
    return _conclude(
        checking.check(options.target, options.op, options.dtype, options.replays, sanitize)
    )


def replay(options: argparse.Namespace) -> int:
    """run a failure's replay file again"""
    from . import checking

    return _conclude(checking.replay(options.file, options.project))


def _cases(options: argparse.Namespace) -> list[tuple[Any, str, dict[str, int]]]:
    from . import benching, subjects

    return [
        (subject, dtype, sizes)
        for subject in subjects.find(options.target, options.op)
        for dtype in subject.dtypes(options.dtype)[: len(options.dtype) or 1]
        for sizes in benching.each_size(subject, dict(options.size))
    ]


def bench(options: argparse.Namespace) -> int:
    """time ops beside the GPU's limit"""
    from . import benching, subjects

    cases, gpu = _cases(options), subjects.present_card()
    before = options.against and benching.earlier(options.against, gpu)
    results = [benching.measure(*case) for case in subjects.progress(cases, "Timing", len(cases))]
    print(gpu.name, benching.table(results, before), sep="\n")
    run = benching.Run(gpu.name, tuple(results))
    if options.json:
        benching.FORMAT.write(options.json, run)
    if options.plot:
        benching.plot(run, options.plot)
    if options.against and not any(each.name in before for each in results):
        raise ValueError(f"{options.against} has none of these cases, so nothing was compared")
    return int(bool(benching.regressions(results, before or {})))


def tune(options: argparse.Namespace) -> int:
    """search ops' declared spaces, and store what beats their plans"""
    from ..dispatch import tuning
    from . import searching, subjects

    cases, gpu = _cases(options), subjects.present_card()
    for subject, _, _ in cases:
        list(tuning.entries(subject.operation.contract.family))  # a damaged table stops it now
    done = searching.Progress()
    if options.resume:
        done = searching.PROGRESS.read(options.resume)
        options.resume.unlink()
    for index, (subject, dtype, sizes) in [*enumerate(cases)][done.case :]:
        done = done if index == done.case else searching.Progress(index)
        search = searching.Search(subject, gpu, dtype, sizes, options.replays, done)
        try:
            entry = search.run(options.budget / len(cases))
        except searching.Lost as error:
            candidate, why = error.args
            if candidate is search.default:
                print(f"cuda-kernels: the default plan failed; {why}", file=sys.stderr)
                _abandon(1)
            print(f"  dropped {candidate}: {why}")
            done.dropped += (str(candidate),)
            _resume(options.words, searching.PROGRESS.text(done))
        if entry and not options.dry_run:
            tuning.store(table := searching.table_for(subject), entry)
            print(f"  Stored in {table}.", flush=True)
    return 0


def build(options: argparse.Namespace) -> int:
    """make a project's wheel, or a pack of a recorded workload; needs no GPU"""
    from .. import runtime
    from ..core.gpus import typical
    from . import building

    if options.pack:
        if options.project or options.out or not (options.workload and options.arch):
            raise ValueError("--pack takes --workload and --arch, and no project or --out")
        if options.pack.suffix != ".pack":
            raise ValueError(f"--pack is {options.pack}; its name must end in .pack")
        archs = [*dict.fromkeys(typical(arch).arch for arch in options.arch)]
        count = building.write_pack(options.pack, building.recorded(options.workload, archs), archs)
        print(f"Packed {count} variants in {options.pack}.")
    else:
        folder = options.project or Path()
        out = options.out or folder / "dist"
        print(f"Wrote {building.build_wheel(folder, out, options.arch, options.workload)}.")
    if runtime.MAJOR > 12:
        print("Its cubins serve CUDA 13. Built under the extra cu12, they would serve both majors.")
    return 0
