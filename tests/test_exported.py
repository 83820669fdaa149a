"""Kernels from Triton and Gluon: what is exported, what is refused, and what each call checks."""

import struct
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import cuda_kernels as ck
from cuda_kernels.dispatch import exported
from cuda_kernels.triton import export

pytestmark = pytest.mark.one_major
STORED = Path(__file__).with_name("stored") / "1.kernel"  # of examples/export_gluon.py


def test_a_launch(driver):
    kernel, stream = ck.load(STORED), ck.Stream()
    x, y = (ck.empty((5, 64), "float16") for _ in range(2))
    for n, eps in ((64, 0.5), (-32, float("inf"))):
        kernel[5, 2](x, y, n, eps=eps, BLOCK=4096, stream=stream)
        assert driver.last("launch").values[:4] == (stream.handle, 0, 5, 128)
        assert struct.unpack_from("QQi4xf", driver.params()) == (x.ptr, y.ptr, n, eps)
    assert len(driver.log("plan")) == 1
    kernel[lambda given: (given["BLOCK"] // given["n"],)](x, x, 64, 0.0)
    assert driver.last("launch").values[2] == 64
    kernel[0](x, y, 64, 0.0)
    assert len(driver.log("launch")) == 3


def test_each_assumption_is_checked_at_each_call(driver, tmp_path):
    kernel, x, y = ck.load(STORED), ck.empty(256, "float16"), ck.empty(256, "float16")
    kernel[1](x, y, 64, 0.0)
    for grid, args, error, message in [
        (1, (x[4:], y, 64, 0.0), ValueError, "x starts 8 bytes past a multiple of 16"),
        (1, (x, y, 65, 0.0), ValueError, "n is 65, but .* multiples of 16"),
        (1, (x, y, 1 << 31, 0.0), ValueError, "compiled for int32"),
        (1, (x, y, 64.0, 0.0), TypeError, "n is of type float"),
        (1, (x, y, 64, 0.0, 1024), ValueError, "BLOCK is 1024, but .* for 4096"),
        (1, (x.view("bfloat16"), y, 64, 0.0), TypeError, "x has dtype bfloat16"),
        (1, (x, None, 64, 0.0), TypeError, "y must be an array"),
        (1, (x, y, 64), TypeError, "takes x, y, n, eps, BLOCK"),
        (1, (x, x[8:], 64, 0.0), ValueError, "y overlaps x"),
        (1, (np.zeros(64, "f2"), np.zeros(64, "f2"), 64, 0.0), TypeError, "no NumPy reference"),
        ((1, 65536), (x, y, 64, 0.0), ValueError, "the grid is"),
        (1.5, (x, y, 64, 0.0), TypeError, "the grid is"),
    ]:
        with pytest.raises(error, match=message):
            kernel[grid](*args)
    other, members = replace(kernel.manifest, capability=80), {exported.CUBIN: kernel.binary.cubin}
    exported.FORMAT.write_archive(tmp_path / "other.kernel", other, members)
    with pytest.raises(ValueError, match=r"the GPU is sm_90a, but .* for sm_80"):
        ck.load(tmp_path / "other.kernel")[1](x, y, 64, 0.0)
    assert len(driver.log("launch")) == 1


@pytest.fixture
def compiled(tmp_path, monkeypatch):
    triton = pytest.importorskip("triton")
    from support import triton_kernels
    from triton.backends.compiler import GPUTarget

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))

    def compile(name, signature, constants=None, **options):
        source = triton.compiler.ASTSource(getattr(triton_kernels, name), signature, constants)
        return triton.compile(source, GPUTarget("cuda", 90, 32), options)

    return compile


FILL = {"out": "*bf16", "value": "bf16", "step": "constexpr", "count": "u64", "BLOCK": "constexpr"}


def test_a_triton_kernel_keeps_what_it_was_specialised_on(compiled, tmp_path):
    export(compiled("fill", FILL, {"step": 1, "BLOCK": 64}), tmp_path / "a.kernel", writes=["out"])
    kernel = ck.load(tmp_path / "a.kernel")
    out, value, step, count, block = kernel.manifest.arguments
    assert (out.written, out.dtype, block.declared, step.declared) == (
        True,
        "bfloat16",
        True,
        False,
    )
    assert (value.bits("", -2) & 0xFFFF, count.bits("", (1 << 64) - 1)) == (0xC000, -1)
    assert kernel.manifest.registers > 0 and kernel.manifest.local_bytes == 0
    with pytest.raises(ValueError, match=r"step is 2, but the kernel was compiled for 1"):
        kernel[1](None, 0.0, 2, 5)


def test_an_array_that_was_none_must_stay_none(compiled, tmp_path):
    made = compiled("optional", {"out": "*fp32", "extra": "constexpr"}, {"extra": None})
    export(made, tmp_path / "a.kernel", writes=["out"])
    kernel = ck.load(tmp_path / "a.kernel")
    with pytest.raises(ValueError, match="extra is 0, but the kernel was compiled for None"):
        kernel[1](None, 0)
    with pytest.raises(ValueError):
        kernel[1](None, np.zeros(3, "f4"))


def test_what_cannot_be_launched_is_refused(compiled, tmp_path):
    constants, path = {"step": 1, "BLOCK": 64}, tmp_path / "a.kernel"
    for kernel, writes, message in [
        (compiled("fill", FILL, constants), ["count"], "it must list some of out"),
        (compiled("fill", FILL, constants, num_ctas=2), ["out"], "num_ctas is 2"),
        (compiled("fill", FILL, constants, launch_cooperative_grid=True), ["out"], "cooperative"),
        (compiled("optional", {"out": "*fp32", "extra": ("i32", "i32")}), ["out"], "extra is of"),
        (compiled("streaming", {"out": "*i32", "stream": "i32"}), ["out"], "named stream"),
        (compiled("describe", {"out": "*fp32"}), ["out"], "needs scratch"),
        (compiled("described", {"out": "tensordesc<fp32[16, 16]>"}), ["out"], "tensor descriptor"),
    ]:
        with pytest.raises(ValueError, match=f"cannot be exported: .*{message}"):
            export(kernel, path, writes=writes)
    with pytest.raises(TypeError, match="pass what triton"):
        export(print, path, writes=["out"])
    assert not path.exists()
