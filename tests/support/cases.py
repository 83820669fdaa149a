"""Arguments for each op, and a width for each regime, for the compile tests and the GPU tests."""

import cuda_kernels as ck

from .numerics import normal

# Aligned widths. Three more columns make each regime's ragged form.
REDUCING = {"narrow": 72, "ordinary": 1544, "few_rows": 1544, "wide": 20008, "general": 20008}
ELEMENTWISE = {"tiled": 1544, "general": 20008}


def _rms_norm(shape, dtype):
    return (normal(shape, dtype), normal(shape[-1], dtype, 1)), {"weight_offset": 0.5}


def _add_rms_norm(shape, dtype):
    return (normal(shape, dtype), normal(shape, dtype, 1), normal(shape[-1], dtype, 2)), {}


def _gated(shape, dtype):
    return (normal(shape, dtype, scale=4), normal(shape, dtype, 1)), {}


def _cast(shape, dtype):
    return (normal(shape, dtype, scale=100), "float8_e4m3fn"), {}


# op: what makes its arguments from a shape and a dtype, and its regimes
OPS = {
    ck.rms_norm: (_rms_norm, REDUCING),
    ck.add_rms_norm: (_add_rms_norm, REDUCING),
    ck.swiglu: (_gated, ELEMENTWISE),
    ck.cast: (_cast, ELEMENTWISE),
}


def arguments(op, shape, dtype):
    return OPS[op][0](shape, dtype)


def regimes():
    """List (op, regime, width) for every regime of every op."""
    return [
        (op, regime + suffix, width + extra)
        for op, (_, widths) in OPS.items()
        for regime, width in widths.items()
        for suffix, extra in (("", 0), ("_ragged", 3))
    ]


def name(value):
    return getattr(value, "__name__", None)
