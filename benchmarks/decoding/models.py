"""Published models' shapes, with random weights."""

import math
from functools import cache
from typing import Any

import ml_dtypes
import numpy as np
from checkpoint import DTYPES, Checkpoint

_KEYS = (
    *("model_type", "hidden_size", "intermediate_size", "num_hidden_layers"),
    *("num_attention_heads", "num_key_value_heads", "head_dim", "vocab_size"),
    "tie_word_embeddings",
)
SHAPES = {
    "135M": ("llama", 576, 1536, 30, 9, 3, 64, 49152, True),  # SmolLM2
    "1B": ("llama", 2048, 8192, 16, 32, 8, 64, 128256, True),  # Llama 3.2
    "8B": ("llama", 4096, 14336, 32, 32, 8, 128, 128256, False),  # Llama 3.1
    "Qwen2.5 1.5B": ("qwen2", 1536, 8960, 28, 12, 2, 128, 151936, True),
    "Qwen3 4B": ("qwen3", 2560, 9728, 36, 32, 8, 128, 151936, True),
}
FOUR_BITS = " in 4 bits"


@cache
def noise(kind: str) -> np.ndarray:
    rng, count = np.random.default_rng(0), (1 << 24) + 1
    if kind == "I32":
        return rng.integers(-(1 << 31), 1 << 31, count, np.int32)
    scale = 0.003 if kind == "scales" else 0.02
    return np.asarray(scale * rng.standard_normal(count, np.float32), ml_dtypes.bfloat16)


class RandomModel(Checkpoint):
    """In 4 bits it is AWQ with groups of 128, whose head stays in 16 bits."""

    def __init__(self, name: str) -> None:
        self.config: dict[str, Any] = dict(
            zip(_KEYS, SHAPES[name.removesuffix(FOUR_BITS)], strict=True)
        )
        self.config["max_position_embeddings"] = 8192
        if name.endswith(FOUR_BITS):
            self.config["quantization_config"] = {"quant_method": "awq", "bits": 4}

    def has(self, name: str) -> bool:
        return name.startswith("layers.") and not name.endswith("g_idx")

    def tensor(self, name: str, *shape: int, kinds: dict[str, Any] = DTYPES) -> np.ndarray:
        if len(shape) == 1 and "norm" in name:
            return np.ones(shape, ml_dtypes.bfloat16)
        values = noise("I32" if "I32" in kinds else "scales" if "scales" in name else "weights")
        count = math.prod(shape)
        repeated = values[:count] if count <= len(values) else np.resize(values, count)
        return repeated.reshape(shape)
