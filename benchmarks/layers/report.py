"""The tables of docs/layers-speed.md."""

import json
from pathlib import Path
from typing import Any

from ..report import PAGE, publish, table


def _cells(row: dict[str, Any]) -> list[str]:
    times = dict(row["times"])
    ours, overlapped, (theirs,) = times.pop("ours"), times.pop("with PDL"), times.values()
    ratios = f"**{ours / theirs:.2f}**", f"{overlapped / theirs:.2f}"
    return [row["name"], *times, f"{theirs:.1f}", f"{ours:.1f}", *ratios]


def write(source: Path) -> None:
    data, parts = json.loads(source.read_text()), []
    for each in data["tables"]:
        header = each["columns"], "against", "its µs", "ours", "ours / its", "with PDL"
        parts += [f"### {each['title']}\n", table(header, map(_cells, each["rows"]))]
    publish(PAGE.with_name("layers-speed.md"), data, parts)
