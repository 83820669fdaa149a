"""The sizes of published models, and seeded draws from them."""

import math
import random
from dataclasses import dataclass, replace

LONGEST = 32768


@dataclass(frozen=True)
class Model:
    name: str
    width: int
    hidden: int
    heads: int
    kv_heads: int
    dim: int
    outputs: int = 0  # its vocabulary or classes
    inputs: int = 0  # the elements of a patch or a frame
    gated: bool = False

    def sliced(self, ways: int) -> "Model":
        """One GPU's share under tensor parallelism."""
        return replace(
            self,
            name=f"{self.name}/{ways}" if ways > 1 else self.name,
            hidden=self.hidden // ways,
            heads=self.heads // ways,
            kv_heads=max(self.kv_heads // ways, 1),
            outputs=self.outputs // ways,
        )

    @property
    def layers(self) -> dict[str, tuple[int, int]]:
        """`n` and `k` of each weight."""
        sizes = {
            "qkv": ((self.heads + 2 * self.kv_heads) * self.dim, self.width),
            "out": (self.width, self.heads * self.dim),
            "up": (self.hidden << self.gated, self.width),
            "down": (self.width, self.hidden),
            "head": (self.outputs, self.width),
            "input": (self.width, self.inputs),
        }
        return {name: each for name, each in sizes.items() if all(each)}


LANGUAGE = [
    Model("Llama-3.2-1B", 2048, 8192, 32, 8, 64, 128256, gated=True),
    Model("Llama-3-8B", 4096, 14336, 32, 8, 128, 128256, gated=True),
    Model("Llama-3-70B", 8192, 28672, 64, 8, 128, 128256, gated=True),
    Model("Qwen2.5-0.5B", 896, 4864, 14, 2, 64, 151936, gated=True),
    Model("Qwen2.5-7B", 3584, 18944, 28, 4, 128, 152064, gated=True),
    Model("Qwen2.5-32B", 5120, 27648, 40, 8, 128, 152064, gated=True),
    Model("Gemma-2-9B", 3584, 14336, 16, 8, 256, 256000, gated=True),
    Model("Phi-3-mini", 3072, 8192, 32, 32, 96, 32064, gated=True),
    Model("SmolLM2-135M", 576, 1536, 9, 3, 64, 49152, gated=True),
    Model("GPT-2", 768, 3072, 12, 12, 64, 50257),
]
MODELS = [
    *LANGUAGE,
    Model("BERT-large", 1024, 4096, 16, 16, 64, 30522),
    Model("T5-XXL", 4096, 10240, 64, 64, 64, 32128, gated=True),
    Model("ViT-B/16", 768, 3072, 12, 12, 64, 1000, 768),
    Model("ViT-H/14", 1280, 5120, 16, 16, 80, 1000, 588),
    Model("SigLIP-so400m", 1152, 4304, 16, 16, 72, 0, 588),
    Model("Swin-T", 384, 1536, 12, 12, 32),
    Model("Whisper-large", 1280, 5120, 20, 20, 64, 51866, 384),
    Model("wav2vec2-base", 768, 3072, 12, 12, 64, 32, 512),
    Model("DiT-XL/2", 1152, 4608, 16, 16, 72, 32, 16),
    Model("FLUX.1", 3072, 12288, 24, 24, 128, 64, 64),
    Model("LTX-Video-2B", 2048, 8192, 32, 32, 64, 128, 128),
]


def draw_model(rng: random.Random, models: list[Model] = MODELS) -> Model:
    model = rng.choice(models)
    ways = [n for n in (1, 1, 2, 4, 8) if model.heads % n == 0 and (n == 1 or model.width > 3072)]
    return model.sliced(rng.choice(ways))


def draw_count(rng: random.Random, most: int = LONGEST) -> int:
    """Log-uniform from 1 to `most`."""
    return min(int(math.exp(rng.uniform(0, math.log(most + 1)))), most)
