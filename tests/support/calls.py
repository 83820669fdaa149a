"""A call of every op on NumPy arrays, for the frameworks that wrap them all."""

import numpy as np

import cuda_kernels as ck

from . import cases
from .numerics import normal, rounded


def _some(*shapes, dtype="bfloat16"):
    return [normal(shape, dtype, seed) for seed, shape in enumerate(shapes)]


def _indices(*values):
    return np.array(values, np.int32)


def _row_call(case):
    args, kwargs = case.arguments((3, 5, 80), "bfloat16")
    narrow = {key: v.astype("int32") for key, v in kwargs.items() if key == "positions"}
    return case.op.__name__, args, kwargs | narrow


_QKV = _some((2, 150, 4, 64), (2, 150, 2, 64), (2, 150, 2, 64))
_TOKENS = [each[0, :3] for each in _QKV]
_CACHES = _some((160, 16, 2, 64), (160, 16, 2, 64))
_PAGES = np.arange(160, dtype=np.int32).reshape(2, 80)
_INT8 = [rounded(40 * normal(shape), "int8") for shape in ((200, 256), (136, 256))]
_SLOTS, _STARTS = _indices(17, -1, 3), _indices(0, 40, 150)
_LSE = _some((150, 4), (150, 4), dtype="float32")

# name: the op's name, its arguments and its keywords
CALLS = (
    {case.name: _row_call(case) for case in cases.CASES}
    | {
        "quantize-number": ("quantize", [normal((3, 80)), "int8"], {"scale": 0.02}),
        "rms_norm-empty": ("rms_norm", [normal((0, 80))], {}),
        "linear": (
            "linear",
            _some((2, 100, 256), (272, 256), 272),
            {"activation": "swiglu", "residual": normal((2, 100, 136), "bfloat16")},
        ),
        "linear-int8": (
            "linear",
            _INT8,
            {"x_scale": 0.25, "weight_scale": normal(136), "out_dtype": "float32"},
        ),
        "attention": ("attention", _QKV, {"causal": True, "scale": 0.1}),
        "attention-lse": (
            "attention",
            _QKV,
            {"mask": normal((2, 1, 1, 150)) > 0, "return_lse": True},
        ),
        "varlen_attention": ("varlen_attention", [*(a[0] for a in _QKV), _STARTS, _STARTS], {}),
        "paged_attention": (  # long enough to need scratch
            "paged_attention",
            [_QKV[0][0, :2], *_CACHES, _PAGES, _indices(1200, 37)],
            {"window": 1100},
        ),
        "append_kv": ("append_kv", [*_TOKENS[1:], *_CACHES, _SLOTS], {"k_scale": 2.0}),
        "rope_append_kv": (
            "rope_append_kv",
            [*_TOKENS, *ck.rope_tables(9, 64), _indices(8, 0, 2), *_CACHES, _SLOTS],
            {},
        ),
        "merge_attention": ("merge_attention", [_QKV[0][0], _LSE[0], _QKV[0][1], _LSE[1]], {}),
        "sample": ("sample", [normal((5, 300))], {"temperature": 0.0}),
    }
)


def converted(name, convert):
    """The call with each array converted from a copy of its own."""
    op, args, kwargs = CALLS[name]

    def each(value):
        return convert(value.copy()) if isinstance(value, np.ndarray) else value

    return op, [each(value) for value in args], {key: each(v) for key, v in kwargs.items()}


def expected(name, on_card):
    """What the plain op returns, and then the caches that it wrote, as a list on the host."""
    op, args, kwargs = converted(name, ck.to_device if on_card else np.asarray)
    returned = getattr(ck, op)(*args, **kwargs)
    results = [] if returned is None else returned if isinstance(returned, tuple) else [returned]
    results = [*results, *(args[-3:-1] if op.endswith("append_kv") else [])]
    return [each.numpy() if isinstance(each, ck.DeviceArray) else each for each in results]


def assert_same_bits(got, wanted):
    for one, other in zip(map(np.asarray, got), map(np.asarray, wanted), strict=True):
        assert (one.dtype, one.shape) == (other.dtype, other.shape)
        assert one.tobytes() == other.tobytes()
