"""Time decoding steps, and the batch tool."""

import argparse
from pathlib import Path

from text.model import Model

import cuda_kernels as ck

from .. import record
from . import batch, report, steps
from .models import RandomModel

# For each model: the batch, the tokens that each sequence has cached, and any goal in percent.
CASES: dict[str, list[tuple[int, int, int | None]]] = {
    "135M": [(1, 512, 28), (32, 512, 35)],
    "1B": [(1, 512, 76), (32, 512, 72), (128, 512, 66)],
    "8B": [(1, 512, 84), (32, 512, 82), (128, 512, 74)],
    "8B in 4 bits": [(1, 512, 65)],
    "Qwen2.5 1.5B": [(2, 3000, None), (48, 900, None)],
    "Qwen3 4B": [(1, 200, None), (8, 4000, None), (64, 300, None)],
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.decoding", description=__doc__)
    parser.add_argument("--results", type=Path, default=record.RESULTS)
    file, rows = parser.parse_args().results / "decoding.json", []
    for name, cases in CASES.items():
        model = Model(RandomModel(name), True)
        for count, cached, goal in cases:
            case = {"model": name, "batch": count, "cached": cached, "target": goal}
            rows.append(case | steps.measure(model, count, cached))
            print(rows[-1], flush=True)
        del model
        ck.trim_memory()
    print(run := batch.measure())
    record.write(file, {"steps": rows, "batch": run})
    report.write(file)


if __name__ == "__main__":
    main()
