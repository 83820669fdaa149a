"""`check`, `replay`, `bench` and `tune`, as far as they go with no GPU to run a kernel."""

import json
import os
import sys
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import replace
from io import StringIO
from pathlib import Path

import numpy as np
import pytest
from support import projects
from support.numerics import normal
from support.projects import edit, starter

import cuda_kernels as ck
from cuda_kernels import author
from cuda_kernels.author import bounds, checking, cli, replays, sanitizers, subjects, timing, trials
from cuda_kernels.author.timing import Timing
from cuda_kernels.core import gpus
from cuda_kernels.dispatch import tuning

pytestmark = pytest.mark.one_major


@pytest.fixture
def folder(tmp_path):
    return starter(tmp_path)


def command(*arguments, status=0):
    with redirect_stdout(StringIO()) as printed, redirect_stderr(printed):
        returned = cli.main([*map(str, arguments)])
    assert returned == status, printed.getvalue()
    return printed.getvalue()


@pytest.mark.parametrize("op", ck.runtime.ops.__all__)
def test_each_ops_cases_reach_a_kernel_and_hold_its_host_path(op):
    (subject,) = subjects.find(op)
    made = list(checking.all_trials(subject, ()))
    regimes = checking._plan_all(made, gpus.typical("sm_90a"))
    unforced = regimes.pop(checking.UNFORCED, checking.Regime())
    assert any(each.trials for each in regimes.values()) and not unforced.refusals
    for *_, plan in unforced.trials:  # only other ops' kernels can mix regimes
        assert len({each.struct for each in plan.launches}) > 1
    _, trial = made[0]
    arrays = {
        n: np.empty(a.shape, ck.dtypes.numpy_dtype(a.dtype)) for n, a in trial.setup.layouts.items()
    }
    arrays |= {name: each.copy() for name, each in trial.values.items()}
    trial.launch(arrays)
    for name, judge in trial.judges().items():
        assert judge.fault(arrays[name]) is None
        assert judge.fault(np.roll(arrays[name], 1)) is not None


def test_an_interval_allows_one_rounding_and_no_more():
    interval = bounds.Interval(np.array([1 + 2.0**-11, np.nan, np.inf]), 1e-6, "float16", (3,))
    for first, wrong in [(1, False), (1 + 2.0**-10, False), (1 - 2.0**-11, True), (np.nan, True)]:
        assert bool(interval.fault(np.float16([first, np.nan, np.inf]))) == wrong
    assert "2 of 3 elements" in interval.fault(np.float16([1, 0, 65504]))
    large = np.array([(1 << 62) + 1])
    assert bounds.Interval(large, 0, "int64", (1,)).fault(large - 1)


def test_a_bound_by_terms(folder):
    edit(folder / "contract.h", '"element"', '"terms"')
    (subject,), x = subjects.find(str(folder)), np.float32([[3, -4]])
    arguments = {"x": x, "weight": None, "eps": 0.0}
    slack = bounds.allowed(subject.operation, arguments, {"y": x / 5})
    assert np.allclose(slack["y"], [[1.2e-6, 1.6e-6]], rtol=1e-9, atol=0)


def test_with_no_gpu_nothing_passes_for_run(folder, driver):
    driver.fail("cuInit", 100)
    report = author.check(folder)
    assert {f.aspect for f in report.findings if f.status == "passed"} == {"sm_90a", "sm_80"}
    assert {f.status for f in report.findings if "sm_" not in f.aspect} == {"not run"}
    assert "Not qualified" in command("check", folder, status=3)
    for name in ("bench", "tune"):
        assert "No GPU is visible" in command(name, folder, status=2)


def test_spills_fail(folder):
    spilling = "float a[99]; for (int i = 0; i < width; ++i) a[i % 99] = i; float squares = a[row];"
    edit(folder / "kernels.cu", "float squares = 0.0f;", spilling)
    edit(folder / "kernels.toml", ', "sm_80"', "")
    report = author.check(folder, replays=folder, sanitize=False)
    assert "bytes spilled; its cases allow 0" in report.failures[0].detail


def test_a_kernel_that_writes_nothing_fails_and_replays(folder, driver):
    """The recording driver runs none."""
    printed = command("check", folder, "--replays", folder / "r", "--no-sanitizer", status=1)
    assert "7000 still hold the poison" in printed and "repeats     not run" in printed
    (file,) = (folder / "r").glob("*block*padded.replay")
    launches = [each.values[2:] for each in driver.log("launch")]
    manifest, trial = replays.read(file)
    assert np.array_equal(trial.values["x"], author.Data("bfloat16").normal(7, 1000))
    assert command("replay", file, status=1).count(manifest.fault) == 2
    assert driver.last("launch").values[2:] == launches[-1]

    moved = folder.rename(folder.with_name("moved"))
    edit(moved / "kernels.cu", "// zeros", "// noughts")
    file = moved / "r" / file.name
    assert "is no project's folder" in command("replay", file, status=2)
    assert "kernel has changed" in command("replay", file, "--project", moved, status=1)


@pytest.mark.parametrize(("trouble", "kind"), [({"busy": 1}, "hang"), ({}, "crash")])
def test_after_the_gpu_is_lost_the_rest_is_not_run(folder, driver, trouble, kind):
    trials.PATIENCE = 0.01
    driver.set(**trouble) if trouble else driver.fail("cuEventQuery", 700)
    report = author.check(folder, replays=folder, sanitize=False)
    (failure,) = report.failures
    assert failure.replay.exists() and report.hung == (kind == "hang")
    assert f"lost to a {kind}" in str(report) and len(driver.log("launch")) == 1


@pytest.mark.parametrize(
    ("says", "status"),
    [
        ("All trials ended.\n========= ERROR SUMMARY: 0 errors", "passed"),
        ("========= ERROR SUMMARY: 0 errors", "not run"),
        (
            "========= Error: Unsupported.\nAll trials ended.\n========= ERROR SUMMARY: 1 error",
            "not run",
        ),
        (
            "========= Invalid __global__ write of size 2 bytes\n=========     at ck_a+0x10",
            "FAILED",
        ),
    ],
)
def test_a_sanitizer_passes_only_what_it_saw(tmp_path, monkeypatch, says, status):
    program = tmp_path / "compute-sanitizer"
    program.write_text(f"#!{sys.executable}\nprint({says!r})")
    monkeypatch.setenv("PATH", str(tmp_path)), monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    assert sanitizers.run("memcheck", [], "") == ("not run", "compute-sanitizer is not installed")
    program.chmod(0o755)
    assert sanitizers.run("memcheck", [], "")[0] == status


def test_noise():
    assert Timing.of([10] * 9 + [1000]).microseconds == 10
    assert Timing(10, 0).beats(Timing(10.3, 0)) and not Timing(10, 0).beats(Timing(10.1, 0))
    assert not Timing(10, 0.03).beats(Timing(10.5, 0.03))


def test_bench_against_a_file(folder, driver):
    timing.ROTATED_BYTES, file = 1, folder / "out/run.json"
    sizes = ["bench", folder, "--size", "n=64,2048", "rows=3"]
    printed = command(*sizes, "--json", file, "--plot", folder / "run.svg")
    assert "unit_rows bfloat16 rows=3 n=2048  block" in printed and "of copy" in printed
    assert "n=2048" in (folder / "run.svg").read_text()
    run = json.loads(file.read_text())
    assert [each["moved"] for each in run["results"]] == [14 * 64, 14 * 2048]
    assert "the same" in command(*sizes, "--against", file)
    run["results"][1]["time"]["microseconds"] *= 0.9
    file.write_text(json.dumps(run))
    assert command(*sizes, "--against", file, status=1).count("SLOWER") == 1
    assert "nothing was compared" in command("bench", folder, "--against", file, status=2)
    run["results"][1]["time"]["spread"] = 0.2
    file.write_text(json.dumps(run))
    command(*sizes, "--against", file)
    file.write_text(json.dumps(run | {"card": "another"}))
    assert "was measured on another" in command(*sizes, "--against", file, status=2)
    assert "has no size m; it has rows, n" in command("bench", folder, "--size", "m=1", status=2)


def pretend(driver, microseconds, wrong=()):
    """Give each block size a time, and make some of them fail. Each test has its own process."""
    record, timing.ROTATED_BYTES = timing.Recording.record, 1

    def recording(self):
        self.threads = driver.last("launch").values[3]
        return record(self)

    def judged(trial, judges):
        return trials.Fault("values", "planted") if trial.setup.tuning["threads"] in wrong else None

    timing.Recording.record, trials.Trial.run = recording, judged
    timing.Recording.microseconds = lambda self, rest: microseconds(self.threads)


def test_tune_drops_the_wrong_and_plans_pick_up_the_winner(folder, driver):
    edit(folder / "definition.py", "(64, 128, 256, 512, 1024)", "(64, 256, 512, 1024)")
    edit(
        folder / "definition.py",
        "    space=",
        "    where=lambda threads: threads < 1024,\n    space=",
    )
    pretend(driver, lambda threads: {64: 1, 256: 5, 512: 9, 128: 10}[threads], wrong=[64])

    def planned(rows=64, n=4096, dtype="bfloat16"):
        return ck.explain(ck.load(folder).unit_rows, ck.empty((rows, n), dtype), ck.empty(n, dtype))

    assert planned().block == 512
    assert "wins" in command("tune", folder, "--dry-run", "--replays", folder)
    assert not (folder / "tuning.json").exists()
    printed = command("tune", folder, "--replays", folder)
    assert "dropped block threads=64" in printed and "threads=256 wins" in printed
    assert planned().block == planned(33, 2056).block == 256 and "tuned to" in str(planned())
    for other in (planned(rows=65), planned(n=4095), planned(dtype="float16")):
        assert other.block == 512
    with ck.force("block"):
        assert planned().block == 512

    (entry,) = tuning.FORMAT.read(folder / "tuning.json").entries
    elsewhere = replace(entry, card=replace(entry.card, name="another"))
    tuning.FORMAT.write(folder / "tuning.json", tuning.Table((elsewhere,)))
    assert planned().block == 512
    tuning.store(folder / "tuning.json", entry)
    assert planned().block == 256
    edit(folder / "kernels.cu", "// zeros", "// noughts")
    assert planned().block == 512
    (folder / "tuning.json").write_text("{")
    with pytest.raises(ck.FormatError, match=r"tuning\.json is damaged.*delete it"):
        planned()
    assert np.isfinite(ck.load(folder).unit_rows(normal((2, 8)))).all()
    for empty in ("", "\ufeff \r\n"):
        (folder / "tuning.json").write_text(empty)
        assert planned().block == 512
    tuning.store(folder / "tuning.json", entry)
    assert tuning.read(folder / "tuning.json").entries == (entry,)


def test_tune_goes_on_in_a_new_process_after_each_candidate_that_crashes(folder, recording_driver):
    edit(folder / "definition.py", "rows: int = 64", "rows: int = 4096")
    settings = {"LD_LIBRARY_PATH": str(recording_driver.path.parent), "REC_FATAL_THREADS": "1024"}
    printed = projects.command("tune", folder, "--size", "n=4096,8192", env=os.environ | settings)
    assert printed.count("dropped block threads=1024: it crashed") == 2
    assert printed.count("dropped warp threads=1024: it crashed") == 2
    assert printed.count("timed 7 of 7 candidates") == 2
    settings["REC_FATAL_THREADS"] = "512"
    printed = projects.command("tune", folder, env=os.environ | settings, status=1)
    assert "the default plan failed" in printed


def test_a_winner_must_win_again_and_beyond_noise(folder, driver):
    lucky = iter([1.0] * 3)
    pretend(driver, lambda threads: next(lucky, 9.9) if threads == 64 else 10)
    assert "does not beat the default on fresh inputs" in command("tune", folder)
    assert "Nothing beats the default" in command("tune", folder)
    assert "timed 0 of 9" in command("tune", folder, "--budget", "0.0000001")
    assert not (folder / "tuning.json").exists()


def test_an_interrupted_run_keeps_earlier_results(folder, driver):
    def microseconds(threads):
        if (folder / "tuning.json").exists():
            raise KeyboardInterrupt
        return threads

    pretend(driver, microseconds)
    assert "interrupted" in command("tune", folder, "--size", "n=4096,8192", status=130)
    assert [e.sizes["n"] for e in tuning.FORMAT.read(folder / "tuning.json").entries] == [4096]
    assert not list(Path(folder).glob(".tuning*"))
