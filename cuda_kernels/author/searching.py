"""`cuda-kernels tune`: search an op's declared space for a plan that beats its own."""

import random
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from ..build import helper
from ..core.cases import Sizes
from ..core.errors import CompileError, CudaError
from ..core.formats import Format
from ..core.gpus import Card
from ..core.plan import Plan
from ..dispatch import tuning
from . import benching, replays, timing
from .subjects import Subject, progress
from .timing import Recording, Timing
from .trials import PATIENCE, Fault, Judges, Trial, ends_in_time, identity

SHOWN = 5  # of the quickest candidates


class Lost(RuntimeError):
    """A candidate crashed or hung, so this process can no longer use the GPU.

    Its arguments are the candidate, and what happened.
    """


@dataclass
class Progress:
    """How far a run has come, for the process that takes over when a candidate faults."""

    case: int = 0
    seconds: float = 0.0  # spent on it
    timed: dict[str, tuple[float, ...]] = field(default_factory=dict)  # ratio, time and spread
    dropped: tuple[str, ...] = ()


PROGRESS = Format("tuning run", 1, Progress, 16 << 20)


@dataclass(frozen=True)
class Candidate:
    regime: str | None
    tuning: dict[str, int]
    plan: Plan

    def on(self, trial: Trial) -> Trial:
        return trial.but(regime=self.regime, tuning=self.tuning)

    def __str__(self) -> str:
        return " ".join([self.plan.regime, *(f"{k}={v}" for k, v in self.tuning.items())])


class Search:
    """For one dtype and shape."""

    def __init__(
        self,
        subject: Subject,
        gpu: Card,
        dtype: str,
        sizes: Sizes,
        folder: Path,
        done: Progress | None = None,
    ) -> None:
        self.done = done or Progress()
        self.subject, self.card, self.dtype, self.sizes = subject, gpu, dtype, sizes
        self.trial, self.folder = Trial.at(subject, dtype, sizes), folder
        self.default = Candidate(None, {}, self.trial.plan(gpu))
        self.rest = timing.REST * bool(subject.cases.operations)

    def candidates(self) -> list[Candidate]:
        """One for each distinct plan. Those nearest the default are first, as time may run out."""
        points = [
            (r, t)
            for r in self.trial.regimes(self.card)
            for t in ({}, *self.subject.cases.tunings())
        ]
        random.Random(0).shuffle(points)
        usual = self.default.plan.regime.removesuffix("_ragged")
        points.sort(key=lambda point: len(point[1]) + 2 * (point[0] != usual))
        found = {identity(self.default.plan): self.default}
        for regime, values in points:
            with suppress(ValueError):
                plan = self.trial.but(regime=regime, tuning=values).plan(self.card)
                found.setdefault(identity(plan), Candidate(regime, values, plan))
        return [each for each in [*found.values()][1:] if str(each) not in self.done.dropped]

    def _recording(self, candidate: Candidate, sets: list[dict[str, Any]]) -> Recording:
        trial = candidate.on(self.trial)
        try:
            trial.launch(sets[0])
            if not ends_in_time():
                raise Lost(candidate, f"it did not end within {PATIENCE} s")
        except CudaError as error:
            try:
                ends_in_time()  # a launch that was only refused leaves the GPU usable
            except CudaError:
                raise Lost(candidate, f"it crashed: {error}") from None
            raise
        return Recording([partial(trial.launch, arrays) for arrays in sets])

    def _time(self, candidates: Sequence[Candidate], seconds: float) -> None:
        sets, done = benching.rotation(self.trial), self.done
        default = self._recording(self.default, sets)
        start = time.monotonic() - done.seconds
        jobs = [(unit, self.card.arch) for each in candidates for unit in each.plan.units]
        with closing(helper.on_all_cores(helper.compiled, jobs)) as started:
            futures: dict[object, Any] = {}
            for candidate in progress(candidates, "Tuning", len(candidates), delay=0):
                done.seconds = time.monotonic() - start
                if done.seconds > seconds:
                    break
                try:
                    for unit in candidate.plan.units:
                        while unit not in futures:
                            job, future = next(started)
                            futures[job[0]] = future
                        futures[unit].result()
                    pair = {"default": default, "it": self._recording(candidate, sets)}
                except (CompileError, CudaError) as error:
                    print(f"  dropped {candidate}: {' '.join(str(error).splitlines()[:2])}")
                    continue
                try:
                    old, new = timing.race(pair, 3, self.rest).values()
                except CudaError as error:
                    raise Lost(candidate, f"it crashed: {error}") from None
                ratio = new.microseconds / old.microseconds
                done.timed[str(candidate)] = ratio, new.microseconds, new.spread

    def ranking(self, seconds: float) -> list[tuple[Timing, Candidate]]:
        """Time candidates until the budget is spent. Return those quicker than the default."""
        candidates, known = self.candidates(), self.done.timed
        self._time([each for each in candidates if str(each) not in known], seconds)
        found = ((known[str(each)], each) for each in candidates if str(each) in known)
        timed = [(ratio, Timing(*result), each) for (ratio, *result), each in found]
        timed.sort(key=lambda each: each[0])
        print(f"  timed {len(timed)} of {len(candidates)} candidates against {self.default}")
        for ratio, result, candidate in timed[:SHOWN]:
            print(f"  {result.microseconds:10.2f} us {ratio - 1:+7.1%}  {candidate}")
        return [
            (result, each) for ratio, result, each in timed if ratio * (1 + timing.LEAST_NOISE) < 1
        ]

    @cached_property
    def _judged(self) -> list[tuple[Trial, Judges]]:
        """A table's entry serves other shapes too, so a candidate is also tried on the edges."""
        edges = [Trial.at(self.subject, self.dtype, each) for each in self.subject.cases.shapes()]
        return [(trial, trial.judges()) for trial in (*edges, self.trial)]

    def fault(self, candidate: Candidate) -> Fault | None:
        trials = []
        for trial, judges in self._judged:
            with suppress(ValueError):
                trials.append((candidate.on(trial), judges, candidate.on(trial).plan(self.card)))
        jobs = ((unit, self.card.arch) for _, _, plan in trials for unit in plan.units)
        for _, future in helper.on_all_cores(helper.compiled, jobs):
            if error := future.exception():
                return Fault("values", " ".join(str(error).splitlines()[:2]))
        for trial, judges, _ in trials:
            if fault := trial.run(judges):
                path = replays.write(self.folder, trial, self.card, fault.text)
                return fault._replace(text=f"{trial.setup.title}: {fault.text}; see {path}")
        return None

    def sound(self, seconds: float) -> Iterator[Candidate]:
        for _, candidate in self.ranking(seconds):
            if (fault := self.fault(candidate)) is None:
                yield candidate
            elif fault.is_fatal:
                raise Lost(candidate, fault.text)
            else:
                print(f"  dropped {candidate}: {fault.text}")

    def run(self, seconds: float) -> tuning.Entry | None:
        """Return the winner, if it still beats the default when both are timed on fresh inputs."""
        print(f"{self.subject.name} {self.trial.setup.title}", flush=True)
        winner = next(self.sound(seconds), None)
        if winner is None:
            print("  Nothing beats the default.")
            return None
        sets = benching.rotation(Trial.at(self.subject, self.dtype, self.sizes, seed=1))
        pair = {"old": self._recording(self.default, sets), "new": self._recording(winner, sets)}
        old, new = timing.race(pair, rest=self.rest).values()
        figures = (
            f"{new.microseconds:.2f} us against {old.microseconds:.2f}, noise {new.noise(old):.1%}"
        )
        if not new.beats(old):
            print(f"  {winner} does not beat the default on fresh inputs: {figures}.")
            return None
        print(f"  {winner} wins on fresh inputs: {figures}.")
        return tuning.Entry(
            self.card,
            self.subject.name,
            tuning.shape_class(self.trial.call()),
            self.default.plan.source_hash,
            winner.regime,
            winner.tuning,
            winner.plan.source_hash,
            self.dtype,
            self.sizes,
            new.microseconds,
            old.microseconds,
        )


def table_for(subject: Subject) -> Path:
    """A project keeps its own table, which its wheel then carries."""
    project = subject.project
    return project.table if project and Path(subject.target).is_absolute() else tuning.users_table()
