"""What a graph tells its kernels, and how it reuses memory, on the recording driver."""

import struct
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.projects import starter

import cuda_kernels as ck
from cuda_kernels.build import nvrtc
from cuda_kernels.runtime import lookahead

pytestmark = pytest.mark.one_major
AT = ck.runtime.generated("contracts").STRUCTS["ck::Linear"].offsets["lookahead"]


def empty(*shape, dtype="bfloat16"):
    return ck.empty(shape, dtype)


def flags(driver, node):
    """Whether its weight is settled, and whether a cache may hold it stale."""
    return struct.unpack_from("ii", driver.node(node), AT)


def test_weights_are_loaded_early_only_behind_a_kernel_that_does_not_write_them(driver, tmp_path):
    pytest.importorskip("clang")
    x, weight, other = empty(1, 64), empty(64, 64), empty(64, 64)
    own = ck.load(starter(tmp_path)).unit_rows
    with ck.Graph():
        ck.linear(x, weight)
        ck.linear(x, weight)
        ck.linear(x, other, out=weight[63:])
        ck.linear(x, weight)
        ck.linear(x, weight)
        ck.linear(x, other)
        with ck.force(overlap=0):
            ck.linear(x, other)
        own(x)
        ck.linear(x, other)  # a project's kernel may let it start too soon
        ck.linear(x, other)
    wanted = {
        1: (0, 0),
        2: (1, 0),
        4: (0, 0),
        5: (1, 1),
        6: (1, 0),
        7: (0, 0),
        9: (0, 0),
        10: (1, 1),
    }
    assert {node: flags(driver, node) for node in wanted} == wanted

    with ck.Graph() as graph:
        ck.linear(x, weight)
        ck.zeros(4)  # which stands for any work that is no op
        ck.linear(x, weight)
        (side := ck.Stream()).wait(graph.stream)
        graph.stream.wait(side)
        ck.linear(x, weight)
    assert flags(driver, 13) == flags(driver, 16) == (0, 0) and any(driver.node(16))


def test_the_gemm_after_attention_prefetches_within_its_weight_and_the_next(driver):
    cache, lengths = empty(4, 16, 1, 64), empty(1, dtype="int32")
    weights = empty(1001, 64), empty(200_001, 64)
    with ck.Graph():
        h = ck.paged_attention(empty(1, 1, 64), cache, cache, empty(1, 4, dtype="int32"), lengths)
        for each in weights:
            ck.linear(h[0], each)
    strips = [struct.unpack_from("qiii", driver.node(2), AT + at) for at in (16, 40)]
    for (first, count, size, pitch), weight in zip(strips, weights, strict=True):
        assert first == weight.ptr and size % 16 == pitch % 16 == 0 and 0 < size <= pitch
        assert weight.nbytes - pitch < count * pitch <= weight.nbytes
    total = sum(count * size for _, count, size, _ in strips)
    assert 0.9 * lookahead.PREFETCHED_BYTES < total <= lookahead.PREFETCHED_BYTES


def test_dropped_results_are_reused_within_their_graph_and_stream(driver):
    x, side = empty(2, 8), ck.Stream()
    with ck.Graph() as graph:
        kept = y = ck.silu(x)
        addresses = [(y := ck.silu(y)).ptr for _ in range(9)]
        assert len({*addresses}) == 2 and kept.ptr not in addresses
        part = y[1:]
        del y
        assert ck.silu(x).ptr == addresses[-2]
        # Its user may fill this between replays, so no earlier launch may write there.
        assert empty(2, 8).ptr not in addresses
        side.wait(graph.stream)
        assert ck.silu(x, stream=side).ptr not in addresses
        graph.stream.wait(side)
        with ck.Graph() as other:
            assert ck.silu(part).ptr not in addresses
        del part  # which the other graph still reads
        assert {*addresses} & {each.ptr for each in (ck.silu(x), ck.silu(x))} == {addresses[-2]}
    assert ck.silu(x).ptr not in addresses
    assert not {*addresses} & {each.values[1] for each in driver.log("free")}
    del graph, other
    ck.synchronize()
    freed = {each.values[1] for each in driver.log("free")}
    assert freed >= {*addresses} and kept.ptr not in freed


def test_precompile_compiles_side_by_side_and_launches_nothing(driver, monkeypatch, tmp_path):
    monkeypatch.setenv("CUDA_KERNELS_CACHE", str(tmp_path))
    monkeypatch.setattr("os.sched_getaffinity", lambda process: {0, 1})
    both, compiled, real = threading.Barrier(2, timeout=60), [], nvrtc.compile_unit

    def compile_unit(unit, arch):
        compiled.append(unit), both.wait()
        return real(unit, arch)

    monkeypatch.setattr(nvrtc, "compile_unit", compile_unit)

    def model(x):
        with ck.force(overlap=0):
            return ck.rms_norm(ck.silu(ck.silu(x)))

    x = empty(3, 64)
    with ck.precompile():
        assert model(x).shape == (3, 64)
        with pytest.raises(ValueError, match="weight has shape"):
            ck.linear(x, empty(3, 5))
    assert len(compiled) == 2 and not driver.log("launch")
    model(x)
    assert len(compiled) == 2 and len(driver.log("launch")) == 3

    monkeypatch.setenv("CUDA_KERNELS_COMPILE", "0")
    with pytest.raises(ck.CompileError, match="forbids"), ck.precompile():
        ck.softmax(x)
    with ck.precompile(wait=False):
        ck.softmax(x)
    with pytest.raises(ck.CompileError, match="forbids"):
        ck.softmax(x)


def test_a_result_on_the_stream_of_a_thread_that_has_no_context(driver):
    x = empty(3, 64)
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(ck.silu, x, stream=2).result().shape == (3, 64)
    assert len(driver.log("launch")) == 1
