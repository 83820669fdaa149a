"""`profile` on the host, its counts of work, and how it reads CUPTI's records."""

import json
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from support.numerics import normal

import cuda_kernels as ck
from cuda_kernels.profiling import cupti, profile
from cuda_kernels.profiling.cupti import Activity

pytestmark = pytest.mark.one_major


def test_calls_on_the_host(tmp_path):
    x = normal((4, 32))
    with ck.profile() as taken:
        for _ in range(3):
            ck.rms_norm(x, x[0])
        ck.fuse(lambda x, by: x * by)(x, 2.0)
        with pytest.raises(ValueError, match="another profile"), ck.profile():
            pass
        with pytest.raises(ValueError, match="holds nothing"):
            taken.write_trace(tmp_path / "early.json")
    ck.silu(x)
    found = {row.op: (row.regime, row.calls, row.bytes, row.share) for row in taken.rows}
    assert found == {"rms_norm": ("host", 3, 3 * 1152, None), "<lambda>": ("host", 1, 1024, None)}
    assert str(taken).splitlines()[0].split()[:3] == ["op", "regime", "calls"]
    taken.write_trace(tmp_path / "trace.json")
    events = [
        e
        for e in json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
        if e["ph"] == "X"
    ]
    assert [each["name"] for each in events] == ["rms_norm"] * 3 + ["<lambda>"]
    assert sum(each["dur"] for each in events) == pytest.approx(
        1e6 * sum(r.seconds for r in taken.rows)
    )
    with pytest.raises(KeyError), ck.profile():
        raise KeyError
    with pytest.raises(ValueError, match="has been taken"), taken:
        pass


def row_of(op, *arguments, **options):
    with ck.profile() as taken:
        op(*arguments, **options)
    return taken.rows[0]


@pytest.mark.parametrize("options", [{}, {"causal": True}, {"window": 3}, {"radius": 2}], ids=str)
@pytest.mark.parametrize(("queries", "keys"), [(5, 5), (3, 9), (9, 4)])
def test_attention_counts_the_keys_that_are_seen(queries, keys, options):
    q, k = np.zeros((1, queries, 1, 16), "float32"), np.zeros((1, keys, 1, 16), "float32")
    v = np.eye(keys, 16, dtype="float32")[None, :, None]
    seen = np.count_nonzero(ck.attention(q, k, v, **options))
    assert row_of(ck.attention, q, k, v, **options).flops == 4 * 16 * seen


def test_only_the_pages_rows_and_experts_in_use_count():
    cache, q, table = normal((50, 4, 1, 8)), normal((2, 2, 8)), np.zeros((2, 9), "int32")
    row = row_of(ck.paged_attention, q, cache, cache, table, np.int32([3, 20]), window=10)
    assert (row.bytes, row.flops) == (2 * 13 * 32 + 2 * q.nbytes + 72 + 8, 13 * 2 * 4 * 8)
    assert row_of(ck.embedding, normal((99, 8)), np.int32([5, 7])).bytes == 2 * 64 + 8
    x, weights, ids = normal((2, 8)), normal((2, 2)), np.int32([[3, -1], [3, 0]])
    experts = normal((9, 32, 8)), normal((9, 8, 16))
    assert row_of(ck.moe, x, *experts, weights, ids).bytes == 2 * 1536 + 128 + 32


class Playback:
    """Stands for CUPTI. Each label gets the next of the lists of activities."""

    def __init__(self, *lists):
        self.lists, self.activities, self.labels = iter(lists), [], {}
        self.start = self.stop = self.pop = lambda: None

    def push(self, label):
        self.labels[-label] = label
        self.activities += [
            Activity(n, a, b, 0, 7, -label, node) for n, a, b, node in next(self.lists)
        ]


def test_a_timeline_of_calls_and_replays(driver, monkeypatch):
    x, weight = ck.empty((4096, 4096), "bfloat16"), ck.empty((4096, 4096), "bfloat16")
    with ck.Graph() as graph:
        ck.silu(ck.linear(x[:1], weight))
    gemm, silu = "ck_linear_few_rows_bfloat16", "ck_silu_bfloat16"
    replay = [
        (silu, 301_000, 323_000, 2),
        ("theirs", 320_000, 321_000, 1),
        (gemm, 300_000, 320_000, 0),
    ]
    playback = Playback([("any", 0, 200_000, 0)], replay)
    monkeypatch.setattr(profile, "Recorder", lambda major: playback)
    with ck.profile() as taken:
        ck.linear(x, weight)
        graph.launch()
    assert [(e.op, e.regime, e.limit, e.calls, round(1e6 * e.seconds)) for e in taken.rows] == [
        ("linear", "hopper", "tensor cores", 1, 200),
        ("linear", "few_rows", "memory", 1, 20),
        ("silu", "tiled", "memory", 1, 2),
        ("theirs", None, None, 1, 1),
    ]
    large, small = taken.rows[:2]
    assert (large.flops, small.bytes) == (2 * 4096**3, 2 * 4096 * 4098)
    assert large.share == pytest.approx(large.flops / 200e-6 / (132 * 4096 * 1.98e9))
    assert small.share == pytest.approx(small.bytes / 20e-6 / 3.35e12, 1e-3)
    assert taken.busy == pytest.approx(223e-6)


def test_records_are_laid_out_as_in_cuptis_header(tmp_path):
    include = Path(pytest.importorskip("nvidia").__path__[0])
    times = "start end deviceId streamId correlationId"
    layouts = {
        "Kernel9": (cupti.KERNEL_RECORD, f"{times} name graphNodeId"),
        "Memcpy5": (cupti.COPY_RECORD, times),
        "Memset4": (cupti.COPY_RECORD, times),
        "ExternalCorrelation": (cupti.CORRELATION_RECORD, "externalKind externalId correlationId"),
    }
    checks = [
        f"CUPTI_ACTIVITY_KIND_{n} == {getattr(cupti, n)}"
        for n in ("MEMCPY", "MEMSET", "DRIVER", "CONCURRENT_KERNEL", "EXTERNAL_CORRELATION")
    ]
    checks += [f"CUPTI_EXTERNAL_CORRELATION_KIND_CUSTOM2 == {cupti.CUSTOM2}"]
    checks += [f"CUPTI_ACTIVITY_FLAG_FLUSH_FORCED == {cupti.FLUSH_FORCED}"]
    for name, (layout, fields) in layouts.items():
        for field, value in zip(
            fields.split(), layout.unpack(bytes(range(layout.size))), strict=True
        ):
            first, size = value % 256, (value.bit_length() + 7) // 8
            checks += [f"offsetof(CUpti_Activity{name}, {field}) == {first}"]
            checks += [f"sizeof(((CUpti_Activity{name}*)0)->{field}) == {size}"]
    text = "#include <stddef.h>\n#include <cupti_activity.h>\n"
    (tmp_path / "a.c").write_text(text + "".join(f'_Static_assert({e}, "{e}");\n' for e in checks))
    for name in ("builtin_types.h",):  # which would need nvcc's headers
        (tmp_path / name).write_text("")
    folders = [tmp_path, include / "cuda_cupti/include", include / "cuda_runtime/include"]
    subprocess.run(
        ["cc", "-fsyntax-only", *(f"-I{each}" for each in folders), tmp_path / "a.c"], check=True
    )


def test_nvtx_ranges_surround_launches(driver, monkeypatch):
    nvtx, ranges = pytest.importorskip("nvtx"), []
    real = nvtx.annotate

    @contextmanager
    def annotate(name, domain):
        before = len(driver.log("launch") + driver.log("replay"))
        with real(name, domain=domain):
            yield
        ranges.append((name, len(driver.log("launch") + driver.log("replay")) - before))

    monkeypatch.setitem(sys.modules, "nvtx", SimpleNamespace(annotate=annotate))
    with ck.nvtx_ranges():
        x = ck.silu(ck.empty((2, 8)))
        with ck.Graph() as graph:
            ck.silu(x)
        graph.launch()
    ck.silu(x)
    assert ranges == [("silu", 1), ("graph", 1)]
    monkeypatch.setitem(sys.modules, "nvtx", None)
    with pytest.raises(ImportError, match=r"\.\[profile\]"):
        ck.nvtx_ranges()
