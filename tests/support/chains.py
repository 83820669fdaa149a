"""Chains of row ops: the fused ops of q8_kernels, and random ones."""

import numpy as np
from hypothesis import strategies as st

import cuda_kernels as ck
from cuda_kernels.core import dtypes

from .numerics import FLOATS, as_tuple, assert_rounds_from, exact_results, normal

FP8 = "float8_e4m3fn"


def integers(shape, high, dtype="int32"):
    return np.random.default_rng(5).integers(0, high, shape).astype(dtype)


class Exact:
    """Stands in for the package: the same ops, one after another, in float64."""

    def __getattr__(self, name):
        def op(*args, **kwargs):
            results = exact_results(getattr(ck, name), *args, **kwargs)
            return results if len(results) > 1 else results[0]

        return op

    def quantize(self, x, dtype, scale=None, group=None):
        """Leave the quotient unrounded, so that the comparison can allow for a near tie."""
        if scale is None:
            scale = exact_results(ck.quantize, x, dtype, group=group)[1]
        return x / np.repeat(
            np.atleast_1d(scale), x.shape[-1] // np.atleast_1d(scale).shape[-1], -1
        ), scale

    def cast(self, x, dtype):
        return x


def assert_chain_matches(got, chain, *args, error=2e-5):
    """Hold each result to `error` times the largest size in its row, before its rounding."""
    wide = [
        dtypes.exact(a)
        if isinstance(a, np.ndarray) and a.dtype.name not in ("int32", "int64")
        else a
        for a in args
    ]
    for result, exact in zip(as_tuple(got), as_tuple(chain(Exact(), *wide)), strict=True):
        assert result.shape == exact.shape
        slack = error * np.abs(exact).max(axis=-1, keepdims=True)
        if result.dtype == np.int8:
            assert (np.abs(result - exact.clip(-127, 127)) <= 0.5 + slack).all()
        else:
            assert_rounds_from(result, exact, slack, noise=0.25)


def fused(chain, count):
    """Fuse `chain(ck, a, b, ...)` for so many arguments."""
    names = ", ".join(f"a{index}" for index in range(count))
    return ck.fuse(eval(f"lambda {names}: chain(ck, {names})", {"chain": chain, "ck": ck}))


def _ltx(width, dtype="bfloat16"):
    table = normal((2, 1, 6, width), dtype, 1, 0.3)
    angles = normal((2, 5, width // 2), seed=2).repeat(2, -1)
    return {
        "x": normal((2, 5, width), dtype),
        "q": ck.quantize(normal((2, 5, width)), "int8")[0],
        "q_scale": np.abs(normal((2, 5, 1), seed=3)),
        "scale": table[:, :, 1],
        "shift": table[:, :, 0],
        "weight": normal(width, dtype, 4),
        "cos": np.cos(angles),
        "sin": np.sin(angles),
    }


def _rotated(ck, x, weight, cos, sin):
    return ck.rms_norm_rope(x, weight, cos, sin, eps=1e-5, interleaved=True)


# name: the chain, and its arguments among those of `_ltx`
Q8_KERNELS = {
    "hadamard, int8": (lambda ck, x: ck.quantize(ck.hadamard(x), "int8"), "x"),
    "hadamard, fp8": (lambda ck, x: ck.cast(ck.hadamard(x), FP8), "x"),
    "dequantize, hadamard": (
        lambda ck, q, scale: ck.hadamard(ck.dequantize(q, scale, "bfloat16")),
        "q q_scale",
    ),
    "gelu, hadamard, int8": (
        lambda ck, x: ck.quantize(ck.hadamard(ck.gelu(x, approximate=True)), "int8"),
        "x",
    ),
    "gelu, hadamard, fp8": (
        lambda ck, x: ck.cast(ck.hadamard(ck.gelu(x, approximate=True)), FP8),
        "x",
    ),
    "modulate, hadamard, int8": (
        lambda ck, x, a, b: ck.quantize(ck.hadamard(ck.adaln(x, a, b, eps=1e-7)), "int8"),
        "x scale shift",
    ),
    "modulate, hadamard, fp8": (
        lambda ck, x, a, b: ck.cast(ck.hadamard(ck.adaln(x, a, b, eps=1e-7)), FP8),
        "x scale shift",
    ),
    "norm, rope": (_rotated, "x weight cos sin"),
    "norm, rope, fp8": (lambda ck, *args: ck.cast(_rotated(ck, *args), FP8), "x weight cos sin"),
}


def q8_kernel(name, width):
    chain, names = Q8_KERNELS[name]
    arrays = _ltx(width)
    return chain, [arrays[each] for each in names.split()]


def _special(width):
    x, w = normal((3, 4, width), "float16"), normal(width, "float32", 1)
    ids, tables = integers((3, 4), 9), ck.rope_tables(9, width)
    groups = np.abs(normal((3, 4, width // 24), seed=2))
    return {
        "lookup": (
            lambda ck, table, ids, w: ck.add_rms_norm(ck.embedding(table, ids) * 3, w, w),
            [normal((9, width), "bfloat16"), ids, w],
        ),
        "weighted loss": (
            lambda ck, x, ids, mask: (ck.cross_entropy(x / 2, ids) * mask + 1, ck.softmax(x)),
            [x, ids, normal(4, seed=1)],
        ),
        "groups in and out": (
            lambda ck, q, s: ck.quantize(
                ck.layer_norm(ck.dequantize(q, s, "float32")), FP8, group=32
            ),
            [ck.cast(x * 9, "int8"), groups],
        ),
        "rows split into groups": (
            lambda ck, x, w: ck.quantize(
                ck.hadamard(ck.swiglu(x, x) * w, block=12), "int8", group=48
            ),
            [x, w],
        ),
        "scale used again": (
            lambda ck, x: (x / ck.quantize(x, "int8")[1], ck.quantize(x, FP8)[1] * 2),
            [x],
        ),
        "half-split, hadamard": (
            lambda ck, x, c, s, at: ck.quantize(
                ck.hadamard(ck.rope(x, c, s, positions=at), block=64), "int8", group=16
            ),
            [x, *tables, ids],
        ),
        "numbers": (
            lambda ck, x, a, eps: ck.quantize(-ck.rms_norm(x, eps=eps) / (1 + a * a), FP8, scale=a)[
                0
            ],
            [x, 0.75, 0.5],
        ),
    }


SPECIAL = list(_special(384))


def special(name, width=384):
    return _special(width)[name]


# Steps that do not magnify the error of their input. Each takes the value so far and two arrays.
STEPS = {
    "add": lambda ck, v, a, w: v + a,
    "scale": lambda ck, v, a, w: 0.5 - v * w / 3,
    "rms_norm": lambda ck, v, a, w: ck.rms_norm(v, eps=0.25),
    "layer_norm": lambda ck, v, a, w: ck.layer_norm(v, eps=0.25) + 2,
    "silu": lambda ck, v, a, w: ck.silu(v),
    "gelu": lambda ck, v, a, w: ck.gelu(v) + 1,
    "softmax": lambda ck, v, a, w: ck.softmax(v, scale=0.5),
    "log_softmax": lambda ck, v, a, w: ck.log_softmax(v) - 1,
    "hadamard": lambda ck, v, a, w: ck.hadamard(v, block=min(v.shape[-1] & -v.shape[-1], 128)),
}
ENDINGS = {
    "plain": lambda ck, v, a: v,
    "two": lambda ck, v, a: (ck.cast(v, "bfloat16"), v * a),
    "int8": lambda ck, v, a: ck.quantize(v, "int8"),
    "groups": lambda ck, v, a: ck.quantize(v, FP8, group=min(v.shape[-1] & -v.shape[-1], 256)),
}
VIEWS = {
    "plain": lambda a: a,
    "sliced": lambda a: np.pad(a, [(0, 0)] * (a.ndim - 1) + [(3, 2)])[..., 3:-2],
    "every other": lambda a: np.repeat(a, 2, axis=-1)[..., ::2],
    "transposed": np.asfortranarray,
    "reversed rows": lambda a: a[::-1].copy()[::-1],
    "reversed columns": lambda a: a[..., ::-1].copy()[..., ::-1],
}


def viewed(view, value):
    return VIEWS[view](value) if isinstance(value, np.ndarray) and value.ndim else value


@st.composite
def random_chains(draw):
    """Draw a chain with its arguments."""
    steps = draw(st.lists(st.sampled_from(list(STEPS)), min_size=1, max_size=4))
    ending = draw(st.sampled_from(list(ENDINGS)))
    width = draw(
        st.integers(1, 300) | st.integers(1, 600).map(lambda n: 64 * n) | st.integers(1, 70000)
    )
    shape = (*draw(st.lists(st.integers(1, 3), max_size=2)), width)
    other = draw(st.sampled_from([shape, shape[-1:], (*shape[:-1], 1)]))
    views = st.sampled_from(["plain", "plain", *VIEWS])
    args = [
        viewed(draw(views), normal(each, draw(st.sampled_from(FLOATS)), seed))
        for seed, each in enumerate((shape, other, shape[-1:]))
    ]

    def chain(ck, x, a, w):
        for step in steps:
            x = STEPS[step](ck, x, a, w)
        return ENDINGS[ending](ck, x, a)

    chain.__qualname__ = f"{steps}, {ending}"
    return chain, args
