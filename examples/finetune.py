"""Fine-tune GPT-2 on a text file in JAX, on our ops and on plain JAX, and plot both losses."""

import argparse
import math
import sys
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import optax
from checkpoint import Checkpoint, ModelError, progress
from matplotlib.figure import Figure
from training import plain_jax
from training.gpt2 import GPT2, training_step

import cuda_kernels.jax as ckj

MODEL = "openai-community/gpt2"


def positive(kind: Any) -> Any:
    def read(text: str) -> Any:
        if not 0 < (value := kind(text)) < math.inf:
            raise argparse.ArgumentTypeError(f"{text} is not positive")
        return value

    read.__name__ = kind.__name__
    return read


def batches(source: Checkpoint, options: argparse.Namespace) -> np.ndarray:
    """Windows of the text, at seeded random places."""
    try:
        text = options.text.read_text("utf-8-sig")
    except UnicodeError:
        raise ModelError(f"{options.text} is not UTF-8; save it in that encoding") from None
    tokens = np.array(source.tokenizer().encode(text).ids, np.int32)
    if len(tokens) <= options.length:
        raise ModelError(f"{options.text} has {len(tokens)} tokens; it needs more than --length")
    windows = np.lib.stride_tricks.sliding_window_view(tokens, options.length + 1)
    starts = np.random.default_rng(0).integers(0, len(windows), (options.steps, options.batch))
    return np.asarray(windows[starts])


def train(name: str, ops: Any, source: Checkpoint, data: np.ndarray, rate: float) -> np.ndarray:
    model = GPT2.of(source)
    schedule = optax.linear_schedule(rate / 10, rate, max(len(data) // 10, 1))
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(schedule))
    step, weights = training_step(partial(model.loss, ops), optimizer), model.load(source.tensor)
    state, losses = optimizer.init(weights), []
    for index in progress(len(data), name):
        weights, state, loss = step(weights, state, data[index])
        losses.append(float(loss))
    print(f"{name}: the loss went from {losses[0]:.4f} to {losses[-1]:.4f}")
    return np.array(losses)


def plot(losses: dict[str, np.ndarray], path: Path) -> None:
    figure = Figure((7, 3), layout="constrained")
    axes = figure.subplots()
    for (name, each), style in zip(losses.items(), ("-", "--"), strict=True):
        axes.plot(np.arange(1, len(each) + 1), each, style, label=name)
    axes.set(xlabel="step", ylabel="loss")
    axes.legend(frameon=False)
    figure.savefig(path, format="png", dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a file in UTF-8")
    parser.add_argument("--model", default=MODEL, help="a hub name or a folder")
    parser.add_argument("--steps", type=positive(int), default=100)
    parser.add_argument("--batch", type=positive(int), default=8, help="sequences in a step")
    parser.add_argument("--length", type=positive(int), default=512, help="tokens in a sequence")
    parser.add_argument("--rate", type=positive(float), default=1e-4, help="the learning rate")
    parser.add_argument("--plot", type=Path, default=Path("losses.png"), help="a PNG to write")
    options = parser.parse_args()
    try:
        if not options.plot.parent.is_dir():
            raise ModelError(f"{options.plot.parent} is no folder")
        options.text.stat()  # before the download
        source = Checkpoint(options.model, rename=lambda key: key.removeprefix("transformer."))
        if options.length > (most := GPT2.of(source).positions):
            raise ModelError(f"--length is {options.length}; this model has {most} positions")
        data = batches(source, options)
        ways = {"cuda_kernels": ckj, "plain JAX": plain_jax}
        losses = {name: train(name, ops, source, data, options.rate) for name, ops in ways.items()}
        plot(losses, options.plot)
    except (ModelError, OSError) as error:
        sys.exit(str(error))
    apart = np.abs(np.subtract(*losses.values()))
    print(f"They differ by {apart.mean():.4f} on average and {apart.max():.4f} at most")
    print(f"Wrote {options.plot}")


if __name__ == "__main__":
    main()
