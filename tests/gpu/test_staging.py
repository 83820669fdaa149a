"""Rows that pass through shared memory, and rows that several blocks sweep."""

import numpy as np
import pytest
from support import cases, chains
from support.chains import assert_chain_matches, fused
from support.guarded import check, run
from support.numerics import assert_within_bound, normal, rounded

import cuda_kernels as ck

pytestmark = pytest.mark.gpu


def by_columns(value):
    return np.asfortranarray(value) if isinstance(value, np.ndarray) and value.ndim else value


def kernel(op, *args, **kwargs):
    with ck.force(like="sm_90a"):
        return ck.explain(op, *args, **kwargs).kernel


@pytest.mark.parametrize("case", cases.CASES)
@pytest.mark.parametrize("shape", [(67, 90), (70, 1030), (9, 17000)])
def test_transposed_inputs_of_every_op(case, shape):
    args, kwargs = case.arguments(shape, "bfloat16")
    check(case.op, *map(by_columns, args), **{k: by_columns(v) for k, v in kwargs.items()})


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("width", [17, 32, 100, 256, 257, 4096, 4099, 8192, 16384])
def test_each_band_at_each_alignment(width, dtype):
    weight = normal(width, dtype, 1)
    for rows, offset in [(4, 0), (33, 4), (131, 12)]:
        x = by_columns(normal((rows, width), dtype))
        assert "kTransposed" in kernel(ck.layer_norm, x, weight)
        check(ck.layer_norm, x, weight, offsets=[offset, 0, offset])


@pytest.mark.parametrize("like", [None, "sm_75"])
@pytest.mark.parametrize("order", [(0, 2, 1), (2, 1, 0), (1, 2, 0)])
def test_channels_first_and_other_orders(order, like):
    for shape in [(3, 96, 70), (37, 5, 1100)]:
        x = normal(shape, "bfloat16").transpose(order)
        with ck.force(like=like):
            check(ck.softmax, x)
            check(ck.gelu, x)
            check(ck.swiglu, x, x[:1, :, :1], out_like=by_columns)
            check(ck.cast, ck.cast(x, "int8").transpose(order), "float32")


def test_a_band_goes_down_first_where_rows_are_long():
    x = normal((2, 3000, 150), "float16").transpose(0, 2, 1)
    check(ck.silu, x)
    check(ck.quantize, x, "int8", group=100)


@pytest.mark.parametrize(
    ("regime", "width"), [("narrow", 200), ("wide", 1500), ("general", 1500), ("general", 9)]
)
def test_rows_of_a_band_that_need_more_reductions_than_others(regime, width):
    x = normal((75, width))
    x[3] *= 1e25
    x[4] *= 1e-30
    x[40] += 1e6
    x[41, 5], x[74] = np.nan, 3e38
    for op in (ck.rms_norm, ck.layer_norm):
        with ck.force(regime):
            check(op, by_columns(x), eps=0.0)
            placed = ck.to_device(x.T.copy()).T
            op(placed, eps=0.0, out=placed)
        assert_within_bound(op, placed.numpy(), x, eps=0.0)


def test_a_fused_function_of_two_transposed_inputs():
    def chain(ck, x, residual, weight):
        return ck.add_layer_norm(x, residual, weight)

    for width in (96, 2050, 20000):
        x, residual = (by_columns(normal((45, width), t)) for t in ("bfloat16", "float32"))
        args = x, residual, normal(width, seed=2)
        assert_chain_matches(run(fused(chain, 3), *args), chain, *args)


@pytest.mark.parametrize("case", cases.CASES)
@pytest.mark.parametrize("width", [10, 51])
def test_short_ragged_rows_of_every_op(case, width):
    args, kwargs = case.arguments((203, width), "float16")
    check(case.op, *(chains.viewed("sliced", each) for each in args), **kwargs)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_joined_rows_of_every_width(dtype):
    for width in [n for n in range(1, 64) if n % 4]:
        x, residual = normal((133, width), dtype), normal((133, width), seed=1)
        assert "kJoined" in kernel(ck.add_rms_norm, x, residual)
        check(ck.add_rms_norm, x, residual)


@pytest.mark.parametrize("width", [1, 2, 7, 16])
def test_a_thread_takes_several_tiny_rows(width):
    x, targets = normal((1_200_003, width), "bfloat16"), np.arange(1_200_003) % width
    with ck.force(like="sm_90a"):
        assert ck.explain(ck.softmax, x).params["rows"]["run"] > 1
    check(ck.softmax, x)
    check(ck.cross_entropy, by_columns(x), targets)


@pytest.mark.parametrize("width", [3, 8, 12])
def test_tiny_rows_in_place_and_in_slices(width):
    x, weight = normal((1001, width), "float16"), normal(width, "float16", 1)
    x[5] += 300
    wide = ck.zeros((1001, 24), "float16")
    for placed in (ck.to_device(x), wide[:, 8 : 8 + width], wide[:, 1 : 1 + width]):
        wide[...] = ck.zeros(wide.shape, "float16")
        placed[...] = ck.to_device(x)
        ck.layer_norm(placed, ck.to_device(weight), out=placed)
        assert_within_bound(ck.layer_norm, placed.numpy(), x, weight)
    assert not wide.numpy()[:, 1 + width :].any()


@pytest.mark.sanitized
@pytest.mark.parametrize("shape", [(37, 13), (37, 21), (37, 700), (5, 17001)])
def test_staging_in_exact_allocations(shape):
    x = normal(shape, "bfloat16")
    for placed in (ck.to_device(x), ck.to_device(x.T.copy()).T):
        for op in (ck.layer_norm, ck.gelu):
            assert_within_bound(op, op(placed).numpy(), x)


@pytest.mark.parametrize("op", [ck.layer_norm, ck.log_softmax])
def test_a_row_has_the_same_bits_whoever_sweeps_it(op):
    x = rounded(normal((3, 700001)) + np.float32([[0], [50], [0]]), "bfloat16")
    placed, streams = ck.to_device(x), [ck.Stream() for _ in range(4)]
    results = []
    for helpers in (1, 7, 4000):  # the last are more than fit on the GPU
        with ck.force("general", helpers=helpers, run=3):
            results += [op(placed, stream=stream) for stream in streams]
    assert_within_bound(op, results[0].numpy(), x)
    assert len({each.numpy().tobytes() for each in results}) == 1


@pytest.mark.parametrize("run", [1, 40])
def test_long_runs_and_many_of_them(run):
    x = np.repeat(normal((1, 5)), 1 << 20, 0).T
    with ck.force("general", run=run):
        check(ck.rms_norm, x)
        check(ck.rms_norm, np.ascontiguousarray(x))


@pytest.mark.parametrize("transposed", [False, True])
def test_more_runs_than_a_block_totals_at_once_and_some_lanes_have_none(transposed):
    """Most of the sum is in the last runs, which only some lanes of a warp load."""
    x = normal((4, 1042 * 4096))
    x[:, -18 * 4096 :] *= 30
    with ck.force("general", run=1):
        check(ck.rms_norm, np.asfortranarray(x) if transposed else x)
