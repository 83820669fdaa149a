"""Run the GPU tests, the sanitizers and the demo under the installed major, and record them."""

import argparse
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cuda_kernels as ck

from . import record

PYTEST = [sys.executable, "-P", "-m", "pytest", "-q", "--tb=short"]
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


def steps(model: str | None, seconds: int) -> dict[str, list[Command]]:
    """Each step's commands, which run side by side."""
    listing = run([*PYTEST, "--collect-only", "-m", "sanitized", "tests/gpu"], seconds)
    tests = [line for line in listing.stdout.splitlines() if "::" in line]
    count = min(8, os.cpu_count() or 1)
    sanitizer = ["compute-sanitizer", "--error-exitcode=1", "--tool"]
    return {
        "tests": [[*PYTEST, "-n", "auto", "tests/gpu"]],
        # A sanitizer of its own for each share, since one that follows many workers can hang.
        **{
            tool: [[*sanitizer, tool, *PYTEST, *tests[share::count]] for share in range(count)]
            for tool in ("memcheck", "racecheck")
        },
        "demo": [[sys.executable, "examples/demo.py", *filter(None, [model])]],
    }


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.qualify", description=__doc__)
    parser.add_argument("--model", help="the demo's hub name or folder")
    parser.add_argument("--results", type=Path, default=record.RESULTS)
    parser.add_argument("--timeout", type=int, default=1800, help="seconds for each step")
    options = parser.parse_args()
    outcomes = {}
    for name, commands in steps(options.model, options.timeout).items():
        with ThreadPoolExecutor(len(commands)) as pool:
            runs = list(pool.map(run, commands, [options.timeout] * len(commands)))
        lines = [line for each in runs for line in each.stdout.splitlines()]
        summary = [
            each for each in lines if name == "demo" or "SUMMARY" in each or "passed" in each
        ]
        failures = [each.stdout[-3000:] for each in runs if each.returncode]
        outcomes[name] = {"passed": not failures, "output": summary}
        print(name, "FAILED" if failures else "passed", *(failures or summary), sep="\n  ")
    record.write(options.results / f"gpu-tests-cu{ck.runtime.MAJOR}.json", outcomes)
    return 0 if all(outcome["passed"] for outcome in outcomes.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
