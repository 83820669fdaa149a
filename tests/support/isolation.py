"""The recording driver, and the running of a test in a process that has it as its libcuda."""

import ctypes
import multiprocessing
import os
import subprocess
import traceback
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import pytest

import cuda_kernels as ck
from cuda_kernels.build import helper
from cuda_kernels.core.units import Binary

LEGACY = 1
RELAXED = 2  # CU_STREAM_CAPTURE_MODE_RELAXED


class Entry(NamedTuple):
    index: int
    kind: str
    values: tuple

    @property
    def stream(self):
        return self.values[0]


class Driver:
    def __init__(self, path):
        self.path = path

    def load(self):
        self.library = ctypes.CDLL(str(self.path))

    def set(self, **values):
        """Set `busy`, `delay`, `version`, `pools` or `cluster`; see driver.c."""
        for name, value in values.items():
            ctypes.c_int.in_dll(self.library, f"rec_{name}").value = value

    def skip_compiling(self):
        """It runs no kernel, so a test of the launches alone can do without."""

        def build(unit, arch):
            names = {kernel: "k" * (1 + index) for index, kernel in enumerate(unit.kernels)}
            return Binary(b"\x7fELF" + bytes(60), names, {}, {})

        helper._build = build

    def fail(self, function, status=999):
        (ctypes.c_char * 64).in_dll(self.library, "rec_failing").value = function.encode()
        self.set(status=status)

    def log(self, kind=None):
        text = ctypes.string_at(ctypes.addressof(ctypes.c_char.in_dll(self.library, "rec_log")))
        lines = map(str.split, text.decode().splitlines())
        entries = [Entry(i, word, tuple(map(int, rest))) for i, (word, *rest) in enumerate(lines)]
        return [entry for entry in entries if kind in (None, entry.kind)]

    def last(self, kind):
        return self.log(kind)[-1]

    def capture_mode(self):
        """This thread's."""
        return self.library.rec_capture_mode()

    def params(self):
        return (ctypes.c_char * 1024).in_dll(self.library, "rec_params").raw

    def node(self, number):
        """The parameter of a captured launch, as its graph now has it. They count from 1."""
        return (ctypes.c_char * 4096 * 256).in_dll(self.library, "rec_nodes")[number].raw

    def digest(self):
        """Of the launches since the last call of this."""
        kept = ctypes.c_size_t.in_dll(self.library, "rec_digest")
        found, kept.value = kept.value, 0
        return found

    def ordered(self, first, then):
        """Whether streams and events make `then` wait for `first`."""
        reached = defaultdict(bool, {first.stream: True})
        for entry in self.log()[first.index : then.index]:
            if entry.kind == "record":
                reached[entry.values[1]] = reached[entry.stream]
            elif entry.kind == "wait":
                reached[entry.stream] |= reached[entry.values[1]]
        return first.index < then.index and reached[then.stream]


def build_driver(folder):
    site = Path(pytest.importorskip("nvidia").__path__[0])
    headers = site / {12: "cuda_runtime", 13: "cu13"}[ck.runtime.MAJOR] / "include"
    source, library = Path(__file__).with_name("driver.c"), folder / "libcuda.so.1"
    flags = ["-shared", "-fPIC", "-w", "-Wl,-soname,libcuda.so.1", f"-I{headers}"]
    subprocess.run(["cc", *flags, source, "-o", library], check=True)
    return Driver(library)


def _child(test, arguments, environment, pipe):
    os.environ.update(environment)
    arguments["driver"].load()
    try:
        test(**arguments)
        pipe.send(None)
    except BaseException as error:
        report = traceback.TracebackException.from_exception(error, capture_locals=True)
        report.stack = traceback.StackSummary.from_list(report.stack[1:])
        pipe.send("".join(report.format()))


def run(test, arguments):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["numpy", "pytest", "ml_dtypes", "hypothesis"])
    ours, theirs = context.Pipe()
    process = context.Process(target=_child, args=(test, arguments, dict(os.environ), theirs))
    process.start()
    theirs.close()
    try:
        failure = ours.recv()
    except EOFError:
        failure = "the process died"
    process.join()
    if failure or process.exitcode:
        pytest.fail(f"{failure} (exit code {process.exitcode})", pytrace=False)
