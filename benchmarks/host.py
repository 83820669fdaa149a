"""What a call costs on the host: when warm, at import, and the first time."""

import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import cupy
import torch

import cuda_kernels as ck
from cuda_kernels.build import helper
from cuda_kernels.dispatch import registry
from cuda_kernels.runtime import devices, launch

CALLS = 500  # fewer than the driver queues, so the GPU never holds the host back
ROUNDS = 41
THREADS = 16

RAW_KERNEL = """
extern "C" __global__ void scale(const float* x, const float* w, float* y, int n) {
  if (threadIdx.x < n) y[threadIdx.x] = x[threadIdx.x] * w[threadIdx.x];
}
"""

FIRST_CALL = """
import time, numpy
start = time.perf_counter()
import cuda_kernels as ck
imported = time.perf_counter()
x, w = ck.zeros((32, 4096), "bfloat16"), ck.zeros(4096, "bfloat16")
large = ck.zeros((4096, 4096), "bfloat16")
ck.synchronize()
ready = time.perf_counter()
ck.rms_norm(x, w)
ck.synchronize()
normed = time.perf_counter()
ck.linear(large, large, w, activation="gelu", gate=w, residual=large)
ck.synchronize()
print(imported - start, normed - ready, time.perf_counter() - normed)
"""


def _time(call: Callable[[], Any]) -> float:
    ck.synchronize()
    start = time.perf_counter()
    for _ in range(CALLS):
        call()
    return (time.perf_counter() - start) / CALLS * 1e6


def warm_calls() -> dict[str, float]:
    """Microseconds to queue `rms_norm(x, w, out=y)` on one short row, or a small GEMM."""
    x, w, y = (cupy.ones(shape, "float32") for shape in ((1, 256), 256, (1, 256)))
    ox, ow, oy = (ck.to_device(array) for array in (x, w, y))
    tx, tw, ty = (torch.as_tensor(array, device="cuda") for array in (x, w, y))
    raw, size = cupy.RawKernel(RAW_KERNEL, "scale"), cupy.int32(256)

    # The same kernel, with its addresses filled in once and nothing checked.
    plan, device = ck.explain(ck.rms_norm, ox, ow, out=oy), devices.get(0)
    assert plan.unit is not None
    binary = helper.build(plan.unit, device.card.arch)
    arrays = {"x": ox, "weight": ow, "y": oy}
    values = {name: plan.params[name] | {"data": array.ptr} for name, array in arrays.items()}
    params = registry.named("rms_norm").contract.struct.pack({**plan.params, **values, "eps": 1e-6})
    module, symbol = launch.Module(device, binary.cubin), binary.symbols[plan.kernel]
    bare = launch.Launch(module, symbol, params, plan.grid, plan.block, overlap=plan.overlap)

    fused = ck.fuse(lambda x, weight: ck.rms_norm(x, weight))
    rows, matrix, product = (ck.zeros((count, 256), "bfloat16") for count in (128, 256, 128))
    assert ck.explain(ck.linear, rows, matrix, out=product).maps
    calls: dict[str, Callable[[], Any]] = {
        "bare launch": lambda: bare(),
        "ours, DeviceArray": lambda: ck.rms_norm(ox, ow, out=oy),
        "ours, DeviceArray, fused": lambda: fused(ox, ow, out=oy),
        "ours, DeviceArray, `linear`": lambda: ck.linear(rows, matrix, out=product),
        "CuPy RawKernel": lambda: raw((1,), (256,), (x, w, y, size)),
        "ours, CuPy": lambda: ck.rms_norm(x, w, out=y),
        "ours, torch": lambda: ck.rms_norm(tx, tw, out=ty),
        "torch eager": lambda: torch.nn.functional.rms_norm(tx, (256,), tw, 1e-6),
    }
    rounds = [{name: _time(call) for name, call in calls.items()} for _ in range(ROUNDS)]
    return {name: statistics.median(each[name] for each in rounds[1:]) for name in calls}


def _among_threads(call: Callable[[], Any]) -> float:
    def work(_: int) -> None:
        for _ in range(CALLS):
            call()

    times = []
    with ThreadPoolExecutor(THREADS) as pool:
        for _ in range(7):
            ck.synchronize()
            start = time.perf_counter()
            list(pool.map(work, range(THREADS)))
            times.append((time.perf_counter() - start) / (CALLS * THREADS) * 1e6)
    return statistics.median(times)


def _new_row_counts(call: Callable[..., Any], x: Any, weight: Any) -> float:
    """The median over all counts, in a seeded order."""
    times = []
    for count in random.Random(0).sample(range(1, len(x) + 1), len(x)):
        rows, out = x[:count], ck.empty((count, x.shape[1]), x.dtype)
        ck.synchronize()
        start = time.perf_counter()
        call(rows, weight, out=out)
        times.append((time.perf_counter() - start) * 1e6)
    return statistics.median(times)


def serving() -> dict[str, float]:
    """Microseconds for a call as a server meets it."""
    x, weight = ck.zeros((2048, 1024), "bfloat16"), ck.zeros((1024, 1024), "bfloat16")
    row, scale, theirs = x[:1], weight[0], torch.zeros(1024, device="cuda")
    allocating = partial(ck.rms_norm, row, scale)
    eager = partial(torch.nn.functional.rms_norm, theirs, (1024,), theirs, 1e-6)
    times = {
        "allocating its result": statistics.median(_time(allocating) for _ in range(ROUNDS)),
        f"the same among {THREADS} threads": _among_threads(allocating),
        f"torch eager among {THREADS} threads": _among_threads(eager),
        "a new row count": _new_row_counts(ck.rms_norm, x, scale),
        "a new row count, `linear`": _new_row_counts(ck.linear, x, weight),
    }
    graphs = [ck.Graph() for _ in range(1000)]
    for graph in graphs:
        with graph:
            allocating()
    alive = statistics.median(_time(allocating) for _ in range(ROUNDS))
    return times | {f"allocating, with {len(graphs):,} graphs alive": alive}


def start_up() -> dict[str, float]:
    """Milliseconds in a new process with an empty cache; the median of three."""
    runs = []
    for _ in range(3):
        with tempfile.TemporaryDirectory() as cache:
            environment = os.environ | {"CUDA_KERNELS_CACHE": cache}
            output = subprocess.check_output(
                [sys.executable, "-P", "-c", FIRST_CALL], env=environment
            )
        runs.append([1000 * float(word) for word in output.split()])
    names = ("import, after NumPy", "first call, compiling", "then a first `linear`, compiling")
    return dict(zip(names, map(statistics.median, zip(*runs, strict=True)), strict=True))


if __name__ == "__main__":
    print(warm_calls(), serving(), start_up())
