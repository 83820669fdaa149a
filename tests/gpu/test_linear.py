"""`linear` against float64: every regime, type, epilogue, tile and layout."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import products
from support.numerics import FLOATS, normal, rounded
from support.products import (
    E4,
    E5,
    assert_product,
    check,
    check_whole,
    everything,
    matrix,
    on_device,
    run,
    whole,
)

import cuda_kernels as ck
from cuda_kernels.core.dtypes import exact, numpy_dtype

pytestmark = pytest.mark.gpu
every_regime = pytest.mark.parametrize("regime", products.REGIMES)
every_type = pytest.mark.parametrize(("regime", "x", "weight", "fast"), products.TYPED_REGIMES)
every_tile = pytest.mark.parametrize(("regime", "x", "weight", "tile"), products.TILES)


def padded(array):
    width = array.shape[-1]
    return np.empty((*array.shape[:-1], width + 16 - width % 16), array.dtype)[..., :width]


@every_type
def test_types(regime, x, weight, fast):
    arguments = everything((3, 47), 280, 400, x, weight) | {"fast": fast}
    with ck.force(regime):
        first = check(regime=regime, **arguments)
        assert run(**arguments).tobytes() == first.tobytes()
        check_whole(141, 280, 1168, x, weight, fast=fast, out_dtype="float32")


@every_tile
def test_one_below_and_above_each_edge(regime, x, weight, tile):
    """Rows are padded, with poison, so that any size can take the regime."""
    depth = 128 // numpy_dtype(x).itemsize
    # The highest tile of few_rows takes only whole vectors.
    near = 16 if regime == "few_rows" and tile.rows > 32 else 1
    sizes = [
        (times * tile.rows + off, times * tile.columns + off, times * depth + near * off)
        for times in (1, 2)
        for off in (-1, 0, 1)
    ]
    with products.forcing(regime, tile):
        for m, n, k in [*sizes, (1, 2, 16), (3, tile.columns + 8, 33 * depth + near)]:
            check_whole(m, n, k, x, weight, pad=-k % 16, out_like=padded)


@pytest.mark.parametrize("overlap", [0, 1])
def test_few_long_rows_of_a_narrow_weight(overlap):
    """Under PDL their tile has twice the loads on their way."""
    with ck.force("few_rows", overlap=overlap):
        for m, n, k in [(1, 16, 1032), (8, 47, 2048), (3, 576, 2056), (5, 33, 6136)]:
            check_whole(m, n, k, out_dtype="float32")


@every_tile
def test_many_tiles_for_each_block(regime, x, weight, tile):
    """Whole numbers again, through the ring's every lap, with a gate and a residual."""
    m, n = 27 * tile.rows + 5, 17 * tile.columns - 8
    a, b = whole((m, 336), x), whole((n, 336), weight, 1)
    bias, gate, residual = (whole(s, "float16", 2 + i) for i, s in enumerate([n, (m, n), (m, n)]))
    want = a.astype(np.float32) @ b.astype(np.float32).T + bias
    with products.forcing(regime, tile):
        assert np.array_equal(run(a, b, bias=bias, out_dtype="float16"), want)
        got = run(a, b, bias=bias, gate=gate, residual=residual, out_dtype="float16")
    assert np.array_equal(got, want * gate + residual)


@pytest.mark.parametrize(
    ("regime", "x", "weight", "tile"),
    [each for each in products.TILES if each[3].columns % 32 == 0],
)
def test_a_gated_activation_in_each_tile(regime, x, weight, tile):
    arguments = everything((tile.rows + 1,), tile.columns + 8, 80, x, weight, "swiglu")
    with products.forcing(regime, tile):
        check(**arguments | {"gate": None}, out_dtype="bfloat16")


@every_regime
@pytest.mark.parametrize("activation", products.ACTIVATIONS)
@pytest.mark.parametrize("out_dtype", ["float16", "float32"])
def test_activations(regime, activation, out_dtype):
    with ck.force(regime):
        check(**everything((70,), 200, 64, activation=activation), out_dtype=out_dtype)


@pytest.mark.parametrize("regime", ["hopper", "general"])
@pytest.mark.parametrize("activation", products.ACTIVATIONS[:4])
def test_activations_of_every_number(regime, activation):
    """With one term in each sum, the bound is as tight as it gets."""
    x = np.zeros((1 << 16, 8), numpy_dtype("bfloat16"))
    x[:, 0] = np.arange(1 << 16, dtype=np.uint16).view(x.dtype)
    sizes = np.abs(x[:, 0].astype(np.float32))
    x = x[(sizes > 1e-30) & (sizes < 1e30)]
    weight = rounded(np.linspace(1, 2, 64).reshape(8, 8), "bfloat16")
    with ck.force(regime):
        check(x=x, weight=weight, activation=activation, out_dtype="float16")


@every_regime
@pytest.mark.parametrize("part", ["bias", "x_scale", "weight_scale", "gate", "residual"])
def test_each_part_alone(regime, part):
    arguments = everything((70,), 136, 64)
    with ck.force(regime):
        check(
            x=arguments["x"],
            weight=arguments["weight"],
            **{part: exact(arguments[part]).astype("f4")},
        )


@every_regime
def test_the_forms_of_a_scale(regime):
    x, weight = matrix((70, 64), E4), matrix((136, 64), E4, 1)
    column = normal(136, seed=2)
    with ck.force(regime):
        check(x=x, weight=weight, x_scale=0.25, weight_scale=3)
        check(x=x, weight=weight, x_scale=column[:1], weight_scale=column)
        check(x=x, weight=weight, x_scale=np.array(2, "f4"), weight_scale=column[:1, None])


@every_regime
@pytest.mark.parametrize("out_dtype", [*FLOATS, E4, E5])
def test_result_dtypes_and_odd_widths(regime, out_dtype):
    with ck.force(regime):
        for n in (136, 137):
            assert check(**everything((70,), n, 64), out_dtype=out_dtype).dtype == out_dtype


@every_regime
@pytest.mark.parametrize("tokens", [1, 500], ids=["for each batch", "for each token"])
def test_a_sliced_gate_and_a_residual_in_place(regime, tokens):
    arguments = everything((3, 500), 264, 64, activation=None)
    table = normal((3, tokens, 6, 264), "bfloat16")
    placed = on_device(arguments) | {"gate": ck.to_device(table)[:, :, 2]}
    with ck.force(regime, **{"rows": 128} if regime == "hopper" else {}):
        assert ck.linear(**placed, out=placed["residual"]) is placed["residual"]
    assert_product(placed["residual"].numpy(), **arguments | {"gate": table[:, :, 2]})


LAYOUTS = {
    "transposed": lambda a: np.ascontiguousarray(a.T).T,
    "reversed": lambda a: a[::-1].copy()[::-1],
    "reversed columns": lambda a: a[..., ::-1].copy()[..., ::-1],
    "every other": lambda a: a.repeat(2, -1)[..., ::2],
    "padded": lambda a: np.concatenate([a, a[..., :8]], -1)[..., : a.shape[-1]],
    "padded oddly": lambda a: np.concatenate([a, a[..., :1]], -1)[..., : a.shape[-1]],
    "uneven rows": lambda a: a if a.ndim < 3 else np.concatenate([a, a], 1)[:, : a.shape[1]],
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("leading", [(2, 3), (2, 90)])
@pytest.mark.parametrize("which", ["operands", "the rest"])
def test_layouts(layout, leading, which):
    arguments, change = everything(leading, 136, 72, activation="swiglu"), LAYOUTS[layout]
    for name, value in arguments.items():
        if isinstance(value, np.ndarray) and (name in ("x", "weight")) == (which == "operands"):
            arguments[name] = change(value)
    check(**arguments, out_like=change if which == "the rest" else None)
    with ck.force("general"):
        check(**arguments, out_like=change)


@pytest.mark.parametrize("offset", [1, 2, 8])
@pytest.mark.parametrize("types", [("bfloat16",), ("float16", "int8"), ("int8",), ("float32",)])
def test_unaligned_arrays(offset, types):
    arguments = everything((70,), 72, 80, *types)
    check(**arguments, offsets=[offset] * 8)
    check(**arguments, offsets=[0, 0, *[offset] * 6])


@pytest.mark.parametrize(("x", "weight", "fast"), products.TYPES)
@pytest.mark.parametrize("m", [3, 13])
def test_few_rows_that_start_and_end_anywhere(x, weight, fast, m):
    """From less than one vector in a row to several turns of all warps."""
    offsets = [numpy_dtype(x).itemsize, 3 * numpy_dtype(weight).itemsize]
    with ck.force("few_rows"):
        for k in (2, 7, 17, 33, 2503):
            check_whole(m, 21, k, x, weight, fast=fast, out_dtype="float32", offsets=offsets)


@pytest.mark.parametrize("pad", [0, 3])
@pytest.mark.parametrize("m", [1, 2, 5, 9, 16, 31, 40])
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_few_ragged_rows_of_any_number(dtype, m, pad):
    """With padding, the rows start at whole vectors and only their ends are ragged."""
    with ck.force("few_rows"):
        for n in (21, 13000):
            check_whole(m, n, 93, dtype, pad=pad)


@pytest.mark.sanitized
@pytest.mark.parametrize("types", [("bfloat16",), ("float16", "int8"), ("float32",)])
def test_few_ragged_rows_in_exact_allocations(types):
    for k in (5, 49, 1203):
        arguments = everything((11,), 20, k, *types, activation="swiglu") | {"normalize": True}
        with ck.force("few_rows"):
            assert_product(ck.linear(**on_device(arguments)).numpy(), **arguments)


def test_broadcast_operands_and_a_lone_vector():
    x, weight = matrix(64, "float16"), matrix((1, 64), "float16", 1)
    assert check(x=x, weight=weight).shape == (1,)
    check(x=np.broadcast_to(x, (90, 64)), weight=np.broadcast_to(weight, (40, 64)))
    assert check(x=x, weight=weight, residual=normal((5, 3, 1))).shape == (5, 3, 1)


@pytest.mark.parametrize("dtype", ["bfloat16", "int8", "float32"])
def test_an_empty_sum_leaves_the_epilogue(dtype):
    arguments = everything((70,), 40, 16, dtype)
    check(**arguments | {name: arguments[name][:, :0] for name in ("x", "weight")})


@every_regime
def test_int8_is_exact_at_its_extremes(regime):
    signs = np.random.default_rng(0).choice([-127, 127], (130, 16384)).astype(np.int8)
    signs[0], signs[1], signs[2] = 127, -127, -128
    with ck.force(regime):
        got = run(signs[:70], signs, out_dtype="int32")
        assert np.array_equal(run(signs[:70], signs, out_dtype="float32"), got.astype(np.float32))
    assert np.array_equal(got, exact(signs[:70]) @ exact(signs).T)
    assert got[0, 1] == -127 * 127 * 16384


@pytest.mark.parametrize("like", ["sm_75", "sm_80", None])
@pytest.mark.parametrize("x", ["float16", "bfloat16"])
@pytest.mark.parametrize("weight", ["int8", E4, E5])
def test_every_8_bit_weight_is_widened_exactly(like, x, weight):
    codes = np.zeros((256, 16), np.uint8)
    codes[np.arange(256), np.arange(256) % 16] = np.arange(256)
    codes = codes.view(numpy_dtype(weight))
    for m in (8, 200):
        with ck.force(like=like):
            got = run(np.ones((m, 16), numpy_dtype(x)), codes, out_dtype="float32")
        assert np.array_equal(got[-1], exact(codes).sum(1), equal_nan=True)


@every_regime
def test_a_nan_stays_in_its_row_and_column(regime):
    x, weight = matrix((70, 80), "bfloat16"), matrix((136, 80), "bfloat16", 1)
    x[69, 79] = weight[135, 0] = np.nan
    with ck.force(regime):
        got = check(x=x, weight=weight, activation="relu")
    assert np.isnan(exact(got)).sum() == 70 + 136 - 1


@pytest.mark.parametrize(
    ("dtype", "fast", "typical"),
    [("float32", False, 2e-6), ("float32", True, 4e-4), (E4, False, 2e-4), (E4, True, 3e-3)],
)
def test_the_typical_errors_of_the_docs(dtype, fast, typical):
    x, weight = matrix((256, 4096), dtype), matrix((256, 4096), dtype, 1)
    want = exact(x) @ exact(weight).T
    error = np.linalg.norm(run(x, weight, fast=fast, out_dtype="float32") - want)
    print(dtype, fast, error / np.linalg.norm(want))
    assert error < typical * np.linalg.norm(want)


@every_regime
@pytest.mark.parametrize(("dtype", "fast"), [("bfloat16", False), (E4, False), (E4, True)])
def test_sums_that_lose_the_most(regime, dtype, fast):
    """One large term, and after it many of one sign that are each just too small to count."""
    x = np.full((32, 2048), 1.875) * 2.0 ** -(np.arange(32)[:, None] % 7)
    x[:, 0] = 256 * 2.0 ** -(np.arange(32) // 7)
    with ck.force(regime):
        check(x=rounded(x, dtype), weight=rounded(x, dtype), fast=fast, out_dtype="float32")


@pytest.mark.parametrize("dtype", ["int8", E4])
@pytest.mark.parametrize(("m", "k"), [(16, 2048), (300, 2048), (300, 6144)])
def test_rotated_weights_as_q8_kernels_stores_them(dtype, m, k):
    x, weight = normal((m, k), "bfloat16"), normal((256, k), "bfloat16", 1, 0.05)
    x[:, ::300] *= 30  # the outliers that the rotation is there to spread
    stored = ck.cast(ck.hadamard(weight.astype(np.float32)), E4)
    weights = {"weight": stored}
    if dtype == "int8":
        weights = dict(
            zip(
                ("weight", "weight_scale"),
                ck.quantize(ck.cast(stored, "float32"), dtype),
                strict=True,
            )
        )
    q, scale = ck.quantize(ck.hadamard(ck.to_device(x)), dtype)
    got = ck.linear(q, **on_device(weights), x_scale=scale).numpy()
    assert_product(got, q.numpy(), **weights, x_scale=scale.numpy())
    want = exact(x) @ exact(weight).T
    assert np.linalg.norm(exact(got) - want) < 0.045 * np.linalg.norm(want)


@every_regime
def test_results_past_2_to_the_31(regime):
    m, n = 40000, 54016
    x, weight = (whole((rows, 16), "float16", rows) for rows in (m, n))
    out = ck.empty((m, n), "float16")
    out[...] = np.nan
    with ck.force(regime):
        ck.linear(ck.to_device(x), ck.to_device(weight), out=out)
    # Something of every tile, and all of the rows from just before 2^31 on.
    for rows, columns in [np.s_[::7, ::15], np.s_[2**31 // n - 2 :, :]]:
        want = x[rows].astype(np.float32) @ weight[columns].astype(np.float32).T
        assert np.array_equal(out[rows, columns].numpy(), want)


@pytest.mark.parametrize("regime", ["hopper", "few_rows"])
def test_a_chain_in_a_graph(regime):
    """Each product reads the one before, as x or as weight, and overwrites what that one read."""
    shift, want = np.roll(np.eye(512, dtype=np.float16), 1, axis=0), whole((512, 512), "float16")
    permutation, one, other = ck.to_device(shift), ck.to_device(want), ck.to_device(want)
    with ck.force(regime), ck.Graph() as graph:
        for _ in range(5):
            ck.linear(one, permutation, out=other)
            ck.linear(permutation, other, out=one)
            want = exact(shift) @ (exact(want) @ exact(shift).T).T
    graph.launch()
    assert np.array_equal(one.numpy(), want)


@pytest.mark.parametrize("x", ["bfloat16", E4])
@settings(max_examples=25)
@given(st.integers(1, 700), st.integers(1, 90), st.integers(1, 700))
def test_any_size_as_planned(x, m, eighths, k):
    check_whole(m, 8 * eighths, k, x, pad=-k % 16)


@pytest.mark.sanitized
@every_regime
@pytest.mark.parametrize("types", [("bfloat16",), ("float16", "int8"), (E4,)])
def test_exact_allocations(regime, types):
    """With no guard band, memcheck sees any access past an array's ends."""
    arguments = everything((131,), 136, 176, *types)
    tiles = [{}, {"rows": 128}, {"rows": 256}] if regime == "hopper" else [{}]
    for tile in tiles:
        with ck.force(regime, **tile):
            assert_product(ck.linear(**on_device(arguments)).numpy(), **arguments)


@pytest.mark.parametrize(
    ("regime", "x", "weight", "tile"),
    [(r, "bfloat16", "bfloat16", t) for r, x, _, t in products.TILES if x != E4 and r != "hopper"]
    + [each for each in products.TILES if each[0] == "hopper" and each[1] != E4],
)
def test_normalized_rows_in_each_tile(regime, x, weight, tile):
    """Rows differ in size, and blocks take several tiles, with boxes between their operands."""
    arguments = everything((21 * tile.rows + 5,), 15 * tile.columns - 8, 208, x, weight, None)
    sizes = 2.0 ** (np.arange(len(arguments["x"])) % 11 - 7)[:, None]
    arguments["x"] = rounded(exact(arguments["x"]) * sizes, x)
    with products.forcing(regime, tile):
        check(**arguments | {"gate": None}, normalize=True, eps=1e-4)


@pytest.mark.sanitized
@every_regime
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_normalized_rows_that_are_zero_huge_or_nan(regime, dtype):
    arguments = everything((3, 3), 40, 136, dtype, activation="swiglu")
    arguments["x"][0] = np.array([0, 1e25, np.nan])[:, None]
    with ck.force(regime):
        got = check(**arguments, normalize=True, fast=True)
    assert np.isnan(got[0, 1:]).all() and np.isfinite(got[0, 0]).all()


@pytest.mark.parametrize("k", [0, 1, 77])
def test_normalized_rows_of_any_layout(k):
    x, weight = matrix((k, 70), "float16").T, matrix((9, k), "float16", 1)
    check(x=x, weight=weight, bias=normal(9), normalize=True)
