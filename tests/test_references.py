"""The NumPy references, and so the host path, against torch on the CPU."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import cases
from support.numerics import FLOATS, as_tuple, assert_rounds_from, normal

import cuda_kernels as ck

torch = pytest.importorskip("torch")
linalg = pytest.importorskip("scipy.linalg")
oracles = pytest.importorskip("support.oracles")
IN_TORCH, doubles = oracles.IN_TORCH, oracles.doubles
pytestmark = pytest.mark.one_major


@pytest.mark.parametrize("case", cases.CASES)
@settings(max_examples=25)
@given(st.lists(st.integers(1, 4), max_size=2), st.integers(2, 300), st.sampled_from(FLOATS))
def test_against_torch(case, leading, width, dtype):
    args, kwargs = case.arguments((*leading, width), dtype)
    expected = IN_TORCH[case.op](*map(doubles, args), **{k: doubles(v) for k, v in kwargs.items()})
    for got, theirs in zip(as_tuple(case.op(*args, **kwargs)), as_tuple(expected), strict=True):
        exact = theirs.double().numpy()
        got = np.asarray(got, np.float32) if isinstance(got, float) else got
        assert got.shape == exact.shape
        # torch's GELU subtracts from 1, which costs it the far tail; eps is rounded here.
        slack = (
            1e-7
            * np.nan_to_num(np.abs(exact)).max(initial=0)
            * (case.op in (ck.layer_norm, ck.add_layer_norm, ck.adaln))
        )
        assert_rounds_from(got, exact, (1e-7 * np.abs(exact) + slack + 1e-14) * (got.itemsize > 1))


def test_paley_matrices():
    for order in (12, 20, 28):
        matrix = ck.hadamard(np.eye(order, dtype="float32"), scale=1.0)
        assert (np.abs(matrix) == 1).all() and (matrix == matrix.T).all()
        assert (matrix @ matrix == order * np.eye(order)).all()
    # As q8_kernels has it.
    conference = np.ones((6, 6))
    conference[0, 0], conference[1:, 1:] = 0, linalg.circulant([0, 1, -1, -1, 1])
    twelve = np.kron(conference, [[1, 1], [1, -1]]) + np.kron(np.eye(6), [[1, -1], [-1, -1]])
    got = ck.hadamard(np.eye(96, dtype="float32"), scale=1.0)
    assert (got == np.kron(twelve, linalg.hadamard(8))).all()


def test_rope_with_a_value_for_each_channel():
    x, cos, sin = (doubles(normal((3, 8), seed=seed)) for seed in range(3))
    halves = torch.cat([-x[:, 4:], x[:, :4]], -1)
    neighbours = torch.stack([-x[:, 1::2], x[:, ::2]], -1).flatten(-2)
    for interleaved, turned in ((False, halves), (True, neighbours)):
        got = ck.rope(x.float(), cos.float(), sin.float(), interleaved=interleaved)
        assert torch.equal(got, (x * cos + turned * sin).float())


def test_rope_tables():
    def rates(**options):
        cos, sin = ck.rope_tables(3, 128, base=500000.0, **options)
        assert cos.shape == (3, 64) and cos.dtype == np.float32 and (cos[0] == 1).all()
        return np.arctan2(sin[1], cos[1], dtype="float64")

    plain = 500000.0 ** (-np.arange(64) / 64)
    assert np.allclose(rates(), plain, 1e-6, 0)
    assert np.allclose(rates(scaling={"type": "linear", "factor": 4}), plain / 4, 1e-6, 0)
    llama3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    llama3["original_max_position_embeddings"] = 8192
    # Three bands, by wavelength.
    wavelength = 2 * np.pi / plain
    blend = (8192 / wavelength - 1) / 3
    bands = [wavelength < 2048, wavelength > 8192]
    expected = np.select(bands, [plain, plain / 8], (1 - blend) * plain / 8 + blend * plain)
    assert np.allclose(rates(scaling=llama3), expected, 1e-6, 0)
    for options, message in [
        ({"scaling": {"rope_type": "dynamic"}}, "rope_type is 'dynamic'"),
        ({"scaling": {"rope_type": "linear"}}, r"scaling\['factor'\] is None"),
        ({"base": 0}, "base is 0"),
    ]:
        with pytest.raises(ValueError, match=message):
            ck.rope_tables(3, 8, **options)


_YARN = {"rope_type": "yarn", "factor": 4.0}
_LONG = {"rope_type": "longrope", "factor": 4.0, "short_factor": [1 + i / 50 for i in range(16)]}
_LONG["long_factor"] = [1.0 + i for i in range(16)]


@pytest.mark.parametrize("positions", [64, 65])
@pytest.mark.parametrize(
    "scaling",
    [
        _YARN,
        _YARN | {"beta_fast": 8.0, "beta_slow": 2.0, "truncate": False},
        _YARN | {"mscale": 0.9, "mscale_all_dim": 0.707},
        _YARN | {"attention_factor": 1.3},
        _LONG,
        _LONG | {"attention_factor": 1.1},
    ],
)
def test_scaled_rope_tables_against_transformers(scaling, positions):
    llama = pytest.importorskip("transformers.models.llama.modeling_llama")
    scaling = scaling | {"original_max_position_embeddings": 64, "rope_theta": 500.0}
    config = llama.LlamaConfig(
        head_dim=32, max_position_embeddings=256, rope_parameters={**scaling}
    )
    wanted = llama.LlamaRotaryEmbedding(config)(torch.ones(1), torch.arange(positions)[None])
    for got, theirs in zip(ck.rope_tables(positions, 32, scaling=scaling), wanted, strict=True):
        assert np.allclose(got, theirs[0, :, :16], 0, 2e-5)


def test_masked_rows_and_indices_out_of_range():
    x = np.float32([[-np.inf] * 3, [0, -np.inf, 0]])
    assert ck.softmax(x).tolist() == [[0, 0, 0], [0.5, 0, 0.5]]
    assert (ck.log_softmax(x)[0] == -np.inf).all()
    loss = ck.cross_entropy(np.tile(x[1], (5, 1)), np.int32([0, 1, 3, -1, -100]))
    assert np.array_equal(loss, np.float32([np.log(2), np.inf, np.nan, np.nan, 0]), equal_nan=True)
    ids = np.int64([1, 2, -1])
    assert np.isnan(ck.embedding(normal((2, 4)), ids)).all(-1).tolist() == [False, True, True]
    turned = ck.rope(normal((3, 6)), *ck.rope_tables(2, 4), positions=ids)
    assert np.isnan(turned).all(-1).tolist() == [False, True, True]


def test_quantize_by_groups_and_by_given_scales():
    x = normal((3, 12))
    q, scale = ck.quantize(x, "int8", group=4)
    theirs = oracles.quantize(doubles(x).reshape(3, 3, 4), "int8")
    assert (q == theirs[0].reshape(3, 12).numpy()).all() and (
        scale == theirs[1][..., 0].numpy()
    ).all()
    assert (np.abs(ck.dequantize(q, scale, "float32") - x) <= 0.501 * scale.repeat(4, -1)).all()
    again, returned = ck.quantize(x, "int8", scale=scale)
    assert (again == q).all() and returned is scale
    q, returned = ck.quantize(np.float32([1.5, 4.5, 7.5, -1e9]), "int8", scale=3)
    assert (q.tolist(), returned) == ([0, 2, 2, -127], 3)
    q, scale = ck.quantize(np.zeros((1, 4), "float16"), "float8_e4m3fn")
    assert not q.any() and scale == 2.0**-126


def test_the_comparison_notices_one_wrong_last_place():
    exact = normal(100).astype("float64")
    got = exact.astype("float16")
    assert_rounds_from(got, exact, 0)
    got[50] = np.nextafter(got[50], np.float16(9))
    with pytest.raises(AssertionError, match="1 of 100"):
        assert_rounds_from(got, exact, 1e-6 * np.abs(exact))


def test_result_dtypes_and_empty_input():
    x, residual = normal((2, 8), "bfloat16"), normal((2, 8))
    assert [each.dtype for each in ck.add_rms_norm(x, residual)] == [x.dtype, residual.dtype]
    for shape in [(0, 8), (2, 0)]:
        assert ck.rms_norm(normal(shape)).shape == shape


def test_cast_saturates_and_wraps():
    x = np.float32([np.nan, np.inf, -np.inf, 300.7, -1.9, 3e19])
    assert ck.cast(x, "int8").tolist() == [0, 127, -128, 127, -1, 127]
    assert ck.cast(x, "uint64").tolist() == [0, 2**64 - 1, 0, 300, 0, 2**64 - 1]
    assert ck.cast(x, "int64").tolist() == [0, 2**63 - 1, -(2**63), 300, -1, 2**63 - 1]
    assert ck.cast(x[1:], "float8_e4m3fn").astype("f4").tolist() == [448, -448, 288, -1.875, 448]
    assert ck.cast(np.int32([257, -1]), "uint8").tolist() == [1, 255]


def test_torch_tensors_on_the_cpu_run_the_host_path():
    x = torch.randn(3, 8, generator=torch.Generator().manual_seed(0)).bfloat16()
    y = ck.rms_norm(x.T)
    assert y.dtype == torch.bfloat16 and torch.equal(y, oracles.rms_norm(x.T.double()).bfloat16())
    with pytest.raises(TypeError, match="requires a gradient"):
        ck.rms_norm(x.requires_grad_())
    with pytest.raises(TypeError, match="not a dense tensor"):
        ck.rms_norm(torch.eye(3).to_sparse())
