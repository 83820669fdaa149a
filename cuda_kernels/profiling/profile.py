"""`profile`: a table of the ops that ran in a block, and their timeline."""

import itertools
import json
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any, Self

from ..runtime import devices
from ..runtime.machine import is_available, synchronize
from ..runtime.queued import Queued
from ..runtime.watching import watching
from . import timeline
from .costs import Cost, Costs
from .cupti import Recorder
from .timeline import Slice

_HEADINGS = ("op", "regime", "calls", "µs", "µs each", "MB", "GFLOP", "of the limit")
_alone = threading.Lock()


@dataclass
class Row:
    """The calls of one op that had one regime, and were under one limit.

    Another library's kernel, a copy or a memset has a row too, whose `regime` is None.
    """

    op: str
    regime: str | None
    limit: str | None  # "memory" or "tensor cores"
    calls: int = 0
    seconds: float = 0.0
    bytes: int = 0
    flops: int = 0
    least: float = 0.0  # the seconds that they would take at that limit

    @property
    def share(self) -> float | None:
        """Of the hardware's limit."""
        return self.least / self.seconds if self.limit and self.seconds else None

    def _cells(self) -> list[str]:
        times = (f"{1e6 * self.seconds / each:,.1f}" for each in (1, self.calls or 1))
        amounts = (f"{n:,.2f}" if n else "" for n in (self.bytes / 1e6, self.flops / 1e9))
        share = "" if self.share is None else f"{self.share:4.0%} of {self.limit}"
        return [self.op[:48], self.regime or "", f"{self.calls:,}", *times, *amounts, share]


class Profile:
    """Times what all threads run inside `with`. See docs/profiling.md.

    Attributes
    ----------
    rows
        The table, longest first. `str()` formats it.
    seconds
        Of the whole block, by the host's clock.
    busy
        The seconds in which a GPU ran anything.
    """

    def __init__(self) -> None:
        self.rows: list[Row] = []
        self.seconds = self.busy = 0.0
        self._recorder: Recorder | None = None
        self._labels = itertools.count(1)
        self._works: dict[int, Any] = {}
        self._slices: list[Slice] = []
        self._events: list[tuple[Slice, Cost | None]] | None = None
        self._undo: ExitStack | None = None

    def __enter__(self) -> Self:
        if self._undo is not None:
            raise ValueError("this profile has been taken; make a new one")
        if not _alone.acquire(blocking=False):
            raise ValueError("another profile is being taken; one covers all threads")
        with ExitStack() as undo:
            undo.callback(_alone.release)
            if is_available():
                synchronize()
                self._recorder = Recorder(devices.driver_version() // 1000)
                undo.callback(self._recorder.stop)
                self._recorder.start()
            undo.enter_context(watching(self._watch))
            self._undo = undo.pop_all()
        self._began = time.perf_counter()
        return self

    @contextmanager
    def _watch(self, work: Any) -> Iterator[None]:
        if isinstance(work, Queued) and work.device < 0:
            start = time.time_ns()  # the clock that CUPTI's times are in
            yield
            thread = threading.get_native_id()
            self._slices.append(Slice(work.name, -1, thread, start, time.time_ns(), 0, work, True))
            return
        assert self._recorder is not None
        self._works[label := next(self._labels)] = work
        self._recorder.push(label)
        try:
            yield
        finally:
            self._recorder.pop()

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        assert self._undo is not None
        with self._undo:
            if kind is None and self._recorder:
                works = (w if isinstance(w, list) else [w] for w in [*self._works.values()])
                for device in {devices.current(), *(each[0].device for each in works if each)}:
                    synchronize(device)
            self.seconds = time.perf_counter() - self._began
        if kind is None:
            self._tabulate()

    def _tabulate(self) -> None:
        if recorder := self._recorder:
            labels = recorder.labels.items()
            works = {key: self._works[label] for key, label in labels if label in self._works}
            on_gpus = timeline.slices(recorder.activities, works)
            self.busy = timeline.covered(on_gpus) / 1e9
            self._slices += on_gpus
        costs, rows = Costs(), dict[tuple[Any, ...], Row]()
        self._events = []
        for each in self._slices:
            cost = costs.of(each.call) if each.call else None
            name = each.call.name if each.call else each.name
            key = (name, cost.regime, cost.limit) if cost else (name, None, None)
            row = rows.get(key) or rows.setdefault(key, Row(*key))
            row.calls += each.first
            row.seconds += (each.end - each.start) / 1e9
            if cost and each.first:
                row.bytes, row.flops = row.bytes + cost.bytes, row.flops + cost.flops
                row.least += cost.least
            self._events.append((each._replace(name=name, call=None), cost))
        self.rows = sorted(rows.values(), key=lambda row: -row.seconds)
        self._slices, self._works, self._recorder = [], {}, None

    def __str__(self) -> str:
        table = [list(_HEADINGS), *(row._cells() for row in self.rows)]
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        sides = (str.ljust,) * 2 + (str.rjust,) * 5 + (str.ljust,)
        lines = ["  ".join(map(lambda f, *a: f(*a), sides, row, widths)).rstrip() for row in table]
        total = f"{1e3 * self.seconds:,.2f} ms in all"
        busy = (
            f", of which the GPU was busy for {self.busy / self.seconds:.0%}" if self.busy else ""
        )
        return "\n".join([*lines, total + busy])

    def write_trace(self, path: str | PathLike[str]) -> None:
        """Write the timeline as a Chrome trace, which Perfetto and chrome://tracing open."""
        if self._events is None:
            raise ValueError("this profile holds nothing; write it after its `with` block")
        origin = min((each.start for each, _ in self._events), default=0)
        events: list[dict[str, Any]] = []
        for device in sorted({each.device for each, _ in self._events}):
            name = {"name": "host" if device < 0 else f"GPU {device}"}
            events.append({"name": "process_name", "ph": "M", "pid": device + 1, "args": name})
        for each, cost in self._events:
            facts = (
                {"regime": cost.regime, "bytes": cost.bytes, "flops": cost.flops} if cost else {}
            )
            times = {"ts": (each.start - origin) / 1e3, "dur": (each.end - each.start) / 1e3}
            place = {"name": each.name, "ph": "X", "pid": each.device + 1, "tid": each.stream}
            events.append(place | times | {"args": facts | {"waited_us": each.waited / 1e3}})
        Path(path).write_text(json.dumps({"traceEvents": events, "displayTimeUnit": "ns"}))
