"""Continuous batching: requests join and leave a batch between its steps."""

from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
from checkpoint import Checkpoint

import cuda_kernels as ck

from .families import Architecture
from .model import PAGE, Cache, Model
from .steps import AHEAD, ROWS_STEP, TOKENS_STEP, Step, Steps, padded

SAMPLING = ("temperature", "top_k", "top_p", "seed")
MEMORY_SHARE = 0.8  # of what the weights leave, that the cache may take by default
Size = tuple[int, int | None, int | None]  # the arguments of `Steps.blank`


@dataclass(eq=False)
class Request:
    prompt: Sequence[int]
    limit: int  # of new tokens
    temperature: float = 0.0
    top_k: int = 0  # which keeps all
    top_p: float = 1.0
    seed: int = 0  # below 2^31
    tokens: list[int] = field(default_factory=list)
    finish: str | None = None  # "stop", "length", or "error"
    error: str = ""

    @property
    def pages(self) -> int:
        return -(-(len(self.prompt) + self.limit) // PAGE)

    def fail(self, error: str) -> None:
        self.finish, self.error = "error", error


Drawing = list[tuple[int, Request]]  # the rows of a step that draw a token


@dataclass(eq=False, slots=True)
class Seat:
    """A request while it runs. It has all the pages that it can need, so it never has to leave."""

    request: Request
    place: int  # its row in the engine's `constants`
    last: int  # what `fed` comes to
    fed: int = 0  # tokens in the cache, once all queued steps have run
    row: int = 0  # in the latest of those


@dataclass(frozen=True)
class Limits:
    batch: int = 256  # requests at once
    chunk: int = 2048  # tokens of prompts in a step
    cache_tokens: int | None = None  # by default what the batch can use, if the memory is there


class Engine:
    """Loads a model to answer some requests. Those that cannot run get their `error` at once."""

    def __init__(
        self,
        source: Checkpoint,
        requests: Sequence[Request],
        on_gpu: bool,
        dtype: str = "bfloat16",
        limits: Limits = Limits(),
    ) -> None:
        shape, self.requests, self.limits = Architecture(source), requests, limits
        for each in requests:
            _check(each, shape)
        fit = [each for each in requests if not each.finish]
        self.rows = min(limits.batch, len(fit))
        self.longest = max((len(each.prompt) + each.limit for each in fit), default=0)
        self.greedy = all(each.temperature == 0 for each in fit)
        if not fit:
            return
        # If one step can read all prompts, it gets a table no wider than they need.
        self.at_once = len(fit) == self.rows and sum(len(e.prompt) for e in fit) <= limits.chunk
        sizes = self._sizes(fit)
        if on_gpu:
            with ck.precompile(wait=False):  # so that kernels compile while the weights load
                self._rehearse(Model(source, on_gpu, dtype, hollow=True), sizes)
        model = Model(source, on_gpu, dtype)
        self.pages = self._page_count(model, fit)
        for each in fit:
            if each.pages > self.pages:
                needed = len(each.prompt) + each.limit
                each.fail(f"it needs {needed} tokens of cache, and there are {self.pages * PAGE}")
        self.steps = Steps(model, self.pages, self.longest, self.rows, self.greedy)
        if on_gpu and len(fit) > self.rows:  # or planning a new size would leave the GPU idle
            for size in sizes:
                self.steps.start(self.steps.blank(*size))()

    def _sizes(self, requests: Sequence[Request]) -> list[Size]:
        """Those that steps may have, with the first step's first."""
        total, most = sum(len(each.prompt) for each in requests), self.limits.chunk + self.rows
        counts = {
            padded(n, TOKENS_STEP) for n in range(self.rows, min(total + self.rows, most) + 1)
        }
        reading: list[Size] = [(self.rows, n, None) for n in sorted(counts)[::-1]]
        if self.at_once:
            reading = [(self.rows, total, max(len(each.prompt) for each in requests))]
        rows = {padded(n, ROWS_STEP) for n in range(1, self.rows + 1)}
        return reading + [(n, None, None) for n in sorted(rows)[::-1]]

    def _rehearse(self, model: Model, sizes: Sequence[Size]) -> None:
        steps = Steps(model, 2, self.longest, self.rows, self.greedy)
        for size in sizes:
            steps.rehearse(steps.blank(*size))

    def _page_count(self, model: Model, requests: Sequence[Request]) -> int:
        if self.limits.cache_tokens is not None:
            return -(-self.limits.cache_tokens // PAGE)
        wanted = sum(sorted(each.pages for each in requests)[-self.rows :])
        if not model.on_gpu:
            return wanted
        ck.trim_memory()
        return min(wanted, int(MEMORY_SHARE * ck.available_memory() / Cache.page_bytes(model)))

    def run(self, ends: Collection[int] = ()) -> Iterator[list[Request]]:
        """Yield, step by step, the requests that have a new token or have finished."""
        yield [each for each in self.requests if each.finish]
        waiting = deque(each for each in self.requests if not each.finish)
        seats: list[Seat] = []
        if not waiting:
            return
        free, self.places = list(range(self.pages)), list(range(self.rows))
        self.constants = Step(self.rows, None, self.steps.width).fields
        queued = deque[tuple[Drawing, Callable[[], np.ndarray]]]()
        # Steps are queued before the tokens of earlier ones are read. So a request that has
        # stopped runs on for a step or two, and those tokens are dropped.
        while waiting or seats or queued:
            self._admit(waiting, seats, free)
            if seats:
                drawing, step = self._prepare(seats)
                while queued and self.steps.must_record(step):  # which may wait for the compiler
                    yield _collect(*queued.popleft(), ends)
                queued.append((drawing, self.steps.start(step)))
            if len(queued) > AHEAD or not seats:
                yield _collect(*queued.popleft(), ends)
            for seat in [each for each in seats if each.request.finish or each.fed == each.last]:
                free += self.constants["table"][seat.place, : seat.request.pages].tolist()
                self.places.append(seat.place)
                seats.remove(seat)

    def _admit(self, waiting: deque[Request], seats: list[Seat], free: list[int]) -> None:
        """In order, and several at a time, so that most steps only decode."""
        if self.rows - len(seats) < min(self.rows // 16, len(waiting)):
            return
        unread = sum(max(len(seat.request.prompt) - seat.fed, 0) for seat in seats)
        while waiting and len(seats) < self.rows and unread < self.limits.chunk:
            if (count := waiting[0].pages) > len(free):
                break
            request, place = waiting.popleft(), self.places.pop()
            seats.append(Seat(request, place, len(request.prompt) + request.limit - 1))
            self.constants["table"][place] = free[-count:] + [0] * (self.steps.width - count)
            for name in SAMPLING:
                self.constants[name][place] = getattr(request, name)
            del free[-count:]
            unread += len(request.prompt)

    def _prepare(self, seats: Sequence[Seat]) -> tuple[Drawing, Step]:
        room, tokens, counts, drawing = self.limits.chunk, list[int](), [1] * len(seats), []
        for row, seat in enumerate(seats):
            prompt = seat.request.prompt
            if seat.fed >= (length := len(prompt)):
                tokens.append(~seat.row)
            else:  # only the last prompt can be cut short, as none is admitted to a full chunk
                counts[row] = min(room, length - seat.fed)
                tokens += np.asarray(prompt[seat.fed : seat.fed + room]).tolist()
                room -= counts[row]
            seat.fed, seat.row = seat.fed + counts[row], row
            if seat.fed >= length:
                drawing.append((row, seat.request))
        seen = max(seat.fed for seat in seats) if self.at_once else None
        step = self.steps.blank(len(seats), len(tokens) if len(tokens) > len(seats) else None, seen)
        places = np.array([seat.place for seat in seats])
        step.fields["table"][: len(seats)] = self.constants["table"][places, : step.width]
        for name in SAMPLING:
            step.fields[name][: len(seats)] = self.constants[name][places]
        _fill(step, seats, tokens, np.array(counts))
        return drawing, step


def _check(request: Request, shape: Architecture) -> None:
    count = len(request.prompt)
    if not count:
        request.fail("the prompt has no tokens")
    elif count >= shape.longest:
        request.fail(
            f"the prompt has {count} tokens, and the model takes {shape.longest} with its answer"
        )
    elif np.max(request.prompt) >= shape.words:
        request.fail(f"the tokenizer gave an id past the model's {shape.words}")
    request.limit = min(request.limit, shape.longest - count)


def _fill(step: Step, seats: Sequence[Seat], tokens: list[int], counts: np.ndarray) -> None:
    own, rows, total = step.fields, len(seats), len(tokens)
    lengths, ends = np.array([seat.fed for seat in seats]), np.cumsum(counts)
    positions = np.arange(total) + np.repeat(lengths - ends, counts)
    pages = own["table"][np.repeat(np.arange(rows), counts), positions // PAGE]
    own["tokens"][:total], own["positions"][:total] = tokens, positions
    own["slots"][:total] = pages * PAGE + positions % PAGE
    own["lengths"][:rows], own["last"][:rows] = lengths, ends - 1
    own["starts"][1:] = total
    own["starts"][1 : rows + 1] = ends
    own["step"][:rows] = lengths  # so that a request draws the same in any batch


def _collect(
    drawing: Drawing, fetch: Callable[[], np.ndarray], ends: Collection[int]
) -> list[Request]:
    drawn, changed = fetch().tolist(), []
    for row, request in drawing:
        if request.finish:
            continue
        if drawn[row] < 0:
            request.fail(
                "the logits are not finite; the weights are damaged, or overflow this dtype"
            )
        elif drawn[row] in ends:
            request.finish = "stop"
        else:
            request.tokens.append(drawn[row])
            request.finish = "length" if len(request.tokens) == request.limit else None
        changed.append(request)
    return changed
