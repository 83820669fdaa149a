"""Time whole models beside torch eager and torch.compile, with their memory, size and start-up."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import cuda_kernels as ck

from . import record, report

TORCH = ("torch.compile", "torch eager")
# Each contender, with the goal for torch.compile's time over its own.
CONTENDERS: dict[str, dict[str, float | None]] = {
    "text": {"ours": 2.5} | dict.fromkeys(TORCH),
    "video": {"ours, bfloat16": 1.2, "ours, int8": 1.6, "ours, fp8": 1.6} | dict.fromkeys(TORCH),
}


def start(work: str, name: str, folder: str, **environment: str) -> subprocess.Popen[str]:
    return subprocess.Popen(
        [sys.executable, "-m", "benchmarks.contender", work, name, folder],
        cwd=record.ROOT,
        env=os.environ | environment,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )


def answer(process: subprocess.Popen[str]) -> str:
    assert process.stdout is not None
    if line := process.stdout.readline():
        return str(line)
    raise RuntimeError(f"{process.args!r} failed")


def memory_in_use() -> int:
    query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    return sum(map(int, subprocess.check_output(query, text=True).split()))


def race(folder: str) -> dict[str, list[dict[str, object]]]:
    """All load and compile side by side, and then each has the GPU to itself."""
    results: dict[str, list[dict[str, object]]] = {work: [] for work in CONTENDERS}
    with ExitStack() as stack:
        processes = {
            (work, name): stack.enter_context(start(work, name, folder))
            for work, names in CONTENDERS.items()
            for name in names
        }
        for process in processes.values():
            stack.callback(process.kill)
        for process in processes.values():
            answer(process)
        for (work, name), process in processes.items():
            print(file=process.stdin, flush=True)
            times, before = answer(process).split(), memory_in_use()
            process.kill()
            process.wait()
            usual, alike = (round(float(each), 3) for each in times)
            # Neither side's pool gives memory back, so what the exit frees is the peak.
            peak = before - memory_in_use()
            figures = {"milliseconds": usual, "like for like": alike, "MiB": peak}
            results[work].append({"name": name, **figures, "target": CONTENDERS[work][name]})
            print(work, results[work][-1], flush=True)
    return results


def first_token(name: str, folder: str, cache: str) -> float:
    began = time.perf_counter()
    with start("first", name, folder, CUDA_KERNELS_CACHE=cache) as process:
        answer(process)
        process.kill()
        return round(time.perf_counter() - began, 2)


def installed_megabytes(requirement: str) -> int:
    """Add up the files of a distribution and of all that it needs, but for compiled Python."""
    files = (file for each in record.required(requirement) for file in each.files or ())
    return round(sum(file.size or 0 for file in files if file.suffix != ".pyc") / 1e6)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.models", description=__doc__)
    parser.add_argument("--results", type=Path, default=record.RESULTS)
    results = parser.parse_args().results
    ours = f"cuda-fused-kernels[cu{ck.runtime.MAJOR}]"
    sizes = {"ours": installed_megabytes(ours), "torch": installed_megabytes("torch")}
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as cache:
        save = [sys.executable, "-m", "benchmarks.text", folder]
        subprocess.run(save, cwd=record.ROOT, check=True)
        figures = race(folder)
        first = {
            "ours, cold": first_token("ours", folder, cache),
            "ours, warm": first_token("ours", folder, cache),
            "torch eager": first_token("torch eager", folder, cache),
        }
    print(sizes, first)
    record.write(results / "models.json", figures | {"installed": sizes, "first token": first})
    report.write_models(results / "models.json")


if __name__ == "__main__":
    main()
