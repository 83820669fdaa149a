"""Time the ops beside a copy, cuBLAS, cuDNN and torch, for the docs."""

import argparse
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import torch

import cuda_kernels as ck
from cuda_kernels.author import benching, subjects
from cuda_kernels.author.trials import Trial

from . import attention, host, products, record, report
from .timing import REST, Launch, Recording, plain_copies, race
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
        recordings["ours, no PDL"] = Recording(contenders["ours"])
    times = {name: round(time, 2) for name, time in race(recordings).items()}
    regime = workload.plan(inputs).regime
    print(f"{workload.name}: {times['ours'] / times['copy']:.3f} of {workload.target}", times)
    return {"name": workload.name, "regime": regime, "target": workload.target, "times": times}


def race_peer(
    work: products.Product | attention.Attention,
    peer: str,
    regime: str | None,
    theirs: list[Launch],
    ours: list[Launch],
) -> dict[str, object]:
    recordings = {"peer": Recording(theirs)}
    with ck.force(regime):
        recordings["ours"] = Recording(ours)
    with ck.force(regime, overlap=0):
        recordings["ours, no PDL"] = Recording(ours)
    times = {name: round(time, 2) for name, time in race(recordings, 9, REST).items()}
    print(f"{work.name}: {times['peer'] / times['ours']:.3f} of {work.target}", times)
    facts = {"peer": peer, "operations": work.operations, "target": work.target}
    return {"name": work.name, **facts, "times": times}


def measure_product(product: products.Product) -> dict[str, object]:
    kind, inputs = products.KINDS[product.kind], product.inputs()
    theirs, ours = product.peer_launches(inputs), product.launches(inputs)
    return race_peer(product, kind.peer, kind.regime, theirs, ours)


def measure_attention(work: attention.Attention) -> dict[str, object]:
    inputs = work.inputs()
    return race_peer(
        work, work.peer, work.regime, work.peer_launches(inputs), work.launches(inputs)
    )


def measure_read(read: attention.Read) -> dict[str, object]:
    ours = [partial(read.op, **arguments) for arguments in read.inputs()]
    recordings = {name: Recording(each) for name, each in plain_copies(read.moved).items()}
    recordings["ours"] = Recording(ours)
    with ck.force(overlap=0):
        recordings["ours, no PDL"] = Recording(ours)
    times = {name: round(time, 2) for name, time in race(recordings, 7).items()}
    print(f"{read.name}: {times['ours'] / times['copy']:.3f} of {read.target}", times)
    return {"name": read.name, "target": read.target, "times": times}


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


def every_op() -> list[dict[str, object]]:
    """What `cuda-kernels bench` says of each op, at the shape of its definition."""
    found = [subjects.find(name)[0] for name in ck.runtime.ops.__all__]
    with ThreadPoolExecutor() as pool:  # making the arguments takes most of the time
        trials = [*pool.map(lambda op: Trial.at(op, op.dtypes()[0], op.cases.typical), found)]
    results = (
        benching.measure_trial(each, each.subject.dtypes()[0], each.subject.cases.typical)
        for each in trials
    )
    return [
        {
            "name": each.name,
            "time": round(each.time.microseconds, 2),
            "limit": each.limit,
            "share": round(each.share, 3),
        }
        for each in results
    ]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--results", type=Path, default=record.RESULTS)
    results = parser.parse_args().results
    figures = {
        "products": [measure_product(each) for each in products.PRODUCTS],
        "attention": [measure_attention(each) for each in attention.ATTENTION],
        "reads": [measure_read(each) for each in attention.READS],
        "kernels": [measure(each) for each in WORKLOADS],
        "widths": sweep_widths(),
        "ops": every_op(),
    }
    costs = {"warm": host.warm_calls(), "serving": host.serving(), "start": host.start_up()}
    print(costs)
    record.write(results / "speed.json", figures | costs)
    report.write(results / "speed.json")


if __name__ == "__main__":
    main()
