"""Attention for Flax, whose masks are zeros and ones of any dtype."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any

import jax.numpy as jnp

from ..runtime import ops
from .calls import wrap

_attention = wrap(ops.attention)


def _refuse_dropout(dropout_rate: float, deterministic: bool | None) -> None:
    if dropout_rate and not deterministic:
        raise ValueError("attention has no dropout; set dropout_rate=0 or deterministic=True")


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
    """Flax's `dot_product_attention`, to be the `attention_fn` of a Linen or NNX module.

    A nonzero `mask` attends, and a query that it hides every key from gets the mean of the values.
    Sums and the softmax are in float32, whatever `precision` and `force_fp32_for_softmax` ask.
    Dropout, sown weights and custom einsums are refused.
    """
    _refuse_dropout(dropout_rate, deterministic)
    if any(
        each is not None for each in (module, qk_attn_weights_einsum, attn_weights_value_einsum)
    ):
        raise ValueError("flax_attention holds no weights, so it takes no sow_weights or einsum")
    dtype = dtype or jnp.result_type(query, key, value)
    *batch, queries, heads, _ = query.shape
    keys = key.shape[-3]

    def batched(array: Any) -> Any:
        """With one batch axis, which keeps size 1 if the array is the same for all."""
        array = array.reshape((1,) * (len(batch) + 3 - array.ndim) + array.shape)
        if all(size == 1 for size in array.shape[:-3]):
            return array.reshape(1, *array.shape[-3:])
        return jnp.broadcast_to(array, (*batch, *array.shape[-3:])).reshape(-1, *array.shape[-3:])

    q, k, v = (batched(each.astype(dtype)) for each in (query, key, value))
    bias, mask = (None if each is None else batched(jnp.asarray(each)) for each in (bias, mask))
    if is_causal and (mask is not None or queries != keys):  # Flax aligns the first query and key
        lower, is_causal = jnp.tri(queries, keys, dtype=bool)[None, None], False
        mask = lower if mask is None else lower & (mask != 0)
    if mask is not None:
        blind = ~jnp.any(mask != 0, axis=-1, keepdims=True)
        q, mask = jnp.where(blind.swapaxes(1, 2), 0, q), (mask != 0) | blind
        if bias is not None:
            mask = jnp.where(mask, jnp.where(blind, 0, bias), -jnp.inf)
    y = _attention(q, k, v, mask=bias if mask is None else mask, causal=is_causal)
    return y.reshape(*batch, queries, heads, -1)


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
