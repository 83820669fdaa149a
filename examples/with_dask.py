"""Run a fused function over a Dask array, with a worker for each GPU and one kernel cache.

With no GPU, two workers take NumPy chunks. To go past one machine, start the workers yourself, each
with its CUDA_VISIBLE_DEVICES and with CUDA_KERNELS_CACHE on a shared disk, and pass --scheduler.
"""

import argparse
import importlib
import logging
import os
import subprocess
from contextlib import nullcontext
from typing import Any

import dask.array
import numpy as np
from dask.distributed import Client, Nanny, Scheduler, SpecCluster, progress

import cuda_kernels as ck


@ck.fuse
def score(x: Any, gain: float) -> Any:
    z = (x - x.mean(-1, keepdims=True)) / x.std(-1, keepdims=True)
    return ck.softmax(np.tanh(z) * gain)


def local_cluster() -> Any:
    """Workers inherit CUDA_KERNELS_CACHE, or the default folder, so they share what is compiled."""
    gpus = ["", ""]
    if ck.is_available():
        query = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
        listed = os.environ.get("CUDA_VISIBLE_DEVICES") or subprocess.check_output(query, text=True)
        gpus = listed.replace(",", " ").split()
    local = {"host": "127.0.0.1"}
    workers = {
        index: {
            "cls": Nanny,
            "options": local
            | {"nthreads": 1, "silence_logs": logging.ERROR, "env": {"CUDA_VISIBLE_DEVICES": gpu}},
        }
        for index, gpu in enumerate(gpus)
    }
    options = local | {"port": 0, "dashboard": False, "dashboard_address": "127.0.0.1:0"}
    return SpecCluster(workers, {"cls": Scheduler, "options": options}, silence_logs=logging.ERROR)


def to_numpy(chunk: Any) -> Any:
    return chunk if isinstance(chunk, np.ndarray) else chunk.get()


def run(client: Any, rows: int) -> None:
    on_gpus = client.run(ck.is_available)
    xp = importlib.import_module("cupy" if all(on_gpus.values()) else "numpy")
    # Chunks hold whole rows, since the function works along the last axis.
    random = dask.array.random.default_rng(0)
    x = random.standard_normal((rows, 1024), chunks=(1024, -1)).astype("float32")
    like = xp.empty((0, 0), "float32")
    y = x.map_blocks(xp.asarray, meta=like).map_blocks(score, 2.0, meta=like).persist()
    progress(y)

    got = y[::100].map_blocks(to_numpy, meta=np.empty((0, 0), "float32")).compute()
    error = np.abs(got / score(x[::100].compute(), 2.0) - 1).max()
    print(f"\n{y.npartitions} {xp.__name__} chunks on {len(on_gpus)} worker(s).")
    print(f"Against the host path, the largest relative error is {error:.1e}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scheduler", help="the address of a running cluster")
    parser.add_argument("--rows", type=int, default=16384)
    options = parser.parse_args()
    cluster = nullcontext(options.scheduler) if options.scheduler else local_cluster()
    with cluster as address, Client(address) as client:
        run(client, options.rows)


if __name__ == "__main__":
    main()
