"""Time quantised weights, experts, latent attention and recurrences, for docs/layers-speed.md."""

import argparse
import inspect
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from .. import record
from . import experts, report, sequences, weights
from .work import Work, measure

TABLES: dict[str, tuple[Callable[..., Work], Sequence[Sequence[Any]]]] = {
    "4-bit weights, few rows": (weights.few_rows, weights.FEW_ROWS),
    "4-bit weights, any rows": (weights.any_rows, weights.ANY_ROWS),
    "Block-scaled fp8": (weights.blocks, weights.BLOCKS),
    "grouped_linear": (experts.grouped, experts.GROUPED),
    "moe": (experts.moe, experts.MOE),
    "top_k, float32": (experts.top_k, experts.TOP_K),
    "Latent decoding": (sequences.latent, sequences.LATENT),
    "linear_attention, a step": (sequences.step, sequences.STEPS),
    "linear_attention, a prompt": (sequences.prompt, sequences.PROMPTS),
    "causal_conv1d": (sequences.convolution, sequences.CONVOLUTIONS),
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.layers", description=__doc__)
    parser.add_argument("--results", type=Path, default=record.RESULTS)
    file, tables = parser.parse_args().results / "layers.json", []
    torch.manual_seed(0)
    for title, (make, shapes) in TABLES.items():
        rows = [measure(", ".join(map(str, each)), make(*each)) for each in shapes]
        columns = ", ".join(inspect.signature(make).parameters)
        tables.append({"title": title, "columns": columns, "rows": rows})
        torch.cuda.empty_cache()
    record.write(file, {"tables": tables})
    report.write(file)


if __name__ == "__main__":
    main()
