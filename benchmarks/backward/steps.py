"""A training step in JAX, on our ops and on plain ones with cuDNN's attention."""

import statistics
import sys
import time
from functools import partial
from importlib import import_module
from typing import Any

import jax
import numpy as np
import optax

import cuda_kernels as ck
import cuda_kernels.jax as ckj

from ..record import ROOT

sys.path.append(str(ROOT / "examples"))
gpt2, plain_jax = map(import_module, ("training.gpt2", "training.plain_jax"))


class Llama:
    """With the sizes of Llama 3.2 1B."""

    layers, width, heads, kv_heads, inner, vocabulary = 16, 2048, 32, 8, 8192, 128256

    def load(self, tensor: Any) -> Any:
        width, dim = self.width, self.width // self.heads
        shapes = {
            "attention norm": (width,),
            "q": (width, width),
            **dict.fromkeys("kv", (self.kv_heads * dim, width)),
            "out": (width, width),
            "mlp norm": (width,),
            "gate, up": (2 * self.inner, width),
            "down": (width, self.inner),
        }
        return {
            "tokens": tensor("", self.vocabulary, width),
            "layers": [{n: tensor(n, *e) for n, e in shapes.items()} for _ in range(self.layers)],
            "norm": tensor("", width),
        }

    def loss(self, ops: Any, weights: Any, tokens: Any) -> Any:
        weights, (batch, length) = gpt2.rounded(weights), tokens[:, 1:].shape
        dim = self.width // self.heads
        tables = [each[:, None] for each in ckj.rope_tables(length, dim, base=500000.0)]
        h = ops.embedding(weights["tokens"], tokens[:, :-1])
        for own in weights["layers"]:
            x = ops.rms_norm(h, own["attention norm"])
            q, k, v = (ops.linear(x, own[name]).reshape(batch, length, -1, dim) for name in "qkv")
            y = ops.dot_product_attention(
                ops.rope(q, *tables), ops.rope(k, *tables), v, is_causal=True
            )
            h = ops.linear(y.reshape(h.shape), own["out"], residual=h)
            x = ops.linear(ops.rms_norm(h, own["mlp norm"]), own["gate, up"], activation="swiglu")
            h = ops.linear(x, own["down"], residual=h)
        x = ops.rms_norm(h, weights["norm"])
        return ops.linear_cross_entropy(x, weights["tokens"], tokens[:, 1:]).mean()


MODELS = {"GPT-2": (gpt2.GPT2(), 16, 1024), "Llama 1B": (Llama(), 4, 2048)}


def _weights(model: Any) -> Any:
    """Random, and made on the GPU."""
    shapes = model.load(lambda name, *shape: np.broadcast_to(np.float32(0), shape))
    leaves, tree = jax.tree.flatten(shapes)
    keys = jax.random.split(jax.random.key(0), len(leaves))
    made = (
        0.02 * jax.random.normal(k, e.shape) + (e.ndim == 1) / 2
        for k, e in zip(keys, leaves, strict=True)
    )
    return tree.unflatten([*made])


def measure(name: str) -> dict[str, Any]:
    """The memory is XLA's own count of the arguments, results and temporaries."""
    (model, batch, length), optimizer = MODELS[name], optax.adamw(1e-4)
    tokens = jax.random.randint(jax.random.key(1), (batch, length + 1), 0, model.vocabulary)
    times, memory, losses = {}, {}, []
    for key, ops in {"ours": ckj, "plain JAX": plain_jax}.items():
        weights = _weights(model)
        state = optimizer.init(weights)
        with ck.force(overlap=0):
            step = gpt2.training_step(partial(model.loss, ops), optimizer)
            compiled = step.lower(weights, state, tokens).compile()
        use, taken = compiled.memory_analysis(), []
        held = use.argument_size_in_bytes + use.output_size_in_bytes - use.alias_size_in_bytes
        memory[key] = round((held + use.temp_size_in_bytes) / 1e6)
        for _ in range(5):
            start = time.perf_counter()
            for _ in range(3):
                weights, state, loss = compiled(weights, state, tokens)
            loss.block_until_ready()
            taken.append((time.perf_counter() - start) / 3e-6)
        times[key] = round(statistics.median(taken[1:]), 1)
        losses.append(float(loss))
        del weights, state
    print(f"{name}: {times['ours'] / times['plain JAX']:.3f}", times, memory, losses, flush=True)
    if not abs(losses[0] - losses[1]) < 0.02 * losses[1]:
        raise ArithmeticError(f"{name}: after 15 steps the losses are {losses}")
    return {"name": f"{name}, {batch}x{length} tokens", "times": times, "MB": memory}
