"""Graphs: loads before the wait for PDL, reused temporaries, and profiles of their replays."""

import json
from contextlib import contextmanager

import numpy as np
import pytest
from support.numerics import normal
from support.weights import quantized

import cuda_kernels as ck
from cuda_kernels.runtime import graphs

pytestmark = pytest.mark.gpu
DEPTH = 1 << 16


def put(*shape, seed=0, dtype="bfloat16"):
    return ck.to_device(normal(shape, dtype, seed=seed))


@pytest.fixture
def rewritten(monkeypatch):
    """The nodes that were told to look ahead."""
    nodes, real = set(), graphs.rewrite
    monkeypatch.setattr(graphs, "rewrite", lambda node, *rest: (nodes.add(node), real(node, *rest)))
    return nodes


def assert_replays_as_it_runs(run, reset=lambda: None):
    reset()
    wanted = run().numpy()
    with ck.Graph() as graph:
        y = run()
    for _ in range(3):
        reset()
        graph.launch()
        assert np.isfinite(wanted).all() and np.array_equal(y.numpy(), wanted)


class Layer:
    """Of a decoding step, for sequences of different lengths."""

    def __init__(self, rows, form, width=1024):
        def weight(n, k, seed):
            if form != "bfloat16":
                return quantized((n, k), form).map(ck.to_device)
            return ck.to_device((normal((n, k), seed=seed) * k**-0.5).astype("bfloat16"))

        self.rows, self.caches = rows, [put(rows * 19, 16, 2, 64, seed=seed) for seed in (1, 2)]
        sizes = [(width + 256, width), (width, width), (4096, width), (width, 2048)]
        self.weights = [weight(*size, seed) for seed, size in enumerate(sizes)]
        positions = np.arange(rows, dtype="int32") * 37 % 300 + 2
        table = np.arange(rows * 19, dtype="int32").reshape(rows, 19)
        indices = positions, table[:, 0] * 16 + positions, table, positions + 1
        self.positions, self.slots, self.table, self.lengths = map(ck.to_device, indices)
        self.rope = [*map(ck.to_device, ck.rope_tables(304, 64))]

    def __call__(self, x):
        qkv, out, up, down = self.weights
        h = ck.linear(x, qkv, normalize=True).reshape(self.rows, -1, 64)
        parts = h[:, :-4], h[:, -4:-2], h[:, -2:]
        q = ck.rope_append_kv(*parts, *self.rope, self.positions, *self.caches, self.slots)
        h = ck.paged_attention(q, *self.caches, self.table, self.lengths)
        x = ck.linear(h.reshape(self.rows, -1), out, residual=x)
        return ck.linear(ck.linear(ck.rms_norm(x), up, activation="swiglu"), down, residual=x)


@pytest.mark.sanitized
@pytest.mark.parametrize("form", ["bfloat16", "int4"])
@pytest.mark.parametrize("rows", [1, 7, 40, 100])
def test_a_decoding_step_has_the_bits_of_plain_calls(rows, form, rewritten):
    layer, x = Layer(rows, form), put(rows, 1024)
    assert_replays_as_it_runs(lambda: layer(layer(x)))
    looks_ahead = ck.runtime.devices.get(0).card.overlaps_launches
    assert len(rewritten) >= 9 if looks_ahead else not rewritten


def slow_copy(source, target):
    """Return what copies bytes or small integers to `target` in one block, taking about 0.1 ms."""
    rows, columns = target.shape
    x, weight = np.zeros((rows, DEPTH), "int8"), np.eye(columns, DEPTH, dtype="int8")
    x[:, :columns] = source
    x, weight = ck.to_device(x), ck.to_device(weight)

    def run():
        with ck.force(splits=1):
            ck.linear(x, weight, out_dtype=target.dtype, out=target)

    return run


@pytest.mark.parametrize("between", [False, True])
@pytest.mark.parametrize("regime", ["few_rows", "hopper", "packed", "scales"])
def test_a_weight_that_a_slow_kernel_is_writing(regime, between):
    """With a kernel `between`, it is loaded early. An earlier GEMM has cached the old one."""
    x, weight = put(2, 256), put(64, 256)
    written = weight[:, :16]
    if regime in ("packed", "scales"):
        weight = quantized((64, 256), "int4").map(ck.to_device)
        written = (weight.scale if regime == "scales" else weight.packed.view("bfloat16"))[:, :16]
    write = slow_copy(np.arange(16) + 3, written)

    def gemm():
        with ck.force("few_rows" if regime == "scales" else regime):
            return ck.linear(x, weight)

    def run():
        gemm(), write()
        if between:
            ck.silu(x)
        return gemm()

    assert_replays_as_it_runs(run, lambda: written.__setitem__(..., 0))


@pytest.mark.parametrize("between", [False, True])
def test_lengths_and_positions_that_a_slow_kernel_is_writing(between):
    layer, x = Layer(8, "bfloat16"), put(8, 20, 64)
    writes = [
        slow_copy(np.arange(8) * 9 + 5, each[None]) for each in (layer.positions, layer.lengths)
    ]

    def run():
        parts = x[:, :-4], x[:, -4:-2], x[:, -2:]
        writes[0](), between and ck.silu(x)
        q = ck.rope_append_kv(*parts, *layer.rope, layer.positions, *layer.caches, layer.slots)
        writes[1](), between and ck.silu(x)
        return ck.paged_attention(q, *layer.caches, layer.table, layer.lengths)

    def reset():
        layer.positions[...] = layer.lengths[...] = 1

    assert_replays_as_it_runs(run, reset)


@contextmanager
def capture(request, recorder):
    """Yield a list, to which what replays the graph is added at the end, and the stream."""
    replay = []
    if recorder == "ours":
        with ck.Graph() as graph:
            yield replay, graph.stream
        replay.append(graph.launch)
    elif recorder == "torch":
        cuda = request.getfixturevalue("torch").cuda
        with cuda.graph(graph := cuda.CUDAGraph()):
            yield replay, cuda.current_stream().cuda_stream
        replay.append(graph.replay)
    else:
        with request.getfixturevalue("cupy").cuda.Stream(non_blocking=True) as stream:
            stream.begin_capture()
            yield replay, stream
            replay.append(stream.end_capture().launch)


def address(array):
    return array.data_ptr() if hasattr(array, "data_ptr") else ck.asarray(array).ptr


@pytest.mark.parametrize(
    ("recorder", "library"),
    [("ours", each) for each in ("ours", "cupy", "torch")]
    + [(each, other) for each in ("cupy", "torch") for other in (each, "ours")],
)
def test_a_chain_of_100_results_takes_two(request, recorder, library):
    placed, weight = ck.zeros((512, 4096)), put(4096, dtype="float32")
    xp = None if library == "ours" else request.getfixturevalue(library)
    x, addresses = xp.from_dlpack(placed) if xp else placed, set()

    def chain(stream=None):
        y = x
        for _ in range(100):
            addresses.add(address(y := ck.rms_norm(y, weight, stream=stream)))
        return y

    with capture(request, recorder) as (replay, stream):
        y = chain(stream)
    assert len(addresses) == 2
    sevens = [xp.full_like(x, 7) for _ in range(4)] if xp else []
    placed[...] = normal(placed.shape)
    ck.synchronize()
    replay[0]()
    ck.synchronize()
    assert np.array_equal(ck.asarray(y).numpy(), ck.asarray(chain()).numpy())
    assert all((ck.asarray(each).numpy() == 7).all() for each in sevens)


@pytest.mark.parametrize(
    ("recorder", "library"), [("ours", "cupy"), ("ours", "torch"), ("torch", "torch")]
)
def test_their_temporaries_are_reused_too_but_not_their_inputs(request, recorder, library):
    xp, addresses = request.getfixturevalue(library), set()
    y = xp.from_dlpack(ck.to_device(np.ones(1 << 21, "float32"))) + 1
    with capture(request, recorder) as (replay, _):
        for _ in range(20):
            addresses.add(address(y := ck.cast(y, "float32") + 1))
    sevens = [xp.full_like(y, 7) for _ in range(4)]
    ck.synchronize()
    replay[0]()
    ck.synchronize()
    assert len(addresses) <= 3 and (ck.asarray(y).numpy() == 22).all()
    assert all((ck.asarray(each).numpy() == 7).all() for each in sevens)


def test_a_profile_of_calls_replays_and_other_work(cupy, tmp_path):
    layer, x, theirs = Layer(3, "bfloat16"), put(3, 1024), cupy.zeros(9)
    theirs += 1
    layer(x)  # which clears its counters
    with ck.Graph() as graph:
        y = layer(x)
        theirs += 1
        ck.silu(y)
    with ck.profile() as taken:
        layer(x)
        graph.launch(), graph.launch()
        ck.zeros(4).numpy()
    calls = dict.fromkeys((row.op for row in taken.rows), 0)
    for row in taken.rows:
        calls[row.op] += row.calls
        assert row.seconds > 0 and (row.share is None) == (row.regime is None)
    assert [
        calls.pop(op) for op in ("linear", "paged_attention", "rope_append_kv", "rms_norm", "silu")
    ] == [12, 3, 3, 3, 2]
    assert [calls.pop("memset"), calls.pop("memcpy"), *calls.values()] == [1, 1, 2]
    flops = sum(row.flops for row in taken.rows if row.op == "linear")
    assert flops == 3 * 2 * 3 * sum(each.size for each in layer.weights)
    taken.write_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert sum(each["ph"] == "X" for each in events) == sum(row.calls for row in taken.rows)
    with ck.profile() as again:
        ck.silu(x)
    assert [(row.op, row.calls) for row in again.rows] == [("silu", 1)]


def test_a_profile_that_fills_many_buffers():
    x = ck.zeros((2, 64))
    with ck.Graph() as graph:
        for _ in range(500):
            ck.silu(x, out=x)
    with ck.profile() as taken:
        for _ in range(100):
            graph.launch(), ck.silu(x, out=x)
    assert [(row.op, row.calls) for row in taken.rows] == [("silu", 50100)]


def test_precompiled_calls_write_nothing():
    x, out = put(5, 136), ck.zeros((5, 136), "bfloat16")
    with ck.precompile(wait=False):
        ck.softmax(x, out=out)
    assert not out.numpy().any()
    assert np.allclose(ck.softmax(x, out=out).numpy().astype("float32").sum(-1), 1, 0, 0.01)
