"""Time every regime and launch shape that can take a workload, to set the engine's tables.

python -m benchmarks.sweep rms_norm:16384x4096 swiglu:4096x14336
"""

import sys
from contextlib import suppress
from itertools import product
from typing import Any

import cuda_kernels as ck
from cuda_kernels.plan import Plan

from .timing import Recording, plain_copies, race
from .workloads import KINDS, Workload, compile_ahead, launches

PACKS = (1, 2, 3, 4, 5, 6, 8)
CANDIDATES: list[dict[str, Any]] = [
    {},
    *({"regime": r, "packs": p} for r, p in product(("narrow", "tiled", "ordinary"), PACKS)),
    *(
        {"regime": "wide", "packs": packs, "cluster": cluster, "frugal": frugal, "ahead": ahead}
        for packs, cluster, frugal, ahead in product(PACKS[1:], (2, 4, 8, 16), (0, 1), (0, 4))
    ),
    *({"frugal": frugal, "ahead": ahead} for frugal, ahead in product((0, 1), (0, 2, 4, 8))),
]


def sweep(workload: Workload) -> str:
    op, inputs = KINDS[workload.op].ours, workload.inputs()
    plans: dict[str, tuple[dict[str, Any], Plan]] = {}
    for candidate in CANDIDATES:
        with suppress(ValueError), ck.force(**candidate):
            plan = workload.plan(inputs)
            shape = f"{plan.regime[0]}{candidate.get('packs', '*')}/{plan.block}"
            shape += f"x{plan.cluster}" * (plan.cluster > 1) + "f" * candidate.get("frugal", 0)
            shape += f"+{candidate['ahead']}" if "ahead" in candidate else ""
            sensible = plan.cluster == 1 or (96 <= plan.block <= 512 and workload.width > 8192)
            if sensible or not candidate:
                plans[shape] = candidate, plan
    compile_ahead(plan for _, plan in plans.values())

    recordings = {name: Recording(each) for name, each in plain_copies(workload.moved).items()}
    outs = [op(*arguments) for arguments in inputs]
    for name, (candidate, _) in plans.items():
        with ck.force(**candidate):
            pairs = [(arguments, out) for arguments, out in zip(inputs, outs, strict=True)]
            recordings[name] = Recording(launches(lambda a, out: op(*a, out=out), pairs))
    times = race(recordings, replays=3)
    copy = times.pop("copy")
    ranked = sorted(times, key=times.__getitem__)
    shown = [name for place, name in enumerate(ranked) if place < 6 or name == next(iter(plans))]
    ratios = " ".join(f"{name}={times[name] / copy:.3f}" for name in shown)
    return f"{workload.name} copy {copy:.2f} us: {ratios}"


if __name__ == "__main__":
    print("regime, packs (* as planned) / threads x cluster, f if frugal, +MB ahead = over copy")
    for argument in sys.argv[1:]:
        op, _, shape = argument.partition(":")
        rows, width = map(int, shape.split("x"))
        print(sweep(Workload(op, rows, width)), flush=True)
