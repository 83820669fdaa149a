"""The kernel cache and kernel packs, and the command that shows them."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from cuda_kernels import CompileError
from cuda_kernels.author import cli
from cuda_kernels.build import cache, helper, nvrtc, pack, worker
from cuda_kernels.core import gpus, units
from cuda_kernels.core.units import Unit

UNIT = Unit("one.cu", '#include "ck/pack.cuh"\n__global__ void k(int* p) { *p = 1; }', ("k",))


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_KERNELS_CACHE", str(tmp_path / "a cache"))
    return tmp_path / "a cache"


@pytest.fixture
def compiled(monkeypatch):
    """The architectures that NVRTC has been asked for."""
    asked, real = [], nvrtc.compile_unit
    monkeypatch.setattr(nvrtc, "compile_unit", lambda u, arch: asked.append(arch) or real(u, arch))
    return asked


def test_a_second_build_is_read_back(compiled):
    assert helper.build(UNIT, "sm_80") == helper.build(UNIT, "sm_80")
    assert compiled == ["sm_80"] and len(cache.entries()) == 1


def test_the_key_covers_all_that_shapes_a_cubin(monkeypatch):
    changes = [{}, {"text": UNIT.text + " "}, {"kernels": ()}, {"options": ("-DX",)}]
    keys = [replace(UNIT, **change).key("sm_80", "13.0") for change in changes]
    keys += [UNIT.key("sm_86", "13.0"), UNIT.key("sm_80", "13.1")]
    read = units.read_source
    monkeypatch.setattr(units, "read_source", lambda n: read(n) + " " * (n == "ck/arch.cuh"))
    assert len({*keys, UNIT.key("sm_80", "13.0")}) == 7


DAMAGE = {
    "empty": lambda data: b"",
    "cut short": lambda data: data[:-1],
    "one bit": lambda data: data[:-99] + bytes([data[-99] ^ 1]) + data[-98:],
    "a later format": lambda data: data.replace(b"binary 1", b"binary 2"),
    "another entry": lambda data: helper.build(UNIT, "sm_75").dump("another key"),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_entry_is_rebuilt(damage, compiled):
    good = helper.build(UNIT, "sm_80")
    (entry,) = cache.entries()
    whole = entry.read_bytes()
    entry.write_bytes(DAMAGE[damage](whole))
    assert helper.build(UNIT, "sm_80") == good
    assert compiled.count("sm_80") == 2 and entry.read_bytes() == whole


BUILD = f"""
import hashlib, os, sys
from cuda_kernels.build import cache, helper, nvrtc
from cuda_kernels.build.units import Unit
unit = {UNIT!r}
nvrtc.compile_unit(unit, "sm_75")
if sys.argv[1:] and os.geteuid() == 0:
    os.setuid(65534)  # root writes anywhere
sys.stdin.read()
print(hashlib.sha256(helper.build(unit, "sm_80").cubin).hexdigest(), cache.is_writable())
"""


def start(*arguments):
    command = [sys.executable, "-P", "-c", BUILD, *arguments]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def test_eight_processes_on_a_cold_cache(folder, compiled):
    processes = [start() for _ in range(8)]
    for process in processes:
        process.stdin.close()
    outputs = {process.stdout.read() for process in processes}
    assert [process.wait() for process in processes] == [0] * 8 and len(outputs) == 1
    helper.build(UNIT, "sm_80")
    assert len(os.listdir(folder)) == 1 and not compiled


def test_a_read_only_folder_still_works(folder):
    folder.mkdir(0o555)
    process = start("unprivileged")
    assert process.communicate("")[0].endswith(" False\n") and process.returncode == 0
    assert not os.listdir(folder)


def test_a_file_in_place_of_the_folder(folder, capsys):
    folder.write_text("mine")
    assert helper.build(UNIT, "sm_80").cubin
    assert cli.main(["cache"]) == 0 and "set CUDA_KERNELS_CACHE" in capsys.readouterr().out


def test_a_pack_serves_without_nvrtc(tmp_path, monkeypatch):
    binary, path = nvrtc.compile_unit(UNIT, "sm_80"), tmp_path / "kernels.pack"
    pack.write(path, {(UNIT, "sm_80"): binary}, ["sm_80"])
    monkeypatch.setattr(pack, "BUILT_IN", path)
    monkeypatch.setattr(nvrtc, "find", None)
    assert helper.build(UNIT, "sm_80") == helper.build(UNIT, "sm_89") == binary
    assert pack.read(path, UNIT, "sm_90a") is None
    assert pack.read(path, replace(UNIT, text=""), "sm_80") is None


def test_a_pack_of_a_later_major_is_passed_over(tmp_path, monkeypatch):
    path = tmp_path / "kernels.pack"
    pack.write(path, {(UNIT, "sm_80"): nvrtc.compile_unit(UNIT, "sm_80")}, ["sm_80"])
    monkeypatch.setattr(pack, "MAJOR", pack.MAJOR - 1)
    assert pack.read(path, UNIT, "sm_80") is None


def test_a_kernel_is_renamed_for_profilers():
    binary, (kernel,) = nvrtc.compile_unit(UNIT, "sm_80"), UNIT.kernels
    plain = binary.renamed({kernel: "ck_a"})
    assert plain.symbols == {kernel: "ck_a"} and len(plain.cubin) == len(binary.cubin)
    assert b".text.ck_a\0" in plain.cubin
    assert binary.symbols[kernel].encode() + b"\0" not in plain.cubin
    assert binary.renamed({kernel: "a" * 999}) == binary


@pytest.mark.parametrize("clear", ["clear", "--clear"])
def test_the_cache_command(folder, capsys, clear):
    helper.build(UNIT, "sm_80")
    (folder / "notes.txt").write_text("not ours")
    assert cli.main(["cache"]) == 0 and f"{folder}: 1 entries" in capsys.readouterr().out
    assert cli.main(["cache", clear]) == 0 and "Removed 1" in capsys.readouterr().out
    assert os.listdir(folder) == ["notes.txt"]


def test_info_says_how_to_mend_what_is_missing():
    hidden = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    text = subprocess.check_output([sys.executable, "-P", "-m", "cuda_kernels", "info"], env=hidden)
    assert b"Install driver" in text or b"CUDA_VISIBLE_DEVICES" in text
    assert all(
        word in text for word in (b"major    CUDA 1", b"NVRTC    1", b"a cache", b"Only NumPy")
    )


def test_the_least_recently_used_entries_are_evicted(monkeypatch):
    monkeypatch.setenv("CUDA_KERNELS_CACHE_MIB", "1")
    binary = units.Binary(bytes(300_000), {}, {}, {})
    for age, key in enumerate("abc"):
        cache.write(key, binary)
        os.utime(cache.entries()[-1], (age, age))
    assert cache.read("a") == binary
    cache.write("d", binary)
    assert [each.stem for each in cache.entries()] == ["a", "c", "d"]
    monkeypatch.setenv("CUDA_KERNELS_CACHE_MIB", "1G")
    with pytest.raises(ValueError, match="CUDA_KERNELS_CACHE_MIB is '1G'"):
        cache.write("e", binary)


def test_cold_threads_compile_each_kernel_once(compiled):
    with ThreadPoolExecutor(16) as pool:
        list(pool.map(helper.build, [UNIT] * 16, ["sm_80", "sm_75"] * 8))
    assert sorted(compiled) == ["sm_75", "sm_80"]


def test_builds_of_one_version_and_size_are_told_apart(tmp_path):
    """NVRTC 13.2.51, 13.2.78 and 13.2.86 have one size, and end in their build ids."""
    for name in "ab":
        (tmp_path / name).write_bytes(bytes(1 << 20) + name.encode())
    assert len({nvrtc._fingerprint(str(tmp_path / name)) for name in "ab"}) == 2
    assert nvrtc._fingerprint(nvrtc.find().path) in nvrtc.find().version


@pytest.mark.parametrize(
    ("packed", "served"),
    [
        ("sm_80", {"sm_86", "sm_89"}),
        ("sm_86", {"sm_89"}),
        ("sm_87", set()),
        ("sm_100", {"sm_103"}),
        ("sm_120", {"sm_121"}),
    ],
)
def test_which_other_gpus_a_pack_serves(tmp_path, packed, served):
    pack.write(tmp_path / "a.pack", {(UNIT, packed): helper.build(UNIT, packed)}, [packed])
    assert {a for a in gpus.TYPICAL if pack.read(tmp_path / "a.pack", UNIT, a)} == {packed, *served}
    assert all(helper.build(UNIT, arch).cubin for arch in served)  # even if NVRTC is older


def test_workers_take_what_this_process_has_no_room_for(monkeypatch):
    wanted, entered, leave = nvrtc.compile_unit(UNIT, "sm_80"), threading.Semaphore(0), []

    def stuck(*arguments):
        leave.append(gate := threading.Event())
        entered.release(), gate.wait(60)
        raise RuntimeError("NVRTC failed")

    monkeypatch.setattr(worker, "run", stuck)
    with ThreadPoolExecutor(nvrtc.IN_PROCESS) as pool:
        here = [pool.submit(nvrtc.compile_unit, UNIT, "sm_80") for _ in range(nvrtc.IN_PROCESS)]
        assert all(entered.acquire(timeout=60) for _ in here)
        assert nvrtc.compile_unit(UNIT, "sm_80") == wanted
        with pytest.raises(CompileError, match=r"größe\.cu\(2\): error"):
            nvrtc.compile_unit(Unit("größe.cu", "\nnonsense here;", ()), "sm_80")
        for gate in leave:
            gate.set()
    assert len(leave) == len(here) and all(type(e.exception()) is CompileError for e in here)
    monkeypatch.undo()
    monkeypatch.setattr(worker, "run_aside", None)
    assert nvrtc.compile_unit(UNIT, "sm_80") == wanted


@pytest.mark.parametrize("fault", ["missing", "dies", "talks", "embedded", "frozen"])
def test_a_python_that_can_start_no_worker_compiles_itself(monkeypatch, tmp_path, fault):
    wanted, started = nvrtc.compile_unit(UNIT, "sm_80"), tmp_path / "started"
    program = tmp_path / ("server" if fault == "embedded" else "python")
    if fault != "missing":
        program.write_text(f"#!/bin/sh\ntouch '{started}'; echo 0; exit {int(fault == 'dies')}")
        program.chmod(0o755)
    if fault == "frozen":
        monkeypatch.setattr(sys, "frozen", True, raising=False)
    monkeypatch.setattr(sys, "executable", str(program))
    monkeypatch.setattr(nvrtc._compilations, "room", threading.Semaphore(0))
    assert nvrtc.compile_unit(UNIT, "sm_80") == wanted
    assert started.exists() == (fault in ("dies", "talks"))


def test_leaving_python_while_daemon_threads_compile():
    program = """
import threading, time, numpy as np, cuda_kernels as ck
from cuda_kernels.build import nvrtc
with ck.force(like="sm_80"):
    unit = ck.explain(ck.silu, np.ones(8, "f4")).unit
def forever():
    while True:
        nvrtc.compile_unit(unit, "sm_80"), once.set()
once = threading.Event()
for _ in range(nvrtc.IN_PROCESS + 1):
    threading.Thread(target=forever, daemon=True).start()
once.wait(), time.sleep(0.02)
"""
    for _ in range(4):
        assert subprocess.run([sys.executable, "-P", "-c", program], timeout=120).returncode == 0
