"""Streams, lifetimes and graphs, read from the recording driver's log."""

import gc
import itertools
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
from support.isolation import LEGACY, RELAXED

import cuda_kernels as ck


class Interface:
    """Another library's array, with work pending on `stream`."""

    def __init__(self, stream, **changes):
        self.memory = np.zeros((2, 8), "float32")
        self.__cuda_array_interface__ = (
            self.memory.__array_interface__ | {"stream": stream} | changes
        )


class Producer:
    """Another library's array that speaks only DLPack, in its old or its new form."""

    def __init__(self, old):
        self.array, self.old, self.asked = ck.empty((2, 8)), old, []

    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self, *, stream, **newer):
        if self.old and newer:
            raise TypeError("unexpected keyword")
        self.asked.append(stream)
        return self.array.__dlpack__(stream=stream, **newer)


def work_on(driver, stream):
    """Queue something unrelated, to stand for a library's own kernel."""
    ck.zeros(1, stream=stream)
    return driver.last("clear")


def test_the_choice_of_stream(driver):
    from cuda.bindings.driver import CUstream

    class Foreign:
        def __cuda_stream__(self):
            return 0, 0x7003

    def chosen(array, **stream):
        ck.rms_norm(array, **stream)
        return driver.last("launch").stream

    x, ours = ck.empty((2, 8)), ck.Stream()
    assert chosen(x) == chosen(x, stream=0) == chosen(Interface(None)) == LEGACY
    assert chosen(Interface(0x7000)) == 0x7000
    with ck.Stream() as outer:
        with ck.Stream() as inner:
            assert chosen(Interface(0x7000)) == inner.handle
        assert chosen(x) == outer.handle
        given = [ours, 0x7001, CUstream(0x7002), Foreign(), 2]
        assert [chosen(x, stream=s) for s in given] == [ours.handle, 0x7001, 0x7002, 0x7003, 2]
    assert chosen(x) == LEGACY


def test_work_is_ordered_after_producers_and_before_their_later_work(driver):
    earlier = [work_on(driver, stream) for stream in (0x7000, 0x7001)]
    ck.swiglu(Interface(0x7000), Interface(0x7001), stream=0x7002)
    launch = driver.last("launch")
    later = [work_on(driver, stream) for stream in (0x7000, 0x7001)]
    assert all(driver.ordered(each, launch) for each in earlier)
    assert all(driver.ordered(launch, each) for each in later)
    assert not driver.log("synchronize")


def test_readers_run_together_and_a_writer_waits_for_all(driver):
    streams = [ck.Stream() for _ in range(12)]
    x = ck.zeros((2, 8))
    made = driver.last("clear")
    results = [ck.rms_norm(x, stream=stream) for stream in streams]
    reads = driver.log("launch")
    assert all(driver.ordered(made, read) for read in reads)
    assert not driver.ordered(reads[0], reads[1])
    ck.rms_norm(results[0], out=x, stream=ck.Stream())
    write = driver.last("launch")
    assert all(driver.ordered(read, write) for read in reads)
    x.numpy()
    assert driver.ordered(write, driver.last("download"))


def test_one_stream_needs_no_events(driver):
    with ck.Stream():
        ck.rms_norm(ck.rms_norm(ck.zeros((2, 8))))
    assert not driver.log("wait")


@pytest.mark.parametrize("bare", [False, True])
def test_memory_is_freed_after_its_last_use(driver, bare):
    x = ck.zeros((2, 8))
    address, view = x.ptr, x[1]
    y = ck.rms_norm(x, stream=0x7000 if bare else ck.Stream())
    del x
    assert not driver.log("free")
    del view
    ck.trim_memory()
    assert driver.last("free").values[1] == address != y.ptr
    assert driver.ordered(driver.last("launch"), driver.last("free"))


def test_a_small_block_is_used_again_only_on_its_stream_and_after_its_readers(driver):
    own, other = ck.Stream(), ck.Stream()
    x = ck.zeros((2, 8), stream=own)
    address, y = x.ptr, ck.rms_norm(x, stream=other)
    reading = driver.last("launch")
    del x
    kept = [y, ck.empty((2, 8), stream=other), ck.empty((3, 8), stream=own)]
    assert address not in [each.ptr for each in kept]
    assert ck.zeros((2, 8), stream=own).ptr == address
    assert driver.ordered(reading, driver.last("clear"))


@pytest.mark.parametrize("old", [False, True])
def test_a_dlpack_input_is_asked_on_our_stream_and_held_until_done(driver, old):
    producer, stream = Producer(old), ck.Stream()
    address, asked = producer.array.ptr, producer.asked
    driver.set(busy=1)
    y = ck.rms_norm(producer, stream=stream)
    del producer
    ck.empty(1)
    assert asked == [stream.handle] and isinstance(y, ck.DeviceArray)
    assert address not in [entry.values[1] for entry in driver.log("free")]
    driver.set(busy=0)
    del y
    ck.synchronize()
    assert [entry.values[1] for entry in driver.log("free")].count(address) == 1


def test_exports_order_their_consumer(driver):
    stream = ck.Stream()
    x = ck.zeros((2, 8), stream=stream)
    made = driver.last("clear")
    assert x.__cuda_array_interface__["stream"] == stream.handle
    ck.rms_norm(x, out=x, stream=ck.Stream())
    assert x.__cuda_array_interface__["stream"] == stream.handle
    assert driver.ordered(driver.last("launch"), work_on(driver, stream))
    x.__dlpack__(stream=0x7000)
    assert driver.ordered(made, work_on(driver, 0x7000))
    with pytest.raises(BufferError):
        x.__dlpack__(dl_device=(1, 0))


def test_bad_interfaces_are_refused(driver):
    for array, message in [
        (Interface(0), "stream 0"),
        (Interface(None, mask=1), "mask"),
        (Interface(None, data=(64, False)), "not CUDA memory"),
        (Interface(None, typestr="<c8"), "complex64"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            ck.rms_norm(array)
    frozen = Interface(None)
    frozen.__cuda_array_interface__["data"] = (frozen.memory.ctypes.data, True)
    for out in (frozen, ck.asarray(frozen)):
        with pytest.raises(ValueError, match="out is read-only"):
            ck.rms_norm(Interface(None), out=out)
    assert not driver.log("launch")


def test_a_graph_keeps_its_arrays_and_orders_its_replays(driver):
    x, foreign, side = ck.zeros((2, 8), stream=ck.Stream()), Interface(0x7000), ck.Stream()
    made, watcher = driver.last("clear"), weakref.ref(foreign)
    with ck.Graph() as graph:
        y = ck.rms_norm(ck.swiglu(x, foreign))
    assert driver.last("launch").stream == graph.stream.handle
    assert graph.stream.handle not in [entry.stream for entry in driver.log("allocate")]
    del x, foreign
    assert not driver.log("free") and watcher()

    pending = work_on(driver, 0x7000)
    graph.launch(side)
    y.numpy()
    replay = driver.last("replay")
    assert replay.stream == side.handle
    assert driver.ordered(made, replay) and driver.ordered(pending, replay)
    assert driver.ordered(replay, driver.last("download"))
    del graph, y
    gc.collect()
    ck.synchronize()
    ck.trim_memory()
    assert len(driver.log("free")) == len(driver.log("allocate")) and not watcher()


def test_memory_dropped_during_a_capture_is_freed_after_it(driver):
    stream = ck.Stream()
    unrelated = ck.zeros(4, stream=stream)
    with ck.Graph(stream):
        del unrelated
        assert not driver.log("free")
    ck.synchronize()
    assert len(driver.log("free")) == 1


def test_misuse_of_graphs_and_events(driver):
    with pytest.raises(ValueError, match="holds nothing"):
        ck.Graph().launch()
    with pytest.raises(ValueError, match="legacy"):
        ck.Graph(0)
    with pytest.raises(KeyError), ck.Graph() as failed:
        raise KeyError
    with pytest.raises(ValueError, match="holds nothing"):
        failed.launch()
    with pytest.raises(ValueError, match="not been recorded"):
        ck.Event().synchronize()
    with pytest.raises(ValueError, match="timing=True"):
        ck.Event().record().seconds_since(ck.Event().record())


def test_streams_wait_for_events_and_streams(driver):
    one, other, third = ck.Stream(), ck.Stream(), ck.Stream()
    first = work_on(driver, one)
    start = one.record(timing=True)
    other.wait(start)
    third.wait(other)
    assert driver.ordered(first, work_on(driver, third))
    assert third.record(timing=True).seconds_since(start) == 0.002


def test_an_array_with_no_memory_is_refused(driver):
    class OnHost:
        __array_interface__ = np.zeros(4, "float32").__array_interface__ | {"data": (0, False)}

    for hollow in (Interface(None, data=(0, False)), OnHost()):
        with pytest.raises(ValueError, match="x has no memory"):
            ck.rms_norm(hollow)
    assert ck.rms_norm(Interface(None, data=(0, False), shape=(0, 8))).shape == (0, 8)
    assert not driver.log("launch")


def test_an_out_that_exports_a_copy_is_refused(driver):
    class Copying(Producer):
        def __dlpack__(self, **asked):
            return self.array.__dlpack__(**asked, copy=True)

    ck.rms_norm(Copying(False))
    with pytest.raises(ValueError, match="exports only a copy"):
        ck.rms_norm(ck.empty((2, 8)), out=Copying(False))


def test_threads_that_share_a_generator_take_turns(driver):
    logits, rng, start = ck.empty((2, 8)), ck.Generator(0), threading.Barrier(4)
    ck.sample(logits, rng=rng)
    driver.set(delay=2000)

    def draw(stream):
        start.wait()
        return [ck.sample(logits, rng=rng, stream=stream) for _ in range(5)]

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(draw, [ck.Stream(), ck.Stream(), 0x7000, 0x7001]))
    assert all(driver.ordered(*pair) for pair in itertools.pairwise(driver.log("launch")))


def test_threads_that_keep_meeting_in_launches_each_make_all_of_theirs(driver):
    """They meet often enough to take turns, and then to find that those are not worth it."""
    x, start = ck.empty((2, 8)), threading.Barrier(8)
    ck.rms_norm(x)
    driver.set(delay=100)

    def launch(stream):
        start.wait()
        for _ in range(100):
            ck.rms_norm(x, stream=stream)

    streams = range(0x7000, 0x7008)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(launch, streams))
    assert sorted(each.stream for each in driver.log("launch")[1:]) == sorted(100 * [*streams])


def test_nothing_is_destroyed_in_a_way_that_would_end_a_capture(driver):
    with ck.Graph() as graph:
        ck.rms_norm(ck.empty((2, 8)))
    del graph
    gc.collect()
    assert driver.log("destroy") and not driver.log("unsafe")


def stand_in_for_cupy(driver):
    """Return its `cuda` module. `frees` has the address and the capture mode of each cudaFree."""
    addresses = itertools.count(0x1000, 0x1000)

    class Memory:
        def __init__(self, size):
            self.ptr = next(addresses)

        def __del__(self):
            cuda.frees.append((self.ptr, driver.capture_mode()))

    cuda = mock.MagicMock(Memory=Memory, frees=[], get_device_id=lambda: 0)
    cuda.get_current_stream().ptr = 1
    cuda.UnownedMemory = lambda ptr, size, owner, device: SimpleNamespace(ptr=ptr, owner=owner)
    cuda.MemoryPointer = lambda memory, offset: memory
    cuda.using_allocator = lambda allocator: vars(cuda).update(alloc=allocator) or nullcontext()
    cuda.Stream.from_external = lambda stream: nullcontext()
    sys.modules["cupy"] = mock.Mock(cuda=cuda)
    return cuda


def test_cupys_blocks_are_reused_within_a_graph_on_their_own_stream(driver):
    cuda = stand_in_for_cupy(driver)
    with ck.Graph():
        first = cuda.alloc(512).ptr
        held = cuda.alloc(512)
        assert held.ptr == first
        dropped = cuda.alloc(512).ptr
        assert dropped != first and cuda.alloc(1024).ptr not in (first, dropped)
        cuda.get_current_stream().ptr = 2
        assert cuda.alloc(512).ptr not in (first, dropped) and not cuda.frees


@pytest.mark.parametrize("fails", [False, True])
def test_cupys_blocks_are_freed_without_ending_a_capture(driver, fails):
    cuda, graph = stand_in_for_cupy(driver), ck.Graph()
    with suppress(KeyError), graph:
        kept, dropped = cuda.alloc(512), cuda.alloc(1024).ptr
        del cuda.alloc
        assert not cuda.frees
        if fails:
            raise KeyError
    assert fails or not cuda.frees
    del graph
    ck.synchronize()
    assert cuda.frees == [(dropped, RELAXED)]
    address = kept.ptr
    del kept
    assert cuda.frees == [(dropped, RELAXED), (address, RELAXED)]


def is_freed(watcher):
    """Wait for it, with no call of ours."""
    deadline = time.monotonic() + 20
    while watcher() is not None and time.monotonic() < deadline:
        time.sleep(0.01)
    return watcher() is None


def test_arrays_are_let_go_with_no_further_call(driver):
    from cuda.bindings import driver as api

    driver.set(busy=1)
    for _ in range(2):  # the second finds the thread asleep
        last = Interface(None)
        watcher, _ = weakref.ref(last), ck.rms_norm(last)
        del last
        time.sleep(0.1)
        assert watcher() is not None
        driver.set(busy=0)
        assert is_freed(watcher)
        driver.set(busy=1)

    recorded = Interface(0x7000)
    api.cuStreamBeginCapture(0x7000, api.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL)
    watcher, _ = weakref.ref(recorded), ck.rms_norm(recorded)
    _, graph = api.cuStreamEndCapture(0x7000)
    del recorded
    assert watcher() is not None
    api.cuGraphDestroy(graph)
    assert is_freed(watcher)
