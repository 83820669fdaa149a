"""The tables of docs/fused-speed.md."""

import json
import statistics
from pathlib import Path
from typing import Any

from ..report import PAGE, publish, table

PEERS = ("torch.compile", "jax.jit", "cupy.fuse")
COLUMNS = ("copy", "ours", *PEERS, "CuPy")


def over_peers(times: dict[str, float]) -> float:
    return times["ours"] / min(times[name] for name in PEERS if name in times)


def chain_table(chains: list[dict[str, Any]]) -> str:
    rows = (
        (
            each["name"],
            *(f"{each['times'][name]:.1f}" if name in each["times"] else "" for name in COLUMNS),
            f"{each['times']['ours'] / each['times']['copy']:.2f}",
            f"**{over_peers(each['times']):.2f}**",
        )
        for each in chains
    )
    mean = statistics.geometric_mean(over_peers(each["times"]) for each in chains)
    last = ("geometric mean", *[""] * (len(COLUMNS) + 1), f"**{mean:.2f}**")
    return table(("Microseconds", *COLUMNS, "ours / copy", "ours / best peer"), [*rows, last])


def pair_table(rows: list[dict[str, Any]], title: str, peer: str, digits: int = 1) -> str:
    cells = (
        (
            each["name"],
            *(f"{each['times'][name]:.{digits}f}" for name in (peer, "ours")),
            f"**{each['times']['ours'] / each['times'][peer]:.2f}**",
        )
        for each in rows
    )
    return table((title, peer, "ours", f"ours / {peer}"), cells)


def write(source: Path) -> None:
    data = json.loads(source.read_text())
    parts = []
    for size in ("large", "small"):
        chains = [each for each in data["chains"] if each["size"] == size]
        parts += [f"### Chains, {size}\n", chain_table(chains)]
    parts += [
        *("### Epilogues\n", pair_table(data["epilogues"], "Microseconds", "bare")),
        "### Score and mask functions\n",
        pair_table(data["attention"], "Microseconds, batch x length", "FlexAttention"),
        *("### The first call\n", pair_table([data["cold"]], "Seconds", "torch.compile", 2)),
    ]
    publish(PAGE.with_name("fused-speed.md"), data, parts)
