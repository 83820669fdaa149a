"""Answer prompts with a language model, without torch: a few as they come, or a whole file."""

import argparse
import itertools
import json
import sys
import time
import zlib
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any, TextIO

import numpy as np
from checkpoint import Checkpoint, ModelError, NotFound
from text import prompts
from text.chat import Chat
from text.engine import Engine, Limits, Request
from text.families import rename
from tokenizers.decoders import DecodeStream
from tqdm import tqdm

import cuda_kernels as ck

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = ("What is the capital of France?", "Explain in a few sentences why the sky is blue.")
NOT_FOUND = 3  # the exit status for a model that cannot be had, which `make demo` lets pass
SETTINGS = ("max_tokens", "temperature", "top_k", "top_p", "seed")
Record = dict[str, Any]


def request_for(entry: Record, index: int, chat: Chat, options: argparse.Namespace) -> Request:
    """Without a seed of its own, each prompt has another, made from its place among the prompts."""
    prompts.check(entry)
    own = {name: entry.get(name, getattr(options, name)) for name in SETTINGS}
    seed = zlib.crc32(f"{own.pop('seed')} {'' if 'seed' in entry else index}".encode()) >> 1
    tokens: Any = np.array(chat.encode(entry.get("messages") or entry["prompt"]), np.int32)
    return Request(tokens, own.pop("max_tokens"), seed=seed, **own)


def read(
    lines: Sequence[tuple[int, str]], chat: Chat, options: argparse.Namespace
) -> tuple[dict[Request, Record], list[Record]]:
    """Return the requests with the starts of their records, and the records of the bad lines."""
    good, bad = {}, []
    for index, (number, line) in enumerate(
        tqdm(lines, "Reading", leave=False, delay=1, disable=None)
    ):
        record: Record = {"line": number}
        try:
            entry = prompts.parse(line, options.input)
            record |= {key: entry[key] for key in ("id", "metadata") if key in entry}
            good[request_for(entry, index, chat, options)] = record
        except ValueError as error:
            bad.append(record | {"error": f"line {number}: {error}"})
    return good, bad


def records(
    steps: Iterator[list[Request]], starts: dict[Request, Record], chat: Chat
) -> Iterator[Record]:
    for request in (each for step in steps for each in step if each.finish):
        record = starts[request]
        if request.error:
            yield record | {"error": f"line {record['line']}: {request.error}"}
        else:
            counts = {
                "prompt_tokens": len(request.prompt),
                "completion_tokens": len(request.tokens),
            }
            text = chat.tokenizer.decode(request.tokens)
            yield record | {"text": text, "finish_reason": request.finish} | counts


def write(found: Iterator[Record], count: int, file: TextIO) -> tuple[int, int]:
    """Return the numbers of new tokens and of errors."""
    tokens = errors = 0
    hidden = True if file.isatty() else None  # the records themselves then show the progress
    for record in tqdm(found, "Answering", count, unit="prompt", disable=hidden):
        print(json.dumps(record), file=file, flush=True)
        tokens, errors = tokens + record.get("completion_tokens", 0), errors + ("error" in record)
    return tokens, errors


def show(steps: Iterator[list[Request]], asked: dict[Request, str], tokenizer: Any) -> None:
    """Stream one answer after another, while all are being made."""
    for request, prompt in asked.items():
        print(f"\n> {prompt}", flush=True)
        text, shown = DecodeStream(skip_special_tokens=True), 0
        while shown < len(request.tokens) or not request.finish:
            if shown == len(request.tokens):
                next(steps)
                continue
            print(text.step(tokenizer, request.tokens[shown]) or "", end="", flush=True)
            shown += 1
        print()
        if request.error:
            raise ModelError(request.error)
    deque(steps, 0)


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("prompts", nargs="*", help="answered together, as one batch")
    add("--input", "-i", type=Path, help="a .jsonl file, or text with a prompt on each line")
    add("--output", "-o", type=Path, help="a JSONL file for its results; by default, stdout")
    add("--model", default=MODEL, help="a hub name or a folder")
    add("--tokens", type=int, dest="max_tokens", help="at most; 128, or 12 without a GPU")
    add("--temperature", type=float, default=0.2, help="0 is greedy")
    add("--top-k", type=int, default=50)
    add("--top-p", type=float, default=0.9)
    add("--dtype", choices=("bfloat16", "float16", "float32"), default="bfloat16")
    add("--seed", type=int, default=0)
    add("--raw", action="store_true", help="continue each prompt, with no chat template")
    add("--batch", type=int, default=Limits.batch, help="the most requests in a step")
    add("--chunk", type=int, default=Limits.chunk, help="the most tokens of prompts in a step")
    add("--cache-tokens", type=int, help="by default what the batch can use, if it fits the GPU")
    options = parser.parse_args()
    for name, value in vars(options).items():
        flag = "--" + name.removeprefix("max_").replace("_", "-")
        key = "max_tokens" if name in ("batch", "chunk", "cache_tokens") else name
        if key in SETTINGS and value is not None and not prompts.KEYS[key][0](value):
            parser.error(f"{flag} must be {prompts.KEYS[key][1]}")
    if options.input and options.prompts:
        parser.error("pass prompts or --input, not both")
    if options.output and not options.input:
        parser.error("--output needs --input")
    if options.output and options.output.exists() and options.output.samefile(options.input):
        parser.error("--output would overwrite --input")
    if options.output and not options.output.parent.is_dir():
        parser.error(f"--output is in {options.output.parent}, which is no folder")
    return options


def main() -> None:
    options = arguments()
    lines = [*prompts.lines(options.input)] if options.input else []
    if options.input and not lines:
        raise ValueError(f"{options.input} has no prompts")
    notes = sys.stderr if options.input else sys.stdout
    if not (on_gpu := ck.is_available()):
        print(
            "No usable GPU (`cuda-kernels info` says why), so the slow host path will answer.",
            file=notes,
        )
    options.max_tokens = options.max_tokens or (128 if on_gpu else 12)

    source = Checkpoint(options.model, rename=rename)
    chat = Chat(source, options.raw)
    settings = source.config | source.json("generation_config.json", optional=True)
    ends = set(np.ravel(settings.get("eos_token_id", [])).tolist())
    texts = [] if lines else options.prompts or PROMPTS[: None if on_gpu else 1]
    asked = {request_for({"prompt": e}, index, chat, options): e for index, e in enumerate(texts)}
    starts, bad = read(lines, chat, options)
    limits = Limits(options.batch, options.chunk, options.cache_tokens)
    engine = Engine(source, [*asked, *starts], on_gpu, options.dtype, limits)

    began, errors = time.perf_counter(), 0
    if lines:
        with options.output.open("w") if options.output else nullcontext(sys.stdout) as file:
            found = itertools.chain(bad, records(engine.run(ends), starts, chat))
            tokens, errors = write(found, len(lines), file)
    else:
        show(engine.run(ends), asked, chat.tokenizer)
        tokens = sum(len(each.tokens) for each in asked)
    where = "GPU, with any first compiling" if on_gpu else "host"
    print(f"\n{tokens} tokens in {time.perf_counter() - began:.2f} s on the {where}.", file=notes)
    if errors:
        print(f"{errors} of {len(lines)} prompts have an error record.", file=notes)


if __name__ == "__main__":
    try:
        main()
    except NotFound as error:
        fix = "name a hub model or a folder with `make demo MODEL=...` or --model"
        print(f"Cannot generate: {error}; {fix}.", file=sys.stderr)
        sys.exit(NOT_FOUND)
    except (ModelError, ValueError, OSError, ck.CudaError) as error:
        sys.exit(f"Cannot generate: {error}")
