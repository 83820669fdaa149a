"""The few ops that a transformer needs, in plain JAX, with the arguments of `cuda_kernels.jax`."""

from typing import Any

import jax
import jax.numpy as jnp


def embedding(table: Any, ids: Any) -> Any:
    return table[ids]


def layer_norm(x: Any, weight: Any, bias: Any, *, eps: float) -> Any:
    normed = jax.nn.standardize(x.astype("float32"), epsilon=eps)
    return (normed * weight + bias).astype(x.dtype)


def rms_norm(x: Any, weight: Any) -> Any:
    wide = x.astype("float32")
    inverse = jax.lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True) + 1e-6)
    return (wide * inverse * weight).astype(x.dtype)


def rope(x: Any, cos: Any, sin: Any) -> Any:
    a, b = jnp.split(x, 2, -1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1).astype(x.dtype)


def linear(
    x: Any, weight: Any, bias: Any = None, *, activation: str | None = None, residual: Any = None
) -> Any:
    y = x @ weight.T
    y = y if bias is None else y + bias.astype(y.dtype)
    if activation == "swiglu":
        gate, up = jnp.split(y, 2, -1)
        y = jax.nn.silu(gate) * up
    elif activation is not None:
        y = {"gelu_tanh": jax.nn.gelu}[activation](y)
    return y if residual is None else y + residual


def dot_product_attention(q: Any, k: Any, v: Any, *, is_causal: bool) -> Any:
    kind = "cudnn" if jax.default_backend() == "gpu" else "xla"
    return jax.nn.dot_product_attention(q, k, v, is_causal=is_causal, implementation=kind)


def linear_cross_entropy(x: Any, weight: Any, targets: Any) -> Any:
    logits = x @ weight.T
    chosen = jnp.take_along_axis(logits, targets[..., None], -1)[..., 0]
    return jax.nn.logsumexp(logits.astype("float32"), -1) - chosen
