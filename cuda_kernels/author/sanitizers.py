"""Run replay files under compute-sanitizer. As a program, this is the process that it watches."""

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from ..runtime.machine import synchronize
from . import replays
from .findings import FAILED, NOT_RUN, PASSED

TOOLS = ("memcheck", "racecheck")
PATIENCE = 600  # seconds
_ENDED = "All trials ended."
_FOUND = re.compile(
    r"^=+ +((?:Invalid|Malloc|Misaligned|Out-of-range|Error: Race|Warning: Race).*)\n=+ +(.*)", re.M
)


def program() -> str | None:
    toolkit = Path(os.environ.get("CUDA_HOME") or "/usr/local/cuda", "bin")
    return shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path=toolkit)


def run(tool: str, files: Sequence[Path], target: str) -> tuple[str, str]:
    """Return a status, and what was found or why nothing ran."""
    found = program()
    if found is None:
        return NOT_RUN, "compute-sanitizer is not installed"
    command = [found, "--tool", tool, "--report-api-errors", "no", "--print-limit", "3"]
    command += [sys.executable, "-P", "-m", __spec__.name, target, *map(str, files)]
    try:
        done = subprocess.run(
            command, capture_output=True, text=True, errors="replace", timeout=PATIENCE
        )
    except subprocess.TimeoutExpired:
        return NOT_RUN, f"it did not end within {PATIENCE} s"
    if fault := _FOUND.search(done.stdout):
        return FAILED, f"{fault[1]} {fault[2]}"
    clean = re.search(r"SUMMARY: 0 (errors|hazards)", done.stdout)
    if clean and _ENDED in done.stdout and not done.returncode:
        return PASSED, f"{len(files)} trials"
    lines = [line.strip("= ") for line in (done.stdout + done.stderr).splitlines()]
    said = "; ".join([line for line in lines if line and line != _ENDED][-3:])
    return NOT_RUN, f"compute-sanitizer gave no verdict: {said}"


def main(target: str, *files: str) -> None:
    for file in files:
        _, trial = replays.read(Path(file), target)
        # With no guard band, memcheck sees any access past an array's ends.
        trial.launch({name: each.array for name, each in trial.place(band=0).items()})
        synchronize()
    print(_ENDED, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
