"""Write the tables of docs/decoding-speed.md from its record."""

import json
from pathlib import Path
from typing import Any

from ..report import PAGE, publish, table

BANDWIDTH = 3.35e6  # bytes a microsecond, of an H100
OPS = ("linear", "paged_attention", "rope_append_kv")


def _share(row: dict[str, Any]) -> list[str]:
    usual, plain = (row["bytes"] / row[key] / BANDWIDTH for key in ("microseconds", "without PDL"))
    goal = f"{row['target']}%" if row["target"] else ""
    return [f"{row['microseconds'] / 1e3:.3f}", f"**{usual:.1%}**", goal, f"{plain:.1%}"]


def _parts(row: dict[str, Any]) -> list[str]:
    shares = [row["ops"][op] / sum(row["ops"].values()) for op in OPS]
    return [f"{each:.0%}" for each in (*shares, 1 - sum(shares))]


def write(source: Path) -> None:
    data = json.loads(source.read_text())
    run, case = data["batch"], ("model", "batch", "cached")
    steps = table(
        (
            *case,
            "ms",
            "of the limit",
            "goal",
            "without PDL",
            *(f"`{op}`" for op in OPS),
            "the rest",
        ),
        ([*(str(row[key]) for key in case), *_share(row), *_parts(row)] for row in data["steps"]),
    )
    counts = ("prompts", "prompt tokens", "new tokens")
    figures = f"{run['seconds']:.2f}", f"**{run['busy'] / run['seconds']:.1%}**", "95%"
    batch = table(
        (*counts, "seconds", "GPU busy", "goal"), [[*(f"{run[k]:,}" for k in counts), *figures]]
    )
    publish(PAGE.with_name("decoding-speed.md"), data, [steps, batch])
