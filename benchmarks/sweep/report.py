"""Turn the sweep's record into the tables and the plot of docs/shapes.md. It needs no GPU."""

import json
import math
import statistics
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from ..record import ROOT
from ..report import publish, table

PAGE = ROOT / "docs/shapes.md"
Families = dict[str, dict[str, Any]]


def ratios(family: dict[str, Any], ours: str = "ours") -> list[float]:
    return sorted(each[ours] / each["theirs"] for each in family["shapes"] if each["peer"])


def summary(families: Families) -> str:
    def row(name: str, family: dict[str, Any]) -> list[str]:
        found = ratios(family)
        figures = (
            statistics.geometric_mean(found),
            found[math.ceil(0.95 * len(found)) - 1],
            found[-1],
        )
        goals = [f" ({each:.2f})" for each in family["goals"] or ()] or [""] * 3
        with_pdl = statistics.geometric_mean(ratios(family, "with PDL"))
        return [
            name,
            str(len(found)),
            *(f"**{figure:.2f}**{goal}" for figure, goal in zip(figures, goals, strict=True)),
            f"{with_pdl:.2f}",
        ]

    header = (
        "Our time over the peer's (goal)",
        "shapes",
        "geometric mean",
        "95% within",
        "worst",
        "mean with PDL",
    )
    return table(header, (row(*each) for each in families.items()))


def worst(families: Families) -> str:
    shapes = (each for family in families.values() for each in family["shapes"] if each["peer"])
    slowest = sorted(shapes, key=lambda each: -each["ours"] / each["theirs"])[:10]
    rows = (
        (
            e["name"],
            e["peer"],
            f"{e['theirs']:.1f}",
            f"{e['ours']:.1f}",
            f"**{e['ours'] / e['theirs']:.2f}**",
        )
        for e in slowest
    )
    return table(("The worst ten", "against", "peer, us", "ours, us", "ours / peer"), rows)


def plot(families: Families, path: Path) -> None:
    figure = Figure((8, 4), layout="constrained")
    axes, ticks = figure.subplots(), [0.25, 0.5, 0.7, 1, 1.3, 2, 4]
    for name, family in families.items():
        axes.ecdf(ratios(family), label=name)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xscale="log", xlim=(ticks[0], ticks[-1]), ylabel="share of shapes at or below")
    axes.set_xticks(ticks, map(str, ticks))
    axes.set_xticks([], minor=True)
    axes.set_xlabel("our time over the peer's, without PDL")
    axes.legend(loc="lower right", frameon=False, fontsize=8)
    figure.savefig(path, dpi=110)


def write(source: Path) -> None:
    data = json.loads(source.read_text())
    native = {name: each for name, each in data["families"].items() if each["goals"]}
    plot(native, PAGE.with_suffix(".png"))
    picture = "![The distribution for each family](shapes.png)\n"
    publish(PAGE, data, [summary(data["families"]), picture, worst(native)])
