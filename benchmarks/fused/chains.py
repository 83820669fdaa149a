"""Chains from real code. Each is written once, for NumPy, torch, JAX and CuPy as `xp`."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

KEPT = {"axis": -1, "keepdims": True}


def z_scores(xp: Any, x: Any) -> Any:
    centred = x - xp.mean(x, **KEPT)
    return xp.clip(centred / xp.sqrt(xp.mean(centred * centred, **KEPT) + 1e-5), -3, 3)


def cosine_similarity(xp: Any, x: Any, y: Any) -> Any:
    return xp.sum(x * y, axis=-1) / xp.sqrt(xp.sum(x * x, axis=-1) * xp.sum(y * y, axis=-1))


def log_sum_exp(xp: Any, x: Any) -> Any:
    top = xp.amax(x, **KEPT)
    return top + xp.log(xp.sum(xp.exp(x - top), **KEPT))


def poisson_deviance(xp: Any, p: Any, q: Any) -> Any:
    return xp.sum(2 * (xp.where(p > 0, p * xp.log(p / q), 0.0) - p + q), axis=-1)


def min_max_scaling(xp: Any, x: Any) -> Any:
    low = xp.amin(x, **KEPT)
    return (x - low) / (xp.amax(x, **KEPT) - low)


def haversine(xp: Any, x: Any, y: Any, p: Any, q: Any) -> Any:
    chord = xp.sin((p - x) / 2) ** 2 + xp.cos(x) * xp.cos(p) * xp.sin((q - y) / 2) ** 2
    return 12742 * xp.arcsin(xp.sqrt(xp.clip(chord, 0, 1)))


def black_scholes(xp: Any, p: Any, q: Any, t: Any) -> Any:
    spread = 0.3 * xp.sqrt(t)
    upper = (xp.log(p / q) + 0.065 * t) / spread
    held, owed = (0.5 + 0.5 * xp.erf(d * math.sqrt(0.5)) for d in (upper, upper - spread))
    return p * held - q * xp.exp(-0.02 * t) * owed


def adam(xp: Any, x: Any, y: Any, z: Any, p: Any) -> Any:
    mean, square = 0.9 * z + 0.1 * y, 0.999 * p + 0.001 * y * y
    return x - 1e-3 * mean / (xp.sqrt(square) + 1e-8), mean, square


def huber_loss(xp: Any, x: Any, y: Any) -> Any:
    size = xp.abs(x - y)
    return xp.sum(xp.where(size < 1, 0.5 * size * size, size - 0.5))


def column_moments(xp: Any, x: Any) -> Any:
    return xp.mean(x, axis=0), xp.mean(x * x, axis=0)


def mixture_likelihood(xp: Any, x: Any, w: Any, v: Any) -> Any:
    return -0.5 * xp.sum((x - w) ** 2 * xp.exp(-v) + v, axis=-1)


def entropy(xp: Any, p: Any) -> Any:
    share = p / xp.sum(p, **KEPT)
    return -xp.sum(share * xp.log(share), axis=-1)


def focal_loss(xp: Any, x: Any, y: Any) -> Any:
    signed = xp.where(y > 0, x, -x)
    loss = xp.clip(-signed, 0, None) + xp.log1p(xp.exp(-xp.abs(signed)))
    return (1 - xp.exp(-loss)) ** 2 * loss


def distillation(xp: Any, x: Any, y: Any) -> Any:
    teacher, student = (each - log_sum_exp(xp, each) for each in (x, y))
    return xp.sum(xp.exp(teacher) * (teacher - student), axis=-1)


def geglu(xp: Any, x: Any) -> Any:
    gate, up = x[:, : x.shape[1] // 2], x[:, x.shape[1] // 2 :]
    return 0.5 * gate * (1 + xp.tanh(0.7978846 * (gate + 0.044715 * gate**3))) * up


def rotate_half(xp: Any, x: Any, y: Any, z: Any) -> Any:
    half = x.shape[1] // 2
    return x * y + xp.concatenate([-x[:, half:], x[:, :half]], axis=-1) * z


def embed_and_norm(xp: Any, table: Any, ids: Any, w: Any) -> Any:
    h = table[ids] * 8
    return h / xp.sqrt(xp.mean(h * h, **KEPT) + 1e-6) * (1 + w)


def norm_gradients(xp: Any, x: Any, y: Any, w: Any) -> Any:
    inverse = 1 / xp.sqrt(xp.mean(x * x, **KEPT) + 1e-6)
    unit, weighed = x * inverse, y * w
    return (weighed - unit * xp.mean(weighed * unit, **KEPT)) * inverse, xp.sum(y * unit, axis=0)


@dataclass(frozen=True)
class Chain:
    """Its parameters say what they are.

    `x`, `y` and `z` are normal, and `p`, `q` and `t` positive. `w` and `v` have one row. `ids`
    picks each row of `table` once.
    """

    function: Callable[..., Any]
    width: int
    dtype: str = "float32"

    @property
    def name(self) -> str:
        return self.function.__name__.replace("_", " ")

    @property
    def parameters(self) -> tuple[str, ...]:
        code = self.function.__code__
        return code.co_varnames[1 : code.co_argcount]


CHAINS = (
    Chain(z_scores, 1000),
    Chain(cosine_similarity, 768),
    Chain(log_sum_exp, 50257),
    Chain(poisson_deviance, 365),
    Chain(min_max_scaling, 100),
    Chain(haversine, 4096),
    Chain(black_scholes, 4096),
    Chain(adam, 4096),
    Chain(huber_loss, 1024),
    Chain(column_moments, 512),
    Chain(mixture_likelihood, 64),
    Chain(entropy, 256),
    Chain(focal_loss, 80),
    Chain(distillation, 32000),
    Chain(geglu, 16384, "bfloat16"),
    Chain(rotate_half, 128, "bfloat16"),
    Chain(embed_and_norm, 2304, "bfloat16"),
    Chain(norm_gradients, 4096, "bfloat16"),
)
