"""Attention with the arguments of JAX's and Flax's, whose masks are zeros and ones of any dtype."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any

import jax
import jax.numpy as jnp

from ..runtime import ops
from .calls import wrap

_attention = wrap(ops.attention)


def _refuse_dropout(dropout_rate: float, deterministic: bool | None) -> None:
    if dropout_rate and not deterministic:
        raise ValueError("attention has no dropout; set dropout_rate=0 or deterministic=True")


def _band(queries: int, keys: int, causal: bool, window: Any) -> dict[str, Any]:
    """As `attention` takes it. JAX aligns the first query with the first key."""
    left, right = (window, window) if isinstance(window, int) else window or (queries, keys)
    right = min(right, 0) if causal else right
    if left >= queries - 1 and right >= keys - 1:
        return {}
    if queries == keys and left >= 0 and right in (0, left):
        window = left + 1 if left < queries - 1 else None
        return {"radius": left} if right else {"causal": True, "window": window}

    def within(batch: Any, head: Any, q_index: Any, k_index: Any) -> Any:
        ahead = k_index - q_index + (keys - queries)
        return (ahead >= -left) & (ahead <= right)

    return {"mask_mod": within}


def dot_product_attention(
    query: Any,
    key: Any,
    value: Any,
    bias: Any = None,
    mask: Any = None,
    *,
    scale: float | None = None,
    is_causal: bool = False,
    query_seq_lengths: Any = None,
    key_value_seq_lengths: Any = None,
    local_window_size: int | tuple[int, int] | None = None,
    implementation: None = None,
    return_residual: bool = False,
    broadcast_dropout: bool = True,
    dropout_rng: Any = None,
    dropout_rate: float = 0.0,
    deterministic: bool = False,
    dtype: Any = None,
    precision: Any = None,
    module: Any = None,
    force_fp32_for_softmax: bool = False,
    qk_attn_weights_einsum: Any = None,
    attn_weights_value_einsum: Any = None,
) -> Any:
    """`jax.nn.dot_product_attention`, and also the `attention_fn` of a Linen or NNX module.

    A nonzero `mask` attends, and a query that sees no key gets the mean of the values. Sums and the
    softmax are in float32, whatever `precision` and `force_fp32_for_softmax` ask. Dropout, sown
    weights, custom einsums and another `implementation` are refused.
    """
    _refuse_dropout(dropout_rate, deterministic)
    if any(
        each is not None for each in (module, qk_attn_weights_einsum, attn_weights_value_einsum)
    ):
        raise ValueError("attention holds no weights, so it takes no sow_weights or einsum")
    if implementation is not None:
        raise ValueError(
            f"implementation is {implementation!r}; that one is jax.nn's, so leave it out"
        )
    dtype = dtype or jnp.result_type(query, key, value)
    *batch, queries, heads, _ = query.shape
    keys = key.shape[-3]

    def batched(array: Any) -> Any:
        """With one batch axis, which keeps size 1 if the array is the same for all."""
        array = array.reshape((1,) * (len(batch) + 3 - array.ndim) + array.shape)
        if all(size == 1 for size in array.shape[:-3]):
            return array.reshape(1, *array.shape[-3:])
        return jnp.broadcast_to(array, (*batch, *array.shape[-3:])).reshape(-1, *array.shape[-3:])

    q, k, v = (batched(jnp.asarray(each, dtype)) for each in (query, key, value))
    bias, mask = (None if each is None else batched(jnp.asarray(each)) for each in (bias, mask))
    mask = None if mask is None else mask != 0
    if key_value_seq_lengths is not None:
        real = jnp.arange(keys) < jnp.reshape(key_value_seq_lengths, (-1, 1, 1, 1))
        mask = real if mask is None else mask & real
    band = _band(queries, keys, is_causal, local_window_size)
    may_be_blind = mask is not None or "mask_mod" in band
    if bias is not None:
        bias = bias.astype(jnp.result_type(bias, 1.0))
        mask = bias if mask is None else jnp.where(mask, bias, -jnp.inf)
    scale = None if scale is None else float(scale)
    y, lse = _attention(q, k, v, mask=mask, scale=scale, return_lse=True, **band)
    lse = jax.lax.stop_gradient(lse)
    hidden = lse == -jnp.inf
    if may_be_blind:
        mean = jnp.repeat(v.mean(1, keepdims=True), heads // v.shape[2], 2)
        y = jnp.where(hidden[..., None], mean, y)
    if query_seq_lengths is not None:
        real = jnp.arange(queries)[:, None] < jnp.reshape(query_seq_lengths, (-1, 1, 1))
        y, hidden = jnp.where(real[..., None], y, 0), hidden | ~real
    y = y.reshape(*batch, queries, heads, -1)
    if not return_residual:
        return y
    lse = jnp.where(hidden, -0.7 * jnp.finfo("float32").max, lse)  # what JAX masks with
    return y, lse.astype(dtype).reshape(y.shape[:-1])


def flax_attention(
    query: Any,
    key: Any,
    value: Any,
    bias: Any = None,
    mask: Any = None,
    broadcast_dropout: bool = True,
    dropout_rng: Any = None,
    dropout_rate: float = 0.0,
    deterministic: bool = False,
    dtype: Any = None,
    precision: Any = None,
    module: Any = None,
    force_fp32_for_softmax: bool = False,
    qk_attn_weights_einsum: Any = None,
    attn_weights_value_einsum: Any = None,
    is_causal: bool = False,
) -> Any:
    """`dot_product_attention`, with Flax's order of arguments."""
    return dot_product_attention(**locals())


def guarded(function: Callable[..., Any]) -> Callable[..., Any]:
    """Keep the plain `attention` from misreading Flax's mask, or from skipping its dropout.

    Linen passes an `attention_fn` the keywords that its signature has, and so shows who is calling.
    """
    if inspect.unwrap(function) is not ops.attention:
        return function

    @wraps(function)
    def attention(
        *args: Any, dropout_rate: float = 0.0, deterministic: bool | None = None, **kwargs: Any
    ) -> Any:
        _refuse_dropout(dropout_rate, deterministic)
        mask = kwargs.get("mask")
        if (
            deterministic is not None
            and mask is not None
            and jnp.issubdtype(mask.dtype, jnp.floating)
        ):
            raise TypeError(
                "attention adds a float mask to the scores, so Flax's zeros and ones would hide "
                "nothing; use attention_fn=cuda_kernels.jax.flax_attention"
            )
        return function(*args, **kwargs)

    own, signature = inspect.signature(attention, follow_wrapped=False), inspect.signature(function)
    added = [each for each in own.parameters.values() if each.kind == each.KEYWORD_ONLY]
    vars(attention)["__signature__"] = signature.replace(
        parameters=[*signature.parameters.values(), *added]
    )
    return attention
