"""The GEMMs that are timed: each kind with its peer in torch, and the speed to reach."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.nn import functional

import cuda_kernels as ck

from .timing import ROTATED_BYTES, Launch, copies_needed, random

Arguments = dict[str, Any]


def _plain(m: int, n: int, k: int, dtype: Any = torch.bfloat16) -> Arguments:
    return {"x": random(m, k, dtype=dtype), "weight": random(n, k, dtype=dtype) * k**-0.5}


def _quantized(dtype: str, m: int, n: int, k: int) -> Arguments:
    (x, x_scale), (weight, scale) = (ck.quantize(a, dtype) for a in _plain(m, n, k).values())
    return {"x": x, "weight": weight, "x_scale": x_scale, "weight_scale": scale}


def _narrow_weights(dtype: str, m: int, n: int, k: int) -> Arguments:
    return _quantized(dtype, m, n, k) | {"x": random(m, k), "x_scale": None}


def _gated_residual(m: int, n: int, k: int) -> Arguments:
    """Two batches, each with its own slice of a table, as in LTX-Video."""
    arguments = _plain(m, n, k) | {"bias": random(n), "gate": random(2, 1, 6, n)[:, :, 2]}
    return arguments | {"x": arguments["x"].view(2, -1, k), "residual": random(2, m // 2, n)}


def _linear(x: Any, weight: Any, **_: Any) -> Any:
    return functional.linear(x, weight)


def _tf32(x: Any, weight: Any, **_: Any) -> Any:
    torch.set_float32_matmul_precision("high")
    try:
        return functional.linear(x, weight)
    finally:
        torch.set_float32_matmul_precision("highest")


def _gelu(x: Any, weight: Any, bias: Any, **_: Any) -> Any:
    return torch._addmm_activation(bias, x, weight.T, use_gelu=True)  # cuBLAS has the tanh form


def _fp8(x: Any, weight: Any, x_scale: Any, weight_scale: Any, fast: bool = False) -> Any:
    return torch._scaled_mm(
        x, weight.T, x_scale, weight_scale.T, out_dtype=torch.bfloat16, use_fast_accum=fast
    )


def _int8(x: Any, weight: Any, x_scale: Any, weight_scale: Any) -> Any:
    return (torch._int_mm(x, weight.T) * x_scale * weight_scale.T).bfloat16()


def _widened(x: Any, weight: Any, x_scale: None, weight_scale: Any) -> Any:
    return (functional.linear(x, weight.to(x.dtype)) * weight_scale.T).to(x.dtype)


def _swiglu(x: Any, weight: Any, **_: Any) -> Any:
    gate, up = functional.linear(x, weight).chunk(2, dim=-1)
    return functional.silu(gate) * up


def _add_gated(x: Any, weight: Any, bias: Any, gate: Any, residual: Any) -> Any:
    return residual + gate * functional.linear(x, weight, bias)


@dataclass(frozen=True)
class Kind:
    arguments: Callable[[int, int, int], Arguments]  # from m, n and k
    theirs: Callable[..., Any]
    compiled: bool = False  # the peer is torch.compile of that, not cuBLAS alone
    regime: str | None = None  # forced

    @property
    def peer(self) -> str:
        return "torch.compile" if self.compiled else "cuBLAS"


KINDS = {
    "bf16": Kind(_plain, _linear),
    "bf16+bias+gelu": Kind(
        lambda m, n, k: _plain(m, n, k) | {"bias": random(n), "activation": "gelu_tanh"}, _gelu
    ),
    "fp8": Kind(partial(_quantized, "float8_e4m3fn"), _fp8),
    "fp8-fast": Kind(lambda *sizes: _quantized("float8_e4m3fn", *sizes) | {"fast": True}, _fp8),
    "int8": Kind(partial(_quantized, "int8"), _int8, compiled=True),
    "bf16+swiglu": Kind(lambda *sizes: _plain(*sizes) | {"activation": "swiglu"}, _swiglu, True),
    "bf16+gate+residual": Kind(_gated_residual, _add_gated, compiled=True),
    "bf16-by-int8": Kind(partial(_narrow_weights, "int8"), _widened, compiled=True),
    "bf16-mma": Kind(_plain, _linear, regime="mma"),
    "tf32": Kind(lambda m, n, k: _plain(m, n, k, torch.float32) | {"fast": True}, _tf32),
    "float32": Kind(partial(_plain, dtype=torch.float32), _linear),
}


@dataclass(frozen=True)
class Product:
    kind: str
    m: int
    n: int
    k: int
    target: float = 0.0  # our speed over the peer's

    @property
    def name(self) -> str:
        return f"{self.kind} {self.m}x{self.n}x{self.k}"

    @property
    def operations(self) -> int:
        return 2 * self.m * self.n * self.k

    def inputs(self) -> list[Arguments]:
        torch.manual_seed(0)
        make = partial(KINDS[self.kind].arguments, self.m, self.n, self.k)
        first = make()
        size = first["x"].nbytes + first["weight"].nbytes + 2 * self.m * self.n
        count = 2 if size > ROTATED_BYTES / 2 else min(copies_needed(size), 256)
        return [first, *(make() for _ in range(count - 1))]

    def launches(self, inputs: list[Arguments]) -> list[Launch]:
        return [partial(ck.linear, **arguments) for arguments in inputs]

    def peer_launches(self, inputs: list[Arguments]) -> list[Launch]:
        kind = KINDS[self.kind]
        torch.compiler.reset()
        theirs = torch.compile(kind.theirs, dynamic=False) if kind.compiled else kind.theirs
        return [partial(theirs, **arguments) for arguments in inputs]


LARGE = [(8192, 8192, 8192), (4096, 4096, 4096), (8064, 16384, 4096), (2688, 2048, 2048)]
GOALS = {"bf16": 0.97, "bf16+bias+gelu": 1.0, "fp8": 0.97, "fp8-fast": 0.97, "int8": 1.6}
PRODUCTS = [
    *(Product(kind, *sizes, goal) for kind, goal in GOALS.items() for sizes in LARGE),
    *(Product(kind, 16, 14336, 4096, 1.0) for kind in GOALS if kind != "int8"),
    Product("bf16+swiglu", 4096, 28672, 4096, 1.0),
    Product("bf16+swiglu", 2688, 8192, 2048, 1.0),
    Product("bf16+gate+residual", 8064, 4096, 4096, 1.0),
    Product("bf16+gate+residual", 5376, 2048, 2048, 1.0),
    Product("bf16-mma", 4096, 4096, 4096, 0.5),
    *(Product("bf16", m, 14336, 4096) for m in (1, 64, 256)),
    # SmolLM2-135M's layers, for one token.
    Product("bf16", 1, 960, 576),
    Product("bf16+swiglu", 1, 3072, 576),
    Product("bf16", 1, 576, 1536),
    Product("bf16-by-int8", 16, 14336, 4096),
    Product("bf16-by-int8", 4096, 4096, 4096),
    Product("tf32", 4096, 4096, 4096),
    Product("float32", 2048, 1536, 384),
]
