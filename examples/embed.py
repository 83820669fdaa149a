"""Sentence embeddings with all-MiniLM-L6-v2, on CuPy arrays. Without a GPU, on NumPy's."""

import argparse
import importlib
import sys

from checkpoint import Checkpoint, ModelError
from embedding.encoder import Encoder

import cuda_kernels as ck

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCES = (
    "A cat sleeps on the sofa.",
    "The kitten is having a nap on the couch.",
    "Interest rates rose again this quarter.",
    "Borrowing has become more expensive.",
)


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
