"""The norms, MLP and attention of transformers' Llama. Its cache and its RoPE stay its own."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from .custom import OPS

_NAME = "cuda_kernels"  # among transformers' implementations of attention
rms_norm, swiglu, attention = OPS["rms_norm"], OPS["swiglu"], OPS["attention"]


def _norm(self: Any, hidden_states: Any) -> Any:
    return rms_norm(hidden_states, self.weight, eps=self.variance_epsilon)


def _mlp(self: Any, x: Any) -> Any:
    return self.down_proj(swiglu(self.gate_proj(x), self.up_proj(x)))


def _attend(
    module: Any, query: Any, key: Any, value: Any, attention_mask: Any, **options: Any
) -> tuple[Any, None]:
    if options.get("dropout"):
        raise ValueError("attention has no dropout; call the model's eval()")
    q, k, v = (each.transpose(1, 2) for each in (query, key, value))
    causal = options.get("is_causal")
    causal = module.is_causal if causal is None else causal
    causal = bool(causal and attention_mask is None and q.shape[1] > 1)
    if causal:  # a prompt with no mask is at the start of its cache, which may be longer
        k, v = k[:, : q.shape[1]], v[:, : q.shape[1]]
    scale = options.get("scaling")
    return attention(q, k, v, causal=causal, mask=attention_mask, scale=scale), None


def _for_mlp(module: Any, changes: ExitStack) -> Callable[..., Any]:
    if module.config.hidden_act != "silu":
        raise ValueError(f"hidden_act is {module.config.hidden_act!r}; it must be 'silu'")
    return _mlp


def _for_attention(module: Any, changes: ExitStack) -> Callable[..., Any]:
    from transformers import AttentionInterface, AttentionMaskInterface, masking_utils

    AttentionInterface.register(_NAME, _attend)
    AttentionMaskInterface.register(_NAME, masking_utils.sdpa_mask)
    config = module.config
    changes.callback(setattr, config, "_attn_implementation", config._attn_implementation)
    config._attn_implementation = _NAME
    forward: Callable[..., Any] = type(module).forward
    return forward


FORWARDS: dict[tuple[str, str], Callable[[Any, ExitStack], Callable[..., Any]]] = {
    ("transformers", "LlamaRMSNorm"): lambda module, changes: _norm,
    ("transformers", "LlamaMLP"): _for_mlp,
    ("transformers", "LlamaAttention"): _for_attention,
}
