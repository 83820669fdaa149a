"""The LTX-Video transformer: in bfloat16, or with Hadamard-rotated int8 or fp8 GEMMs."""

from typing import Any, NamedTuple

import numpy as np
from checkpoint import Checkpoint, ModelError, progress

import cuda_kernels as ck

FP8 = "float8_e4m3fn"
FORMS = ("bfloat16", "int8", "fp8")
NAMES = {  # Lightricks' files, which q8_kernels converts, and diffusers'
    "model.diffusion_model.": "",
    "patchify_proj": "proj_in",
    "adaln_single": "time_embed",
    "q_norm": "norm_q",
    "k_norm": "norm_k",
}


def rename(key: str) -> str:
    for theirs, ours in NAMES.items():
        key = key.replace(theirs, ours)
    return key


@ck.fuse
def rotate(x: Any, form: str) -> Any:
    """Make rows ready for a GEMM in 8 bits. int8 has a scale for each row, and fp8 none."""
    x = ck.hadamard(x)
    return ck.quantize(x, "int8") if form == "int8" else (x.astype(FP8),)


@ck.fuse
def modulate(x: Any, scale: Any, shift: Any, eps: float, form: str) -> Any:
    x = ck.adaln(x, scale, shift, eps=eps)
    return rotate(x, form) if form in FORMS[1:] else (x,)


@ck.fuse
def add(table: Any, time: Any) -> Any:
    return table + time


class Inputs(NamedTuple):
    """What a step reads besides the latents, where the model's weights are."""

    times: Any  # sinusoids, [batch, 1 or tokens, 256]
    text: Any  # [batch, words, channels]
    mask: Any  # additive, [batch, 1, 1, words]
    cos: Any  # [tokens, 1, 1, width / 2]
    sin: Any


class Transformer:
    """`form` is one of `FORMS`, or "float32" to check against."""

    def __init__(self, source: Checkpoint, on_gpu: bool, form: str = "bfloat16") -> None:
        source.require("activation_fn", "gelu-approximate", None)
        source.require("norm_elementwise_affine", False, None)
        source.require("patch_size", 1, None)
        source.require("patch_size_t", 1, None)
        source.require("standardization_norm", "rms_norm", None)
        source.require("positional_embedding_theta", 10000, None)
        source.require("positional_embedding_max_pos", [20, 2048, 2048], None)
        source.require("rope_type", "interleaved", None)
        self.source, self.on_gpu, self.form = source, on_gpu, form
        self.dtype = "float32" if form == "float32" else "bfloat16"
        self.heads, self.eps = (
            source.size("num_attention_heads"),
            source.config.get("norm_eps", 1e-6),
        )
        self.width = width = self.heads * source.size("attention_head_dim")
        channels, time = source.size("in_channels"), "time_embed.emb.timestep_embedder"
        self.plain = {
            key: [self.put(each) for each in source.layers([name], [n], k)]
            for key, name, n, k in (
                ("in", "proj_in", width, channels),
                ("time_1", f"{time}.linear_1", width, 256),
                ("time_2", f"{time}.linear_2", width, width),
                ("time_3", "time_embed.linear", 6 * width, width),
                ("text_1", "caption_projection.linear_1", width, source.size("caption_channels")),
                ("text_2", "caption_projection.linear_2", width, width),
                ("out", "proj_out", source.size("out_channels", channels), width),
            )
        }
        self.table = self.put(source.tensor("scale_shift_table", 2, width))
        names = [f"transformer_blocks.{index}" for index in range(source.size("num_layers"))]
        # Every block reads the same text, so one GEMM makes all their keys and values.
        self.text_kv = self.projection(*(f"{at}.attn2.to_{each}" for at in names for each in "kv"))
        self.text_k_norms = self.norms(*(f"{at}.attn2.norm_k" for at in names))
        self.blocks = [self.block(names[index]) for index in progress(len(names), "Loading")]
        del self.source

    def put(self, array: Any, dtype: str = "") -> Any:
        if array is None:
            return None
        return ck.cast(ck.to_device(array) if self.on_gpu else array, dtype or self.dtype)

    def block(self, at: str) -> dict[str, Any]:
        return {
            "table": self.put(self.source.tensor(f"{at}.scale_shift_table", 6, self.width)),
            "qkv": self.projection(*(f"{at}.attn1.to_{each}" for each in "qkv")),
            "qk_norms": self.norms(f"{at}.attn1.norm_q", f"{at}.attn1.norm_k"),
            "out": self.projection(f"{at}.attn1.to_out.0"),
            "text_q": self.projection(f"{at}.attn2.to_q"),
            "text_q_norm": self.norms(f"{at}.attn2.norm_q")[0],
            "text_out": self.projection(f"{at}.attn2.to_out.0"),
            "up": self.projection(f"{at}.ff.net.0.proj", n=4),
            "down": self.projection(f"{at}.ff.net.2", k=4),
        }

    def norms(self, *names: str) -> Any:
        return self.put(np.stack([self.source.tensor(f"{n}.weight", self.width) for n in names]))

    def projection(self, *names: str, n: int = 1, k: int = 1) -> dict[str, Any]:
        """Stack layers whose weights are `n` by `k` times the model's width."""
        weight, bias = self.source.layers(names, [n * self.width] * len(names), k * self.width)
        return {"bias": self.put(bias), **self.weight(weight, names[0])}

    def weight(self, stored: np.ndarray, name: str) -> dict[str, Any]:
        """An e4m3 weight is taken as q8_kernels rotated it. Any other is converted likewise."""
        if self.form not in FORMS[1:]:
            if stored.dtype == FP8:
                raise ModelError(f"{name} is stored in 8 bits, so the form must be int8 or fp8")
            return {"weight": self.put(stored)}
        weight = self.put(stored)
        weight = ck.cast(weight if stored.dtype == FP8 else ck.hadamard(weight), FP8)
        if self.form == "fp8":
            return {"weight": weight, "fast": True}
        weight, scale = ck.quantize(ck.cast(weight, "bfloat16"), "int8")
        return {"weight": weight, "weight_scale": scale}

    def inputs(
        self, timestep: np.ndarray, text: np.ndarray, is_word: np.ndarray, places: np.ndarray
    ) -> Inputs:
        """`timestep` is [batch] or [batch, tokens], and `places` each token's frame, y and x."""
        angles = timestep.reshape(len(timestep), -1, 1) * 10000 ** (-np.arange(128) / 128)
        times = np.concatenate([np.cos(angles), np.sin(angles)], -1)
        rates = 10000 ** np.linspace(0, 1, self.width // 6) * np.pi / 2
        turns = rates[:, None] * (2 * places / (20, 2048, 2048) - 1)[:, None]
        turns = np.pad(turns.reshape(len(places), -1), ((0, 0), (self.width % 6 // 2, 0)))
        mask = np.where(is_word, 0, -10000)[:, None, None]
        turns = turns[:, None, None]
        tables = (self.put(np.float32(t), "float32") for t in (mask, np.cos(turns), np.sin(turns)))
        return Inputs(self.put(np.float32(times)), self.put(text), *tables)

    def ready(self, x: Any) -> Any:
        return rotate(x, self.form) if self.form in FORMS[1:] else (x,)

    def attend(self, q: Any, k: Any, v: Any, mask: Any = None) -> Any:
        heads = (each.reshape(*each.shape[:2], self.heads, -1) for each in (q, k, v))
        return self.ready(ck.attention(*heads, mask=mask).reshape(q.shape))

    def __call__(self, latents: Any, given: Inputs) -> Any:
        """Run one step on [batch, tokens, channels]."""

        def linear(rows: Any, layer: dict[str, Any], **epilogue: Any) -> Any:
            return ck.linear(rows[0], x_scale=rows[1] if rows[1:] else None, **layer, **epilogue)

        plain, width = self.plain, self.width
        x = ck.linear(latents, *plain["in"])
        time = ck.linear(
            ck.linear(given.times, *plain["time_1"], activation="silu"), *plain["time_2"]
        )
        times = ck.linear(ck.silu(time), *plain["time_3"]).reshape(*time.shape[:2], 6, width)
        text = ck.linear(given.text, *plain["text_1"], activation="gelu_tanh")
        text = linear(self.ready(ck.linear(text, *plain["text_2"])), self.text_kv)
        keys, values = text.reshape(*text.shape[:2], -1, 2, width).transpose(3, 0, 1, 2, 4)
        ck.rms_norm(keys, self.text_k_norms, eps=1e-5, out=keys)
        for index, block in enumerate(self.blocks):
            table = add(block["table"], times).transpose(2, 0, 1, 3)
            shift, scale, gate, mlp_shift, mlp_scale, mlp_gate = table

            qkv = linear(modulate(x, scale, shift, self.eps, self.form), block["qkv"])
            qkv = qkv.reshape(*x.shape[:2], 3, width)
            qk = qkv[:, :, :2].transpose(1, 0, 2, 3)  # by token, so each table's row is read once
            ck.rms_norm_rope(qk, block["qk_norms"], *given[3:], eps=1e-5, interleaved=True, out=qk)
            h = self.attend(*qkv.transpose(2, 0, 1, 3))
            linear(h, block["out"], gate=gate, residual=x, out=x)

            q = linear(self.ready(x), block["text_q"])
            ck.rms_norm(q, block["text_q_norm"], eps=1e-5, out=q)
            h = self.attend(q, keys[:, :, index], values[:, :, index], given.mask)
            linear(h, block["text_out"], residual=x, out=x)

            h = modulate(x, mlp_scale, mlp_shift, self.eps, self.form)
            h = self.ready(linear(h, block["up"], activation="gelu_tanh"))
            linear(h, block["down"], gate=mlp_gate, residual=x, out=x)
        shift, scale = add(self.table, time[:, :, None]).transpose(2, 0, 1, 3)
        return ck.linear(ck.adaln(x, scale, shift, norm="layer"), *plain["out"])
