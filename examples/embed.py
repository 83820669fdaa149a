"""Sentence embeddings with all-MiniLM-L6-v2, on CuPy arrays. Without a GPU, on NumPy's."""

import argparse
import importlib
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
from checkpoint import Checkpoint, ModelError, progress

import cuda_kernels as ck

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCES = (
    "A cat sleeps on the sofa.",
    "The kitten is having a nap on the couch.",
    "Interest rates rose again this quarter.",
    "Borrowing has become more expensive.",
)
MEAN = [("pooling_mode_mean_tokens", True), ("pooling_mode", "mean")]  # as configs spell it


class Encoder:
    """A BERT with mean pooling. `xp` is cupy or numpy, and results come back in it."""

    def __init__(self, source: Checkpoint, xp: Any, dtype: str = "float16") -> None:
        source.require("model_type", "bert")
        source.require("hidden_act", "gelu")
        source.require("position_embedding_type", "absolute", None)
        for key, value in source.json("1_Pooling/config.json", optional=True).items():
            if key.startswith("pooling_mode") and value and (key, value) not in MEAN:
                raise ModelError(f"the model pools with {key}={value}; it must take the mean")
        size = source.size
        width, mlp = size("hidden_size"), size("intermediate_size")
        places = size("max_position_embeddings")
        self.xp, self.heads = xp, size("num_attention_heads")
        self.eps = source.config.get("layer_norm_eps", 1e-12)
        self.tokenizer = source.tokenizer()
        self.tokenizer.enable_padding()
        settings = source.json("sentence_bert_config.json", optional=True)
        self.tokenizer.enable_truncation(settings.get("max_seq_length", places))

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
        total = (x * is_token[..., None]).sum(1, dtype="float32")  # the library's own kernels
        return total / xp.sqrt((total * total).sum(-1, keepdims=True))

    def __call__(self, sentences: Sequence[str], batch: int = 256) -> Any:
        """Return a float32 row of length 1 for each sentence."""
        batches = progress(-(-len(sentences) // batch), "Embedding")
        rows = [self.padded(sentences[batch * i : batch * (i + 1)]) for i in batches]
        return self.xp.concatenate(rows or [self.xp.empty((0, self.words.shape[1]), "float32")])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sentences", nargs="*", default=SENTENCES)
    parser.add_argument("--model", default=MODEL, help="a hub name or a folder")
    options = parser.parse_args()
    if not ck.is_available():
        print("No usable GPU (`cuda-kernels info` says why), so this runs on NumPy arrays.")
    xp = importlib.import_module("cupy" if ck.is_available() else "numpy")
    rows = Encoder(Checkpoint(options.model), xp)(options.sentences)
    print("Cosines between the sentences:")
    for sentence, cosines in zip(options.sentences, ck.linear(rows, rows).tolist(), strict=True):
        print(*(f"{each:5.2f}" for each in cosines), "", sentence)


if __name__ == "__main__":
    try:
        main()
    except (ModelError, ModuleNotFoundError) as error:
        sys.exit(f"Cannot embed: {error}")
