"""The package beside other people's kernels, in Hugging Face's loader and on Dask's workers."""

import re

import pytest
from support.stalls import stall

import cuda_kernels as ck
from cuda_kernels.author import cli, hub

pytestmark = pytest.mark.one_major


def errors(printed):
    return [float(each) for each in re.findall(r"relative error is (\S+)", printed)]


@pytest.mark.gpu
@pytest.mark.parametrize("on_gpu", [True])
def test_own_kernels(example, on_gpu):
    cupy, _ = pytest.importorskip("cupy"), pytest.importorskip("numba.cuda")
    if cupy.cuda.runtime.runtimeGetVersion() // 1000 != ck.runtime.MAJOR:
        pytest.skip("CuPy is not built for this CUDA major, and would load another NVRTC")
    from own_kernels import Chain

    chain = Chain((8, 1000))
    chain.queue()  # compiles
    chain.stream.synchronize()
    stall(chain.stream)
    chain.queue()
    assert not chain.stream.done, "a call waited on the host"
    on_stream, in_graph = errors(example("own_kernels.py"))
    assert on_stream < 1e-5 and in_graph < 1e-5


def test_a_hub_folder(example, on_gpu, tmp_path):
    pytest.importorskip("kernels")
    folder = tmp_path / "a földer"
    for _ in range(2):
        assert cli.main(["export", "--hub", str(folder)]) == 0
    assert [each.name for each in folder.iterdir()] == ["build"]
    printed = example("from_hub.py", folder, without="torch cuda_kernels")
    assert printed.startswith("On the GPU" if on_gpu else "On the host")
    assert [float(each) for each in re.findall(r"[\d.]+", printed)] == pytest.approx(
        [1.2, 1.6, 0, 0]
    )


def test_an_export_replaces_nothing_else(tmp_path, capsys):
    theirs = tmp_path / "build" / hub.VARIANT / "__init__.py"
    theirs.parent.mkdir(parents=True)
    theirs.write_text("mine")
    for folder, why in (
        (tmp_path, "something else"),
        (theirs, "Not a dir"),
        (*ck.__path__, "inside"),
    ):
        assert cli.main(["export", "--hub", str(folder)]) == 1
        assert why in capsys.readouterr().err
    assert theirs.read_text() == "mine"


def test_dask(example, on_gpu, tmp_path, monkeypatch):
    pytest.importorskip("distributed")
    monkeypatch.setenv("CUDA_KERNELS_CACHE", str(tmp_path))
    printed = example("with_dask.py", "--rows", 3000)
    assert f"3 {'cupy' if on_gpu else 'numpy'} chunks" in printed and errors(printed)[0] < 1e-5
    assert any(tmp_path.glob("*.ckbin")) == on_gpu


@pytest.mark.parametrize("on_gpu", [False])
def test_joining_a_dask_cluster(example, on_gpu, monkeypatch):
    distributed = pytest.importorskip("distributed")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with distributed.LocalCluster(n_workers=1, dashboard_address="127.0.0.1:0") as cluster:
        printed = example("with_dask.py", "--scheduler", cluster.scheduler_address, "--rows", 1100)
    assert "2 numpy chunks on 1 worker" in printed and errors(printed)[0] < 1e-5


def test_the_block_needs_no_network(example, on_gpu, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    printed = example("block.py", without="torch huggingface_hub")
    assert (
        len(re.findall(r"\d us\b", printed)) == 8 and printed.count("% of the limit") == 8 * on_gpu
    )
    assert float(re.search(r"The result is (\S+)%", printed)[1]) < 1
    last = example("generate.py", "--model", "nobody/nothing", fails=True).splitlines()[-1]
    assert last.startswith("Cannot generate: nobody/nothing is no folder") and "MODEL=" in last
