"""Run the GPU tests, the sanitizers and the demo under the installed major, and record them."""

import argparse
import os
import subprocess
import sys
from pathlib import Path

import cuda_kernels as ck

from . import record

PYTEST = [sys.executable, "-P", "-m", "pytest", "-q", "--tb=short", "-n", "auto"]


def sanitized(tool: str) -> list[str]:
    # The exact-size allocations that these tests make let memcheck see a read past either end.
    flags = [f"--tool={tool}", "--error-exitcode=1", "--target-processes=all"]
    return ["compute-sanitizer", *flags, *PYTEST, "-m", "sanitized", "tests/gpu"]


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.qualify", description=__doc__)
    parser.add_argument("--model", help="the demo's hub name or folder")
    parser.add_argument("--results", type=Path, default=record.RESULTS)
    options = parser.parse_args()
    steps = {
        "tests": [*PYTEST, "tests/gpu"],
        "memcheck": sanitized("memcheck"),
        "racecheck": sanitized("racecheck"),
        "demo": [sys.executable, "examples/demo.py", *filter(None, [options.model])],
    }
    environment = os.environ | {"CUDA_KERNELS_REQUIRE_GPU": "1"}
    outcomes = {}
    for name, command in steps.items():
        done = subprocess.run(
            command, cwd=record.ROOT, env=environment, capture_output=True, text=True
        )
        lines = done.stdout.splitlines()
        summary = [
            line for line in lines if name == "demo" or "SUMMARY" in line or " passed" in line
        ]
        outcomes[name] = {"passed": done.returncode == 0, "output": summary}
        print(
            name,
            *(lines[-60:] + done.stderr.splitlines()[-20:] if done.returncode else summary),
            sep="\n  ",
        )
    record.write(options.results / f"gpu-tests-cu{ck.runtime.MAJOR}.json", outcomes)
    return 0 if all(outcome["passed"] for outcome in outcomes.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
