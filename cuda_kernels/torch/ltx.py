"""A block of diffusers' LTX-Video transformer, with its gates and residuals in GEMM epilogues."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from .custom import OPS

adaln, attention, linear = OPS["adaln"], OPS["attention"], OPS["linear"]
rms_norm, rms_norm_rope = OPS["rms_norm"], OPS["rms_norm_rope"]


def _check_plain(layer: Any) -> None:
    """An adapter or a hook would be passed by, so it is refused whenever it appears."""
    if type(layer) is not torch.nn.Linear or layer._forward_hooks or layer._forward_pre_hooks:
        raise ValueError(
            f"a projection is a {type(layer).__module__}.{type(layer).__name__} or has hooks; "
            "it must be a plain torch.nn.Linear, so merge any adapter first"
        )


def _project(layer: Any, x: Any, **epilogue: Any) -> Any:
    _check_plain(layer)
    return linear(x, layer.weight, layer.bias, **epilogue)


def _attend(module: Any, x: Any, context: Any, tables: Any, mask: Any, **epilogue: Any) -> Any:
    def normed(norm: Any, rows: Any) -> Any:
        if tables is None:
            return rms_norm(rows, norm.weight, eps=norm.eps)
        return rms_norm_rope(rows, norm.weight, *tables, eps=norm.eps, interleaved=True)

    q = normed(module.norm_q, _project(module.to_q, x))
    k = normed(module.norm_k, _project(module.to_k, context))
    heads = (
        each.unflatten(2, (module.heads, -1)) for each in (q, k, _project(module.to_v, context))
    )
    y = attention(*heads, mask=None if mask is None else mask[:, None])
    return _project(module.to_out[0], y.flatten(2), **epilogue)


def _block(
    self: Any,
    hidden_states: Any,
    encoder_hidden_states: Any,
    temb: Any,
    image_rotary_emb: Any = None,
    encoder_attention_mask: Any = None,
) -> Any:
    x, table = hidden_states, self.scale_shift_table + temb.unflatten(2, (6, -1))
    shift, scale, gate = table[:, :, :3].unbind(2)
    h = adaln(x, scale, shift, eps=self.norm1.eps)
    x = _attend(self.attn1, h, h, image_rotary_emb, None, gate=gate, residual=x)
    x = _attend(self.attn2, x, encoder_hidden_states, None, encoder_attention_mask, residual=x)
    shift, scale, gate = table[:, :, 3:].unbind(2)
    h = adaln(x, scale, shift, eps=self.norm2.eps)
    h = _project(self.ff.net[0].proj, h, activation="gelu_tanh")
    return _project(self.ff.net[2], h, gate=gate, residual=x)


def _for_block(block: Any, changes: ExitStack) -> Callable[..., Any]:
    if block.norm1.weight is not None:
        raise ValueError("norm_elementwise_affine is True; it must be False")
    if getattr(block.ff.net[0], "approximate", None) != "tanh":
        raise ValueError("activation_fn must be 'gelu-approximate'")
    for each in (block.attn1, block.attn2):
        processor = each.processor
        if type(processor).__name__ != "LTXVideoAttnProcessor" or processor._parallel_config:
            raise ValueError("its attention must have the usual processor, on one device")
        for layer in (each.to_q, each.to_k, each.to_v, each.to_out[0]):
            _check_plain(layer)
    _check_plain(block.ff.net[0].proj)
    _check_plain(block.ff.net[2])
    return _block


FORWARDS: dict[tuple[str, str], Callable[[Any, ExitStack], Callable[..., Any]]] = {
    ("diffusers", "LTXVideoTransformerBlock"): _for_block
}
