"""The ops in torch on the CPU, in float64."""

from functools import partial

import numpy as np
import torch
from scipy import linalg

import cuda_kernels as ck

from .tensors import Tensor

F = torch.nn.functional


def rms_norm(x, weight=None, eps=1e-6, weight_offset=0.0):
    return F.rms_norm(x, x.shape[-1:], None if weight is None else weight + weight_offset, eps)


def layer_norm(x, weight=None, bias=None, eps=1e-5):
    return F.layer_norm(x, x.shape[-1:], weight, bias, eps)


def add_layer_norm(x, residual, weight, bias):
    h = x + residual
    return layer_norm(h + (h.float() - h).detach(), weight, bias), h


def adaln(x, scale, shift, norm="rms"):
    return {"rms": rms_norm, "layer": layer_norm}[norm](x, eps=1e-6) * (1 + scale) + shift


def rope(x, cos, sin, interleaved, positions=None):
    """As a product of complex numbers."""
    if positions is not None:
        cos, sin = cos[positions], sin[positions]
    if cos.shape[-1] == x.shape[-1]:
        a, b = x.unflatten(-1, (-1, 2) if interleaved else (2, -1)).unbind(
            -1 if interleaved else -2
        )
        return x * cos + torch.stack([-b, a], -1 if interleaved else -2).flatten(-2) * sin
    pairs = cos.shape[-1]
    head, tail = x[..., : 2 * pairs], x[..., 2 * pairs :]
    a, b = head.unflatten(-1, (pairs, 2) if interleaved else (2, pairs)).unbind(
        -1 if interleaved else -2
    )
    z = torch.complex(a, b) * torch.complex(cos, sin)
    return torch.cat(
        [torch.stack([z.real, z.imag], -1 if interleaved else -2).flatten(-2), tail], -1
    )


def gelu(x, approximate=False):
    return F.gelu(x, approximate="tanh" if approximate else "none")


def cross_entropy(logits, targets):
    rows = logits.reshape(-1, logits.shape[-1])
    return F.cross_entropy(rows, targets.reshape(-1), reduction="none").reshape(targets.shape)


def hadamard(x, block=None, scale=None):
    order = block or x.shape[-1]
    odd = next(
        odd for odd in (1, 12, 20, 28) if order % odd == 0 and (order // odd).bit_count() == 1
    )
    # test_paley_matrices checks the small factor.
    small = ck.hadamard(np.eye(odd, dtype="float32"), scale=1.0)
    matrix = torch.tensor(np.kron(small, linalg.hadamard(order // odd)).astype("float64"))
    return (x.unflatten(-1, (-1, order)) @ matrix).flatten(-2) * (scale or order**-0.5)


def quantize(x, dtype, scale=None):
    kind = getattr(torch, dtype)
    largest = (torch.iinfo if dtype == "int8" else torch.finfo)(kind).max
    scale = (
        x.float().abs().amax(-1, keepdim=True) / largest
        if scale is None
        else torch.as_tensor(scale).float()
    )
    ratio = (x.float() / scale).clamp(-largest, largest)
    return (ratio.round() if dtype == "int8" else ratio).to(kind), scale


def linear(x, weight, bias=None, activation=None, gate=1, residual=0, normalize=False, **scales):
    z = F.linear(rms_norm(x) if normalize else x, weight.double()) * scales.get("x_scale", 1)
    z = z * torch.as_tensor(scales.get("weight_scale", 1)).flatten() + (0 if bias is None else bias)
    return activated(z, activation) * gate + residual


def activated(z, activation):
    if callable(activation):
        return activation(Tensor(z)).own
    named = {"relu": F.relu, "silu": F.silu, "swiglu": F.silu, "gelu": gelu, "geglu": gelu}
    named |= dict.fromkeys(("gelu_tanh", "geglu_tanh"), partial(gelu, approximate=True))
    act = named.get(activation, torch.clone)
    return act(z.chunk(2, -1)[0]) * z.chunk(2, -1)[1] if "glu" in str(activation) else act(z)


def top_k(x, k):
    return tuple(each[..., :k] for each in x.sort(stable=True, descending=True))


def route(logits, k, score="softmax", normalize=True, scale=1.0):
    weights, ids = top_k(logits.softmax(-1) if score == "softmax" else logits.sigmoid(), k)
    return scale * weights / (weights.sum(-1, keepdim=True) if normalize else 1), ids


def grouped_linear(x, weight, offsets, bias=None, activation=None):
    rows = torch.arange(len(x))[:, None]
    own = (offsets[:-1] <= rows) & (rows < offsets[1:])
    z = torch.einsum("mk,enk->men", x, weight) + (0 if bias is None else bias)
    return (activated(z, activation) * own[..., None]).sum(1)


def moe(x, gate_up, down, weights, ids, activation="swiglu", gate_up_bias=0, down_bias=0):
    """Every expert takes every token."""
    inner = activated(torch.einsum("...h,enh->...en", x, gate_up) + gate_up_bias, activation)
    shares = (weights[..., None] * (ids[..., None] == torch.arange(len(down)))).sum(-2)
    return ((torch.einsum("...ei,ehi->...eh", inner, down) + down_bias) * shares[..., None]).sum(-2)


def attention(q, k, v, mask=None, scale=None, softcap=None, return_lse=False, batch=None, **how):
    """`batch` is the number of a packed sequence."""
    k, v = (each.repeat_interleave(q.shape[2] // k.shape[2], 2) for each in (k, v))
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k) * (scale or q.shape[-1] ** -0.5)
    scores = softcap * torch.tanh(scores / softcap) if softcap else scores
    b, h, i, j = np.ix_(*map(range, scores.shape))
    b, i = b if batch is None else batch, i + k.shape[1] - q.shape[1]
    given = [Tensor(torch.as_tensor(e)) for e in (b, h, i, j, *how.get("mod_args", ()))]
    if how.get("score_mod"):
        scores = how["score_mod"](Tensor(scores), *given).own
    seen = (j <= i) & (i - j < how.get("window", 1 << 30)) | (
        "window" not in how and not how.get("causal")
    )
    seen = torch.as_tensor(seen & (abs(i - j) <= how.get("radius", 1 << 30)))
    if how.get("mask_mod"):
        seen = seen & how["mask_mod"](*given).own
    if mask is not None and mask.is_floating_point():
        scores, seen = scores + mask, seen & (mask > -torch.inf)
    elif mask is not None:
        seen = seen & (mask != 0)
    blind = ~seen.expand(scores.shape).any(-1, keepdim=True)
    scores = torch.where(blind, 0, torch.where(seen, scores, -torch.inf))
    y = torch.einsum("bhqk,bkhd->bqhd", torch.where(blind, 0, scores.softmax(-1)), v)
    lse = torch.where(blind[..., 0], -torch.inf, scores.logsumexp(-1)).transpose(1, 2)
    return (y, lse) if return_lse else y


def varlen_attention(q, k, v, query_start, key_start, return_lse=False, **how):
    def unused(rows):
        return 0 * rows, 0 * rows[..., 0] - torch.inf

    parts = [unused(q[: query_start[0]])]
    for i in range(len(key_start) - 1):
        own, keys = slice(*query_start[i : i + 2]), slice(*key_start[i : i + 2])
        both = attention(
            q[None, own], k[None, keys], v[None, keys], return_lse=True, batch=i, **how
        )
        parts.append([each[0] for each in both])
    y, lse = map(torch.cat, zip(*parts, unused(q[query_start[-1] :]), strict=True))
    return (y, lse) if return_lse else y


def linear_cross_entropy(x, weight, targets, softcap=None, return_lse=False):
    logits = softcap * torch.tanh(x @ weight.T / softcap) if softcap else x @ weight.T
    loss = cross_entropy(logits, targets)
    return (loss, logits.logsumexp(-1)) if return_lse else loss


def merge_attention(out_a, lse_a, out_b, lse_b):
    both = torch.stack([lse_a, lse_b], -1)
    return (torch.stack([out_a, out_b], -1) * both.softmax(-1)[..., None, :]).sum(
        -1
    ), both.logsumexp(-1)


IN_TORCH = {
    ck.linear: linear,
    ck.matmul: torch.matmul,
    ck.attention: attention,
    ck.varlen_attention: varlen_attention,
    ck.linear_cross_entropy: linear_cross_entropy,
    ck.merge_attention: merge_attention,
    ck.rms_norm: rms_norm,
    ck.add_rms_norm: lambda x, residual, weight, **more: (
        rms_norm(x + residual, weight, **more),
        x + residual,
    ),
    ck.layer_norm: layer_norm,
    ck.add_layer_norm: add_layer_norm,
    ck.adaln: adaln,
    ck.rope: rope,
    ck.rms_norm_rope: lambda x, weight, *tables, weight_offset=0.0, **how: rope(
        rms_norm(x, weight, weight_offset=weight_offset), *tables, **how
    ),
    ck.top_k: top_k,
    ck.route: route,
    ck.grouped_linear: grouped_linear,
    ck.moe: moe,
    ck.silu: F.silu,
    ck.gelu: gelu,
    ck.swiglu: lambda gate, up: F.silu(gate) * up,
    ck.geglu: lambda gate, up, approximate: gelu(gate, approximate) * up,
    ck.softmax: lambda x, scale: F.softmax(x * scale, -1),
    ck.log_softmax: lambda x, scale: F.log_softmax(x * scale, -1),
    ck.cross_entropy: cross_entropy,
    ck.embedding: lambda table, ids: F.embedding(ids, F.pad(table, (0, 0, 0, 1), value=np.nan)),
    ck.hadamard: hadamard,
    ck.quantize: quantize,
    ck.dequantize: lambda q, scale, dtype: (
        q * scale.repeat_interleave(q.shape[-1] // scale.shape[-1], -1)
    ),
    ck.cast: lambda x, dtype: x.float().to(getattr(torch, dtype)),
}


def doubles(value):
    if not isinstance(value, np.ndarray):
        return value
    return torch.tensor(
        value.astype({"i": "int64", "b": "bool", "u": "uint8"}.get(value.dtype.kind, "float64"))
    )
