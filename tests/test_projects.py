"""`new` and `load`: a project's ops, and what is said of its files when they are wrong."""

import inspect
import pickle
import struct

import numpy as np
import pytest
from support.numerics import normal
from support.projects import edit, run, starter

import cuda_kernels as ck
from cuda_kernels import author
from cuda_kernels.author import cli, subjects
from cuda_kernels.author.trials import Trial

pytestmark = pytest.mark.one_major


@pytest.fixture
def folder(tmp_path):
    return starter(tmp_path)


def plan(op, *args, **kwargs):
    with ck.force(like="sm_90a"):
        return ck.explain(op, *args, **kwargs)


def test_the_starter_against_torch(folder):
    torch, op = pytest.importorskip("torch"), ck.load(folder).unit_rows
    x, weight = normal((2, 3, 50)), normal(50, seed=1)
    x[0, 0] = 0
    wanted = torch.nn.functional.normalize(torch.tensor(x), dim=-1) * torch.tensor(weight)
    assert np.allclose(op(x, weight), wanted, rtol=1e-6, atol=0)
    assert list(inspect.signature(op).parameters) == ["x", "weight", "eps", "out", "stream"]
    assert op.__doc__.startswith("Scale each row") and "2e-06" in op.__doc__
    assert np.array_equal(pickle.loads(pickle.dumps(op))(x), op(x))
    assert op(x, weight=weight, out=x) is x and np.allclose(x, wanted, rtol=1e-6, atol=0)


def test_the_starters_own_test_passes(folder):
    printed = run("-m", "pytest", "-q", "-p", "no:cacheprovider", cwd=folder)
    assert ("2 passed" if ck.is_available() else "1 passed, 1 skipped") in printed


def test_calls_are_checked_like_ours(folder):
    op, x = ck.load(folder).unit_rows, normal((4, 8))
    for call, error, message in [
        (lambda: op(x, x[0, :3]), ValueError, r"unit_rows: weight has shape \(3,\)"),
        (lambda: op(x.astype("int32")), TypeError, "x has dtype int32"),
        (lambda: op(x, eps=-1.0), ValueError, "eps is -1.0; it must be finite in float32 and at"),
        (lambda: op(x, eps="1"), TypeError, "eps is of type str"),
        (lambda: op(x, None, 1e-3), TypeError, "too many positional"),
        (lambda: op(x, scale=2), TypeError, "unexpected keyword argument 'scale'"),
        (lambda: op(x[:2], out=x[1:3]), ValueError, "out overlaps x"),
        (lambda: ck.fuse(lambda x: op(x))(x), TypeError, "unit_rows cannot be fused"),
    ]:
        with pytest.raises(error, match=message):
            call()


FUSED = """
def _fused(x, weight, eps):
    y = x / np.maximum(np.linalg.norm(x, axis=-1, keepdims=True), eps)
    return y if weight is None else y * weight


"""


def test_an_op_that_declares_itself_fusable(folder):
    file = folder / "definition.py"
    edit(file, "import math\n", "import math\nimport numpy as np\n")
    edit(
        file,
        "unit_rows = author.Definition(",
        f"{FUSED}unit_rows = author.Definition(fused=_fused, ",
    )
    op, x = ck.load(folder).unit_rows, normal((4, 8))
    function = ck.fuse(lambda x: op(x + 1, x[0]).sum(-1))
    assert np.allclose(function(x), op(x + 1, x[0]).sum(-1), rtol=1e-5, atol=1e-6)
    assert len(plan(function, x).launches) == 1

    def fault():
        return Trial.at(subjects.find(str(folder))[0], "float32", {"rows": 3, "n": 9}).run_fused()

    assert fault() is None
    edit(file, "y * weight", "y + weight")
    assert "elements are wrong" in fault()
    assert "fused" in {each.aspect for each in author.check(folder, dtypes=["float32"]).failures}


def test_a_launch_in_a_stream_and_a_graph(folder, driver):
    op, x, stream = ck.load(folder).unit_rows, ck.empty((10, 64), "float16"), ck.Stream()
    y, field = op(x, eps=0.5, stream=stream), op.operation.contract.struct.field
    assert driver.last("launch").values[:4] == (stream.handle, 0, 3, 128)
    assert struct.unpack_from("Q", driver.params(), field("x").offset) == (x.ptr,)
    assert struct.unpack_from("f", driver.params(), field("eps").offset) == (0.5,)
    with ck.Graph() as graph:
        op(x, out=y)
    assert driver.last("launch").stream == graph.stream.handle


def test_clusters_scratch_and_tensor_maps(folder, driver):
    extras = 'author.TensorMap("map", "x", "uint16", (width, rows), (2 * width,), (64, 1), 0)'
    edit(folder / "definition.py", "overlap=True", f"cluster=2, scratch=99, maps=[{extras}]")
    x = ck.empty((8, 64), "float16")
    with pytest.raises(TypeError, match="has no field"):
        ck.load(folder).unit_rows(x)
    edit(
        folder / "contract.h", "Leading leading;", "TensorMap map; char* scratch; Leading leading;"
    )
    ck.load(folder).unit_rows(x)
    assert driver.last("launch").values[4:6] == (2, 0)
    assert driver.last("map").values == (x.ptr, 64, 8, 128)
    assert struct.unpack_from("Q", driver.params(), 128) == driver.last("allocate").values[1:]
    driver.set(cluster=1)
    with pytest.raises(ValueError, match="this GPU places 1"):
        ck.load(folder).unit_rows(x)


def test_each_load_reads_the_files_anew(folder):
    first, x = ck.load(folder).unit_rows, normal((4, 8))
    before = first(x), plan(first, x).source_hash
    edit(folder / "reference.py", "return y if", "return-y if")  # the same size, within a second
    edit(folder / "kernels.cu", "1.0f / (", "-1.f / (")
    second = ck.load(folder).unit_rows
    assert np.array_equal(second(x), -before[0]) and plan(second, x).source_hash != before[1]
    assert (first(x) == before[0]).all() and plan(first, x).source_hash == before[1]


def test_crlf_and_a_bom_change_nothing(folder):
    x, first = normal((4, 8)), ck.load(folder).unit_rows
    for file in folder.iterdir():
        file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n"))
    second = ck.load(folder).unit_rows
    assert second.__doc__ == first.__doc__ and "‖x‖" in second.__doc__
    assert plan(second, x).source_hash == plan(first, x).source_hash
    assert np.array_equal(second(x), first(x))


def test_a_compile_error_shows_the_file_and_line(folder):
    (folder / "parts").mkdir()
    (folder / "parts/own.cuh").write_text("// ünï\n\nint f() { return nonsense; }\n", "utf-8")
    edit(folder / "kernels.cu", "#include", '#include "parts/own.cuh"\n#include')
    with pytest.raises(ck.CompileError, match=f"{folder}/parts/own.cuh:3: error: .*nonsense"):
        ck.load(folder)
    (folder / "parts/own.cuh").write_text("")
    edit(
        folder / "kernels.cu", "values[i] * scale", "values.nothing * scale"
    )  # only in an instance
    line = (folder / "kernels.cu").read_text().partition("nothing")[0].count("\n") + 1
    assert f"{folder}/kernels.cu:{line}: error" in author.check(folder).failures[0].detail


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        ("kernels.toml", "format = 2", "format = 3", "is too new: its format is 3"),
        ("kernels.toml", "format = 2", "", "its key format must be 2"),
        ("kernels.toml", "format = 2", "format = ", "is damaged: .*line 1"),
        ("kernels.toml", "archs", "arch", "'arch' is not one of the keys"),
        ("kernels.toml", '"sm_80"', '"sm_81"', "not a known architecture"),
        ("kernels.toml", '"0.1.0"', "0.1", "version is 0.1; it must be text"),
        ("kernels.toml", '"0.1.0"', r'"1\nRequires-Dist: x"', "must be like 1.2.0"),
        ("kernels.toml", '"unit_rows"', '"../x"', "lower-case words"),
        ("kernels.toml", "format = 2", "#" * (1 << 20), "is too large"),
        ("kernels.cu", "#include", " " * (1 << 20), "is too large"),
        ("definition.py", "unit_rows = ", "other = ", "needs unit_rows = author.Definition"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_file_is_named(folder, file, old, new, message):
    edit(folder / file, old, new)
    with pytest.raises(ck.FormatError, match=f"{folder / file} .*{message}"):
        ck.load(folder)


def test_other_faults_of_a_project(folder, capsys):
    edit(folder / "definition.py", 'call.sizes["n"]', 'int("n")')
    assert cli.main(["check", str(folder)]) == 3
    assert "invalid literal" in capsys.readouterr().out
    edit(folder / "definition.py", "data.normal(n)", "data.normal(n, 1, 2, size=3)")
    assert cli.main(["check", str(folder)]) == 2
    assert f"{folder / 'definition.py'}:" in capsys.readouterr().err
    edit(folder / "contract.h", "min=0.0", "least=0.0")
    with pytest.raises(ck.CompileError, match=rf"{folder}/contract.h:\d+: eps: unknown key"):
        ck.load(folder)
    (folder / "contract.h").write_bytes(b"\n// caf\xe9\n")
    with pytest.raises(ck.FormatError, match="line 2 is not UTF-8"):
        ck.load(folder)
    with pytest.raises(ck.FormatError, match=r"has no kernels\.toml"):
        ck.load(folder.parent)


def test_an_overlapped_launch_must_wait(folder):
    edit(folder / "kernels.cu", "await_earlier_kernels();", "")
    with pytest.raises(TypeError, match="must call await_earlier_kernels"):
        plan(ck.load(folder).unit_rows, normal((4, 8)))


@pytest.mark.parametrize("name", ["2d", "class", "json", "cuda_kernels", "out", "a b"])
def test_new_refuses_a_name(tmp_path, capsys, name):
    assert cli.main(["new", str(tmp_path / name)]) == 2
    assert repr(name) in capsys.readouterr().err and not any(tmp_path.iterdir())


def test_new_overwrites_nothing(folder, capsys):
    (folder / "definition.py").write_text("mine")
    assert cli.main(["new", str(folder)]) == 2 and "not empty" in capsys.readouterr().err
    assert (folder / "definition.py").read_text() == "mine"
