"""Widths, strides, alignment and sizes that the row engine has to get right."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import cases
from support.guarded import Guarded, check
from support.numerics import FLOATS, assert_within_bound, normal

import cuda_kernels as ck
from cuda_kernels.rows import planner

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


VIEWS = {
    "sliced": lambda a: np.pad(a, [(0, 0)] * (a.ndim - 1) + [(3, 2)])[..., 3:-2],
    "every other": lambda a: np.repeat(a, 2, axis=-1)[..., ::2],
    "transposed": np.asfortranarray,
    "reversed rows": lambda a: a[::-1].copy()[::-1],
    "reversed columns": lambda a: a[..., ::-1].copy()[..., ::-1],
    "plain": lambda a: a,
}


@pytest.mark.parametrize("op", cases.OPS, ids=cases.name)
@pytest.mark.parametrize("view", VIEWS)
def test_views_of_inputs_and_results(op, view):
    args, kwargs = cases.arguments(op, (3, 5, 1032), "float16")
    viewed = [VIEWS[view](a) if isinstance(a, np.ndarray) else a for a in args]
    check(op, *viewed, **kwargs)
    check(op, *args, out_like=VIEWS[view], **kwargs)


@pytest.mark.sanitized
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("width", [5, 1040])
def test_every_misalignment(width, dtype):
    args, _ = cases.arguments(ck.add_rms_norm, (4, width), dtype)
    for offset in range(1, 16):
        check(ck.add_rms_norm, *args, offsets=[offset] * 5)
        check(ck.add_rms_norm, *args, offsets=[offset, 0, offset, 0, offset])


@pytest.mark.parametrize("seed", range(4))
def test_random_layouts(seed):
    @settings(max_examples=12)
    @given(st.data())
    def attempt(data):
        op = list(cases.OPS)[seed % len(cases.OPS)]
        leading = data.draw(st.lists(st.integers(1, 4), max_size=4))
        shape = (*leading, data.draw(st.integers(1, 70) | st.integers(1, 40000)))
        args, kwargs = cases.arguments(op, shape, data.draw(st.sampled_from(FLOATS)))
        views = st.sampled_from(list(VIEWS.values()))
        args = [data.draw(views)(a) if isinstance(a, np.ndarray) else a for a in args]
        offsets = data.draw(st.lists(st.sampled_from([0, 0, 4, 8, 12, 2, 1]), max_size=6))
        check(op, *args, offsets=offsets, out_like=data.draw(views), **kwargs)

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


@pytest.mark.parametrize(("op", "regime", "width"), cases.regimes(), ids=cases.name)
def test_in_place(op, regime, width):
    args, kwargs = cases.arguments(op, (9, width), "float16")
    contract = ck.dispatch.named(op.__name__).contract
    if op is ck.cast:
        args = (args[0], "bfloat16")
    placed = [Guarded(a, 2 * i) if isinstance(a, np.ndarray) else a for i, a in enumerate(args)]
    arrays = [each.array if isinstance(each, Guarded) else each for each in placed]
    count = len(contract.outputs)
    outs = [a.view("bfloat16") if op is ck.cast else a for a in arrays[:count]]
    with ck.force(regime):
        op(*arrays, out=tuple(outs) if count > 1 else outs[0], **kwargs)
    got = tuple(each.read().view(out.dtype) for each, out in zip(placed, outs, strict=False))
    assert_within_bound(op, got, *args, **kwargs)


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
