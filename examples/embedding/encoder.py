"""A BERT, with the modules that sentence-transformers puts after it."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from checkpoint import Checkpoint, Configured, ModelError, progress

import cuda_kernels as ck

MEAN = [("pooling_mode_mean_tokens", True), ("pooling_mode", "mean")]  # as configs spell it
ACTIVATIONS = {"torch.nn.modules.activation.Tanh": True, "torch.nn.modules.linear.Identity": False}


def unit_rows(x: Any, xp: Any) -> Any:
    return x / xp.sqrt((x * x).sum(-1, keepdims=True))  # the library's own kernels


def dense(source: Checkpoint, width: int, xp: Any) -> tuple[Callable[[Any], Any], int]:
    """The module, and the width of its result."""
    source.require("in_features", width)
    source.require("use_residual", None, False)
    for key in ("module_input_name", "module_output_name"):
        source.require(key, None, "sentence_embedding")
    tanh = ACTIVATIONS.get(source.require("activation_function", None, *ACTIVATIONS), True)
    n = source.size("out_features")
    weight, bias = (
        e if e is None else xp.asarray(e, "float32") for e in source.layers(["linear"], [n], width)
    )
    return lambda x: xp.tanh(ck.linear(x, weight, bias)) if tanh else ck.linear(x, weight, bias), n


def modules(source: Checkpoint, xp: Any) -> tuple[list[Callable[[Any], Any]], int]:
    """Check the pooling. Return the modules after it, and the width of their result."""
    usual = [{"type": "Transformer", "path": ""}, {"type": "Pooling", "path": "1_Pooling"}]
    listed = source.json("modules.json", optional=True, kind=list) or usual
    if not all(isinstance(each, dict) for each in listed):
        raise ModelError("modules.json must list objects")
    kinds = [(str(each.get("type")).rpartition(".")[2], str(each.get("path"))) for each in listed]
    if kinds[0] != ("Transformer", "") or [kind for kind, _ in kinds[1:2]] != ["Pooling"]:
        raise ModelError("modules.json must start with a Transformer in this folder, and a Pooling")
    for key, value in source.json(f"{kinds[1][1]}/config.json", optional=True).items():
        if key.startswith("pooling_mode") and value and (key, value) not in MEAN:
            raise ModelError(f"the model pools with {key}={value}; it must take the mean")
    found: list[Callable[[Any], Any]] = []
    width = source.size("hidden_size")
    for kind, path in kinds[2:]:
        if kind == "Normalize":
            found.append(lambda x: unit_rows(x, xp))
        elif kind == "Dense":
            module, width = dense(Checkpoint(source.model, path), width, xp)
            found.append(module)
        else:
            raise ModelError(f"modules.json has a {kind}; only Dense and Normalize may follow")
    return found, width


def tokenizer_of(source: Checkpoint, places: int) -> Any:
    """It cuts a sentence where sentence-transformers does."""
    own = Configured(
        source.json("sentence_bert_config.json", optional=True), "sentence_bert_config.json"
    )
    own.require("do_lower_case", None, False)
    own.require("transformer_task", None, "feature-extraction")
    saved = Configured(source.json("tokenizer_config.json", optional=True), "tokenizer_config.json")
    longest = own.size("max_seq_length", min(saved.size("model_max_length", places), places))
    tokenizer = source.tokenizer()
    tokenizer.enable_padding()
    tokenizer.enable_truncation(
        longest, direction=saved.require("truncation_side", None, "left", "right") or "right"
    )
    return tokenizer


class Encoder:
    """A BERT with mean pooling. `xp` is cupy or numpy, and results come back in it."""

    def __init__(self, source: Checkpoint, xp: Any, dtype: str = "float16") -> None:
        source.require("model_type", "bert")
        source.require("hidden_act", "gelu")
        source.require("position_embedding_type", "absolute", None)
        source.require("is_decoder", None, False)
        name = "config_sentence_transformers.json"
        for key in ("default_prompt_name", "truncate_dim"):
            Configured(source.json(name, optional=True), name).require(key, None)
        self.modules, self.width = modules(source, xp)
        size = source.size
        width, mlp = size("hidden_size"), size("intermediate_size")
        places = size("max_position_embeddings")
        self.xp, self.heads = xp, size("num_attention_heads")
        self.eps = source.config.get("layer_norm_eps", 1e-12)
        self.tokenizer = tokenizer_of(source, places)

        def put(*arrays: np.ndarray) -> list[Any]:
            return [xp.asarray(each.astype(dtype)) for each in arrays]

        def norm(at: str) -> list[Any]:
            return put(*(source.tensor(f"{at}.LayerNorm.{n}", width) for n in ("weight", "bias")))

        def table(name: str, rows: int) -> np.ndarray:
            return source.tensor(f"embeddings.{name}_embeddings.weight", rows, width)

        first_type = table("token_type", size("type_vocab_size"))[0]
        self.words, self.places = put(
            table("word", size("vocab_size")), table("position", places) + first_type
        )
        self.norm, self.layers = norm("embeddings"), []
        for index in range(size("num_hidden_layers")):
            at = f"encoder.layer.{index}"
            qkv = [f"{at}.attention.self.{each}" for each in ("query", "key", "value")]
            layer = {
                "qkv": put(*source.layers(qkv, [width] * 3, width)),
                "out": put(*source.layers([f"{at}.attention.output.dense"], [width], width)),
                "norm": norm(f"{at}.attention.output"),
                "up": put(*source.layers([f"{at}.intermediate.dense"], [mlp], width)),
                "down": put(*source.layers([f"{at}.output.dense"], [width], mlp)),
                "mlp_norm": norm(f"{at}.output"),
            }
            self.layers.append(layer)

    def padded(self, sentences: Sequence[str]) -> Any:
        """Embed one batch, padded to its longest sentence."""
        xp, encodings = self.xp, self.tokenizer.encode_batch(list(sentences))
        ids = xp.asarray([each.ids for each in encodings])
        is_token = xp.asarray([each.attention_mask for each in encodings], dtype=bool)
        x = ck.embedding(self.words, ids)
        x, _ = ck.add_layer_norm(x, self.places[: ids.shape[1]], *self.norm, eps=self.eps)
        for layer in self.layers:
            qkv = ck.linear(x, *layer["qkv"]).reshape(*ids.shape, 3, self.heads, -1)
            h = ck.attention(*qkv.transpose(2, 0, 1, 3, 4), mask=is_token[:, None, None])
            h = ck.linear(h.reshape(x.shape), *layer["out"], residual=x)
            x = ck.layer_norm(h, *layer["norm"], eps=self.eps)
            h = ck.linear(x, *layer["up"], activation="gelu")
            h = ck.linear(h, *layer["down"], residual=x)
            x = ck.layer_norm(h, *layer["mlp_norm"], eps=self.eps)
        total = (x * is_token[..., None]).sum(1, dtype="float32")
        x = total / is_token.sum(1, keepdims=True, dtype="float32")
        for module in self.modules:
            x = module(x)
        return unit_rows(x, xp)

    def __call__(self, sentences: Sequence[str], batch: int = 256) -> Any:
        """Return a float32 row of length 1 for each sentence."""
        batches = progress(-(-len(sentences) // batch), "Embedding")
        rows = [self.padded(sentences[batch * i : batch * (i + 1)]) for i in batches]
        return self.xp.concatenate(rows or [self.xp.empty((0, self.width), "float32")])
