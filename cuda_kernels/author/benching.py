"""`cuda-kernels bench`: time an op beside the GPU's limit, and beside an earlier run."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from ..core.cases import Data, Sizes
from ..core.formats import Format
from ..core.gpus import Card
from ..dispatch.overrides import explain
from ..runtime import ops
from ..runtime.array import empty, to_device
from . import timing
from .generating import require
from .subjects import Subject
from .timing import Recording, Timing
from .trials import Trial

MATRIX = 4096  # the order of the GEMM that stands for the matrix limit


@dataclass(frozen=True)
class Result:
    op: str
    case: str
    regime: str
    time: Timing
    moved: int  # bytes
    operations: float
    limit: str  # "copy" or "matrix", whichever takes longer for this work
    limit_microseconds: float

    @property
    def name(self) -> str:
        return f"{self.op} {self.case}"

    @property
    def share(self) -> float:
        return self.limit_microseconds / self.time.microseconds


@dataclass(frozen=True)
class Run:
    card: str
    results: tuple[Result, ...]


FORMAT = Format("benchmark", 1, Run, 16 << 20)


def each_size(subject: Subject, chosen: Mapping[str, Sequence[int]]) -> Iterator[Sizes]:
    """Every combination of the chosen sizes, with the others as the op's cases have them."""
    typical = subject.cases.typical
    for name in chosen.keys() - typical.keys():
        raise ValueError(f"{subject.name} has no size {name}; it has {', '.join(typical)}")
    for values in itertools.product(*chosen.values()):
        yield typical | dict(zip(chosen, values, strict=True))


def rotation(trial: Trial) -> list[dict[str, Any]]:
    """Enough sets of the trial's arrays on the GPU that none is still in the L2 cache."""
    layouts = trial.setup.layouts
    return [
        {
            name: to_device(trial.values[name]) if name in trial.values else empty(a.shape, a.dtype)
            for name, a in layouts.items()
        }
        for _ in range(timing.copies_needed(sum(each.nbytes for each in layouts.values())))
    ]


def _copy(moved: int) -> Recording:
    one = Data("float32").normal(max(moved // 8, 1))
    pairs = [(to_device(one), empty(one.shape)) for _ in range(timing.copies_needed(moved))]
    return Recording([partial(ops.cast, x, "float32", out=y) for x, y in pairs])


def _gemm(dtype: str) -> Recording:
    data = Data(dtype)
    x, weight = (to_device(data.normal(MATRIX, MATRIX)) for _ in range(2))
    return Recording([partial(ops.linear, x, weight, fast="float8" in dtype)] * 4)


def measure(subject: Subject, dtype: str, sizes: Sizes) -> Result:
    return measure_trial(Trial.at(subject, dtype, sizes), dtype, sizes)


def measure_trial(trial: Trial, dtype: str, sizes: Sizes) -> Result:
    subject, cases = trial.subject, trial.subject.cases
    setup, names = trial.setup, subject.operation.input_names
    moved = sum(each.nbytes for each in setup.layouts.values())
    if cases.moved:
        moved = int(cases.moved({**setup.scalars, **trial.values}))
    operations = float(cases.operations(**sizes)) if cases.operations else 0.0

    calls = [
        {name: arrays.get(name) for name in names} | setup.scalars | {"out": trial.outs(arrays)}
        for arrays in rotation(trial)
    ]
    plan = explain(subject.function, **calls[0])
    if not plan.kernel:
        raise ValueError(f"{subject.name} launches nothing for {setup.title}")
    recordings = {"op": Recording([partial(subject.function, **each) for each in calls])}
    recordings |= {"copy": _copy(moved)} | ({"matrix": _gemm(dtype)} if operations else {})
    times = timing.race(recordings, rest=timing.REST * bool(operations))
    limits = {"copy": times["copy"].microseconds}
    if operations:
        limits["matrix"] = times["matrix"].microseconds * operations / (2 * MATRIX**3)
    limit = max(limits, key=limits.__getitem__)
    regime = plan.regime + ", tuned" * (plan.tuned is not None)
    return Result(
        subject.name, setup.title, regime, times["op"], moved, operations, limit, limits[limit]
    )


def earlier(path: Path, gpu: Card) -> dict[str, Timing]:
    run = FORMAT.read(path)
    if run.card != gpu.name:
        raise ValueError(f"{path} was measured on {run.card}, and this is {gpu.name}")
    return {each.name: each.time for each in run.results}


def regressions(results: Sequence[Result], before: Mapping[str, Timing]) -> list[Result]:
    return [each for each in results if each.name in before and before[each.name].beats(each.time)]


def table(results: Sequence[Result], before: Mapping[str, Timing] | None) -> str:
    rows = [["case", "regime", "us", "spread", "rate", "of the limit"]]
    rows[0] += [] if before is None else ["against"]
    for each in results:
        time = each.time
        work, unit = (
            (each.operations, "TFLOP/s") if each.limit == "matrix" else (each.moved, "TB/s")
        )
        row = [each.name, each.regime, f"{time.microseconds:.2f}", f"{time.spread:.1%}"]
        row += [f"{work / time.microseconds / 1e6:.4g} {unit}", f"{each.share:.1%} of {each.limit}"]
        if before is not None and (old := before.get(each.name)):
            word = "SLOWER" if old.beats(time) else "quicker" if time.beats(old) else "the same"
            change = time.microseconds / old.microseconds - 1
            row.append(f"{word}: {change:+.1%}, noise {time.noise(old):.1%}")
        elif before is not None:
            row.append("not in that file")
        rows.append(row)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def plot(run: Run, path: Path) -> None:
    results = run.results
    figure = require("matplotlib.figure").Figure(
        (8, 1.2 + 0.35 * len(results)), layout="constrained"
    )
    axes = figure.subplots()
    shares = [100 * each.share for each in results]
    errors = [50 * each.share * each.time.spread for each in results]
    bars = axes.barh([each.name for each in results], shares, xerr=errors)
    labels = [f"{each.time.microseconds:.1f} us, by {each.limit}" for each in results]
    axes.bar_label(bars, labels, padding=4)
    axes.axvline(100, color="black", linewidth=1)
    axes.set(xlim=(0, 1.35 * max(100, *shares)), xlabel="speed, % of the limit", title=run.card)
    axes.invert_yaxis()
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)
