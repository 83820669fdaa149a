"""GPT-2's loss and a training step in JAX. `ops` is `cuda_kernels.jax`, or `plain_jax`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import numpy as np
import optax
from checkpoint import Checkpoint, ModelError

Weights = dict[str, Any]  # in float32. Each step rounds the matrices to bfloat16


@dataclass(frozen=True)
class GPT2:
    layers: int = 12
    width: int = 768
    heads: int = 12
    inner: int = 3072
    vocabulary: int = 50257
    positions: int = 1024
    eps: float = 1e-5

    @classmethod
    def of(cls, source: Checkpoint) -> "GPT2":
        source.require("model_type", "gpt2")
        source.require("activation_function", None, "gelu_new")
        for key in ("scale_attn_weights", "tie_word_embeddings"):
            source.require(key, None, True)
        for key in ("scale_attn_by_inverse_layer_idx", "add_cross_attention"):
            source.require(key, None, False)
        layers, width, heads = map(source.size, ("n_layer", "n_embd", "n_head"))
        if width % heads:
            raise ModelError(f"the config's n_head is {heads}; it must divide n_embd, {width}")
        inner, eps = (
            source.size("n_inner", 4 * width),
            source.config.get("layer_norm_epsilon", 1e-5),
        )
        vocabulary, positions = map(source.size, ("vocab_size", "n_positions"))
        return cls(layers, width, heads, inner, vocabulary, positions, eps)

    def load(self, tensor: Callable[..., np.ndarray]) -> Weights:
        """`tensor` takes a name and a shape. A checkpoint has a column for each result."""
        width = self.width

        def norm(name: str) -> Any:
            return tensor(f"{name}.weight", width), tensor(f"{name}.bias", width)

        def linear(name: str, k: int, n: int) -> Any:
            return tensor(f"{name}.weight", k, n).T, tensor(f"{name}.bias", n)

        def layer(name: str) -> Weights:
            joined = linear(f"{name}.attn.c_attn", width, 3 * width)
            return {
                "attention norm": norm(f"{name}.ln_1"),
                "qkv": [*zip(*(np.split(each, 3) for each in joined), strict=True)],
                "out": linear(f"{name}.attn.c_proj", width, width),
                "mlp norm": norm(f"{name}.ln_2"),
                "up": linear(f"{name}.mlp.c_fc", width, self.inner),
                "down": linear(f"{name}.mlp.c_proj", self.inner, width),
            }

        found = {
            "tokens": tensor("wte.weight", self.vocabulary, width),
            "positions": tensor("wpe.weight", self.positions, width),
            "layers": [layer(f"h.{index}") for index in range(self.layers)],
            "norm": norm("ln_f"),
        }
        return jax.tree.map(lambda each: jax.numpy.array(each, "float32"), found)  # type: ignore[no-any-return]

    def loss(self, ops: Any, weights: Weights, tokens: Any) -> Any:
        """Each row of `tokens` predicts itself, one place on."""
        weights, (batch, length) = rounded(weights), tokens[:, 1:].shape
        h = ops.embedding(weights["tokens"], tokens[:, :-1]) + weights["positions"][:length]
        for own in weights["layers"]:
            x = ops.layer_norm(h, *own["attention norm"], eps=self.eps)
            qkv = (ops.linear(x, *e).reshape(batch, length, self.heads, -1) for e in own["qkv"])
            y = ops.dot_product_attention(*qkv, is_causal=True)
            h = ops.linear(y.reshape(h.shape), *own["out"], residual=h)
            x = ops.layer_norm(h, *own["mlp norm"], eps=self.eps)
            h = ops.linear(
                ops.linear(x, *own["up"], activation="gelu_tanh"), *own["down"], residual=h
            )
        x = ops.layer_norm(h, *weights["norm"], eps=self.eps)
        return ops.linear_cross_entropy(x, weights["tokens"], tokens[:, 1:]).mean()


def rounded(weights: Weights) -> Weights:
    return jax.tree.map(lambda e: e.astype("bfloat16") if e.ndim > 1 else e, weights)  # type: ignore[no-any-return]


def training_step(loss: Callable[..., Any], optimizer: Any) -> Any:
    @partial(jax.jit, donate_argnums=(0, 1))
    def step(weights: Weights, state: Any, tokens: Any) -> Any:
        value, gradients = jax.value_and_grad(loss)(weights, tokens)
        updates, state = optimizer.update(gradients, state, weights)
        return optax.apply_updates(weights, updates), state, value

    return step
