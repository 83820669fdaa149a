"""Calls to differentiate, and the judge of their gradients against torch's autograd in float64."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import torch
from scipy import special

import cuda_kernels as ck

from . import cases, epilogues, experts, idioms, trees
from .attention import dense, offsets
from .numerics import as_tuple, assert_rounds_from, normal
from .oracles import IN_TORCH, doubles
from .tensors import Tensor, in_torch

# Of the largest gradient nearby. Between GEMMs, gradients are rounded to their operands' dtype.
ARITHMETIC, ROUNDED = 2e-5, {"float32": 1e-4, "float16": 2.0**-9, "bfloat16": 2.0**-6}


def has_floats(value):
    return isinstance(value, np.ndarray) and "float" in value.dtype.name


@dataclass
class Call:
    """All arrays come by position. `named` has the keywords that the last ones stand for."""

    op: Callable
    oracle: Callable
    args: tuple
    options: dict = field(default_factory=dict)
    named: tuple = ()
    error: float = ARITHMETIC

    def bound(self, op):
        def call(*args):
            count = len(args) - len(self.named)
            return op(
                *args[:count], **dict(zip(self.named, args[count:], strict=True)), **self.options
            )

        return call

    def later(self, results):
        """A gradient for each result that has floats."""
        return [
            normal(tuple(each.shape), dtype, 50 + i)
            if "float" in (dtype := str(each.dtype).removeprefix("torch."))
            else None
            for i, each in enumerate(as_tuple(results))
        ]

    def exact(self, later, y=None):
        args = [doubles(each) for each in self.args]
        leaves = [
            a.requires_grad_() for a, own in zip(args, self.args, strict=True) if has_floats(own)
        ]
        pairs = zip(as_tuple(self.bound(self.oracle)(*args)), later, strict=True)
        total = sum((y * doubles(dy))[y.isfinite()].sum() for y, dy in pairs if dy is not None)
        if y is not None and self.op in (ck.attention, ck.varlen_attention):
            total += self._of_rounding(args, doubles(y), doubles(later[0]))
        found = iter(
            torch.autograd.grad(total + 0 * leaves[0].sum(), leaves, materialize_grads=True)
        )
        return [next(found).numpy() if has_floats(each) else None for each in self.args]

    def _of_rounding(self, args, y, dy):
        """Attention's backward pass reads the rounded `y`, which acts as a gradient of `lse`."""
        exact, lse = replace(self, options=self.options | {"return_lse": True}).bound(self.oracle)(
            *args
        )
        apart = y - exact.detach()
        assert apart.abs().max() <= self.error * exact.abs().max() / 2
        return -((dy * apart).sum(-1) * lse)[lse.isfinite()].sum()

    def judge(self, gradients, later, y=None):
        """`y` is the first result of the forward pass."""
        for got, exact, given in zip(gradients, self.exact(later, y), self.args, strict=True):
            if exact is None:
                assert got is None
                continue
            assert (got.shape, got.dtype) == (given.shape, given.dtype)
            size = np.abs(np.atleast_1d(exact))
            # A short row may all be small by chance, but its terms are not.
            nearby = np.maximum(size.max(-1, keepdims=True, initial=0), size.max(initial=0) / 4)
            if size.size < 16:
                nearby = np.maximum(nearby, max(np.size(each) for each in later) ** 0.5 / size.size)
            slack = self.error * np.maximum(nearby, 0.01)
            assert_rounds_from(
                np.asarray(got), exact, slack.reshape(-1)[0] if not exact.ndim else slack, 1 / 8
            )

    def check(self, place=lambda array: array, fetch=np.asarray):
        """Through `vjp`, twice. `place` puts an array where it is to run."""
        args = [place(each) if isinstance(each, np.ndarray) else each for each in self.args]
        results, pullback = ck.vjp(self.bound(self.op), *args)
        later = self.later(results)
        given = tuple(None if each is None else place(each) for each in later)
        first, second = (
            [
                None if e is None else fetch(e)
                for e in pullback(given if isinstance(results, tuple) else given[0])
            ]
            for _ in range(2)
        )
        self.judge(first, later, fetch(as_tuple(results)[0]))
        assert all(
            a is None or a.tobytes() == b.tobytes() for a, b in zip(first, second, strict=True)
        )
        return results


def of_op(op, *args, error=ARITHMETIC, **options):
    named = tuple(name for name, each in options.items() if isinstance(each, np.ndarray))
    arrays = [options.pop(name) for name in named]
    return Call(op, IN_TORCH[op], (*args, *arrays), options, named, error)


def of_function(function, *args, error=ARITHMETIC):
    return Call(ck.fuse(function), in_torch(function), args, error=error)


def row_op(case, shape, dtype):
    args, options = case.arguments(shape, dtype)
    return of_op(case.op, *args, **options)


ROW_OPS = [
    each
    for each in cases.CASES
    if each.op not in (ck.quantize, ck.cast, ck.dequantize) and each.op in IN_TORCH
]


def _softly(x, w):
    return np.exp(x * w - 1) / np.exp(w).sum()


def _every_function(x, y):
    small, large = np.tanh(x) * 0.9, 1.1 + y * y
    first = np.arcsin(small) + 2 * np.arccos(small) + np.arctanh(small) + np.arccosh(large)
    second = np.sinh(x) + np.cosh(y) + np.arcsinh(x) + np.tan(small) + np.arctan2(x, large)
    third = np.cbrt(large) + np.log10(large) + np.copysign(x, y) + x % large + large**small
    return first, second, third + np.degrees(+x) / 50 + special.xlog1py(x, large) + np.fmin(x, y)


# Beyond the idioms, each takes one more way from a gradient to an argument.
FUNCTIONS = {
    **{
        n: f
        for n, f in idioms.IDIOMS.items()
        if n not in ("counts", "accuracy", "bytes", "cleaned", "deviance")
    },
    "every function": _every_function,
    "a normalised weight": _softly,
    "for each sequence": lambda x, y: x * (1 + y[:, :1]) + np.sin(y[:, 1:2]),
    "for each place": lambda x, y: x * y[0] + y[1, :, :1],
    "pooled": lambda x, y: (np.tanh(x).mean(1) * y[:, 0], x.max(1)),
    "products": lambda x: ((1 + x / 99).prod(-1), (1 + x[..., :1] / 99).prod((0, 1))),
    "a ratio of totals": lambda x, w: (x * x).sum((0, 1)) / np.abs(x).sum() * w,
    "mirrored": lambda x: x * x[..., ::-1] + x[:1],
    "halves and every other": lambda x, y: (x.std(-1, keepdims=True) - y, np.sin(y)[..., ::2]),
    "unused": lambda x, y: np.floor(x) + x[..., :1],
    "one number": lambda x, w: np.exp(x * w[0]).sum(-1) + w[1],
}


def function(name, *sizes):
    return of_function(FUNCTIONS[name], *idioms.arguments(FUNCTIONS[name], *sizes))


def epilogue(name, m, n, k, dtype):
    plain = epilogues.EPILOGUES[name]
    return of_function(plain, *epilogues.arguments(plain, m, n, k, dtype), error=ROUNDED[dtype])


def linear(activation, dtype, m=40, n=48, k=56):
    given = epilogues.linear_arguments(m, activation or "", dtype, dtype, n, k)
    given |= {"activation": activation, "normalize": activation in ("silu", "geglu")}
    if activation in ("swiglu", "gelu_tanh", None):  # as models have it
        given = {name: given[name] for name in ("x", "weight", "bias", "activation", "residual")}
    return of_op(
        ck.linear,
        given.pop("x"),
        given.pop("weight"),
        given.pop("bias"),
        **given,
        error=ROUNDED[dtype],
    )


def tree(seed, widest):
    """None if no gradient is defined throughout."""
    found = trees.tree(seed, widest)
    scope = {"erf": special.erf, "sigmoid": special.expit, "rsqrt": lambda a: a**-0.5}
    ours, kept = ck.fuse(found.function), {name: trees.SCOPE[name] for name in scope}

    def oracle(*args):
        trees.SCOPE.update(scope)
        try:
            return in_torch(found.function)(*args)
        finally:
            trees.SCOPE.update(kept)

    call, Tensor.all_finite = Call(ours, oracle, (*found.arguments,), error=2e-4), True
    later = call.later(ours(*found.arguments))
    if all(each is None for each in later):
        return None
    exact = [each for each in call.exact(later) if each is not None]
    tame = all(np.abs(each).max() < 3e4 for each in exact)
    return call if Tensor.all_finite and tame else None


def _attention(dtype="bfloat16", sizes=(2, 70, 90, 4, 2, 32), **options):
    return of_op(ck.attention, *dense(*sizes, dtype), error=ROUNDED[dtype], **options)


def _packed(**options):
    q, k, v = (each[0] for each in dense(1, 150, 220, 4, 2, 32))
    starts = offsets([3, 70, 0, 66])[1:], offsets([10, 130, 5, 60])[1:]
    return of_op(ck.varlen_attention, q, k, v, *starts, error=ROUNDED["bfloat16"], **options)


def _loss(dtype, weight_dtype=None, **options):
    x, weight = normal((3, 11, 40), dtype), normal((300, 40), dtype, 1, 0.3)
    targets = np.random.default_rng(0).integers(0, 300, (3, 11))
    targets[1, 4:] = -100
    given = x, weight.astype(weight_dtype or dtype), targets
    return of_op(ck.linear_cross_entropy, *given, error=ROUNDED[dtype], **options)


def _product(op, *shapes, dtypes=("bfloat16", "bfloat16"), **options):
    a, b = (normal(shape, dtypes[0], seed) for seed, shape in enumerate(shapes))
    b = normal(b.shape, "int8", 1, 9) if dtypes[1] == "int8" else b.astype(dtypes[1])
    return of_op(op, a, b, error=ROUNDED[dtypes[0]], **options)


def _grouped(dtype, activation=None):
    given = (
        normal((90, 40), dtype),
        normal((4, 48, 40), dtype, 1, 0.2),
        offsets([3, 70, 0, 1, 9])[1:],
    )
    bias = normal((4, 48), seed=2)
    return of_op(ck.grouped_linear, *given, bias, activation=activation, error=ROUNDED[dtype])


def _moe(dtype, biased, **options):
    given = experts.arguments((2, 25), 40, 24, 5, 3, dtype, biased)
    return of_op(
        ck.moe, *map(given.pop, experts.POSITIONAL), **given, **options, error=ROUNDED[dtype]
    )


_ROWS = normal((3, 20, 64))
OTHERS = {
    **{
        f"linear-{each}": partial(linear, each, "bfloat16")
        for each in (None, "relu", "gelu_tanh", "swiglu")
    },
    "linear-geglu": partial(linear, "geglu", "float32"),
    "linear-silu": partial(linear, "silu", "float16"),
    "linear-gelu": partial(linear, "gelu", "float32"),
    "linear-float32 weight": lambda: _product(
        ck.linear, (2, 9, 24), (16, 24), dtypes=("bfloat16", "float32")
    ),
    "linear-int8 weight": lambda: _product(
        ck.linear, (9, 32), (16, 32), dtypes=("float16", "int8"), weight_scale=normal(16)
    ),
    "matmul": lambda: _product(ck.matmul, (2, 9, 24), (24, 17)),
    "matmul-broadcast": lambda: _product(ck.matmul, (3, 1, 9, 24), (2, 24, 16)),
    "matmul-vector": lambda: _product(ck.matmul, (24,), (2, 24, 16)),
    "attention": lambda: _attention(causal=True),
    "attention-float32": lambda: _attention("float32", window=20, softcap=2.0, scale=0.5),
    "attention-lse": lambda: _attention(
        "float16", (2, 90, 70, 4, 1, 24), causal=True, return_lse=True
    ),
    "attention-radius": lambda: _attention(radius=9, mask=normal((2, 1, 1, 90)) > -1),
    "attention-bias": lambda: _attention(mask=normal((4, 70, 90), "bfloat16", 5), causal=True),
    "attention-functions": lambda: _attention(
        score_mod=lambda s, b, h, q, k: np.tanh(s) * (h + 1) + 0.01 * (k - q),
        mask_mod=lambda b, h, q, k: (q // 16 + b) % 3 != k // 16 % 3,
    ),
    "packed": lambda: _packed(causal=True),
    "packed-functions": lambda: _packed(score_mod=lambda s, b, h, q, k: s * np.cos(b + k / 9)),
    "loss": lambda: _loss("bfloat16"),
    "loss-capped": lambda: _loss("float16", "float32", softcap=3.0, return_lse=True),
    "top_k": lambda: of_op(ck.top_k, _ROWS, 5),
    "route": lambda: of_op(ck.route, _ROWS, 4, normalize=False),
    "route-sigmoid": lambda: of_op(ck.route, _ROWS, 3, score="sigmoid", scale=2.5),
    "grouped": lambda: _grouped("bfloat16"),
    "grouped-gated": lambda: _grouped("float32", "geglu_tanh"),
    "moe": lambda: _moe("bfloat16", False),
    "moe-function": lambda: _moe("float32", True, activation=experts.clamped_swiglu),
    "merge": lambda: of_op(
        ck.merge_attention, _ROWS, normal((3, 20), seed=1), _ROWS[::-1], normal((3, 20), seed=2)
    ),
    "adaln": lambda: of_op(ck.adaln, _ROWS, normal((3, 1, 64), seed=1), normal((3, 1, 64), seed=2)),
    "cast": lambda: of_op(ck.cast, _ROWS, "bfloat16"),
    "dequantize": lambda: of_op(
        ck.dequantize, normal((5, 64), "int8", 0, 9), normal((5, 4)), "float32"
    ),
    "embedding": lambda: of_op(ck.embedding, _ROWS[0], np.int32([[3, 19, 3], [3, 0, 19]])),
    "rope-shared": lambda: of_op(
        ck.rope, _ROWS, *(normal((20, 16), seed=s) for s in (1, 2)), interleaved=False
    ),
    "rope-channels": lambda: of_op(
        ck.rope, _ROWS, *(normal((20, 64), seed=s) for s in (1, 2)), interleaved=False
    ),
    "rope-neighbours": lambda: of_op(
        ck.rope, _ROWS, *(normal((20, 64), seed=s) for s in (1, 2)), interleaved=True
    ),
}
