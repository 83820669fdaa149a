"""What is timed: each op at a shape, with the same expression in torch and the time to reach."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch.nn import functional

import cuda_kernels as ck
from cuda_kernels.build import helper
from cuda_kernels.core.cases import Data
from cuda_kernels.core.plan import Plan
from cuda_kernels.dispatch.registry import named
from cuda_kernels.runtime import devices

from .timing import Launch, copies_needed, random


@dataclass(frozen=True)
class Kind:
    ours: Callable[..., Any]
    theirs: Callable[..., Any]
    arguments: Callable[[int, int], tuple[Any, ...]]  # from rows and width; all bfloat16

    @cached_property
    def bytes_per_element(self) -> int:
        """Read and written, in the arrays that are as large as the rows."""
        given = self.arguments(4, 4096)
        made = self.ours(*given)
        arrays = (*given, *(made if isinstance(made, tuple) else [made]))
        return sum(each.element_size() for each in arrays if each.numel() == 4 * 4096)


def _defined(name: str, **sizes: int) -> Callable[[int, int], tuple[Any, ...]]:
    """Random arrays on the GPU, shaped as the op's definition makes them."""
    contract, cases = named(name).contract, named(name).definition.cases
    assert cases is not None

    def arguments(rows: int, width: int) -> tuple[Any, ...]:
        given = cases.make(Data("bfloat16"), rows=1, n=width, **sizes)
        shapes = (given[each.name].shape for each in contract.inputs if each.name in given)
        return tuple(random(*[rows] * (len(shape) - 1), shape[-1]) for shape in shapes)

    return arguments


def _add_rms_norm(x: Any, residual: Any, weight: Any) -> Any:
    h = x + residual
    return _rms_norm(h, weight), h


def _rms_norm(x: Any, weight: Any = None) -> Any:
    return functional.rms_norm(x, x.shape[-1:], weight, 1e-6)


def _adaln(x: Any, scale: Any, shift: Any) -> Any:
    return _rms_norm(x) * (1 + scale) + shift


def _rms_norm_rope(x: Any, weight: Any, cos: Any, sin: Any) -> Any:
    y = _rms_norm(x, weight)
    return y * cos + torch.stack([-y[..., 1::2], y[..., ::2]], -1).flatten(-2) * sin


def _quantize(x: Any, dtype: Any, largest: float) -> Any:
    scale = x.abs().amax(-1, keepdim=True).float() / largest
    return ((x / scale).round() if dtype == torch.int8 else x / scale).to(dtype), scale


def _prologue(x: Any, scale: Any, shift: Any) -> Any:
    y = _hadamard(_adaln(x, scale, shift))
    return _quantize(y, torch.int8, 127)


def _modulation(rows: int, width: int) -> tuple[Any, ...]:
    """Two batches, each with its own slices of a table, as in LTX-Video."""
    table = random(2, 1, 6, width)
    return random(2, rows // 2, width), table[:, :, 1], table[:, :, 0]


H64 = ck.hadamard(torch.eye(64, device="cuda", dtype=torch.bfloat16))


def _hadamard(x: Any) -> Any:
    """torch has no such transform; order 4096 is two GEMMs with the matrix of order 64."""
    return (H64 @ x.view(-1, 64, 64) @ H64).view(x.shape)


# The same in torch, for the ops that are timed beside it.
PEERS: dict[str, Callable[..., Any]] = {
    "rms_norm": _rms_norm,
    "add_rms_norm": _add_rms_norm,
    "layer_norm": lambda x, weight, bias: functional.layer_norm(x, weight.shape, weight, bias),
    "softmax": partial(torch.softmax, dim=-1),
    "gelu": functional.gelu,
    "hadamard": _hadamard,
}
KINDS = {name: Kind(getattr(ck, name), peer, _defined(name)) for name, peer in PEERS.items()} | {
    # These take views or options, as in a model, or are fused.
    "adaln": Kind(ck.adaln, _adaln, _modulation),
    "rms_norm_rope": Kind(
        partial(ck.rms_norm_rope, interleaved=True),
        _rms_norm_rope,
        _defined("rms_norm_rope", quarters=4),
    ),
    "rms_norm+fp8": Kind(
        ck.fuse(lambda x, weight: ck.quantize(ck.rms_norm(x, weight), "float8_e4m3fn")),
        lambda x, weight: _quantize(_rms_norm(x, weight), torch.float8_e4m3fn, 448),
        _defined("rms_norm"),
    ),
    "adaln+hadamard+int8": Kind(
        ck.fuse(lambda x, a, b: ck.quantize(ck.hadamard(ck.adaln(x, a, b)), "int8")),
        _prologue,
        _modulation,
    ),
    "swiglu": Kind(
        ck.swiglu,
        lambda gate, up: functional.silu(gate) * up,
        lambda m, n: tuple(random(m, 2 * n).chunk(2, dim=-1)),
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
        return KINDS[self.op].bytes_per_element * self.rows * self.width

    def plan(self, inputs: list[tuple[Any, ...]]) -> Plan:
        ours = KINDS[self.op].ours
        if isinstance(ours, partial):
            return ck.explain(ours.func, *inputs[0], **ours.keywords)
        return ck.explain(ours, *inputs[0])

    def inputs(self) -> list[tuple[Any, ...]]:
        torch.manual_seed(0)
        make = KINDS[self.op].arguments
        return [make(self.rows, self.width) for _ in range(copies_needed(self.moved))]


def compile_ahead(plans: Iterable[Plan]) -> None:
    """Fill the kernel cache on all cores."""
    jobs = [(unit, devices.get(0).card.arch) for plan in plans for unit in plan.units]
    list(helper.on_all_cores(helper.build, jobs))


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
    Workload("layer_norm", 16384, 4096, 1.03),
    Workload("adaln", 16384, 4096, 1.03),
    Workload("rms_norm_rope", 16384, 4096, 1.03),
    Workload("softmax", 16384, 4096, 1.02),
    Workload("softmax", 1024, 131072, 1.03),
    Workload("softmax", 8, 131072, 1.40),
    Workload("gelu", 16384, 4096),
    Workload("hadamard", 16384, 4096),
    Workload("rms_norm+fp8", 16384, 4096, 1.05),
    Workload("adaln+hadamard+int8", 16384, 4096, 1.20),
]

# Powers of two and their odd neighbours, the widths of real models, and vocabularies.
WIDTHS = [
    *(64, 65, 96, 127, 128, 129, 200, 255, 256, 257, 384, 511, 576, 768, 1023, 1024, 1025, 1536),
    *(2048, 2049, 3072, 4096, 4099, 5120, 8191, 8192, 12288, 16384, 16385, 32768, 50257, 65536),
    *(65537, 128256, 131072, 151936, 200019, 262143, 262144),
]
SWEPT = [
    Workload(op, (1 << 26) // width, width, 1.15)
    for op in ("rms_norm", "softmax")
    for width in WIDTHS
]
