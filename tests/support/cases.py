"""Arguments for each op, and a width for each regime, for the compile tests and the GPU tests."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

import cuda_kernels as ck
from cuda_kernels import cards

from .numerics import normal, rounded

# Both majors compile for Hopper, and they share out the other cards.
_BY_12 = ("sm_75", "sm_120")
ARCHS = [
    arch
    for arch in cards.TYPICAL
    if arch == "sm_90a" or (arch in _BY_12) == (ck.runtime.MAJOR == 12)
]


def _with_ragged(widths):
    return widths | {f"{regime}_ragged": width + 6 for regime, width in widths.items()}


REDUCING = {"narrow": 80, "ordinary": 1552, "few_rows": 1552, "wide": 20016, "general": 20016}
ELEMENTWISE = {"tiled": 1552, "general": 20016}
WHOLE_ROWS, PIECES = _with_ragged(REDUCING), _with_ragged(ELEMENTWISE)


@dataclass(frozen=True)
class Case:
    op: Callable
    make: Callable  # (args, kwargs) from a shape and a dtype
    regimes: dict  # a width for each
    variant: str = ""
    fit: Callable = lambda width: width  # the nearest width that the op takes

    @property
    def name(self):
        return self.op.__name__ + self.variant

    def arguments(self, shape, dtype):
        return self.make((*shape[:-1], self.fit(shape[-1])), dtype)


def arrays(*kinds, **kwargs):
    """Make arguments that are rows ("x"), wide-ranging rows ("X"), weights ("w") or constants."""

    def make(shape, dtype):
        sizes = {"x": (shape, 1), "X": (shape, 3), "w": (shape[-1], 1)}
        made = [
            normal(sizes[kind][0], dtype, seed, sizes[kind][1]) if kind in sizes else kind
            for seed, kind in enumerate(kinds)
        ]
        return tuple(made), kwargs

    return make


def integers(shape, high, dtype="int32"):
    return np.random.default_rng(5).integers(0, high, shape).astype(dtype)


def rotation(*kinds, interleaved=False, share=0.5, picked=False):
    """Tables of true rotations, whose width is `share` of the rows'."""

    def make(shape, dtype):
        rows, width = (7,) if picked else shape[:-1], shape[-1]
        angles = normal((*rows, width // 2 if share == 1 else int(width * share)), seed=3, scale=3)
        if share == 1:
            angles = angles.repeat(2, -1) if interleaved else np.concatenate([angles] * 2, -1)
        tables = [rounded(f(angles), "float32" if picked else dtype) for f in (np.cos, np.sin)]
        kwargs = {"positions": integers(shape[:-1], 7, "int64")} if picked else {}
        return (*arrays(*kinds)(shape, dtype)[0], *tables), kwargs | {"interleaved": interleaved}

    return make


def _cross_entropy(shape, dtype):
    return (normal(shape, dtype, scale=3), integers(shape[:-1], shape[-1])), {}


def _embedding(shape, dtype):
    return (normal((9, shape[-1]), dtype), integers(shape[:-1], 9)), {}


def _given_scale(shape, dtype):
    return (normal(shape, dtype), "int8"), {"scale": np.abs(normal((*shape[:-1], 1))) / 50}


def _dequantize(shape, dtype):
    q = rounded(normal(shape, scale=100), "float8_e4m3fn")
    return (q, normal((*shape[:-1], 1), seed=1), dtype), {}


def _even(width):
    return width + width % 2


def _order(width):
    orders = [odd << power for odd in (1, 12, 20, 28) for power in range(16)]
    return max(order for order in orders if order <= min(width, 32768))


CASES = [
    Case(ck.rms_norm, arrays("x", "w", weight_offset=0.5), WHOLE_ROWS),
    Case(ck.add_rms_norm, arrays("x", "x", "w"), WHOLE_ROWS),
    Case(ck.layer_norm, arrays("x", "w", "w"), WHOLE_ROWS),
    Case(ck.add_layer_norm, arrays("x", "x", "w", "w"), WHOLE_ROWS),
    Case(ck.adaln, arrays("x", "x", "w"), WHOLE_ROWS),
    Case(ck.adaln, arrays("x", "w", "x", norm="layer"), {"ordinary": 1552}, "-layer"),
    Case(ck.rope, rotation("x"), PIECES),
    Case(ck.rope, rotation("x", interleaved=True, share=0.25, picked=True), PIECES, "-part", _even),
    Case(ck.rms_norm_rope, rotation("x", "w", picked=True), WHOLE_ROWS),
    Case(ck.rms_norm_rope, rotation("x", "w", interleaved=True, share=1), REDUCING, "-full", _even),
    Case(ck.silu, arrays("X"), PIECES),
    Case(ck.gelu, arrays("X"), PIECES),
    Case(ck.swiglu, arrays("X", "x"), PIECES),
    Case(ck.geglu, arrays("X", "x", approximate=True), PIECES),
    Case(ck.softmax, arrays("X", scale=0.75), WHOLE_ROWS),
    Case(ck.log_softmax, arrays("X", scale=-1.5), WHOLE_ROWS),
    Case(ck.cross_entropy, _cross_entropy, WHOLE_ROWS),
    Case(ck.embedding, _embedding, PIECES),
    Case(ck.hadamard, arrays("x"), {"narrow": 320, "ordinary": 6144, "general": 3584}, "", _order),
    Case(ck.hadamard, arrays("x", block=2, scale=0.5), PIECES, "-block", _even),
    Case(ck.quantize, arrays("x", "float8_e4m3fn"), WHOLE_ROWS),
    Case(ck.quantize, _given_scale, PIECES, "-given"),
    Case(ck.dequantize, _dequantize, PIECES),
    Case(ck.cast, arrays("X", "float8_e5m2"), PIECES),
]
BY_NAME = {case.name: case for case in CASES}
REGIMES = [(case, regime, width) for case in CASES for regime, width in case.regimes.items()]
