"""What is timed: each op at a shape, with the same expression in torch and the time to reach."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.nn import functional

import cuda_kernels as ck

from .timing import Launch, copies_needed, random


@dataclass(frozen=True)
class Kind:
    ours: Callable[..., Any]
    theirs: Callable[..., Any]
    arguments: Callable[[int, int], tuple[Any, ...]]  # from rows and width; all bfloat16
    bytes_per_element: float  # read and written


def _add_rms_norm(x: Any, residual: Any, weight: Any) -> Any:
    h = x + residual
    return functional.rms_norm(h, weight.shape, weight, 1e-6), h


KINDS = {
    "rms_norm": Kind(
        ck.rms_norm,
        lambda x, weight: functional.rms_norm(x, weight.shape, weight, 1e-6),
        lambda m, n: (random(m, n), random(n)),
        4,
    ),
    "add_rms_norm": Kind(
        ck.add_rms_norm, _add_rms_norm, lambda m, n: (random(m, n), random(m, n), random(n)), 8
    ),
    "swiglu": Kind(
        ck.swiglu,
        lambda gate, up: functional.silu(gate) * up,
        lambda m, n: tuple(random(m, 2 * n).chunk(2, dim=-1)),
        6,
    ),
}


@dataclass(frozen=True)
class Workload:
    op: str
    rows: int
    width: int
    target: float = 0.0  # our time over the copy's

    @property
    def name(self) -> str:
        return f"{self.op} {self.rows}x{self.width}"

    @property
    def moved(self) -> int:
        return int(KINDS[self.op].bytes_per_element * self.rows * self.width)

    def inputs(self) -> list[tuple[Any, ...]]:
        torch.manual_seed(0)
        make = KINDS[self.op].arguments
        return [make(self.rows, self.width) for _ in range(copies_needed(self.moved))]


def launches(function: Callable[..., Any], inputs: list[tuple[Any, ...]]) -> list[Launch]:
    return [partial(function, *arguments) for arguments in inputs]


WORKLOADS = [
    Workload("rms_norm", 32, 4096, 1.30),
    Workload("rms_norm", 2688, 2048, 1.05),
    Workload("rms_norm", 16384, 4096, 1.02),
    Workload("rms_norm", 16384, 4099, 1.10),
    Workload("rms_norm", 524288, 128, 1.02),
    Workload("rms_norm", 2048, 65536, 1.03),
    Workload("add_rms_norm", 16384, 4096, 1.02),
    Workload("swiglu", 4096, 14336, 1.01),
]
