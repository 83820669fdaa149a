"""What the GEMM and attention planners share: choosing a kernel variant, and TMA tensor maps."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

from ..core.contract import Call
from ..core.gpus import Card
from ..core.layout import Layout
from ..core.plan import Launch, Plan, Target, TensorMap, Workspace
from .simple import unit_of

P = TypeVar("P")  # a call, in an engine's own terms
Need = tuple[bool, str]  # whether it is met, and what it is
Steps = Sequence[Launch | Workspace]


@dataclass(frozen=True)
class Regime(Generic[P]):
    """A kernel variant. Unless it is forced, it takes only the calls that it `suits`."""

    file: str
    steps: Callable[[P, Target], Steps]
    needs: Callable[[P, Card], Iterable[Need]] = lambda problem, gpu: ()
    suits: Callable[[P, Card], bool] = lambda problem, gpu: True

    def lacks(self, problem: P, gpu: Card) -> str | None:
        return next((what for met, what in self.needs(problem, gpu) if not met), None)


def plan_regime(
    call: Call, target: Target, problem: P, regimes: Mapping[str, Regime[P]], first: Steps = ()
) -> Plan:
    """Plan the forced regime, or else the first that can take the call and suits it.

    Its steps come after the `first`.
    """
    op, gpu = call.contract.name, target.card
    able = (n for n, each in regimes.items() if not each.lacks(problem, gpu))
    name = target.choose(op, regimes, next(n for n in able if regimes[n].suits(problem, gpu)))
    regime = regimes[name]
    if target.regime and (lacking := regime.lacks(problem, gpu)):
        raise ValueError(f"{op}: the regime {name} needs {lacking}")
    steps = [*first, *regime.steps(problem, target)]
    launches = [
        replace(
            each, overlap=target.overlaps, unit=each.unit or unit_of(call, regime.file, each.kernel)
        )
        for each in steps
        if isinstance(each, Launch)
    ]
    workspaces = [each for each in steps if isinstance(each, Workspace)]
    return Plan(op, name, launches=launches, workspaces=workspaces)


def tensor_map(
    field: str,
    operand: str,
    layout: Layout,
    axes: Sequence[tuple[int, int]],
    box: tuple[int, ...],
    offset: int = 0,
) -> TensorMap:
    """`axes` has the size and stride of each axis but the columns, innermost first."""
    element = {1: "uint8", 2: "uint16", 4: "tfloat32"}[layout.itemsize]
    sizes, strides = zip(*axes, strict=True)
    swizzle = 128 * (box[0] * layout.itemsize == 128)
    sizes = (layout.shape[-1], *sizes)
    return TensorMap(field, operand, element, sizes, strides, box, swizzle, offset)
