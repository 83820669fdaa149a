"""A checkpoint's tensors as the ops take them: stacked, on their device, and perhaps quantised."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from checkpoint import DTYPES, INTEGERS, Checkpoint, Configured, ModelError

import cuda_kernels as ck

BLOCK = 128  # of fp8 scales
FLOATS = {name: each for name, each in DTYPES.items() if name != "F8_E4M3"}
Tensors = dict[str, np.ndarray]  # of one linear layer, by the ends of their names
# The axis of each along which its layer's outputs lie.
AXES = {"weight": 0, "weight_scale_inv": 0, "bias": 0, "qweight": 1, "qzeros": 1, "scales": 1}


@ck.fuse
def scaled(weight: Any, by: Any, dtype: str) -> Any:
    return (weight * by).astype(dtype)


@dataclass(frozen=True)
class Linear:
    weight: Any
    bias: Any
    scale: Any  # of fp8 blocks

    def __call__(self, x: Any, **options: Any) -> Any:
        return ck.linear(x, self.weight, self.bias, weight_scale=self.scale, **options)


def quantization(source: Configured) -> tuple[str | None, int]:
    """The method, and the columns in a group; -1 stands for all."""
    own = Configured(source.section("quantization_config"), "quantization_config")
    method = own.require("quant_method", "gptq", "awq", "fp8") if own.config else None
    if method == "fp8":
        own.require("weight_block_size", [BLOCK, BLOCK], None)
        own.require("activation_scheme", "dynamic", None)
        own.require("fmt", "e4m3", None)
    if method in (None, "fp8"):
        return method, BLOCK
    own.require("bits", 4)
    own.require("dynamic", None, {})
    own.require("is_marlin_format", None, False)
    own.require("zero_point", None, True)
    for key in ("checkpoint_format", "format", "version"):
        own.require(key, None, *(("gptq",) if method == "gptq" else ("gemm", "GEMM")))
    return method, -1 if own.config.get("group_size") == -1 else own.size("group_size", 128)


class Loader:
    """With `hollow`, large arrays are left empty, which is enough for `ck.precompile`."""

    def __init__(self, source: Checkpoint, on_gpu: bool, dtype: str, hollow: bool) -> None:
        self.source, self.on_gpu, self.dtype, self.hollow = source, on_gpu, dtype, hollow
        self.method, self.group = quantization(source)

    def empty(self, shape: tuple[int, ...], dtype: Any) -> Any:
        return (ck.empty if self.on_gpu else np.empty)(shape, dtype)

    def put(self, array: np.ndarray) -> Any:
        if self.hollow and array.ndim > 1:
            return self.empty(array.shape, array.dtype)
        return ck.to_device(array) if self.on_gpu else array

    def floats(self, array: np.ndarray) -> Any:
        ready = self.put(array)
        return ready if ready.dtype == self.dtype else ck.cast(ready, self.dtype)

    def tensor(self, name: str, *shape: int) -> np.ndarray:
        return self.source.tensor(name, *shape, kinds=FLOATS)

    def read(self, name: str, n: int, k: int, biased: bool, transposed: bool = False) -> Tensors:
        source, found = self.source, {"bias": self.tensor(f"{name}.bias", n)} if biased else {}
        if self.method in ("gptq", "awq") and source.has(f"{name}.qweight"):
            groups = 1 if self.group < 0 else k // self.group
            shapes = {"qweight": (k // 8, n) if self.method == "gptq" else (k, n // 8)}
            shapes |= {"qzeros": (groups, n // 8)}
            orders = {"g_idx": (k,)} if source.has(f"{name}.g_idx") else {}
            for end, shape in {**shapes, **orders}.items():
                found[end] = source.tensor(f"{name}.{end}", *shape, kinds=INTEGERS)
            if np.array_equal(found.get("g_idx", ()), np.arange(k) // (k // groups)):
                del found["g_idx"]
            return found | {"scales": self.tensor(f"{name}.scales", groups, n)}
        if self.method == "fp8" and source.has(scale := f"{name}.weight_scale_inv"):
            found["weight_scale_inv"] = self.tensor(scale, -(-n // BLOCK), -(-k // BLOCK))
            kinds = {"F8_E4M3": DTYPES["F8_E4M3"]}
            return found | {"weight": source.tensor(f"{name}.weight", n, k, kinds=kinds)}
        if transposed:
            return found | {"weight": self.tensor(f"{name}.weight", k, n).T}
        return found | {"weight": self.tensor(f"{name}.weight", n, k)}

    def linear(self, tensors: Tensors, by: np.ndarray | None = None) -> Linear:
        """`by` is a norm's weight, to fold into a weight that is not quantised."""
        bias = self.floats(tensors["bias"]) if "bias" in tensors else None
        if "qweight" in tensors:
            ends = ("qweight", "qzeros", "scales", "g_idx")
            parts = (self.put(tensors[end]) for end in ends if end in tensors)
            return Linear(getattr(ck.QuantizedWeight, f"from_{self.method}")(*parts), bias, None)
        if "weight_scale_inv" in tensors:
            return Linear(self.put(tensors["weight"]), bias, self.put(tensors["weight_scale_inv"]))
        if by is None:
            return Linear(self.floats(tensors["weight"]), bias, None)
        return Linear(scaled(self.put(tensors["weight"]), self.put(by), self.dtype), bias, None)

    def experts(self, name: str, each: Sequence[Sequence[Tensors]]) -> Linear:
        """From the parts of each expert."""
        parts = [part for expert in each for part in expert]
        if any("g_idx" in part for part in parts):
            raise ModelError(f"{name} has a shuffled g_idx; experts cannot have desc_act")
        if not stack_together(parts):
            raise ModelError(f"{name} is quantised in some experts only")
        whole = [stacked(expert) for expert in each[: 1 if self.hollow else None]]
        if self.hollow:
            return self.linear(
                {e: np.broadcast_to(a, (len(each), *a.shape)) for e, a in whole[0].items()}
            )
        return self.linear({end: np.stack([one[end] for one in whole]) for end in whole[0]})


def stack_together(parts: Sequence[Tensors]) -> bool:
    first = parts[0]
    orders = (np.array_equal(each.get("g_idx", ()), first.get("g_idx", ())) for each in parts)
    return all(each.keys() == first.keys() for each in parts) and all(orders)


def stacked(parts: Sequence[Tensors]) -> Tensors:
    """Join layers that have one input, so that one GEMM serves all."""
    if len(parts) == 1:
        return parts[0]
    if "weight_scale_inv" in parts[0] and any(len(each["weight"]) % BLOCK for each in parts):
        parts = [  # a block would straddle two, so each row gets its own scales
            e | {"weight_scale_inv": e["weight_scale_inv"].repeat(BLOCK, 0)[: len(e["weight"])]}
            for e in parts
        ]
    ends = parts[0].keys() & AXES.keys()
    return parts[0] | {end: np.concatenate([e[end] for e in parts], AXES[end]) for end in ends}
