"""Run the GPU tests, sanitizers, demo and tutorial under the installed major, and record them."""

import argparse
import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import cuda_kernels as ck
from cuda_kernels.runtime import devices

from . import record
from .record import STEPS

PYTEST = [sys.executable, "-P", "-m", "pytest", "-q", "--tb=short", "-ra"]
TESTS = ("tests/gpu", "tests/test_released.py")
KEPT = re.compile(r"SUMMARY|\d+ passed|^SKIPPED|^FAILED|^ERROR|^Measured")  # of a step's output
WHEELS = record.ROOT / "build/dist"  # where `make wheel` leaves one
DEMO = '"$0" examples/block.py && { "$0" examples/generate.py || [ $? = 3 ]; }'  # as `make demo`
Command = list[str]


def run(command: Command, seconds: int) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        ["timeout", "--signal=KILL", str(seconds), *command],
        cwd=record.ROOT,
        env=os.environ | {"CUDA_KERNELS_REQUIRE_GPU": "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def commands(step: str, seconds: int) -> list[Command]:
    """A step's commands, which run side by side."""
    if step == "tests":
        return [[*PYTEST, "-n", "auto", "--dist=worksteal", "-m", "gpu and not alone", *TESTS]]
    if step == "alone":
        return [[*PYTEST, "-m", "alone", "tests/gpu"]]
    if step == "pipelines":
        workers = ["-n", "auto", "--maxprocesses", "12", "--maxschedchunk=1"]
        return [[*PYTEST, *workers, "-raP", "-m", "gpu", "tests/pipelines"]]
    if step == "demo":
        return [["sh", "-c", DEMO, sys.executable]]
    if step == "tutorial":
        return [[sys.executable, "-m", "benchmarks.tutorial", *map(str, WHEELS.glob("*.whl"))]]
    listing = run([*PYTEST, "--collect-only", "-m", "sanitized", "tests/gpu"], seconds)
    tests = [line for line in listing.stdout.splitlines() if "::" in line]
    count = min(8, os.cpu_count() or 1)
    # A sanitizer of its own for each share, since one that follows many workers can hang.
    sanitizer = ["compute-sanitizer", "--error-exitcode=1", "--tool", step]
    return [[*sanitizer, *PYTEST, *tests[share::count]] for share in range(count)]


def skipped_all(done: subprocess.CompletedProcess[str]) -> bool:
    return "pytest" in done.args and not re.search(r"\d+ passed", done.stdout)


def earlier(file: Path) -> dict[str, Any]:
    """The steps that a record already has for these sources."""
    found = json.loads(file.read_text()) if file.exists() else {}
    current = found.get("sources") == record.source_hash()
    return {step: found[step] for step in STEPS if current and step in found}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.qualify", description=__doc__)
    parser.add_argument("--steps", nargs="+", choices=STEPS, default=STEPS, help="all by default")
    parser.add_argument("--results", type=Path, default=record.RESULTS)
    parser.add_argument("--timeout", type=int, default=1800, help="seconds for each step")
    options = parser.parse_args()
    file, passed = options.results / f"gpu-tests-cu{ck.runtime.MAJOR}.json", True
    for step in options.steps:
        shares = commands(step, options.timeout)
        with ThreadPoolExecutor(len(shares)) as pool:
            runs = list(pool.map(run, shares, [options.timeout] * len(shares)))
        lines = [line for each in runs for line in each.stdout.splitlines()]
        summary = [each for each in lines if step in ("demo", "tutorial") or KEPT.search(each)]
        failures = [each.stdout for each in runs if each.returncode or skipped_all(each)]
        print(step, "FAILED" if failures else "passed", *(failures or summary), sep="\n  ")
        result = {"passed": not failures, "card": devices.describe(0).name, "output": summary}
        record.write(file, earlier(file) | {step: result})
        passed &= not failures
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
