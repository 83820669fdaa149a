"""4-bit and block-scaled operands, and what compiles them."""

import numpy as np

import cuda_kernels as ck
from cuda_kernels.build import nvrtc

from .numerics import normal, rounded

# name: the format, and the options of `from_float`
FORMS = {
    "int4": ("int4", {}),
    "symmetric": ("int4", {"group": 64, "symmetric": True}),
    "small groups": ("int4", {"group": 32}),
    "mxfp4": ("mxfp4", {}),
}


def quantized(shape, form="int4", seed=1):
    """Each group of 32 has a size of its own, so that a scale taken for another shows."""
    sizes = 2 ** np.random.default_rng(seed).uniform(-2, 1, (*shape[:-1], shape[-1] // 32))
    values = normal(shape, seed=seed, scale=shape[-1] ** -0.5) * sizes.repeat(32, -1)
    name, options = FORMS[form]
    return ck.QuantizedWeight.from_float(rounded(values, "bfloat16"), name, **options)


def parts(weight, name="weight"):
    """As the plain arrays that an op gets for it."""
    names = (name, f"{name}_scale", f"{name}_zero", f"{name}_order")
    return {key: each for key, each in zip(names, weight.arrays, strict=True) if each is not None}


def blocks(m, shape, dtype="float8_e4m3fn"):
    """`x` of this dtype and an fp8 weight, with scales along k for what has 8 bits."""
    *outer, n, k = shape
    rng, groups = np.random.default_rng(2), -(-k // 128)
    given = {"x": normal((m, k), dtype), "weight": normal(shape, "float8_e4m3fn", 1)}
    given["weight_scale"] = np.float32(rng.uniform(0.3, 3, (*outer, -(-n // 128), groups)) / k**0.5)
    if "8" in dtype:
        given["x_scale"] = np.float32(rng.uniform(0.3, 3, (m, groups)))
    return given


def assert_compiles(op, *args, like="sm_90a", regime=None, spills=0, **kwargs):
    with ck.force(regime, like=like):
        plan = ck.explain(op, *args, **kwargs)
    for unit in plan.units:
        assert max(nvrtc.compile_unit(unit, like).local_bytes.values()) <= spills
    return plan
