"""`linear` without a GPU: its reference, refusals, plans, kernels and tensor maps."""

import struct

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import cases, products
from support.numerics import assert_rounds_from, blank, normal
from support.products import E4, everything

import cuda_kernels as ck
from cuda_kernels.build import nvrtc
from cuda_kernels.core import gpus
from cuda_kernels.core.dtypes import exact
from cuda_kernels.dispatch import registry


def plan(*args, like="sm_90a", regime=None, **kwargs):
    with ck.force(regime, like=like):
        return ck.explain(ck.linear, *args, **kwargs)


@pytest.mark.one_major
@given(
    st.lists(st.integers(1, 4), max_size=2),
    st.integers(1, 20),
    st.integers(1, 40),
    st.sampled_from(products.TYPES),
    st.sampled_from([None, *products.ACTIVATIONS]),
    st.booleans(),
)
def test_against_torch(leading, n, k, types, activation, normalize):
    torch = pytest.importorskip("torch")
    f = torch.nn.functional
    arguments = everything(tuple(leading), n, k, *types[:2], activation)
    t = {name: torch.tensor(exact(a)) for name, a in arguments.items() if name != "activation"}
    if normalize and "8" not in types[0]:
        arguments |= {"normalize": True, "eps": 0.25}
        t["x"] = f.rms_norm(t["x"], (k,), eps=0.25)
    z = f.linear(t["x"] * t["x_scale"], t["weight"] * t["weight_scale"], t["bias"])
    active = {
        None: lambda: z,
        "relu": lambda: f.relu(z),
        "silu": lambda: f.silu(z),
        "gelu": lambda: f.gelu(z),
        "gelu_tanh": lambda: f.gelu(z, approximate="tanh"),
        "swiglu": lambda: f.silu(z[..., :n]) * z[..., n:],
        "geglu": lambda: f.gelu(z[..., :n]) * z[..., n:],
        "geglu_tanh": lambda: f.gelu(z[..., :n], approximate="tanh") * z[..., n:],
    }[activation]()
    got = ck.linear(**arguments)
    assert got.dtype == ("bfloat16" if "8" in types[0] else types[0])
    assert_rounds_from(got, (t["residual"] + t["gate"] * active).numpy(), 1e-11)


def test_the_host_path_in_place_empty_and_exact():
    x, weight, state = normal((3, 8)), normal((4, 8), seed=1), np.ones((3, 4), "float32")
    assert ck.linear(x, weight, residual=state, out=state) is state
    assert_rounds_from(state, 1 + exact(x) @ exact(weight).T, 1e-12)
    assert ck.linear(x[:0], weight).shape == (0, 4)
    assert ck.linear(x[:, :0], weight[:, :0], weight[:, 0]).tolist() == [weight[:, 0].tolist()] * 3
    ones = np.full((1, 16385), 127, np.int8)
    assert ck.linear(ones, ones, out_dtype="int32").item() == 127 * 127 * 16385


X, W, Q = blank(6, 32), blank(10, 32), blank(10, 32, dtype="int8")
LONG = np.broadcast_to(np.int8(1), (1, 1 << 17))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"weight": W[:, :31]}, ValueError, r"weight has shape \(10, 31\); it must be \(n, 32\)"),
        ({"x": Q, "weight": Q, "normalize": True}, TypeError, "normalize needs 16 or 32 bits"),
        ({"normalize": True, "eps": 0.0}, ValueError, "eps is 0.0"),
        ({"weight": W.T}, ValueError, "pass its transpose"),
        ({"weight": W[0]}, ValueError, r"weight has shape \(32,\); it must be \(n, 32\)$"),
        ({"weight": W[None]}, ValueError, "weight has shape"),
        ({"weight": None}, TypeError, "weight is None"),
        (
            {"weight": blank(10, 32, dtype="float16")},
            TypeError,
            "weight has dtype float16; it must be bf",
        ),
        ({"x": Q}, TypeError, "weight has dtype bfloat16; it must be int8"),
        ({"x": blank(6, 32, dtype=E4), "weight": Q}, TypeError, "weight has dtype int8"),
        ({"x": blank(6, 32, dtype="float64")}, TypeError, "x has dtype float64"),
        ({"x": LONG, "weight": LONG}, ValueError, "exact up to k = 131071"),
        ({"bias": blank(6)}, ValueError, r"bias has shape \(6,\); it must broadcast to \(10\)"),
        ({"x_scale": blank(6)}, ValueError, r"x_scale has shape \(6,\).*\(\.\.\., 1\)"),
        ({"x_scale": blank(6, 2)}, ValueError, "no groups"),
        ({"x_scale": blank(5, 1)}, ValueError, "x_scale has shape .* leading axes"),
        ({"weight_scale": blank(1, 10)}, ValueError, r"weight_scale has shape .*\(10, 1\)"),
        ({"weight_scale": blank(9, 1)}, ValueError, "weight_scale has shape"),
        ({"weight_scale": Q[:, :1]}, TypeError, "weight_scale has dtype int8"),
        ({"gate": blank(6, 9)}, ValueError, "gate has shape"),
        ({"activation": "swiglu", "residual": blank(6, 10)}, ValueError, r"to \(\.\.\., 5\)"),
        ({"activation": "geglu", "weight": W[:9]}, ValueError, "an even number of rows"),
        ({"activation": "tanh"}, ValueError, "activation is 'tanh'; it must be one of"),
        ({"activation": ck.gelu}, TypeError, "activation is of type"),
        ({"out_dtype": "int8"}, TypeError, "out_dtype is 'int8'"),
        ({"out_dtype": "int32"}, TypeError, "a GEMM of bfloat16"),
        (
            {"x": Q[:6], "weight": Q, "x_scale": 2.0, "out_dtype": "int32"},
            TypeError,
            "with x_scale",
        ),
        ({"out_dtype": "float16"}, TypeError, "out has dtype bfloat16; it must be float16"),
        ({"fast": "yes"}, TypeError, "fast is of type str"),
    ],
)
def test_refusals_write_nothing(arguments, error, message):
    out = np.ones((6, 10), X.dtype)
    with pytest.raises(error, match=message):
        ck.linear(**{"x": X, "weight": W} | arguments, out=out)
    assert (out == 1).all()


def test_out_may_be_only_the_residual():
    square = np.ones((9, 8), "float32")
    x, other = square[:8], square[:8].copy()
    with pytest.raises(ValueError, match="out overlaps x; it must be residual itself"):
        ck.linear(x, other, out=x)
    with pytest.raises(ValueError, match="out overlaps gate"):
        ck.linear(other, other, gate=x, out=x)
    with pytest.raises(ValueError, match="out overlaps residual"):
        ck.linear(other, other, residual=square[1:], out=x)


@pytest.mark.parametrize(
    ("x", "weight", "like", "regime"),
    [
        (blank(4096, 512), blank(512, 512), "sm_90a", "hopper"),
        (blank(16, 4096), blank(14336, 4096), "sm_90a", "hopper"),
        (blank(16, 4096), blank(14336, 4096, dtype="int8"), "sm_90a", "few_rows"),
        (blank(1, 576), blank(960, 576), "sm_90a", "few_rows"),
        (blank(64, 4096), blank(14336, 4096), "sm_80", "few_rows"),
        (blank(4096, 512), blank(512, 512), "sm_100", "mma"),
        (blank(4096, 512), blank(512, 512).T, "sm_90a", "hopper"),
        (blank(4, 900, 512)[:, :800], blank(512, 512), "sm_90a", "hopper"),
        (blank(4096, 511), blank(512, 511), "sm_90a", "hopper"),
        (blank(4096, 512), blank(512, 512), "sm_75", "general"),
        (blank(4096, 0), blank(512, 0), "sm_90a", "general"),
        (blank(4096, 512, dtype="float32"), blank(512, 512, dtype="float32"), "sm_90a", "hopper"),
        (blank(4096, 512, dtype="float32"), blank(512, 512, dtype="float32"), "sm_80", "general"),
        (np.broadcast_to(blank(8), (1 << 33, 8)), blank(8, 8), "sm_90a", "general"),
        (blank(0, 512), blank(512, 512), "sm_90a", "empty"),
    ],
)
def test_regimes(x, weight, like, regime):
    assert plan(x, weight, like=like).regime == regime


def test_what_a_regime_cannot_take_is_refused():
    with pytest.raises(ValueError, match="hopper needs sm_90"):
        plan(X, W, like="sm_80", regime="hopper")
    with pytest.raises(ValueError, match="few_rows needs contiguous rows"):
        plan(X[:, ::2], W[:, ::2], regime="few_rows")
    with pytest.raises(ValueError, match="has no regime 'wide'"):
        plan(X, W, regime="wide")
    with pytest.raises(ValueError, match="its tiles here"), ck.force("mma", like="sm_80", rows=96):
        ck.explain(ck.linear, X, W)


def test_tma_stores_only_whole_chunks_of_a_row():
    """It would write up to the next multiple of 16 bytes."""
    for n, stored in [(136, True), (135, False)]:
        maps = plan(blank(256, 64), blank(n, 64), out=blank(256, 144)[:, :n]).maps
        assert any(each.operand == "y" for each in maps) == stored


@pytest.mark.one_major
@pytest.mark.parametrize("like", ["sm_75", "sm_86", "sm_90a"])
@pytest.mark.parametrize(("n", "k", "dtype"), [(960, 576, "bfloat16"), (14336, 4096, E4)])
def test_a_layer_has_few_kernels_whatever_its_rows(like, n, k, dtype):
    x, weight = blank(20000, k, dtype=dtype), blank(n, k, dtype=dtype)
    plans = [plan(x[:m], weight, like=like) for m in (*range(1, 70), *range(70, 20000, 97))]
    assert len({each.unit for each in plans}) <= 13
    assert max(each.shared_memory for each in plans) <= gpus.typical(like).shared_memory


def assert_compiles(each, arch):
    # Hopper's largest tiles may spill a few words in their epilogue, once for each tile.
    for launch in each.launches:
        spilled = nvrtc.compile_unit(launch.unit, arch).local_bytes[launch.kernel]
        assert spilled <= (64 if "hopper" in launch.kernel else 0)


@pytest.mark.parametrize("arch", cases.ARCHS)
def test_every_regime_compiles(arch):
    regimes = {"sm_75": ["few_rows", "general"], "sm_90a": products.REGIMES}
    for regime in regimes.get(arch, products.REGIMES[1:]):
        weight = "float16" if (arch, regime) == ("sm_75", "few_rows") else E4  # fp8 takes 12 s
        arguments = everything((70,), 64, 64, "float16", weight, "swiglu") | {"normalize": True}
        assert_compiles(plan(**arguments, like=arch, regime=regime), arch)


@pytest.mark.one_major
@pytest.mark.parametrize(("regime", "x", "weight", "fast"), products.TYPED_REGIMES[::3])
def test_types_compile(regime, x, weight, fast):
    x, weight = blank(16, 64, dtype=x), blank(64, 64, dtype=weight)
    assert_compiles(plan(x, weight, fast=fast, regime=regime), "sm_90a")


@pytest.mark.one_major
@pytest.mark.parametrize(("regime", "k"), [("few_rows", 61), ("mma", 62)])
def test_unaligned_rows_are_read_in_place(regime, k):
    each = plan(blank(8, k), blank(4096, k), regime=regime)
    assert len(each.launches) == 1
    assert_compiles(each, "sm_90a")


@pytest.mark.one_major
@pytest.mark.parametrize(("regime", "x", "weight", "tile"), products.TILES[::3])
def test_tiles_compile(regime, x, weight, tile):
    """The GPU tests run all."""
    x, weight = blank(300, 64, dtype=x), blank(256, 64, dtype=weight)
    with products.forcing(regime, tile, like="sm_90a"):
        assert_compiles(ck.explain(ck.linear, x, weight, blank(256)), "sm_90a")


def test_tensor_maps_follow_each_calls_arrays(driver):
    driver.skip_compiling()
    x = ck.empty((300, 80), "bfloat16")[:, :64]
    slot = registry.named("linear").contract.struct.field("weight_map").offset
    for weight in [ck.empty((256, 64), "bfloat16") for _ in range(2)]:
        y = ck.linear(x, weight)
        described = [entry.values for entry in driver.log("map")[-3:]]
        assert described == [
            (x.ptr, 64, 300, 160),
            (weight.ptr, 64, 256, 128),
            (y.ptr, 256, 300, 512),
        ]
        assert struct.unpack_from("Q", driver.params(), slot) == (weight.ptr,)
    assert len(driver.log("plan")) == 1
    driver.fail("cuTensorMapEncodeTiled")
    with pytest.raises(ck.CudaError, match="cuTensorMapEncodeTiled"):
        ck.linear(x, weight)
    assert len(driver.log("launch")) == 2


def test_a_gpu_that_cannot_place_a_cluster_gets_smaller_tiles(driver):
    driver.set(cluster=1)
    x = ck.empty((4096, 4096), "bfloat16")
    assert ck.explain(ck.linear, x, x).cluster == 2
    ck.linear(x, x)
    assert driver.last("launch").values[4] == 0
