"""`cuda-kernels check` and `replay`: hold each regime of an op to its reference."""

import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from ..build import helper, nvrtc
from ..core.errors import CompileError, CudaError
from ..core.gpus import Card, typical
from ..core.plan import Plan
from ..core.units import Binary
from . import replays, sanitizers, subjects
from .findings import FAILED, NOT_RUN, PASSED, Finding, Report
from .subjects import Subject, progress
from .trials import POISONS, Fault, Trial, identity

ASPECTS = ("shapes", "layouts")
UNFORCED = "default"
SANITIZED = 6  # trials for each regime


@dataclass
class Regime:
    """The trials of one regime, and what became of them."""

    trials: list[tuple[str, Trial, Plan]] = field(default_factory=list)  # each with its aspect
    refusals: list[str] = field(default_factory=list)
    passed: dict[str, int] = field(default_factory=lambda: defaultdict(int))
    failed: dict[str, tuple[str, Path]] = field(default_factory=dict)
    compiles: bool = True


def all_trials(subject: Subject, dtypes: Sequence[str]) -> Iterator[tuple[str, Trial]]:
    """Every shape and layout in the usual dtype, and a few shapes in each other."""
    shapes = subject.cases.shapes()
    for index, dtype in enumerate(subject.dtypes(dtypes)):
        made = [
            Trial.at(subject, dtype, sizes)
            for sizes in (shapes[:: -(-len(shapes) // 4)] if index else shapes)
        ]
        yield from (("shapes", trial) for trial in made)
        if not index:
            yield from (("shapes", trial) for trial in made[0].reduced())
            yield from (("layouts", trial) for trial in made[0].awkward())


def _plan_all(trials: Iterable[tuple[str, Trial]], gpu: Card) -> dict[str, Regime]:
    """Force each regime. What an unforced call gets is tried too, if it is none of those plans."""
    regimes: dict[str, Regime] = defaultdict(Regime)
    for aspect, trial in trials:
        seen = set()
        for name in dict.fromkeys([*trial.regimes(gpu), None]):
            forced = trial.but(regime=name)
            try:
                plan = forced.plan(gpu)
            except ValueError as error:
                regimes[name or UNFORCED].refusals.append(f"{trial.setup.title}: {error}")
                continue
            if plan.kernel and (name or identity(plan) not in seen):
                seen.add(identity(plan))
                regimes[name or UNFORCED].trials.append((aspect, forced, plan))
    return regimes


class Checker:
    """The check of one op. `obstacle` says why kernels cannot run, if they cannot."""

    def __init__(self, subject: Subject, gpu: Card, obstacle: str | None, folder: Path) -> None:
        self.subject, self.card, self.obstacle, self.folder = subject, gpu, obstacle, folder
        self.finding = partial(Finding, subject.name)
        self.fatal: Fault | None = None

    def resources(self, regimes: dict[str, Regime], gpu: Card) -> Iterator[Finding]:
        """Compile each regime's kernels, and report their registers and spills."""
        plans = [plan for each in regimes.values() for _, _, plan in each.trials]
        jobs = dict.fromkeys((unit, gpu.arch) for plan in plans for unit in plan.units)
        built: dict[object, Binary | CompileError] = {}
        try:
            if jobs:
                nvrtc.find()
        except CompileError as error:
            yield self.finding("", gpu.arch, NOT_RUN, str(error))
            return
        started = helper.on_all_cores(helper.compiled, jobs)
        for (unit, _), future in progress(started, f"Compiling for {gpu.arch}", len(jobs)):
            try:
                built[unit] = future.result()
            except CompileError as error:
                built[unit] = error
        for name, regime in regimes.items():
            if regime.trials:
                launches = [(a, each) for a, _, plan in regime.trials for each in plan.launches]
                made = [(a, each.kernel, each.binary or built[each.unit]) for a, each in launches]
                yield self.finding(name, gpu.arch, *self._usage(regime, made))

    def _usage(
        self, regime: Regime, made: Sequence[tuple[str, str, Binary | CompileError]]
    ) -> tuple[str, str]:
        registers, spills = {}, dict.fromkeys(ASPECTS, 0)
        for aspect, kernel, binary in made:
            if isinstance(binary, CompileError):
                regime.compiles = False
                return FAILED, str(binary).rstrip()
            if kernel not in binary.registers:
                return NOT_RUN, "the exported kernel does not say how many registers it has"
            registers[kernel] = binary.registers[kernel]
            spills[aspect] = max(spills[aspect], binary.local_bytes.get(kernel, 0))
        text = f"{len(registers)} compiled, up to {max(registers.values())} registers, "
        text += f"{spills['shapes']} bytes spilled" if spills["shapes"] else "no spills"
        if spills["layouts"] > spills["shapes"]:
            text += f" ({spills['layouts']} bytes in awkward layouts)"
        if spills["shapes"] > (allowed := self.subject.cases.spills):
            return FAILED, f"{text}; its cases allow {allowed}"
        return PASSED, text

    def run(self, regimes: dict[str, Regime]) -> None:
        """A trial's reference serves all regimes, so they take it in turn."""
        turns = defaultdict(list)
        for regime in (each for each in regimes.values() if each.compiles):
            for aspect, trial, _ in regime.trials:
                turns[trial.setup.title].append((regime, aspect, trial))
        for turn in progress(turns.values(), "Running", len(turns)):
            judges = turn[0][2].judges()
            for regime, aspect, trial in turn:
                if self.obstacle or aspect in regime.failed:
                    continue
                fault = trial.run(judges)
                if fault is None:
                    regime.passed[aspect] += 1
                    continue
                kind = "repeats" if fault.kind == "repeats" else aspect
                if kind not in regime.failed:
                    path = replays.write(self.folder, trial, self.card, fault.text)
                    regime.failed[kind] = f"{trial.setup.title}: {fault.text}", path
                if fault.is_fatal:
                    self.fatal, self.obstacle = fault, f"the GPU was lost to a {fault.kind}"

    def verdicts(self, name: str, regime: Regime) -> Iterator[Finding]:
        why = self.obstacle if regime.compiles else "it does not compile"
        for aspect in (*ASPECTS, "repeats"):
            planned = sum(aspect in (each, "repeats") for each, _, _ in regime.trials)
            passed = sum(n for each, n in regime.passed.items() if aspect in (each, "repeats"))
            if aspect in regime.failed:
                yield self.finding(name, aspect, FAILED, *regime.failed[aspect])
            elif passed < planned:
                left = f"{planned - passed} of {planned} trials: {why or 'another check failed'}"
                yield self.finding(name, aspect, NOT_RUN, left)
            elif planned:
                same = f"the same bits in {len(POISONS)} runs of each of " * (aspect == "repeats")
                yield self.finding(name, aspect, PASSED, f"{same}{planned} trials")
        # That one regime leaves some trials to the others is usual.
        if regime.refusals and (name == UNFORCED or not regime.trials):
            text = f"the plan refuses {len(regime.refusals)} trials, such as {regime.refusals[0]}"
            yield self.finding(name, "refused", NOT_RUN, text)

    def sanitize(self, regimes: dict[str, Regime]) -> Iterator[Finding]:
        """Take each regime's shifted layout, and a few of its shapes."""
        chosen = []
        for regime in (each for each in regimes.values() if each.compiles):
            shapes = [trial for aspect, trial, _ in regime.trials if aspect == "shapes"]
            chosen += shapes[:: -(-len(shapes) // SANITIZED) or 1]
            chosen += [t for _, t, _ in regime.trials if t.setup.title.endswith("shifted")]
        with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor() as pool:
            files = {replays.write(Path(scratch), each, self.card, ""): each for each in chosen}
            yield from pool.map(partial(self._sanitized, files), sanitizers.TOOLS)

    def _sanitized(self, files: dict[Path, Trial], tool: str) -> Finding:
        if not files:
            return self.finding("", tool, NOT_RUN, "there is no kernel to run")
        run = partial(sanitizers.run, tool, target=self.subject.target)
        suspects = [*files]
        status, text = run(suspects)
        if status != FAILED:
            return self.finding("", tool, status, text)
        while len(suspects) > 1:
            half = len(suspects) // 2
            status, found = run(suspects[:half])
            text = found if status == FAILED else text
            suspects = suspects[:half] if status == FAILED else suspects[half:]
        trial = files[suspects[0]]
        path = replays.write(self.folder, trial, self.card, text, tool)
        return self.finding(
            trial.setup.regime or UNFORCED, tool, FAILED, f"{trial.setup.title}: {text}", path
        )

    def fused(self, trials: Sequence[Trial]) -> Finding:
        """Hold the definition's `fused` to the reference too, traced and run on the host."""
        for trial in trials:
            if fault := trial.run_fused():
                return self.finding("", "fused", FAILED, f"{trial.setup.title}: {fault}")
        return self.finding("", "fused", PASSED, f"{len(trials)} trials")

    def findings(self, dtypes: Sequence[str], sanitize: bool) -> Iterator[Finding]:
        trials = list(all_trials(self.subject, dtypes))
        regimes = _plan_all(trials, self.card)
        yield from self.resources(regimes, self.card)
        project = self.subject.project
        for other in map(typical, project.settings.archs if project else ()):
            if other.arch != self.card.arch:
                yield from self.resources(_plan_all(trials[:1], other), other)
        if project and self.subject.operation.definition.fused:
            yield self.fused([trial for aspect, trial in trials if aspect == "shapes"])
        absent = self.obstacle
        self.run(regimes)
        for name, regime in regimes.items():
            yield from self.verdicts(name, regime)
        if not any(each.trials for each in regimes.values()):
            yield self.finding("", "shapes", NOT_RUN, "no case needs a launch")
        hung = self.fatal is not None and self.fatal.kind == "hang"
        why = self.obstacle if absent or hung else None if sanitize else "not asked for"
        if why:
            yield from (self.finding("", tool, NOT_RUN, why) for tool in sanitizers.TOOLS)
        else:
            yield from self.sanitize(regimes)


def check(
    target: str, op: str | None, dtypes: Sequence[str], folder: str, sanitize: bool
) -> Report:
    found, report = subjects.find(target, op), Report()
    try:
        gpu, obstacle = subjects.present_card(), None
    except CudaError:
        project = found[0].project
        gpu = typical(project.settings.archs[0] if project else "sm_90a")
        obstacle = "no usable GPU; `cuda-kernels info` says why"
    for subject in found:
        checker = Checker(subject, gpu, obstacle, Path(folder))
        report.findings += checker.findings(dtypes, sanitize)
        obstacle = checker.obstacle
        report.hung |= checker.fatal is not None and checker.fatal.kind == "hang"
    return report


def replay(path: Path, target: str | None) -> Report:
    manifest, trial = replays.read(path, target)
    print(f"{manifest.setup.title}, on {manifest.card}, gave: {manifest.fault}")
    finding = partial(Finding, manifest.op, manifest.setup.regime or UNFORCED)
    try:
        gpu = subjects.present_card()
    except CudaError as error:
        return Report([finding("shapes", NOT_RUN, str(error))])
    if trial.plan(gpu).source_hash != manifest.source:
        print("The kernel has changed since.")
    fault = trial.run(trial.judges())
    verdict = (FAILED, fault.text) if fault else (PASSED, "the results are right this time")
    report = Report([finding("shapes", *verdict)], fault is not None and fault.kind == "hang")
    if manifest.sanitizer and not report.hung:
        status, text = sanitizers.run(manifest.sanitizer, [path], manifest.target)
        if status == NOT_RUN and not fault:  # only the sanitizer can say that it is mended
            report.findings.clear()
        report.findings.append(finding(manifest.sanitizer, status, text))
    return report
