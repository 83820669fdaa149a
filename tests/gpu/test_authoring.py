"""A project's kernels on the GPU, and the faults that `check` must find in them."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from support.numerics import assert_rounds_from, normal
from support.projects import command, edit, run, starter, use_plan

import cuda_kernels as ck
from cuda_kernels import author
from cuda_kernels.author import sanitizers, searching, subjects

pytestmark = pytest.mark.gpu
EXAMPLES = Path(__file__).resolve().parents[2] / "examples"
needs_sanitizer = pytest.mark.skipif(not sanitizers.program(), reason="no compute-sanitizer")


@pytest.fixture
def folder(tmp_path):
    pytest.importorskip("clang")
    made = starter(tmp_path)
    edit(made / "kernels.toml", ', "sm_80"', "")
    return made


def assert_qualified(report):
    assert report.ran and not report.failures, str(report)


@pytest.mark.parametrize("op", ck.runtime.ops.__all__)
def test_each_op_of_ours_passes_check(op, tmp_path):
    assert_qualified(author.check(op, replays=tmp_path, sanitize=False))


@needs_sanitizer
def test_the_starter_passes_all_of_check(tmp_path):
    pytest.importorskip("clang")
    report = author.check(starter(tmp_path, small=False), replays=tmp_path)
    assert {each.status for each in report.findings} == {"passed"}, str(report)


def test_a_loaded_op_on_cupys_stream_and_in_its_graph(folder):
    cupy, op = pytest.importorskip("cupy"), ck.load(folder).unit_rows
    rows = normal((50, 3000), "float16")
    with cupy.cuda.Stream(non_blocking=True) as stream:
        x = cupy.asarray(rows)[:, 1::2]
        y = op(x)
        stream.begin_capture()
        op(y, eps=2.0, out=y)
        stream.end_capture().launch()
        got = y.get()
    assert_rounds_from(got, op(rows[:, 1::2].astype("float32")) / 2, 2e-4)


FAULTS = {
    "a dropped tail": (
        "float squares = 0.0f;",
        "float squares = 0.0f;\n#define width (width / kRun * kRun)",
        r"shapes +FAILED .*still hold the poison",
    ),
    "a write out of bounds": (
        "y, at, count,",
        "y, at, count + (count < kRun),",
        r"shapes +FAILED .*outside it, was written",
    ),
    "a 16-bit accumulator": (
        "squares += part;",
        "squares = Pack<f16, 2>::of([&](int) { return squares + part; })[0];",
        r"shapes +FAILED .*elements are wrong",
    ),
    "a result that varies": (
        "values[i] * scale *",
        "values[i] * scale * (1 + (clock() >> 4 & 1) * 2e-7f) *",
        r"repeats +FAILED .*differs from run to run",
    ),
    "a crash": (
        "await_earlier_kernels();",
        "await_earlier_kernels();\ny += 1ll << 40;",
        r"FAILED .*ILLEGAL_ADDRESS(.|\n)*not run .*lost to a crash",
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_found_and_replayed(folder, fault):
    old, new, message = FAULTS[fault]
    edit(folder / "kernels.cu", old, new)
    dtype = "float32" if "varies" in fault else "bfloat16"
    printed = command("check", "--dtype", dtype, "--no-sanitizer", cwd=folder, status=1)
    assert re.search(message, printed), printed
    file = re.search(r"cuda-kernels replay (\S+)", printed)[1]
    first, again = command("replay", file, cwd=folder, status=1).split("\n", 1)
    assert first.partition("gave: ")[2] in again
    edit(folder / "kernels.cu", new, old)
    assert "right this time" in command("replay", file, cwd=folder)


@needs_sanitizer
@pytest.mark.parametrize(
    ("old", "new", "tool"),
    [
        ("__syncthreads();", "", "racecheck"),
        # It reads past the row, and throws that away.
        ("float part = 0.0f;", "float part = 0.0f; *(volatile char*)(x + 2 * width);", "memcheck"),
    ],
    ids=["a missing barrier", "a read out of bounds"],
)
def test_a_fault_that_may_leave_no_trace(folder, old, new, tool):
    edit(folder / "kernels.cu", old, new)
    edit(
        folder / "definition.py",
        "(1000, 1, 7, 8, 9, 255, 1024, 1025, 4096, 4099, 20000)",
        "(4096,)",
    )
    edit(folder / "definition.py", "(7, 1, 300)", "(2,)")
    (found,) = (f for f in author.check(folder, replays=folder).failures if f.aspect == tool)
    assert found.regime == "block" or tool == "memcheck"
    assert f"{tool:<11} FAILED" in command("replay", found.replay, status=1)


def test_a_kernel_that_never_ends(folder):
    edit(folder / "kernels.cu", "float squares = 0.0f;", "while (clock64()) {} float squares = 0;")
    program = (
        "import sys; from cuda_kernels import cli; from cuda_kernels.author import trials;"
        "trials.PATIENCE = 0.2; sys.exit(cli.main(['check']))"
    )
    assert "did not end within" in run("-c", program, cwd=folder, status=1, timeout=60)


def test_a_kernel_on_the_row_engine(folder):
    (folder / "kernels.cu").write_text("""
#include "contract.h"
#include "norm/stages.cuh"

namespace ck::kernels {
template <class S, class X, class Weight, class Y>
CK_ROW_KERNEL(unit_rows, Params) {
  for_each_row<S>(p.rows, Y{p.y}, [&](auto& row) {
    const auto x = row.load(X{p.x});
    const auto weight = row.load_weight(Weight{p.weight});
    row.store(Y{p.y}, ck::rms_norm(row, x, weight, p.eps, 0.0f));
  });
}
}
""")
    edit(folder / "contract.h", 'ck/contract.h"', 'ck/rows.h"')
    edit(folder / "contract.h", "Leading leading;", "Rows rows;")
    edit(folder / "contract.h", 'shape="n",', 'shape="... n", broadcast=True,')
    edit(
        folder / "definition.py",
        "    op, rows",
        "    return author.plan_row_kernel(call, target, reduces=True)\n    op, rows",
    )
    op, x, weight = (
        ck.load(folder).unit_rows,
        ck.to_device(normal((200, 777))),
        ck.to_device(normal(777)),
    )
    assert np.array_equal(op(x, weight, eps=0.1).numpy(), ck.rms_norm(x, weight, eps=0.1).numpy())


def test_tune_judges_its_candidates_and_bench_runs(folder):
    edit(
        folder / "kernels.cu",
        "squares += part;",
        "squares += Threads == 64 && at > 9999 ? 0 : part;",
    )
    (subject,) = subjects.find(str(folder))
    search = searching.Search(
        subject, subjects.present_card(), "bfloat16", {"rows": 9, "n": 4096}, folder
    )
    faults = {
        str(each): search.fault(each) for each in search.candidates() if each.regime == "block"
    }
    assert [name for name, fault in faults.items() if fault] == ["block threads=64"]
    assert "n=20000" in faults["block threads=64"].text
    assert "candidates against" in command("tune", "--budget", 1, "--size", "rows=4096", cwd=folder)
    command("bench", "linear", "--size", "m=1024", "--json", folder / "run.json")
    (result,) = json.loads((folder / "run.json").read_text())["results"]
    assert result["operations"] == 2 * 1024 * 4096**2 and result["regime"] == "hopper"


@pytest.mark.parametrize(
    "fault", ["y += 1ll << 40;", "while (clock64()) {}"], ids=["crash", "hang"]
)
def test_tune_outlives_a_candidate_that_faults(folder, fault):
    planted = f"if (Threads == 1024 && Team == 32) {{ {fault} }} float squares = 0.0f;"
    edit(folder / "kernels.cu", "float squares = 0.0f;", planted)
    program = (
        "import sys; from cuda_kernels.author import cli, trials; trials.PATIENCE = 3;"
        "sys.exit(cli.main(['tune', '--dry-run', '--budget', '200', '--size', 'rows=4096']))"
    )
    printed = run("-c", program, cwd=folder, timeout=200)
    assert "dropped warp threads=1024" in printed and "timed 8 of 8" in printed


WITHOUT = "import runpy, sys; sys.modules.update(torch=None, triton=None); sys.argv.pop(0);"


def test_a_gluon_kernel_without_triton_and_in_a_project(folder):
    pytest.importorskip("triton.experimental.gluon")
    file, capability = folder / "unit_rows.kernel", subjects.present_card().capability
    run(EXAMPLES / "export_gluon.py", file, "--capability", capability)
    program = WITHOUT + "runpy.run_path(sys.argv[0], run_name='__main__')"
    printed = run("-c", program, EXAMPLES / "call_exported.py", file)
    assert float(re.search(r"error is (\S+)", printed)[1]) < 3e-4 and "multiples of 16" in printed

    (folder / "kernels.cu").unlink()
    shutil.copy(EXAMPLES / "gluon_plan.py", folder / "plan.py")
    use_plan(folder)
    edit(folder / "definition.py", ', "weight": data.normal(n)', "")
    edit(folder / "definition.py", "(1000, 1, 7", "(1008, 16, 7")
    report = author.check(folder, dtypes=["float16"], replays=folder, sanitize=False)
    assert_qualified(report)
    assert "the plan refuses" in str(report)


def test_a_triton_kernel_as_its_launch_specialised_it(tmp_path):
    torch = pytest.importorskip("torch")
    pytest.importorskip("triton")
    from support.triton_kernels import fill, product

    from cuda_kernels.triton import export

    out = torch.zeros(100, dtype=torch.bfloat16, device="cuda")
    export(fill[(2,)](out, 1.5, 1, 96, BLOCK=64), tmp_path / "fill.kernel", writes=["out"])
    kernel, ours = ck.load(tmp_path / "fill.kernel"), ck.zeros(100, "bfloat16")
    with ck.Graph() as graph:
        kernel[1](ours, -2.5, 1, 48)
    graph.launch()
    assert ours.numpy().tolist() == [-2.5] * 48 + [0] * 52
    for arguments, message in (((2, 48), "compiled for 1"), ((1, 47), "multiples of 16")):
        with pytest.raises(ValueError, match=message):
            kernel[1](ours, 0.0, *arguments)

    a, b, theirs, mine = torch.randn(4, 128, 128, device="cuda")
    export(product[(1,)](a, b, theirs, SIZE=128), tmp_path / "product.kernel", writes=["out"])
    kernel = ck.load(tmp_path / "product.kernel")
    kernel[1](a, b, mine)
    assert kernel.manifest.shared_memory > 48 << 10 and torch.equal(mine, theirs)


def test_proton_shows_readable_names(tmp_path):
    pytest.importorskip("triton.profiler")
    if subjects.present_card().capability != 90:
        pytest.skip("these are the kernels of sm_90")
    program = """
import sys, cuda_kernels as ck, triton.profiler as proton
x = ck.zeros((300, 4096), "bfloat16")
proton.start(sys.argv[1], backend="cupti")
ck.rms_norm(x), ck.linear(x, x), ck.synchronize()
proton.finalize()
"""
    run("-c", program, tmp_path / "profile")
    names = re.findall(r'"name": ?"(ck_\w+)"', (tmp_path / "profile.hatchet").read_text())
    assert sorted(names) == ["ck_linear_hopper_bfloat16", "ck_rms_norm_bfloat16"]
