"""What calls share: workspaces, generators, and captures with other libraries."""

import gc
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.numerics import normal
from support.stalls import stall
from support.two_passes import two_passes

import cuda_kernels as ck
from cuda_kernels import author

pytestmark = pytest.mark.gpu


@pytest.fixture
def folder(tmp_path):
    pytest.importorskip("clang")
    return two_passes(tmp_path)


def soon(condition):
    """Wait for it, with no call of ours."""
    deadline = time.monotonic() + 20
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.01)
    return condition()


def test_two_passes_qualify(folder):
    report = author.check(folder, replays=folder, sanitize=False)
    assert report.ran and not report.failures, str(report)


@pytest.mark.parametrize("streams", ["one", "own", "per thread"])
def test_two_passes_from_many_threads(folder, streams):
    op = ck.load(folder).unit_rows

    def work(seed):
        x = normal((100 + 300 * seed, 64), seed=seed, scale=10.0**seed)
        stream = {"one": None, "own": ck.Stream(), "per thread": 2}[streams]
        placed = ck.to_device(x)
        results = [op(placed, stream=stream) for _ in range(100)]
        return all(
            np.allclose(each.numpy(), wanted, 1e-6, 0) for wanted in [op(x)] for each in results
        )

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(work, range(8)))


def test_two_passes_in_graphs_beside_plain_calls(folder):
    op, side = ck.load(folder).unit_rows, ck.Stream()
    inputs = [normal((rows, 64), seed=rows, scale=1e4 / rows) for rows in (10, 3000, 500)]
    placed = [ck.to_device(each) for each in inputs]
    with ck.Graph() as graph:
        side.wait(graph.stream)
        results = [op(placed[0]), op(placed[1]), op(placed[2], stream=side)]
        graph.stream.wait(side)
    for stream in [ck.Stream() for _ in range(10)]:
        graph.launch(stream)
        results.append(op(placed[1], stream=side))
    for got, x in zip(results, [*inputs, *[inputs[1]] * 10], strict=True):
        assert np.allclose(got.numpy(), op(x), 1e-6, 0)


@pytest.mark.parametrize("seed", [1, None])
def test_threads_that_share_a_generator_repeat_no_draw(seed):
    logits, rng = ck.zeros((4, 50000)), seed and ck.Generator(seed)

    def draws(_):
        with ck.Stream():
            made = [ck.sample(logits, rng=rng) for _ in range(500)]
        return [tuple(each.numpy()) for each in made]

    with ThreadPoolExecutor(8) as pool:
        assert len({each for own in pool.map(draws, range(8)) for each in own}) == 4000


@pytest.mark.parametrize("library", ["cupy", "torch"])
def test_a_graph_records_their_work_and_keeps_their_temporaries(request, library):
    xp = request.getfixturevalue(library)
    where = {"device": "cuda"} if library == "torch" else {}

    def full(value):
        return xp.full((256, 1024), value, dtype=xp.float32, **where)

    x = full(1)
    with ck.Graph() as graph:
        y = ck.cast(ck.cast(x, "float32") * 2 + 1, "float32") * 3
    with (
        xp.cuda.stream(xp.cuda.ExternalStream(graph.stream.handle))
        if where
        else xp.cuda.Stream.from_external(graph.stream)
    ):
        sevens = [full(7) for _ in range(8)]
    sevens += [full(7) for _ in range(8)]
    x += 1
    ck.synchronize()
    graph.launch()
    for array, value in [(y, 15), *((each, 7) for each in sevens)]:
        assert (np.array(array.tolist()) == value).all()  # CuPy's own `all` needs its major's NVRTC
    stream = xp.cuda.current_stream().cuda_stream if where else xp.cuda.get_current_stream().ptr
    assert stream == 0


def test_a_graph_that_dies_during_torchs_capture(torch, cupy):
    with ck.Graph() as ours:
        ck.silu(cupy.ones(1 << 20, "float32") * 2), ck.silu(torch.ones(9, device="cuda") * 2)
    ours.launch()
    x, theirs = torch.ones(8, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(theirs):
        y = ck.cast(x, "float32") + 1
        del ours
        gc.collect()
        time.sleep(0.2)  # for the thread that frees its arrays
        y = y * 2
    theirs.replay()
    assert y.tolist() == [4] * 8


def test_a_cupy_array_that_outlives_its_graph_dies_during_torchs_capture(torch, cupy):
    with ck.Graph() as ours:
        kept = cupy.ones(1 << 20, "float32") * 2
    ours.launch()
    del ours
    ck.synchronize()
    time.sleep(0.2)  # for the thread that frees its arrays
    assert kept[-1].item() == 2
    x, theirs = torch.ones(8, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(theirs):
        y = x + 1
        del kept
        y = y * 2
    theirs.replay()
    assert y.tolist() == [4] * 8


@pytest.mark.alone
def test_a_deleted_graph_of_ours_gives_back_cupys_temporaries(cupy):
    def free():
        return cupy.cuda.runtime.memGetInfo()[0]

    x = cupy.ones(1 << 26, "float32")
    x * 2
    before = free()
    with ck.Graph() as graph:
        for _ in range(8):
            x * 2
    assert x.nbytes // 2 < before - free() < 2 * x.nbytes
    del graph
    assert soon(lambda: before - free() < x.nbytes // 2)


def test_a_deleted_graph_of_theirs_lets_go_of_its_intermediates(torch):
    x, graph = torch.ones(1 << 22, device="cuda"), torch.cuda.CUDAGraph()
    ck.silu(x)
    before = torch.cuda.memory_allocated()
    with torch.cuda.graph(graph):
        for _ in range(16):
            ck.silu(x)
    graph.replay()
    del graph
    assert soon(lambda: torch.cuda.memory_allocated() < before + x.nbytes)


def test_the_last_jax_input_is_let_go():
    x = pytest.importorskip("jax").numpy.ones(1 << 20)
    with ck.Stream() as stream:
        stall(stream)
        watcher, _ = weakref.ref(x), ck.silu(x)
    del x
    assert soon(lambda: watcher() is None)


def test_cupy_reads_bfloat16(cupy):
    x = normal((3, 8), "bfloat16")
    placed = ck.to_device(x)
    theirs = cupy.asarray(placed)
    assert theirs.dtype == x.dtype and theirs.data.ptr == placed.ptr
    assert np.array_equal(theirs.get(), x) and placed.__cuda_array_interface__["typestr"] == "<V2"


def test_numba_takes_our_stream():
    cuda = pytest.importorskip("numba.cuda")
    vars(np).setdefault("row_stack", np.vstack)  # numba-cuda 0.30 needs it, and NumPy 2.5 has none

    @cuda.jit
    def add_one(x):
        x[cuda.grid(1)] += 1

    stream = ck.Stream()
    x = cuda.to_device(np.zeros(1 << 15, "float32"), stream)
    add_one[256, 128, stream](x)
    with ck.Graph(stream) as graph:
        add_one[256, 128, graph.stream](x)
        y = ck.cast(x, "float16")
    graph.launch(), graph.launch()
    ck.synchronize()
    assert (y.copy_to_host() == 3).all() and type(stream) is ck.Stream


@pytest.mark.alone
def test_a_failed_allocation_keeps_nothing():
    from cuda.bindings import driver

    ck.empty(1)
    total = ck.runtime.devices.get(0).card.memory
    driver.cuCtxSetCurrent(driver.cuDevicePrimaryCtxRetain(0)[1])
    with pytest.raises(ck.CudaError, match="MiB were asked for"):
        ck.empty(total + (1 << 30), "uint8")
    assert driver.cuMemGetInfo()[1] > total // 20
