"""Time backward passes and training steps, for docs/gradients-speed.md."""

import argparse
import os
from importlib import import_module
from pathlib import Path

import torch

import cuda_kernels as ck

from .. import record
from . import matrices, report, rows


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.backward", description=__doc__)
    parser.add_argument("--results", type=Path, default=record.RESULTS)
    file = parser.parse_args().results / "backward.json"
    figures = {
        "rows": [rows.measure(*each) for each in rows.WORK],
        "attention": [matrices.measure_attention(*each) for each in matrices.ATTENTION],
        "losses": [matrices.measure_loss(*each) for each in matrices.LOSSES],
    }
    torch.cuda.empty_cache()
    ck.trim_memory()
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "true"  # a step needs its memory in one piece
    steps = import_module(f"{__package__}.steps")
    record.write(file, figures | {"steps": [steps.measure(name) for name in steps.MODELS]})
    report.write(file)


if __name__ == "__main__":
    main()
