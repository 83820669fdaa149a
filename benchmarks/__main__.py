"""Time the ops beside a copy, cuBLAS, torch eager and torch.compile, for the docs."""

import argparse
from pathlib import Path

import torch

import cuda_kernels as ck

from . import host, products, record, report
from .timing import Recording, plain_copies, race
from .workloads import KINDS, SWEPT, WORKLOADS, Workload, compile_ahead, launches


def measure(workload: Workload) -> dict[str, object]:
    kind, inputs = KINDS[workload.op], workload.inputs()
    torch.compiler.reset()
    contenders = plain_copies(workload.moved) | {
        "ours": launches(kind.ours, inputs),
        "torch eager": launches(kind.theirs, inputs),
        "torch.compile": launches(torch.compile(kind.theirs, dynamic=False), inputs),
    }
    recordings = {name: Recording(each) for name, each in contenders.items()}
    with ck.force(overlap=0):
        recordings["ours, no overlap"] = Recording(contenders["ours"])
    times = {name: round(time, 2) for name, time in race(recordings).items()}
    regime = workload.plan(inputs).regime
    print(f"{workload.name}: {times['ours'] / times['copy']:.3f} of {workload.target}", times)
    return {"name": workload.name, "regime": regime, "target": workload.target, "times": times}


def measure_product(product: products.Product) -> dict[str, object]:
    kind, inputs = products.KINDS[product.kind], product.inputs()
    recordings = {"peer": Recording(product.peer_launches(inputs))}
    with ck.force(kind.regime):
        regime = product.plan(inputs).regime
        recordings["ours"] = Recording(product.launches(inputs))
    with ck.force(kind.regime, overlap=0):
        recordings["ours, no overlap"] = Recording(product.launches(inputs))
    times = {name: round(time, 2) for name, time in race(recordings, 9, products.REST).items()}
    print(f"{product.name}: {times['peer'] / times['ours']:.3f} of {product.target}", times)
    facts = {"peer": kind.peer, "operations": product.operations, "target": product.target}
    return {"name": product.name, "regime": regime, **facts, "times": times}


def sweep_widths() -> dict[str, dict[int, float]]:
    """For each op and width, our time over the copy's."""
    compile_ahead(each.plan([KINDS[each.op].arguments(2, each.width)]) for each in SWEPT)
    moved = 1 << 28
    copies = {name: Recording(each) for name, each in plain_copies(moved).items()}
    ratios: dict[str, dict[int, float]] = {}
    for workload in SWEPT:
        ours = Recording(launches(KINDS[workload.op].ours, workload.inputs()))
        times = race(copies | {"ours": ours}, replays=7)
        ratio = times["ours"] / times["copy"] * moved / workload.moved
        ratios.setdefault(workload.op, {})[workload.width] = round(ratio, 3)
    print(ratios)
    return ratios


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--results", type=Path, default=record.RESULTS)
    results = parser.parse_args().results
    kernels = [measure(workload) for workload in WORKLOADS]
    matrices = [measure_product(product) for product in products.PRODUCTS]
    widths = sweep_widths()
    costs = {"warm": host.warm_calls(), "start": host.start_up()}
    print(costs)
    record.write(
        results / "speed.json",
        {"kernels": kernels, "products": matrices, "widths": widths, **costs},
    )
    report.write(results / "speed.json")


if __name__ == "__main__":
    main()
