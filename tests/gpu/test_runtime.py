"""DeviceArray, streams, graphs, threads and memory on a real GPU."""

import gc
import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from support.numerics import assert_within_bound, normal
from support.stalls import stall

import cuda_kernels as ck

pytestmark = pytest.mark.gpu


def test_views_and_copies():
    x = normal((4, 6, 8), "float16")
    array = ck.to_device(x)
    for view in (
        lambda a: a[1:, ::-2, None, 3],
        lambda a: a[2, 3, 4, ...],
        lambda a: a.transpose(2, 0, 1),
        lambda a: a[:, :3].reshape(4, -1),
        lambda a: a.view("int32").T,
        lambda a: a[:, :0],
        lambda a: a.astype("float32"),
    ):
        assert np.array_equal(view(array).numpy(), view(x))
    array[1, :, 2:4], x[1, :, 2:4] = 7, 7
    array[0], x[0] = array[3], x[3]
    assert np.array_equal(pickle.loads(pickle.dumps(array)).numpy(), x)
    assert not ck.zeros((3, 5), "int8").numpy().any()


def test_side_streams_are_ordered_by_their_arrays():
    x = normal((64, 1024))
    source, one, other = ck.to_device(x), ck.Stream(), ck.Stream()
    late = ck.zeros(x.shape)
    ck.rms_norm(source.copy())
    stall(one)
    ck.cast(source, "float32", out=late, stream=one)
    stall(other)
    stall(other)
    y = ck.rms_norm(late, stream=other)
    ck.cast(ck.zeros(x.shape), "float32", out=late)
    assert not other.done(), "a call waited on the host"
    assert_within_bound(ck.rms_norm, y.numpy(), x)


def test_a_dropped_input_stays_valid():
    x = normal((64, 1024))
    array, side = ck.to_device(x), ck.Stream()
    ck.rms_norm(array)
    stall(side)
    y = ck.rms_norm(array, stream=side.handle)
    del array
    reusers = [ck.zeros(x.shape) for _ in range(4)]
    assert_within_bound(ck.rms_norm, y.numpy(), x)
    assert not any(each.numpy().any() for each in reusers)


@pytest.mark.parametrize("rows", [30, 300])
def test_a_chain_of_overlapping_launches(rows):
    """Each kernel may start, and with few rows prefetch, before the one that feeds it ends."""
    x = np.arange(rows * 4096, dtype=np.float32).reshape(rows, 4096) % 1000
    total, one = ck.to_device(x), ck.to_device(np.ones_like(x))
    spare = ck.empty(x.shape)

    def step():
        for _ in range(50):
            ck.add_rms_norm(one, total[::-1], out=(ck.empty(x.shape), spare))
            ck.cast(spare[::-1], "float32", out=total)

    step()
    with ck.Graph() as graph:
        step()
    graph.launch()
    assert np.array_equal(total.numpy(), x + 100)


def test_graph_replays_and_keeps_its_arrays():
    x, w = normal((8, 2056)), normal(2056, seed=1)
    array, weight = ck.zeros(x.shape), ck.to_device(w)
    with ck.Graph() as graph:
        y = ck.rms_norm(array.copy(), weight)
    del weight
    gc.collect()
    reusers = [ck.zeros(2056) for _ in range(8)]
    for scale in (1, 3):
        array[...] = x + scale
        graph.launch(ck.Stream() if scale == 3 else None)
        assert_within_bound(ck.rms_norm, y.numpy(), x + scale, w)
    assert not any(each.numpy().any() for each in reusers)


def test_an_error_in_a_capture_leaves_the_gpu_usable():
    array = ck.zeros(8)
    with pytest.raises(ValueError, match="graph cannot record"), ck.Graph():
        array.numpy()
    assert not array.numpy().any()


def test_events_measure_time():
    stream = ck.Stream()
    start = stream.record(timing=True)
    stall(stream)
    end = stream.record(timing=True)
    assert not end.done()
    assert end.seconds_since(start) > 0 and end.done() and stream.done()


def test_threads():
    w = normal(1048, seed=99)
    weight = ck.to_device(w)

    def work(seed):
        x = normal((5 + seed, 1048), seed=seed)
        with ck.Stream():
            for _ in range(100):
                y = ck.rms_norm(ck.to_device(x), weight)
            assert_within_bound(ck.rms_norm, y.numpy(), x, w)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(16)))


def test_memory_is_flat_over_100_000_calls():
    x, side = ck.zeros((4, 1024)), ck.Stream()
    addresses = set()

    def resident_after(calls):
        for index in range(calls):
            addresses.add(ck.rms_norm(x, stream=side if index % 2 else None).ptr)
            if index % 256 == 0:
                ck.synchronize()
        ck.synchronize()
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    before = resident_after(10_000)
    assert resident_after(100_000) - before < 4 << 20
    assert len(addresses) < 600


def test_out_of_memory_is_an_error_that_passes():
    with pytest.raises(ck.CudaError, match="OUT_OF_MEMORY"):
        ck.empty(1 << 42, "int8")
    assert not ck.zeros(4).numpy().any()


def test_a_child_forked_after_import():
    program = """
import os, numpy as np, cuda_kernels as ck
if os.fork() == 0:
    print(ck.rms_norm(ck.to_device(np.full(4, 3, "float32")), eps=0).numpy().round(5), flush=True)
    os._exit(0)
os.wait()
"""
    result = subprocess.run([sys.executable, "-P", "-c", program], capture_output=True, text=True)
    assert result.stdout == "[1. 1. 1. 1.]\n", result.stderr


def test_plans_from_templates_give_right_results():
    x, weight = normal((700, 520), "bfloat16"), normal((264, 520), "bfloat16", 1)
    placed, factor = ck.to_device(x), ck.to_device(weight)
    for rows in np.random.default_rng(0).integers(1, 700, 40).tolist():
        assert_within_bound(ck.linear, ck.linear(placed[:rows], factor).numpy(), x[:rows], weight)
        assert_within_bound(ck.softmax, ck.softmax(placed[:rows]).numpy(), x[:rows])
