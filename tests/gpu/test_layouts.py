"""Widths, strides, alignment and sizes that the row engine has to get right."""

import numpy as np
import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st
from support import cases
from support.chains import VIEWS, viewed
from support.guarded import Guarded, check
from support.numerics import FLOATS, assert_within_bound, normal

import cuda_kernels as ck
from cuda_kernels.dispatch import registry
from cuda_kernels.engines.rows import planner

pytestmark = pytest.mark.gpu

EDGES = [8, 256, 512, 1024, 4096, 16384, 32768, 131072, 262144]


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("edge", EDGES)
def test_widths_around_each_threshold(edge, dtype):
    for width in (edge - 7, edge - 1, edge, edge + 1, edge + 8):
        for rows in (3, 150) if edge <= 32768 else (3,):
            check(ck.rms_norm, normal((rows, width), dtype), normal(width, dtype, 1))


@pytest.mark.parametrize("width", [262144, 1 << 20, (1 << 22) + 5])
def test_very_wide_rows(width):
    rows = 140 if width == 262144 else 2
    check(ck.rms_norm, normal((rows, width), "bfloat16"), normal(width, "float32", 1))


@pytest.mark.parametrize("case", cases.CASES)
@pytest.mark.parametrize("view", ["sliced", "transposed", "reversed rows", "reversed columns"])
def test_views_of_inputs_and_results(case, view):
    args, kwargs = case.arguments((3, 5, 1040), "float16")
    args = [viewed(view, each) for each in args]
    kwargs = {name: viewed(view, each) for name, each in kwargs.items()}
    check(case.op, *args, out_like=None if view == "sliced" else VIEWS[view], **kwargs)


@pytest.mark.sanitized
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("width", [5, 1040])
def test_every_misalignment(width, dtype):
    args, _ = cases.BY_NAME["add_rms_norm"].arguments((4, width), dtype)
    for offset in range(1, 16):
        check(ck.add_rms_norm, *args, offsets=[offset] * 5)
        check(ck.add_rms_norm, *args, offsets=[offset, 0, offset, 0, offset])


@pytest.mark.parametrize("case", cases.CASES)
def test_random_layouts(case):
    @seed(case.name)
    @settings(max_examples=7)
    @given(st.data())
    def attempt(data):
        leading = data.draw(st.lists(st.integers(1, 4), max_size=4))
        shape = (*leading, data.draw(st.integers(1, 70) | st.integers(1, 20000)))
        args, kwargs = case.arguments(shape, data.draw(st.sampled_from(FLOATS)))
        views = st.sampled_from(list(VIEWS))
        args = [viewed(data.draw(views), each) for each in args]
        offsets = data.draw(st.lists(st.sampled_from([0, 0, 4, 8, 12, 2, 1]), max_size=6))
        check(case.op, *args, offsets=offsets, out_like=VIEWS[data.draw(views)], **kwargs)

    attempt()


def test_broadcasting():
    x = normal((2, 3, 4, 264), "bfloat16")
    for shape in [(), (1,), (4, 1), (3, 1, 264), (2, 1, 4, 264), (5, 1, 1, 1, 264)]:
        check(ck.rms_norm, x, normal(shape, "float32", 1))
        check(ck.add_rms_norm, x, normal(shape, "float32", 1))
        check(ck.swiglu, x, normal(shape, "bfloat16", 1))
    check(ck.rms_norm, np.broadcast_to(x[0, 0, 0], (7, 264)))
    check(ck.swiglu, normal(()), normal((), seed=1))


def test_seven_unmergeable_axes():
    x = normal((3,) * 7 + (24,))[(slice(None, None, 2),) * 7]
    check(ck.rms_norm, x.transpose(6, 5, 4, 3, 2, 1, 0, 7))


def overwrites(case):
    return [each.may_be for each in registry.named(case.op.__name__).contract.outputs]


@pytest.mark.parametrize(
    ("case", "regime", "width"),
    [each for each in cases.REGIMES if all(overwrites(each[0])) and each[0].op is not ck.cast],
)
def test_in_place(case, regime, width):
    args, kwargs = case.arguments((9, width), "float16")
    placed = [Guarded(each) for each in args]
    options = {k: ck.to_device(v) if isinstance(v, np.ndarray) else v for k, v in kwargs.items()}
    outs = tuple(each.array for each in placed[: len(overwrites(case))])
    with ck.force(regime):
        case.op(*(each.array for each in placed), out=outs if outs[1:] else outs[0], **options)
    assert_within_bound(
        case.op, tuple(each.read() for each in placed[: len(outs)]), *args, **kwargs
    )


def test_halves_of_one_array():
    both = normal((37, 2 * 1536), "bfloat16")
    fused = ck.to_device(both)
    ck.swiglu(fused[:, :1536], fused[:, 1536:], out=fused[:, :1536])
    got = fused.numpy()
    assert_within_bound(ck.swiglu, got[:, :1536], both[:, :1536], both[:, 1536:])
    assert got[:, 1536:].tobytes() == both[:, 1536:].tobytes()


@pytest.mark.parametrize("width", [24, 2048, 40000])
def test_a_grid_folded_into_two_dimensions(width, monkeypatch):
    monkeypatch.setattr(planner, "MAX_GRID_X", 16)
    with ck.force(overlap=1):  # for which no template is left from other tests
        check(ck.rms_norm, normal((1003 if width == 24 else 157, width), "float16"))


@pytest.mark.parametrize(
    "shape", [(1 << 24, 136), (1 << 19, 4099), (32771, 65536), (1, 2**31 + 72)]
)
def test_more_than_2_to_the_31_elements(shape):
    """The array repeats a short pattern, so its far end has a result that is cheap to know."""
    rows, width = shape
    pattern = normal((1, width if rows > 1 else 8), "bfloat16")
    x = ck.empty(shape, "bfloat16")
    x.reshape(-1, pattern.size)[...] = pattern
    for op, count in ((ck.rms_norm, 1), (ck.swiglu, 2)):
        y = ck.zeros(shape, "bfloat16")
        op(*[x] * count, out=y)
        pieces = y.reshape(-1, pattern.size)
        for part in (pieces[:2], pieces[len(pieces) // 2 :][:2], pieces[-2:]):
            assert_within_bound(op, part.numpy(), *[pattern] * count)
    del x, y, pieces, part
    ck.trim_memory()
