"""Run one step of the LTX-Video transformer in each form, and compare the forms.

Without --model the weights are random, so the results show speed and rounding, not video.
"""

import argparse
import sys
import time
import zlib
from functools import cache
from typing import Any

import ml_dtypes
import numpy as np
from checkpoint import Checkpoint, ModelError
from video.ltx import FORMS, Transformer, rename

import cuda_kernels as ck

# Heads, their size, layers, channels of the latents and of the text.
SIZES = {"small": (4, 32, 2, 16, 48), "2b": (32, 64, 28, 128, 4096)}
KEYS = (
    "num_attention_heads",
    "attention_head_dim",
    "num_layers",
    "in_channels",
    "caption_channels",
)


@cache
def noise(count: int, scale: float, mean: float) -> np.ndarray:
    values = np.random.default_rng(0).standard_normal(count, np.float32) * scale + mean
    return np.asarray(values, ml_dtypes.bfloat16)


class RandomWeights(Checkpoint):
    """Seeded by their names. Each is a window on shared noise, so 2 billion take no time."""

    def __init__(self, size: str) -> None:
        self.config = dict(zip(KEYS, SIZES[size], strict=True))

    def has(self, name: str) -> bool:
        return True

    def tensor(self, name: str, *shape: int, **_: Any) -> np.ndarray:
        count, start = int(np.prod(shape)), zlib.crc32(name.encode()) % (1 << 16)
        scale = shape[-1] ** -0.5 if len(shape) == 2 else 0.1
        return noise(count + (1 << 16), scale, float("norm" in name))[start:][:count].reshape(shape)


def scene(source: Checkpoint, grid: tuple[int, ...], words: int, per_token: bool) -> dict[str, Any]:
    """Random latents and text for a batch of two, on a grid of latent frames, rows and columns."""
    random = np.random.default_rng(1)
    places = np.indices(grid).reshape(3, -1).T * (8 / 25, 32, 32)  # in seconds and pixels
    timestep = np.array([[800], [500]], np.float32)
    return {
        "latents": random.standard_normal((2, len(places), source.size("in_channels")), np.float32),
        "timestep": timestep * (places[:, 0] > 0) if per_token else timestep,  # a given first frame
        "text": random.standard_normal((2, words, source.size("caption_channels")), np.float32),
        "is_word": np.arange(words) < [[words], [words // 3]],
        "places": places,
    }


def step(model: Transformer, latents: np.ndarray, **rest: Any) -> np.ndarray:
    result = model(model.put(latents), model.inputs(**rest))
    return np.asarray(result.numpy() if model.on_gpu else result, np.float32)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="a hub name, a folder, or one file of Lightricks'")
    parser.add_argument("--size", choices=SIZES, help="of random weights; 2b, or small with no GPU")
    parser.add_argument("--forms", nargs="+", choices=FORMS, default=FORMS)
    parser.add_argument("--per-token", action="store_true", help="a timestep for each token")
    options, on_gpu = parser.parse_args(), ck.is_available()
    if not on_gpu:
        print("No usable GPU (`cuda-kernels info` says why), so this runs the host path.")
    source: Checkpoint = RandomWeights(options.size or ("2b" if on_gpu else "small"))
    if options.model:
        source = Checkpoint(options.model, "transformer", rename)
    else:
        print("The weights are random.")
    given = scene(source, (7, 16, 24) if on_gpu else (2, 4, 6), 128, options.per_token)
    latents, first = given.pop("latents"), None
    print(f"Batch 2, {latents.shape[1]} tokens.")
    for form in options.forms:
        model = Transformer(source, on_gpu, form)
        result = step(model, latents, **given)  # compiles
        first = result if first is None else first
        arrays = model.put(latents), model.inputs(**given)
        start = time.perf_counter()
        model(*arrays)
        if on_gpu:
            ck.synchronize()
        elapsed = 1000 * (time.perf_counter() - start)
        distance = np.linalg.norm(result - first) / np.linalg.norm(first)
        print(f"{form:<9}{elapsed:8.1f} ms, {distance:.1%} from {options.forms[0]}")


if __name__ == "__main__":
    try:
        main()
    except ModelError as error:
        sys.exit(f"Cannot run: {error}")
