"""Turn the records into the tables and plots of the docs. It needs no GPU."""

import json
import statistics
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from .record import RESULTS, ROOT

PAGE = ROOT / "docs/speed.md"
MARK = "<!-- `python -m benchmarks.report` writes all below this line. -->\n"
ALIKE = "ours, no PDL"  # as the peers run
OURS = (ALIKE, "ours")
TIMES = ("copy", *OURS)
WORKS = {"text": "SmolLM2-135M, one token", "video": "LTX-Video 2B, one step"}
WAYS = {"like for like": "like for like", "milliseconds": "by default"}  # by the record's keys
COLOURS = {"ours": "#0b7a4b", "torch.compile": "#e08a1e", "torch eager": "#8a8f98"}


def table(header: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    header = list(header)
    return "".join(f"| {' | '.join(row)} |\n" for row in (header, ["---"] * len(header), *rows))


def kernel_table(kernels: list[dict[str, Any]], title: str, columns: Iterable[str]) -> str:
    rows = (
        (
            each["name"],
            *(f"{each['times'][column]:.2f}" for column in columns),
            f"**{each['times'][ALIKE] / each['times']['copy']:.3f}**",
            f"{each['times']['ours'] / each['times']['copy']:.3f}",
            f"{each['target']:.2f}" if each["target"] else "",
        )
        for each in kernels
    )
    return table((title, *columns, "ours / copy, no PDL", "with PDL", "its goal"), rows)


def peer_table(products: list[dict[str, Any]], title: str) -> str:
    columns = ("peer", *OURS)
    rows = (
        (
            each["name"],
            each["peer"],
            *(f"{each['times'][column]:.1f}" for column in columns),
            f"{each['operations'] / each['times']['ours'] / 1e6:.0f}",
            f"**{each['times']['peer'] / each['times'][ALIKE]:.3f}**",
            f"{each['times']['peer'] / each['times']['ours']:.3f}",
            f"{each['target']:.2f}" if each["target"] else "",
        )
        for each in products
    )
    ratios = ("peer / ours, no PDL", "with PDL", "its goal")
    return table((title, "against", *columns, "our TFLOP/s", *ratios), rows)


def plot_kernels(kernels: list[dict[str, Any]], path: Path) -> None:
    figure = Figure((8, 1 + 0.42 * len(kernels)), layout="constrained")
    axes, limit = figure.subplots(), 4.0
    for shift, (contender, colour) in enumerate(COLOURS.items()):
        name = ALIKE if contender == "ours" else contender
        ratios = [each["times"][name] / each["times"]["copy"] for each in kernels]
        places = [index + 0.28 * (shift - 1) for index in range(len(kernels))]
        bars = axes.barh(places, [min(r, limit) for r in ratios], 0.27, color=colour, label=name)
        axes.bar_label(bars, [f"{ratio:.2f}" for ratio in ratios], padding=2, fontsize=7)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(kernels)), [each["name"] for each in kernels], fontsize=8)
    axes.set(xlim=(0, limit + 0.35), ylim=(len(kernels) - 0.5, -0.5))
    axes.set_xlabel("time over a copy of the same bytes (bars stop at 4)")
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(path, dpi=110)


def plot_widths(widths: dict[str, dict[str, float]], path: Path) -> None:
    figure = Figure((8, 3.4), layout="constrained")
    axes = figure.subplots()
    for (op, ratios), colour in zip(widths.items(), ("#0b7a4b", "#3b5bb5"), strict=True):
        for odd, marker in ((0, "o"), (1, "x")):
            points = [
                (int(width), ratio) for width, ratio in ratios.items() if int(width) % 2 == odd
            ]
            label = f"{op}, {'odd' if odd else 'even'} widths"
            axes.plot(*zip(*points, strict=True), marker, color=colour, markersize=4, label=label)
    axes.axhline(1, color="black", linewidth=0.8)
    axes.axhline(1.15, color="grey", linewidth=0.8, linestyle="--")
    axes.set_xscale("log", base=2)
    axes.set(xlabel="width of a row", ylabel="time over a copy (goal dashed)")
    figure.legend(loc="outside upper center", ncols=4, frameon=False, fontsize=8)
    figure.savefig(path, dpi=110)


def width_table(widths: dict[str, dict[str, float]]) -> str:
    def worst(ratios: dict[str, float], odd: int) -> str:
        width = max((each for each in ratios if int(each) % 2 == odd), key=ratios.__getitem__)
        return f"{ratios[width]:.3f} at {width}"

    rows = (
        (op, f"{statistics.median(ratios.values()):.3f}", worst(ratios, 0), worst(ratios, 1))
        for op, ratios in widths.items()
    )
    return table(("Time over a copy", "median", "worst even width", "worst odd width"), rows)


def publish(page: Path, data: dict[str, Any], parts: list[str]) -> None:
    origin = (
        f"{data['card']}, driver {data['driver']}, NVRTC {data['nvrtc']}, "
        f"torch {data['packages']['torch']}, sources `{data['sources']}`.\n"
    )
    page.write_text("\n".join([page.read_text().partition(MARK)[0] + MARK, origin, *parts]))


def write(source: Path) -> None:
    data = json.loads(source.read_text())
    plot_kernels(data["kernels"], PAGE.with_name("speed.png"))
    plot_widths(data["widths"], PAGE.with_name("widths.png"))
    serving = [(name, f"{value:.1f}") for name, value in data["serving"].items()]
    parts = [
        "### Row ops\n",
        "![Time over a copy, for each op](speed.png)\n",
        kernel_table(
            data["kernels"], "Microseconds, bfloat16", (*TIMES, "torch.compile", "torch eager")
        ),
        "![Time over a copy, for each width](widths.png)\n",
        width_table(data["widths"]),
        "### GEMM\n",
        peer_table(data["products"], "Microseconds, m x n x k"),
        "### Attention\n",
        peer_table(data["attention"], "Microseconds, batch x length x dim"),
        "### Decoding and sampling\n",
        kernel_table(data["reads"], "Microseconds", TIMES),
        "### Every op\n",
        table(
            ("Op and case", "Microseconds", "Speed over the limit"),
            (
                (op["name"], f"{op['time']:.1f}", f"{op['share']:.0%} of {op['limit']}")
                for op in data["ops"]
            ),
        ),
        "### The host\n",
        table(
            ("One warm call", "Microseconds"), ((k, f"{v:.2f}") for k, v in data["warm"].items())
        ),
        table(("As a server meets it", "Microseconds"), serving),
        table(("Start-up", "Milliseconds"), ((k, f"{v:.0f}") for k, v in data["start"].items())),
    ]
    publish(PAGE, data, parts)


def model_table(contenders: list[dict[str, Any]], title: str) -> str:
    peer = next(each for each in contenders if each["name"] == "torch.compile")

    def row(each: dict[str, Any]) -> list[str]:
        cells = [text for k in WAYS for text in (f"{each[k]:.3g}", f"{peer[k] / each[k]:.2f}")]
        cells[1] = f"**{cells[1]}**"
        goal = f"{each['target']:.1f}" if each["target"] else ""
        return [each["name"], *cells, goal, str(each["MiB"])]

    header = (text for key in WAYS for text in (f"ms, {WAYS[key]}", "speed over torch.compile"))
    return table((title, *header, "its goal", "peak MiB"), map(row, contenders))


def plot_models(data: dict[str, Any], path: Path) -> None:
    figure = Figure((8, 2.4), layout="constrained")
    for axes, (work, title) in zip(figure.subplots(1, 2), WORKS.items(), strict=True):
        names, times = ([each[key] for each in data[work]] for key in ("name", "like for like"))
        bars = axes.barh(names, times, color=[COLOURS[name.split(",")[0]] for name in names])
        axes.bar_label(bars, [f"{each:.3g}" for each in times], padding=2, fontsize=8)
        axes.set(xlabel="milliseconds, like for like", xlim=(0, 1.15 * max(times)))
        axes.set_title(title, fontsize=10)
        axes.invert_yaxis()
    figure.savefig(path, dpi=110)


def write_models(source: Path) -> None:
    data = json.loads(source.read_text())
    plot_models(data, PAGE.with_name("models.png"))
    parts = [
        "![Time for a token and for a step](models.png)\n",
        *(model_table(data[work], title) for work, title in WORKS.items()),
        table(
            ("From process start to first token", "Seconds"),
            ((name, f"{value:.1f}") for name, value in data["first token"].items()),
        ),
        table(("Installed", "MB"), ((name, str(size)) for name, size in data["installed"].items())),
    ]
    publish(PAGE.with_name("models.md"), data, parts)


if __name__ == "__main__":
    from .backward import report as backward
    from .decoding import report as decoding
    from .fused import report as fused
    from .layers import report as layers
    from .sweep import report as sweep

    backward.write(RESULTS / "backward.json")
    decoding.write(RESULTS / "decoding.json")
    fused.write(RESULTS / "fused.json")
    layers.write(RESULTS / "layers.json")
    sweep.write(RESULTS / "sweep.json")
    write(RESULTS / "speed.json")
    write_models(RESULTS / "models.json")
