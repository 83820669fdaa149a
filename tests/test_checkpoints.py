"""Each packed format against the code that its makers pack it with."""

import runpy
import shutil
import sys
import types

import numpy as np
import pytest
from support.numerics import normal
from support.projects import run

import cuda_kernels as ck
from cuda_kernels import QuantizedWeight

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.one_major
N, K, GROUP = 32, 256, 64
PACKAGES = ("auto-gptq==0.7.1", "autoawq==0.2.7.post3", "compressed-tensors==0.21.0")
FILES = {
    "gptq": "auto_gptq/nn_modules/qlinear/qlinear_cuda.py",
    "awq": "awq/modules/linear/gemm.py",
    "compressed": "compressed_tensors/compressors/pack_quantized/helpers.py",
}


def makers_code(folder):
    """Only the packers' own files run, as the packages around them need a GPU and old versions."""
    wheels = ("--only-binary=:all:", "--python-version=3.11", "--platform=manylinux2014_x86_64")
    run("-m", "pip", "install", "-q", "--no-deps", "--no-compile", *wheels, "-t", folder, *PACKAGES)
    helpers = types.SimpleNamespace(
        try_import=lambda name: (None, ""), get_best_device=lambda: "cpu", dequantize_gemm=None
    )
    with pytest.MonkeyPatch.context() as patch:
        for name in ("module", "utils", "packing_utils"):
            patch.setitem(sys.modules, f"awq.utils.{name}", helpers)
        found = {name: runpy.run_path(str(folder / file)) for name, file in FILES.items()}
    shutil.rmtree(folder)
    return found


def assert_reads(weight, values):
    assert weight.shape == values.shape and weight.group == GROUP
    assert np.array_equal(weight.dequantize(), values)
    x = normal((3, K))
    assert np.allclose(ck.linear(torch.tensor(x), weight), x @ values.numpy().T, 0, 1e-4)


def test_the_makers_packers(tmp_path):
    makers, rng = makers_code(tmp_path / "makers"), torch.Generator().manual_seed(0)
    codes = torch.randint(0, 16, (N, K), generator=rng)
    # AutoGPTQ cannot store a zero point of 0.
    zeros = torch.randint(1, 16, (N, K // GROUP), generator=rng)
    scales = torch.randint(1, 100, zeros.shape, generator=rng) / 256
    usual, layer = torch.arange(K, dtype=torch.int32) // GROUP, torch.nn.Linear(K, N, bias=False)

    for g_idx in (usual[torch.randperm(K, generator=rng)], usual):
        layer.weight.data = values = (codes - zeros[:, g_idx]) * scales[:, g_idx]
        gptq = makers["gptq"]["QuantLinear"](4, GROUP, K, N, False)
        gptq.pack(layer, scales, zeros, g_idx)
        assert_reads(
            QuantizedWeight.from_gptq(gptq.qweight, gptq.qzeros, gptq.scales, g_idx), values
        )

    awq = makers["awq"]["WQLinear_GEMM"].from_linear(layer, 4, GROUP, False, scales.T, zeros.T)
    assert_reads(QuantizedWeight.from_awq(awq.qweight, awq.qzeros, awq.scales), values)

    pack = makers["compressed"]["pack_to_int32"]
    packed, points = pack((codes - 8).char(), 4), pack((zeros - 8).char(), 4, packed_dim=0)
    assert_reads(QuantizedWeight.from_compressed_tensors(packed, scales, points), values)
    symmetric = QuantizedWeight.from_compressed_tensors(packed, scales.bfloat16())
    assert_reads(symmetric, (codes - 8) * scales[:, usual])

    for read, tensors, named, like in [
        (QuantizedWeight.from_gptq, (awq.qweight, awq.qzeros, awq.scales), "scales", "awq"),
        (QuantizedWeight.from_awq, (gptq.qweight, gptq.qzeros, gptq.scales), "scales", "gptq"),
        (QuantizedWeight.from_gptq, (packed, points, scales), "scales", "compressed_tensors"),
    ]:
        with pytest.raises(ValueError, match=f": {named} has shape .* use from_{like}$"):
            read(*tensors)


def test_mxfp4_as_transformers_reads_it():
    theirs, rng = pytest.importorskip("transformers.integrations.mxfp4"), torch.manual_seed(0)
    blocks = torch.randint(0, 256, (3, N, K // 32, 16), dtype=torch.uint8, generator=rng)
    scales = torch.randint(90, 160, blocks.shape[:-1], dtype=torch.uint8, generator=rng)
    values = theirs.convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).mT
    assert torch.equal(QuantizedWeight.from_mxfp4(blocks, scales).dequantize(), values)
