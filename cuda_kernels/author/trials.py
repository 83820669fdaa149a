"""A trial: one call of an op, fixed down to its bytes and layouts, and how it is judged."""

import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from ..core import dtypes
from ..core.cases import Arguments, Data, Sizes
from ..core.contract import Call
from ..core.errors import CudaError
from ..core.gpus import Card
from ..core.layout import NUMBER, Layout
from ..core.plan import Plan, Target, UnknownRegime
from ..dispatch.deferred import Deferred, is_number
from ..dispatch.overrides import force
from ..fusion import trace
from ..runtime.streams import Event
from . import bounds
from .guarded import BAND, POISON, Guarded
from .judge import Judge, judges
from .layouts import AWKWARD
from .subjects import Subject

POISONS = (POISON, 0x7B, POISON)  # one for each run. A maximum skips NaN, but not a large number
PATIENCE = 30  # seconds for a kernel to end
Judges = Mapping[str, Judge]
Intervals = Judges  # its name in release 0.1


class Fault(NamedTuple):
    kind: str  # "values", "memory", "repeats", or after which the GPU is lost, "crash" or "hang"
    text: str

    @property
    def is_fatal(self) -> bool:
        return self.kind in ("crash", "hang")


@dataclass(frozen=True)
class Setup:
    """All of a trial but its op and the elements of its arrays."""

    title: str
    layouts: dict[str, Layout]  # of the arrays that are passed, results included
    scalars: dict[str, bool | int | float | str | None]  # with any numbers that stand for arrays
    in_place: dict[str, str] = field(default_factory=dict)  # results, with the input that each is
    regime: str | None = None
    tuning: dict[str, int] = field(default_factory=dict)

    @property
    def forced(self) -> dict[str, int]:
        """Forcing anything at all keeps tuning tables out of the plan."""
        return self.tuning or {"overlap": 1}


def title_of(dtype: str, sizes: Sizes) -> str:
    return " ".join([dtype, *(f"{name}={size}" for name, size in sizes.items())])


@dataclass(frozen=True)
class Trial:
    subject: Subject
    setup: Setup
    values: Mapping[str, np.ndarray]

    @classmethod
    def of(cls, subject: Subject, title: str, arguments: Arguments) -> "Trial":
        """Check the arguments, and lay all arrays out contiguously."""
        deferred = Deferred(subject.function, **arguments)
        passed = zip(subject.operation.scalars, deferred.values, strict=True)
        scalars = {each.name: each.decode(value) for each, value in passed}
        values = {}
        for name, value in deferred.inputs.items():
            if is_number(value):
                scalars[name] = float(np.float32(value))
            elif isinstance(value, np.ndarray):
                values[name] = value
            else:
                raise TypeError(f"cases: {name} must be a NumPy array or a number")
        layouts = {
            name: Layout.contiguous(dtypes.of_array(each.dtype, deferred.label(name)), each.shape)
            for name, each in values.items()
        }
        given = deferred.bind(layouts).given
        layouts = {name: each for name, each in given.items() if each and not each.is_number}
        return cls(subject, Setup(title, layouts, scalars), values)

    @classmethod
    def at(cls, subject: Subject, dtype: str, sizes: Sizes, seed: int = 0) -> "Trial":
        arguments = subject.cases.make(Data(dtype, seed), **sizes)
        return cls.of(subject, title_of(dtype, sizes), arguments)

    def but(self, note: str = "", **changes: Any) -> "Trial":
        title = self.setup.title + f", {note}" * bool(note)
        return replace(self, setup=replace(self.setup, title=title, **changes))

    def awkward(self) -> Iterator["Trial"]:
        """The same call in other layouts."""
        contract, layouts = self.subject.operation.contract, self.setup.layouts
        for name, change in AWKWARD.items():
            pairs = enumerate(layouts.items())
            yield self.but(name, layouts={n: change(a, i) if a.shape else a for i, (n, a) in pairs})
        first = contract.inputs[0]
        array = self.values.get(first.name)
        if (
            array is not None
            and array.ndim > 1
            and "float" in array.dtype.name
            and not first.changed
        ):
            layout = replace(layouts[first.name], strides=(0, *layouts[first.name].strides[1:]))
            values = {**self.values, first.name: np.broadcast_to(array[:1], array.shape)}
            yield replace(self, values=values).but(
                "broadcast", layouts=layouts | {first.name: layout}
            )
        for result in contract.outputs:
            for name in result.may_be:
                if result.name in layouts and layouts.get(name) == layouts[result.name]:
                    yield self.but(f"{result.name} over {name}", in_place={result.name: name})

    def reduced(self) -> Iterator["Trial"]:
        """The call without each optional array in turn, where that is valid."""
        for each in self.subject.operation.contract.inputs:
            if each.optional and each.name in self.values:
                arguments = {**self.setup.scalars, **self.values, each.name: None}
                with suppress(TypeError, ValueError):
                    yield Trial.of(self.subject, f"{self.setup.title}, no {each.name}", arguments)

    def call(self) -> Call:
        operation, setup = self.subject.operation, self.setup
        known = dict.fromkeys(setup.scalars, NUMBER) | setup.layouts
        options = {s.name: setup.scalars[s.name] for s in operation.scalars if s.is_option}
        inputs = [known.get(name) for name in operation.input_names]
        return operation.bind(inputs, self.outs(setup.layouts), options)

    def outs(self, arrays: Mapping[str, Any]) -> Any:
        """Pick the value of `out` from these."""
        contract = self.subject.operation.contract.under(self.setup.scalars)
        outs = tuple(arrays.get(each.name) for each in contract.outputs)
        return outs if contract.returns_tuple else outs[0] if outs else None

    def plan(self, gpu: Card) -> Plan:
        target = Target(gpu, self.setup.regime, self.setup.forced)
        return self.subject.operation.plan_for(self.call(), target)

    def regimes(self, gpu: Card) -> tuple[str | None, ...]:
        """Learn them from the plan's refusal of another. None stands for a plan with no choice."""
        try:
            self.but(regime="?").plan(gpu)
        except UnknownRegime as error:
            return tuple(error.args[2])
        except ValueError:
            pass
        return (None,)

    def launch(self, arrays: Mapping[str, Any]) -> None:
        operation, setup = self.subject.operation, self.setup
        inputs = {name: arrays.get(name) for name in operation.input_names}
        with force(setup.regime, like=None, **setup.forced):
            self.subject.function(**inputs | setup.scalars, out=self.outs(arrays))

    def arguments(self) -> Arguments:
        """As the reference takes them."""
        arguments: Arguments = {**self.setup.scalars}
        for name in self.subject.operation.input_names:
            number = self.setup.scalars.get(name)
            arguments[name] = self.values.get(name) if number is None else np.array(number)
        return arguments

    def judges(self) -> Judges:
        """Run the reference, for what each array that is written may hold."""
        return judges(self.subject.operation, self.arguments(), self.setup.layouts)

    def place(self, poison: int = POISON, band: int = BAND) -> dict[str, Guarded]:
        placed = {
            name: Guarded(layout, self.values.get(name), poison, band)
            for name, layout in self.setup.layouts.items()
            if name not in self.setup.in_place
        }
        return placed | {result: placed[name] for result, name in self.setup.in_place.items()}

    def run_fused(self) -> str | None:
        """Run it on the host within a fused function, and return what is first found wrong."""

        def call(arrays: dict[str, Any]) -> Any:
            return self.subject.function(**self.setup.scalars, **arrays)

        layouts = {name: self.setup.layouts[name] for name in self.values}
        try:
            traced = trace.trace(self.subject.name, call, layouts)
        except (TypeError, ValueError) as error:
            return str(error)
        with np.errstate(all="ignore"):
            results = trace.evaluate(traced.results, self.values)
        judges, outputs = self.judges(), self.call().contract.outputs
        for each, value, result in zip(outputs, traced.results, results, strict=True):
            if each.name in judges and (
                text := judges[each.name].fault(dtypes.convert(result, value.dtype))
            ):
                return f"{each.name}: {text}"
        return None

    def run(self, judges: Judges) -> Fault | None:
        """Run it several times on the GPU, and return what is first found wrong."""
        first: dict[str, np.ndarray] = {}
        for poison in POISONS:
            placed = self.place(poison)
            try:
                arrays = {name: each.array for name, each in placed.items()}
                self.launch(arrays | bounds.generators(self.subject.operation))
                if not ends_in_time():
                    return Fault("hang", f"the kernel did not end within {PATIENCE} s")
            except CudaError as error:
                return Fault("crash", str(error))
            written = [placed[name] for name in judges]
            for name, each in placed.items():
                if each not in written and not each.is_unchanged():
                    return Fault("memory", f"{name} is an input, but it or its guard was written")
            for name, judge in judges.items():
                got, stray = placed[name].inspect()
                if stray is not None:
                    return Fault("memory", f"byte {stray} from {name}, outside it, was written")
                if name not in first and (text := judge.fault(got)):
                    unwritten = (
                        got.size and (got.reshape(-1, 1).view(np.uint8) == poison).all(1).sum()
                    )
                    return Fault(
                        "values",
                        f"{name}: {text}"
                        + f"; {unwritten} still hold the poison" * bool(unwritten),
                    )
                if first.setdefault(name, got).tobytes() != got.tobytes():
                    why = "a race, or a read of memory that is not an input's"
                    return Fault("repeats", f"{name} differs from run to run, by {why}")
        return None


def ends_in_time() -> bool:
    """Wait for the work on the default stream, but not for ever."""
    event, start = Event().record(), time.monotonic()
    while not event.done():
        if (waited := time.monotonic() - start) > PATIENCE:
            return False
        time.sleep(waited / 8)
    return True


def identity(plan: Plan) -> str:
    """The same for two plans only if they launch the same."""
    launches = [
        (each, each.unit.name if each.unit else each.source_hash, each.params, each.arguments)
        for each in plan.launches
    ]
    return repr((launches, plan.workspaces))
