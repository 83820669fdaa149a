"""A Llama-style model over a paged cache, in six kernels for each layer."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from checkpoint import Checkpoint, ModelError, progress

import cuda_kernels as ck

PAGE = 16  # tokens


@ck.fuse
def scaled(weight: Any, by: Any, dtype: str) -> Any:
    return (weight * by).astype(dtype)


class Llama:
    """The weights, on the GPU or else on the host. The same calls run on either."""

    def __init__(self, source: Checkpoint, on_gpu: bool, dtype: str = "bfloat16") -> None:
        source.require("model_type", "llama", "mistral", "qwen2")
        source.require("hidden_act", "silu", None)
        source.require("use_sliding_window", False, None)
        source.require("partial_rotary_factor", 1, None)
        source.require("quantization_config", None)
        config, size = source.config, source.size
        width, mlp, words = size("hidden_size"), size("intermediate_size"), size("vocab_size")
        self.heads = size("num_attention_heads")
        self.kv_heads = size("num_key_value_heads", self.heads)
        self.dim = size("head_dim", width // self.heads)
        self.longest = size("max_position_embeddings", 2048)
        self.eps = config.get("rms_norm_eps", 1e-6)
        slides = config["model_type"] == "mistral"
        self.window = config.get("sliding_window", 4096) if slides else None
        rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
        if rope.get("partial_rotary_factor", 1) != 1:
            raise ModelError("the config's partial_rotary_factor must be 1")
        if (kind := rope.get("rope_type", rope.get("type"))) in ("yarn", "longrope"):
            raise ModelError(f"the config's RoPE is not supported: rope_type is {kind!r}")
        self.base = rope.get("rope_theta", config.get("rope_theta", 10000))
        self.scaling = rope if rope.keys() - {"rope_theta"} else None
        self.on_gpu, self.dtype = on_gpu, dtype
        try:
            self.tables(0)
        except ValueError as error:
            raise ModelError(f"the config's RoPE is not supported: {error}") from None

        def weights(*arrays: Any) -> list[Any]:
            ready = [each if each is None else self.put(each) for each in arrays]
            return [a if a is None or a.dtype == dtype else ck.cast(a, dtype) for a in ready]

        def after(norm: str, weight: Any, bias: Any) -> list[Any]:
            """Fold a norm's weight into the GEMM that follows it, which then normalises too."""
            by = self.put(source.tensor(f"{norm}.weight", width))
            return [scaled(self.put(weight), by, dtype), *weights(bias)]

        q, kv = self.heads * self.dim, self.kv_heads * self.dim
        self.layers = []
        for index in progress(size("num_hidden_layers"), "Loading"):
            at = f"model.layers.{index}"
            qkv = [f"{at}.self_attn.{each}_proj" for each in "qkv"]
            gate_up = [f"{at}.mlp.{each}_proj" for each in ("gate", "up")]
            layer = {
                "qkv": after(f"{at}.input_layernorm", *source.layers(qkv, [q, kv, kv], width)),
                "out": weights(*source.layers([f"{at}.self_attn.o_proj"], [width], q)),
                "gate_up": after(
                    f"{at}.post_attention_layernorm", *source.layers(gate_up, [mlp, mlp], width)
                ),
                "down": weights(*source.layers([f"{at}.mlp.down_proj"], [width], mlp)),
            }
            self.layers.append(layer)
        (self.norm,) = weights(source.tensor("model.norm.weight", width))
        (self.table,) = weights(source.tensor("model.embed_tokens.weight", words, width))
        self.head = self.table
        if not config.get("tie_word_embeddings"):
            (self.head,) = weights(source.tensor("lm_head.weight", words, width))

    def put(self, array: np.ndarray) -> Any:
        return ck.to_device(array) if self.on_gpu else array.copy()

    def tables(self, positions: int) -> tuple[np.ndarray, np.ndarray]:
        return ck.rope_tables(positions, self.dim, base=self.base, scaling=self.scaling)


class Batch:
    """Prompts of any lengths, each with the pages for `new_tokens` more."""

    def __init__(self, model: Llama, prompts: Sequence[Sequence[int]], new_tokens: int) -> None:
        self.model, self.prompts = model, prompts
        self.lengths = np.array([len(each) for each in prompts])
        totals = self.lengths + new_tokens
        if self.lengths.min() < 1 or totals.max() > model.longest:
            raise ModelError(f"a prompt needs a token, and with its answer {model.longest} at most")
        counts = -(-totals // PAGE)
        first = np.cumsum(counts) - counts
        self.first_slots = PAGE * first
        self.pages = self.indices(first[:, None] + np.arange(counts.max()))  # the excess is unread
        self.tables = [model.put(each) for each in model.tables(totals.max())]
        shape = (len(model.layers), 2, counts.sum(), PAGE, model.kv_heads, model.dim)
        caches = ck.empty(shape, model.dtype) if model.on_gpu else np.empty(shape, model.dtype)
        self.caches = [tuple(each) for each in caches]

        # The positions, slots and lengths of every step are known, so they go to the GPU once.
        positions = self.lengths + np.arange(new_tokens)[:, None]
        steps = np.stack([positions, self.first_slots + positions, positions + 1], 1)
        self.steps, self.now = self.indices(steps), self.indices(steps[0])

    def indices(self, values: Any) -> Any:
        return self.model.put(np.array(values, np.int32))

    def prefill(self) -> Any:
        """Read the prompts, packed end to end, and return the logits that follow each."""
        positions = np.concatenate([np.arange(length) for length in self.lengths])
        slots = np.repeat(self.first_slots, self.lengths) + positions
        starts = np.r_[0, np.cumsum(self.lengths)]
        inputs = np.concatenate(self.prompts), positions, slots, self.lengths, starts
        x = self.hidden(*map(self.indices, inputs))
        return self.logits(ck.embedding(x, self.indices(starts[1:] - 1)))

    def seek(self, step: int) -> None:
        """Say which new token `decode` takes, in place, so that a recorded graph sees it."""
        self.now[...] = self.steps[step]

    def decode(self, ids: Any) -> Any:
        """Add a token to each sequence, and return the logits that follow."""
        return self.logits(self.hidden(ids, *self.now))

    def hidden(self, ids: Any, positions: Any, slots: Any, lengths: Any, starts: Any = None) -> Any:
        model = self.model
        heads, keys = model.heads, model.heads + model.kv_heads
        (cos, sin), x = self.tables, ck.embedding(model.table, ids)
        norm = {"normalize": True, "eps": model.eps}
        for layer, (k_cache, v_cache) in zip(model.layers, self.caches, strict=True):
            qkv = ck.linear(x, *layer["qkv"], **norm).reshape(len(x), -1, model.dim)
            q, k, v = qkv[:, :heads], qkv[:, heads:keys], qkv[:, keys:]
            q = ck.rope_append_kv(q, k, v, cos, sin, positions, k_cache, v_cache, slots)
            h = ck.paged_attention(
                q, k_cache, v_cache, self.pages, lengths, query_start=starts, window=model.window
            )
            ck.linear(h.reshape(len(x), -1), *layer["out"], residual=x, out=x)
            h = ck.linear(x, *layer["gate_up"], **norm, activation="swiglu")
            ck.linear(h, *layer["down"], residual=x, out=x)
        return x

    def logits(self, x: Any) -> Any:
        normed = ck.rms_norm(x, self.model.norm, eps=self.model.eps)
        return ck.linear(normed, self.model.head, out_dtype="float32")
