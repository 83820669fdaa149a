"""GEMMs of real layers, in every layout, beside cuBLAS."""

import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

import cuda_kernels as ck

from .harness import LARGEST_SET, Arrays
from .models import draw_count, draw_model

PLAIN = ("bf16", "bf16", "fp8")
OTHERS = ("weight (k, n)", "weight (k, n)", "both transposed", "odd k", "float32", "batched")
HALVES = ("bf16", "bf16", "weight (k, n)", "both transposed", "odd k", "batched")
MOST_OPERATIONS = 2e12


@dataclass(frozen=True)
class Gemm:
    kind: str
    layer: str
    m: int
    n: int
    k: int
    batch: int = 0

    @property
    def name(self) -> str:
        sizes = "x".join(map(str, filter(None, (self.batch, self.m, self.n, self.k))))
        return f"{self.kind} {sizes}, {self.layer}"

    @property
    def is_affordable(self) -> bool:
        count, wide = self.batch or 1, self.kind == "float32"
        elements = self.m * self.k + self.n * self.k + self.m * self.n
        operations = 2 * count * self.m * self.n * self.k * (12 if wide else 1)
        return operations < MOST_OPERATIONS and count * elements * (4 if wide else 2) < LARGEST_SET

    def arguments(self, new: Arrays) -> dict[str, Any]:
        dtype = {"fp8": torch.float8_e4m3fn, "float32": torch.float32}.get(
            self.kind, torch.bfloat16
        )
        batch = [self.batch] * bool(self.batch)

        def matrix(rows: int, transposed: bool) -> Any:
            if transposed:
                return new(*batch, self.k, rows, dtype=dtype).mT
            return new(*batch, rows, self.k, dtype=dtype)

        as_stored = self.kind in ("weight (k, n)", "both transposed") or "p·v" in self.layer
        wide = torch.bfloat16 if self.kind == "fp8" else dtype
        made = {
            "x": matrix(self.m, self.kind == "both transposed"),
            "weight": matrix(self.n, as_stored),
            "out": new(*batch, self.m, self.n, dtype=wide, written=True),
        }
        if self.kind == "fp8":
            made["x_scale"] = new(self.m, 1, dtype=torch.float32)
            made["weight_scale"] = new(self.n, 1, dtype=torch.float32)
        return made

    def contenders(self) -> tuple[Callable[..., Any], dict[str, Callable[..., Any]]]:
        return _batched if self.batch else ck.linear, {
            "cuBLAS": _scaled if self.kind == "fp8" else _plain
        }


def _batched(x: Any, weight: Any, out: Any) -> Any:
    return ck.matmul(x, weight.mT, out=out)


def _plain(x: Any, weight: Any, out: Any) -> Any:
    return torch.matmul(x, weight.mT, out=out)


def _scaled(x: Any, weight: Any, out: Any, x_scale: Any, weight_scale: Any) -> Any:
    return torch._scaled_mm(x, weight.T, x_scale, weight_scale.T, out_dtype=out.dtype, out=out)


def _draw(rng: random.Random, kind: str) -> Gemm:
    model, m = draw_model(rng), draw_count(rng)
    if kind == "batched":
        batch, length = model.heads * draw_count(rng, 64), draw_count(rng, 4096)
        sizes = {
            "q·k": (length, length, model.dim, batch),
            "p·v": (length, model.dim, length, batch),
            "experts": (draw_count(rng, 4096), model.hidden, model.width, 8),
        }
        layer = rng.choice([*sizes])
        return Gemm(kind, f"{model.name} {layer}", *sizes[layer])
    layer = rng.choice([*model.layers])
    n, k = model.layers[layer]
    return Gemm(kind, f"{model.name} {layer}", m, n, k + rng.randrange(1, 8) * (kind == "odd k"))


def draws(rng: random.Random, kinds: tuple[str, ...]) -> Iterator[Gemm]:
    while True:
        each = _draw(rng, rng.choice(kinds))
        taken = each.kind != "fp8" or each.n % 16 == each.k % 16 == 0  # by cuBLAS
        if taken and each.is_affordable:
            yield each
