"""Running one step after another, so that the host prepares the next while the GPU works."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import cuda_kernels as ck

from .model import PAGE, Batch, Cache, Model

OF_TOKENS = ("tokens", "positions", "slots")
OF_ROWS = ("lengths", "last", "temperature", "top_k", "top_p", "seed", "step")
ROWS_STEP, TOKENS_STEP = 16, 128  # to which they are padded
AHEAD = 2  # steps that may be queued behind the one whose tokens the host waits for


@ck.fuse
def filled_in(tokens: Any, previous: Any) -> Any:
    """A negative token is `~row`, and stands for what that row drew in the step before."""
    return np.where(tokens < 0, previous[np.maximum(-1 - tokens, 0)], tokens)


def padded(count: int, step: int) -> int:
    """The next power of two, or beyond `step` its next multiple. So few sizes are ever planned."""
    return min(1 << (count - 1).bit_length(), count + -count % step)


class Step:
    """All that a step needs, in one int32 array. Without `tokens`, each row has one token."""

    def __init__(self, rows: int, tokens: int | None, width: int) -> None:
        self.rows, self.decodes, self.width = rows, tokens is None, width
        counts = dict.fromkeys(OF_TOKENS, tokens or rows) | dict.fromkeys(OF_ROWS, rows)
        counts |= {"starts": rows + 1, "table": rows * width}
        starts = [0, *itertools.accumulate(count + -count % 4 for count in counts.values())]
        self._parts = {n: slice(at, at + counts[n]) for n, at in zip(counts, starts, strict=False)}
        self.words = np.zeros(starts[-1], np.int32)
        self.fields = self.split(self.words)
        self.fields["slots"][:] = -1

    def split(self, words: Any) -> dict[str, Any]:
        fields = {name: words[part] for name, part in self._parts.items()}
        fields |= {name: fields[name].view("float32") for name in ("temperature", "top_p")}
        return fields | {"table": fields["table"].reshape(self.rows, self.width)}


class Steps:
    """For up to `rows` sequences of up to `longest` tokens. Decoding has a graph for each size."""

    def __init__(self, model: Model, pages: int, longest: int, rows: int, greedy: bool) -> None:
        self.model, self.greedy, self.width = model, greedy, -(-longest // PAGE)
        self.cache = Cache(model, pages, longest)
        self.drawn = model.loader.put(np.zeros(padded(rows, ROWS_STEP), np.int32))
        self.graphs: dict[int, tuple[ck.Graph, Any]] = {}
        if model.on_gpu:
            # A copy to or from the host waits for all work on its stream, so each queued step has
            # one to itself. One stream for all uploads would wait for each step, to free its input.
            self.streams = itertools.cycle([ck.Stream() for _ in range(AHEAD + 1)])

    def blank(self, rows: int, tokens: int | None, seen: int | None = None) -> Step:
        """`seen` bounds its sequences' lengths, by which attention picks its kernel."""
        if self.model.on_gpu:
            rows = len(self.drawn) if tokens else padded(rows, ROWS_STEP)
            tokens = tokens and padded(max(tokens, rows), TOKENS_STEP)
        return Step(rows, tokens, -(-seen // PAGE) if tokens and seen else self.width)

    def compute(self, step: Step, words: Any) -> None:
        own = step.split(words)
        packing = () if step.decodes else (own["starts"], own["last"])
        places = (own[name] for name in ("positions", "slots", "table", "lengths"))
        batch = Batch(filled_in(own["tokens"], self.drawn), *places, *packing)
        sampling = {"temperature": 0} if self.greedy else {name: own[name] for name in OF_ROWS[2:]}
        ck.sample(self.model.logits(self.cache, batch), **sampling, out=self.drawn[: step.rows])

    def must_record(self, step: Step) -> bool:
        return self.model.on_gpu and step.decodes and step.rows not in self.graphs

    def start(self, step: Step) -> Callable[[], np.ndarray]:
        """Queue a step. Return what waits for its tokens."""
        if not self.model.on_gpu:
            self.compute(step, step.words)
            return self.drawn.copy().copy  # type: ignore[no-any-return]
        stream = next(self.streams)
        words = ck.to_device(step.words, stream=stream)
        if self.must_record(step):
            fixed = ck.empty(words.shape, "int32")
            with ck.Graph() as graph:
                self.compute(step, fixed)
            self.graphs[step.rows] = graph, fixed
        if step.decodes:
            graph, fixed = self.graphs[step.rows]
            fixed[...] = words
            graph.launch()
        else:
            self.compute(step, words)
        return partial(self.drawn.copy(stream=stream).numpy, stream=stream)

    def rehearse(self, step: Step) -> None:
        """Make a step's calls, for `ck.precompile`."""
        self.compute(step, ck.empty(step.words.shape, "int32"))
        self.drawn.copy(), ck.empty(step.words.shape, "int32").copy()
