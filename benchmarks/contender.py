"""One contender of `benchmarks.models`, in a process that imports only what its user would.

It prints a line when it is ready, waits for one, prints its milliseconds by default and like for
like, and waits again.
"""

import statistics
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from . import video

sys.path.append(str(Path(__file__).resolve().parent.parent / "examples"))

PROMPT = list(range(1000, 1040))
BURST, BURSTS = 8, 16  # torch's tokens are fetched in bursts, so that it need not wait for each
STEPS = 5  # of the video transformer, one after another
REST = 0.5  # seconds before each way of timing, so that neither meets the other's heat
Timed = Callable[[], float]
Block = Callable[[], AbstractContextManager[None]]  # within which a contender is like for like


def without_pdl() -> AbstractContextManager[None]:
    from cuda_kernels import force

    return force(overlap=0)


def our_tokens(folder: str) -> Callable[[int], Iterator[Any]]:
    from checkpoint import Checkpoint
    from text.engine import Engine, Request
    from text.families import rename

    def tokens(count: int) -> Iterator[Any]:
        request = Request(PROMPT, count)
        engine = Engine(Checkpoint(folder, rename=rename), [request], True)
        return (request.tokens[-1] for changed in engine.run() if changed)

    return tokens


def torch_tokens(folder: str, compiled: bool) -> Callable[[int], Iterator[Any]]:
    import torch
    from transformers import AutoModelForCausalLM, DynamicCache, StaticCache

    torch.set_grad_enabled(False)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype="bfloat16").cuda()
    static = StaticCache(config=model.config, max_cache_len=len(PROMPT) + BURST * BURSTS + 1)

    def step(ids: Any, cache: Any) -> Any:
        return model(ids, past_key_values=cache, logits_to_keep=1).logits.argmax(-1)

    decode = torch.compile(step, mode="reduce-overhead", fullgraph=True) if compiled else step

    def tokens(count: int) -> Iterator[Any]:
        static.reset()
        cache = static if compiled else DynamicCache(config=model.config)
        ids = step(torch.tensor([PROMPT], device="cuda"), cache)
        yield ids.item()
        for _ in range(count // BURST):
            burst = [ids := decode(ids, cache).clone() for _ in range(BURST)]
            yield from torch.cat(burst).tolist()

    return tokens


def per_token(tokens: Callable[[int], Iterator[Any]], bursts: int) -> float:
    """Leave out the prompt and the first burst, in which a graph is recorded."""
    times = [time.perf_counter() for _ in tokens(1 + BURST * bursts)]
    return (times[-1] - times[BURST]) / (BURST * (bursts - 1))


def video_step(name: str) -> tuple[Timed, Block]:
    from video_step import RandomWeights, scene

    source = RandomWeights("2b")
    given = scene(source, (7, 16, 24), 128, per_token=False)
    if name.startswith("ours"):
        from video.ltx import Transformer

        from cuda_kernels import synchronize

        model: Any = Transformer(source, True, name.removeprefix("ours, "))
        args, kwargs = [model.put(given.pop("latents")), model.inputs(**given)], {}
        alike: Block = without_pdl
    else:
        from torch.cuda import synchronize  # type: ignore[no-redef]

        model = video.upstream(source, "cuda", "bfloat16")
        args, kwargs = [], video.arguments(given, "cuda", "bfloat16")
        alike = video.precomputed(model, kwargs)
        if name == "torch.compile":
            model.compile_repeated_blocks(fullgraph=True)
            model.rope.compile(fullgraph=True)

    def timed() -> float:
        start = time.perf_counter()
        for _ in range(STEPS):
            model(*args, **kwargs)
        synchronize()
        return (time.perf_counter() - start) / STEPS

    return timed, alike


def milliseconds(timed: Timed) -> float:
    time.sleep(REST)
    return 1000 * statistics.median(timed() for _ in range(3))


def main(work: str, name: str, folder: str) -> None:
    alike: Block | None = without_pdl if name == "ours" else None
    if work == "video":
        timed, alike = video_step(name)
    else:
        compiled = name == "torch.compile"
        tokens = our_tokens(folder) if name == "ours" else torch_tokens(folder, compiled)
        if work == "first":
            print("token", next(tokens(BURST * BURSTS)), flush=True)
            return

        def timed() -> float:
            return per_token(tokens, 3 if name == "torch eager" else BURSTS)

    timed(), timed()
    if alike:
        with alike():
            timed()
    print("ready", flush=True)
    input()
    usual = like_for_like = milliseconds(timed)
    if alike:
        with alike():
            like_for_like = milliseconds(timed)
    print(usual, like_for_like, flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    main(*sys.argv[1:])
