"""The tables of docs/gradients-speed.md."""

import json
from pathlib import Path
from typing import Any

from ..fused.report import pair_table
from ..report import PAGE, publish, table


def _with_memory(rows: list[dict[str, Any]], title: str, peer: str, memory: str) -> str:
    cells = (
        (
            each["name"],
            *(f"{each['times'][name] / 1e3:.1f}" for name in (peer, "ours")),
            f"**{each['times']['ours'] / each['times'][peer]:.2f}**",
            *(str(each["MB"][name]) for name in (peer, "ours")),
        )
        for each in rows
    )
    return table((title, peer, "ours", f"ours / {peer}", f"its {memory} MB", "ours"), cells)


def write(source: Path) -> None:
    data = json.loads(source.read_text())
    parts = [
        *("### Row ops\n", pair_table(data["rows"], "Microseconds", "copy")),
        "### Attention\n",
        pair_table(data["attention"], "Microseconds, batch x length x heads x dim", "cuDNN", 0),
        "### The loss\n",
        _with_memory(data["losses"], "Milliseconds, rows x k x n", "torch.compile", "extra"),
        *(
            "### A training step\n",
            _with_memory(data["steps"], "Milliseconds", "plain JAX", "peak"),
        ),
    ]
    publish(PAGE.with_name("gradients-speed.md"), data, parts)
