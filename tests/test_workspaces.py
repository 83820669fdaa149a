"""Plans of several launches, and the memory that they share, on the recording driver."""

import gc
import struct
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.numerics import normal
from support.projects import edit
from support.two_passes import two_passes

import cuda_kernels as ck
from cuda_kernels import author
from cuda_kernels.dispatch import registry


def decode(width=4096):
    pages, table = ck.empty((9, 16, 1, 64), "float16"), ck.empty((1, width), "int32")
    arrays = ck.empty((1, 4, 64), "float16"), pages, pages, table, table[:, 0]
    out = ck.empty((1, 4, 64), "float16")
    return lambda **more: ck.paged_attention(*arrays, out=out, **more)


def addresses(driver):
    """Of the last launch's counters and parts."""
    slot = registry.named("paged_attention").contract.struct.field("counters").offset
    return struct.unpack_from("QQ", driver.params(), slot)


def since(driver, start):
    return [each.kind for each in driver.log()[start:] if each.kind not in ("record", "wait")]


def test_a_warm_call_allocates_nothing_and_clears_nothing(driver):
    small, large, stream = decode(1024), decode(), ck.Stream()
    for call in (small, large):
        call(stream=stream)
    first, start = addresses(driver), len(driver.log())
    for call in (small, large, small):
        call(stream=stream)
        assert addresses(driver) == first
    assert since(driver, start) == ["launch"] * 3 and not driver.log("synchronize")
    assert driver.last("free").stream == stream.handle  # what it outgrew
    ck.trim_memory()
    assert {*first} <= {each.values[1] for each in driver.log("free")}


def test_busy_streams_have_their_own_and_idle_ones_pass_theirs_on(driver):
    call, found = decode(), []
    driver.set(busy=1)
    for stream in (ck.Stream(), 0x7000, 2):
        call(stream=stream)
        found += addresses(driver)
    with ThreadPoolExecutor(1) as pool:  # the handle 2 means another stream in each thread
        pool.submit(call, stream=2).result()
    assert len({*found, *addresses(driver)}) == 8
    driver.set(busy=0)
    start = len(driver.log())
    for _ in range(20):
        call(stream=ck.Stream())
    assert "allocate" not in since(driver, start)


def test_threads_on_one_stream_do_not_share(driver):
    call, start = decode(), threading.Barrier(2)
    call()
    before = len(driver.log("allocate"))
    driver.set(delay=300_000)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda _: (start.wait(), call()), range(2)))
    assert len(driver.log("allocate")) == before + 2


def test_counters_are_cleared_anew_after_a_failed_launch(driver):
    call = decode()
    call()
    driver.fail("cuLaunchKernelEx")
    with pytest.raises(ck.CudaError):
        call()
    driver.fail("")
    start = len(driver.log())
    call()
    assert since(driver, start) == ["allocate", "clear", "launch"]


def test_a_graph_has_one_for_each_of_its_streams_and_keeps_them(driver):
    call, side = decode(), ck.Stream()
    call()
    found = [addresses(driver)]
    with ck.Graph() as graph:
        side.wait(graph.stream)
        for stream in (None, None, side):
            call(stream=stream)
            found.append(addresses(driver))
        graph.stream.wait(side)
    assert found[1] == found[2] and len({each for pair in found for each in pair}) == 6
    assert graph.stream.handle not in [each.stream for each in driver.log("clear")]
    ck.trim_memory()
    assert not {*found[1], *found[3]} & {each.values[1] for each in driver.log("free")}
    del graph
    gc.collect()
    ck.synchronize()
    assert {*found[1], *found[3]} <= {each.values[1] for each in driver.log("free")}


def test_short_tables_need_none(driver):
    decode(width=8)()
    assert addresses(driver) == (0, 0)


@pytest.mark.one_major
def test_a_projects_two_passes(tmp_path, driver):
    op, x = ck.load(two_passes(tmp_path)).unit_rows, ck.empty((100, 8))
    lines = str(ck.explain(op, x)).splitlines()
    assert lines[0] == "unit_rows: passes, grid (100, 1, 1), 1 threads"
    assert "::measure<" in lines[1] and lines[2].startswith("then grid") and "::divide<" in lines[3]
    assert lines[4] == "workspace parts: 400 bytes, scratch" and len(lines) == 7
    op(x, out=x)
    start = len(driver.log())
    op(x, out=x)
    assert since(driver, start) == ["clear", "launch", "launch"]
    parts, largest, arrivals = struct.unpack_from("QQQ", driver.params())
    assert parts == largest + 256 and not largest <= arrivals < parts + 400


@pytest.mark.one_major
def test_a_launch_takes_a_slice_of_a_workspace(driver, tmp_path):
    folder = two_passes(tmp_path)
    edit(folder / "definition.py", 'kernel="divide"', 'kernel="divide", fields={"parts": 64}')
    ck.load(folder).unit_rows(ck.empty((100, 8), "float32"))
    parts, largest = struct.unpack_from("QQ", driver.params())
    assert parts == largest + 256 + 64


@pytest.mark.one_major
@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"parts"', '"other"', "has no field other"),
        ('"parts"', '"eps"', "must be a pointer"),
        ('"parts"', '"largest"', "cannot hold both"),
        ('"cleared"', '"zero"', "must be scratch, cleared or counters"),
        ("4 * rows", "-rows", "cannot have -4 bytes"),
    ],
)
def test_bad_workspaces(tmp_path, old, new, message):
    folder = two_passes(tmp_path)
    edit(folder / "definition.py", old, new)
    with ck.force(like="sm_90a"), pytest.raises((TypeError, ValueError), match=message):
        ck.explain(ck.load(folder).unit_rows, normal((4, 8)))


@pytest.mark.one_major
def test_check_compiles_every_launch(tmp_path):
    folder = two_passes(tmp_path)
    edit(folder / "kernels.cu", "value / both", "value / X::nothing")
    assert "nothing" in author.check(folder, sanitize=False).failures[0].detail
