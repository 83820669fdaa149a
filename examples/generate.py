"""Answer prompts with SmolLM2-135M-Instruct, or another Llama-style model, without torch."""

import argparse
import itertools
import sys
import time
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np
from checkpoint import Checkpoint, ModelError, NotFound
from jinja2 import TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment
from llama import Batch, Llama
from tokenizers.decoders import DecodeStream

import cuda_kernels as ck

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = ("What is the capital of France?", "Explain in a few sentences why the sky is blue.")
NOT_FOUND = 3  # the exit status for a model that cannot be had, which `make demo` lets pass
BURST = 8  # steps that the GPU runs between two looks at its tokens


def generate(
    model: Llama, prompts: Sequence[Sequence[int]], count: int, **sampling: Any
) -> Iterator[np.ndarray]:
    """Yield `count` times the next token of every prompt."""
    batch = Batch(model, prompts, count)
    ids = ck.sample(batch.prefill(), **sampling)
    yield ids.numpy() if model.on_gpu else ids
    if not model.on_gpu:
        for step in range(count - 1):
            batch.seek(step)
            yield (ids := ck.sample(batch.decode(ids), **sampling))
    elif count > 1:
        with ck.Graph() as graph:  # each replay reads `ids`, and writes the next in their place
            ck.sample(batch.decode(ids), **sampling, out=ids)
        recent = ck.empty((BURST, len(prompts)), "int32")
        for start in range(0, count - 1, BURST):
            steps = range(start, min(start + BURST, count - 1))
            for step in steps:
                batch.seek(step)
                graph.launch()
                recent[step - start] = ids
            yield from recent.numpy()[: len(steps)]


def encode(source: Checkpoint, tokenizer: Any, prompt: str) -> list[int]:
    """Tokenise a prompt, as a user's turn if the model has a chat template."""
    settings = source.json("tokenizer_config.json", optional=True)
    file = source.folder / "chat_template.jinja"
    template = file.read_text("utf-8") if file.exists() else settings.get("chat_template")
    if not isinstance(template, str):
        return list(tokenizer.encode(prompt).ids)
    special = {
        name: value["content"] if isinstance(value, dict) else value
        for name, value in settings.items()
        if name.endswith("_token")
    }
    jinja = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True)
    try:
        text = jinja.from_string(template).render(
            messages=[{"role": "user", "content": prompt}], add_generation_prompt=True, **special
        )
    except TemplateError as error:
        raise ModelError(f"the chat template failed: {error}") from None
    return list(tokenizer.encode(text, add_special_tokens=False).ids)


def show(
    steps: Iterator[np.ndarray], prompts: Sequence[str], tokenizer: Any, ends: Collection[int]
) -> int:
    """Stream one answer after another, while all are being made. Return the longest's tokens."""
    longest, copies = 0, itertools.tee(steps, len(prompts))
    for index, prompt in enumerate(prompts):
        print(f"\n> {prompt}", flush=True)
        text = DecodeStream(skip_special_tokens=True)
        for count, ids in enumerate(copies[index], 1):
            longest, token = max(longest, count), int(ids[index])
            if token in ends:
                break
            if token < 0:
                raise ModelError("the logits are not finite, so the weights are damaged")
            print(text.step(tokenizer, token) or "", end="", flush=True)
        print()
    return longest


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", nargs="*", help="answered together, as one batch")
    parser.add_argument("--model", default=MODEL, help="a hub name or a folder")
    parser.add_argument("--tokens", type=int, help="at most; 128, or 12 without a GPU")
    parser.add_argument("--temperature", type=float, default=0.2, help="0 is greedy")
    parser.add_argument("--top-k", type=int, default=50)
    parser.add_argument("--top-p", type=float, default=0.9)
    parser.add_argument("--dtype", choices=("bfloat16", "float16", "float32"), default="bfloat16")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if options.tokens is not None and options.tokens < 1:
        parser.error("--tokens must be at least 1")
    on_gpu = ck.is_available()
    if not on_gpu:
        print("No usable GPU (`cuda-kernels info` says why), so the slow host path will answer.")
    prompts = options.prompts or PROMPTS[: None if on_gpu else 1]
    sampling = {name: getattr(options, name) for name in ("temperature", "top_k", "top_p")}

    source = Checkpoint(options.model)
    model, tokenizer = Llama(source, on_gpu, options.dtype), source.tokenizer()
    settings = source.config | source.json("generation_config.json", optional=True)
    ends = np.ravel(settings.get("eos_token_id", [])).tolist()
    encoded = [encode(source, tokenizer, prompt) for prompt in prompts]
    count = options.tokens or (128 if on_gpu else 12)
    start = time.perf_counter()
    steps = generate(model, encoded, count, rng=ck.Generator(options.seed), **sampling)
    taken = show(steps, prompts, tokenizer, ends)
    where = "GPU, with any first compiling" if on_gpu else "host"
    print(f"\n{taken} steps in {time.perf_counter() - start:.2f} s on the {where}.")


if __name__ == "__main__":
    try:
        main()
    except NotFound as error:
        fix = "name a hub model or a folder with `make demo MODEL=...` or --model"
        print(f"Cannot generate: {error}; {fix}.", file=sys.stderr)
        sys.exit(NOT_FOUND)
    except (ModelError, ValueError) as error:
        sys.exit(f"Cannot generate: {error}")
