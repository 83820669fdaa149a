"""Time fused functions, epilogues and score functions, for docs/fused-speed.md."""

import argparse
import os
from pathlib import Path

from .. import record
from . import matrices, report, rows
from .chains import CHAINS


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.fused", description=__doc__)
    parser.add_argument("--results", type=Path, default=record.RESULTS)
    file = parser.parse_args().results / "fused.json"
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    cold = {name: rows.cold_seconds(name) for name in ("ours", "torch.compile")}
    figures = {
        "cold": {"name": CHAINS[0].name, "times": cold},
        "chains": [rows.measure(chain, size) for chain in CHAINS for size in rows.SIZES],
        "epilogues": [matrices.measure_epilogue(name) for name in matrices.EPILOGUES],
        "attention": [
            matrices.measure_attention(name, length)
            for name in matrices.VARIANTS
            for length in matrices.LENGTHS
        ],
    }
    record.write(file, figures)
    report.write(file)


if __name__ == "__main__":
    main()
