"""The attention, decoding and sampling that are timed, each with its peer and its goal."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

import cuda_kernels as ck

from .timing import ROTATED_BYTES, Launch, copies_needed, random

HEADS, KV_HEADS, PAGE_SIZE = 32, 8, 16
BACKENDS = {"cuDNN": SDPBackend.CUDNN_ATTENTION, "FlashAttention-2": SDPBackend.FLASH_ATTENTION}

Arguments = dict[str, Any]


def _torch(backend: str, q: Any, k: Any, v: Any, causal: bool, mask: Any = None) -> Any:
    with sdpa_kernel(BACKENDS[backend]):
        q, k, v = (each.transpose(1, 2) for each in (q, k, v))
        return functional.scaled_dot_product_attention(q, k, v, mask, is_causal=causal)


@dataclass(frozen=True)
class Attention:
    batch: int
    length: int
    dim: int
    causal: bool = False
    target: float = 0.0  # our speed over the peer's
    peer: str = "cuDNN"
    variant: str = ""  # "mma", "fp8", "TF32" or "key mask"

    @property
    def name(self) -> str:
        words = [f"{self.batch}x{self.length}x{self.dim}", "causal" * self.causal, self.variant]
        return " ".join(filter(None, words))

    @property
    def regime(self) -> str | None:
        return "mma" if self.variant == "mma" else None

    @property
    def operations(self) -> int:
        return 4 * self.batch * HEADS * self.length**2 * self.dim >> self.causal

    def inputs(self) -> list[Arguments]:
        torch.manual_seed(0)
        shape = (self.batch, self.length, HEADS, self.dim)
        options: Arguments = {"causal": self.causal}
        if self.variant == "key mask":  # the last twentieth is padding
            kept = torch.arange(self.length, device="cuda") < self.length * 0.95
            options["mask"] = kept.repeat(self.batch, 1, 1, 1)
        count = max(2, -(-ROTATED_BYTES // (8 * self.batch * self.length * HEADS * self.dim)))
        dtype = torch.float32 if self.variant == "TF32" else torch.bfloat16
        return [{n: random(*shape, dtype=dtype) for n in "qkv"} | options for _ in range(count)]

    def launches(self, inputs: list[Arguments]) -> list[Launch]:
        if self.variant == "fp8":
            scales = {f"{name}_scale": 1 / 64 for name in "qkv"}
            narrow = partial(ck.quantize, dtype="float8_e4m3fn", scale=1 / 64)
            inputs = [
                each | scales | {name: narrow(each[name])[0] for name in "qkv"} for each in inputs
            ]
        return [partial(ck.attention, **each, fast=self.variant == "TF32") for each in inputs]

    def peer_launches(self, inputs: list[Arguments]) -> list[Launch]:
        theirs = partial(_torch, self.peer) if self.peer in BACKENDS else ck.attention
        return [partial(theirs, **each) for each in inputs]


SHAPES = [(2, 2688, 64, False), (2, 8064, 64, False), (2, 8064, 128, False), (4, 4096, 128, True)]
ATTENTION = [
    *(Attention(*shape, 0.97) for shape in SHAPES),
    *(Attention(*shape, 0.9, "FlashAttention-2", "mma") for shape in SHAPES),
    *(Attention(*shape, 1.3, "our bfloat16", "fp8") for shape in SHAPES[2:]),
    Attention(2, 2688, 64, variant="key mask"),
    Attention(2, 4096, 32),
    Attention(2, 4096, 256),
    Attention(2, 4096, 256, peer="our bfloat16", variant="fp8"),
    Attention(1, 2048, 64, peer="our float32", variant="TF32"),
]


@dataclass(frozen=True)
class Read:
    """An op whose cost is that of reading its input."""

    name: str
    op: Callable[..., Any]
    arguments: Callable[[], Arguments]
    moved: int
    target: float  # our time over the copy's

    def inputs(self) -> list[Arguments]:
        torch.manual_seed(0)
        return [self.arguments() for _ in range(copies_needed(self.moved))]


def decoding(batch: int, length: int, target: float = 0.0, dtype: str = "bfloat16") -> Read:
    pages = batch * length // PAGE_SIZE

    def arguments() -> Arguments:
        k, v = (random(pages, PAGE_SIZE, KV_HEADS, 128).to(getattr(torch, dtype)) for _ in range(2))
        return {
            "q": random(batch, HEADS, 128),
            "k_cache": k,
            "v_cache": v,
            "block_table": torch.randperm(pages, device="cuda").int().view(batch, -1),
            "seq_lens": torch.full((batch,), length, dtype=torch.int32, device="cuda"),
        }

    moved = 2 * batch * length * KV_HEADS * 128 * getattr(torch, dtype).itemsize
    name = f"paged decode {batch}x{length}" + " fp8" * (dtype != "bfloat16")
    return Read(name, ck.paged_attention, arguments, moved, target)


def sampling(rows: int, target: float = 0.0, width: int = 128256, **settings: float) -> Read:
    def arguments() -> Arguments:
        return {"logits": 3 * random(rows, width, dtype=torch.float32), **settings}

    name = f"sample {rows}x{width} " + " ".join(f"{key}={value}" for key, value in settings.items())
    return Read(name, ck.sample, arguments, 4 * rows * width, target)


READS = [
    decoding(64, 4096, 1.01),
    decoding(16, 1024, 1.25),
    decoding(1, 32768, 1.15),
    decoding(64, 4096, dtype="float8_e4m3fn"),
    sampling(1, 15, top_k=50, top_p=0.9),
    sampling(64, 4, top_k=50, top_p=0.9),
    sampling(1, top_p=0.9),
    sampling(1, temperature=0),
    sampling(1 << 20, width=16, temperature=0),
]
