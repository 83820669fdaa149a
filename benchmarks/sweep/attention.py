"""Dense attention beside torch's backends and FlashAttention-3, and the paged cache."""

import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

import cuda_kernels as ck

from .harness import LARGEST_SET, Arrays, copy_of
from .models import LANGUAGE, MODELS, Model, draw_count, draw_model

DENSE = ("self", "self", "self", "cross", "cross", "bias", "fp8")
MOST_OPERATIONS = 1.5e12
PAGE_SIZE = 16
BACKENDS = {
    "cuDNN": SDPBackend.CUDNN_ATTENTION,
    "FlashAttention-2": SDPBackend.FLASH_ATTENTION,
    "torch's efficient": SDPBackend.EFFICIENT_ATTENTION,
}


def _torch(backend: Any, q: Any, k: Any, v: Any, out: Any, causal: bool, mask: Any = None) -> Any:
    with sdpa_kernel(backend):
        q, k, v = (each.transpose(1, 2) for each in (q, k, v))
        return functional.scaled_dot_product_attention(
            q, k, v, mask, is_causal=causal, enable_gqa=q.shape[1] != k.shape[1]
        )


def _flash_3(splits: int, q: Any, k: Any, v: Any, out: Any, causal: bool) -> Any:
    return import_module("fa3_fwd_interface").flash_attn_func(
        q, k, v, causal=causal, num_splits=splits
    )


@dataclass(frozen=True)
class Attention:
    kind: str  # one of DENSE, "prefill" or "decode"
    model: Model
    batch: int
    queries: int
    keys: int

    @property
    def name(self) -> str:
        heads = f"{self.model.heads}/{self.model.kv_heads} heads of {self.model.dim}"
        return f"{self.kind} {self.batch}x{self.queries}x{self.keys}, {heads}, {self.model.name}"

    @property
    def cached(self) -> int:
        return 4 * self.batch * self.keys * self.model.kv_heads * self.model.dim

    @property
    def is_affordable(self) -> bool:
        scores = self.model.heads * self.queries * self.keys
        size = self.cached + 4 * self.batch * self.queries * self.model.heads * self.model.dim
        size += 2 * scores * (self.kind == "bias")
        return 4 * self.batch * scores * self.model.dim < MOST_OPERATIONS and size < LARGEST_SET

    def arguments(self, new: Arrays) -> dict[str, Any]:
        model, dtype = self.model, torch.float8_e4m3fn if self.kind == "fp8" else torch.bfloat16
        paged = self.kind in ("prefill", "decode")
        slots = self.keys + paged * (-self.keys % PAGE_SIZE)
        made = {
            name: new(self.batch, slots, model.kv_heads, model.dim, dtype=dtype) for name in "kv"
        }
        made["q"] = new(self.batch, self.queries, model.heads, model.dim, dtype=dtype)
        made["out"] = new(*made["q"].shape, written=True)
        if self.kind == "bias":
            made["mask"] = new(1, model.heads, self.queries, self.keys)
        is_decoder = any(model.name.startswith(each.name) for each in LANGUAGE)
        return made | {"causal": paged or (is_decoder and self.kind in ("self", "fp8"))}

    def contenders(self) -> tuple[Callable[..., Any], dict[str, Callable[..., Any]]]:
        if self.kind == "prefill":
            return self._paged(), {"our dense attention": self._dense}
        if self.kind == "decode":
            return self._paged(), {"copy": lambda k, v, **_: copy_of(self.cached, k)}
        peers = {
            name: partial(_torch, each) for name, each in BACKENDS.items() if self.kind != "fp8"
        }
        if find_spec("fa3_fwd_interface") and self.kind != "bias":
            peers |= {
                f"FlashAttention-3{', split' * (1 - n)}": partial(_flash_3, n) for n in (0, 1)
            }
        return ck.attention, {**peers}

    def _dense(self, q: Any, k: Any, v: Any, **rest: Any) -> Any:
        return ck.attention(q, k[:, : self.keys], v[:, : self.keys], **rest)

    def _paged(self) -> Callable[..., Any]:
        pages, where = (
            self.batch * -(-self.keys // PAGE_SIZE),
            {"dtype": torch.int32, "device": "cuda"},
        )
        table = torch.randperm(pages, **where).view(self.batch, -1)
        lengths = torch.full((self.batch,), self.keys, **where)
        starts = torch.arange(self.batch + 1, **where) * self.queries if self.queries > 1 else None

        def call(q: Any, k: Any, v: Any, out: Any, causal: bool) -> Any:
            k, v = (each.view(pages, PAGE_SIZE, *each.shape[2:]) for each in (k, v))
            q, out = q.flatten(0, 1), out.flatten(0, 1)
            return ck.paged_attention(q, k, v, table, lengths, query_start=starts, out=out)

        return call


def _draw(rng: random.Random, kind: str) -> Attention:
    model = draw_model(rng, MODELS if kind in DENSE else LANGUAGE)
    keys, batch = draw_count(rng), draw_count(rng, 256 if kind == "decode" else 64)
    queries = {
        "cross": draw_count(rng),
        "prefill": rng.choice([keys, draw_count(rng, keys)]),
        "decode": min(draw_count(rng, 8), keys),
    }.get(kind, keys)
    return Attention(kind, model, batch, queries, keys)


def draws(rng: random.Random, kinds: tuple[str, ...]) -> Iterator[Attention]:
    while True:
        each = _draw(rng, rng.choice(kinds))
        wanted = {
            "prefill": each.queries > 8,
            "decode": each.cached >= 32 << 20,
            "fp8": each.model.dim % 16 == 0,  # as FlashAttention-3 needs
        }
        if wanted.get(each.kind, True) and each.is_affordable:
            yield each
