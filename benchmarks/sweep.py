"""Time every regime and launch shape that can take a workload, to set the engine's tables.

python -m benchmarks.sweep rms_norm:16384x4096 swiglu:4096x14336
"""

import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import product
from typing import Any

import cuda_kernels as ck
from cuda_kernels.build import helper
from cuda_kernels.plan import Plan
from cuda_kernels.runtime import devices

from .timing import Recording, plain_copies, race
from .workloads import KINDS, Workload, launches

PACKS = (1, 2, 3, 4, 5, 6, 8)
CANDIDATES: list[dict[str, Any]] = [
    {},
    *({"regime": r, "packs": p} for r, p in product(("narrow", "tiled", "ordinary"), PACKS)),
    *({"regime": "wide", "packs": p, "cluster": c} for p, c in product(PACKS, (2, 4, 8, 16))),
]


def sweep(workload: Workload) -> str:
    op, inputs = KINDS[workload.op].ours, workload.inputs()
    plans: dict[str, tuple[dict[str, Any], Plan]] = {}
    for candidate in CANDIDATES:
        with suppress(ValueError), ck.force(**candidate):
            plan = workload.plan(inputs)
            shape = f"{plan.regime[0]}{candidate.get('packs', '*')}/{plan.block}"
            if plan.cluster == 1 or (plan.block >= 128 and workload.width > 8192) or not candidate:
                plans[shape + f"x{plan.cluster}" * (plan.cluster > 1)] = candidate, plan
    with ThreadPoolExecutor() as pool:
        units = {plan.unit for _, plan in plans.values() if plan.unit}
        list(pool.map(lambda unit: helper.build(unit, devices.get(0).card.arch), units))

    recordings = {name: Recording(each) for name, each in plain_copies(workload.moved).items()}
    outs = [op(*arguments) for arguments in inputs]
    for name, (candidate, _) in plans.items():
        with ck.force(**candidate):
            pairs = [(arguments, out) for arguments, out in zip(inputs, outs, strict=True)]
            recordings[name] = Recording(launches(lambda a, out: op(*a, out=out), pairs))
    times = race(recordings, replays=5)
    copy = times.pop("copy")
    ranked = sorted(times, key=times.__getitem__)
    shown = [name for place, name in enumerate(ranked) if place < 5 or "*" in name]
    ratios = " ".join(f"{name}={times[name] / copy:.3f}" for name in shown)
    return f"{workload.name} copy {copy:.2f} us: {ratios}"


if __name__ == "__main__":
    print("regime's initial, packs (* is the default) / threads x cluster = time over copy")
    for argument in sys.argv[1:]:
        op, _, shape = argument.partition(":")
        rows, width = map(int, shape.split("x"))
        print(sweep(Workload(op, rows, width)), flush=True)
