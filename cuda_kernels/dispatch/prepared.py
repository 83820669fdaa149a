"""A call that is checked, planned and loaded, and what is left to check each time that it runs."""

from functools import cached_property
from typing import Any

from ..core.contract import Call
from ..core.dtypes import NAMES
from ..core.params import Struct
from ..core.plan import Plan, Target
from ..runtime.lookahead import Reach
from ..runtime.programs import Program
from .launching import sources_of

_REMEMBERED_DISTANCES = 256


class Prepared:
    """In the terms that `runtime/call.pyx` reads. With nothing to launch there is no program."""

    def __init__(
        self,
        operation: Any,
        call: Call,
        program: Program | None,
        plan: Plan | None = None,
        target: Target | None = None,  # if other sizes may be planned for it too
    ) -> None:
        self.plan, self.target = plan, target
        contract = call.contract
        self.operation, self.call, self.program = operation, call, program
        names = [each.name for each in contract.operands]
        # What to allocate for each result, or the index of the input that stands in for it.
        self.results = tuple(
            (layout.shape, layout.dtype, NAMES.index(layout.dtype), layout.nbytes)
            if (layout := call.arrays[output.name])
            else names.index(output.given or "")
            for output in contract.outputs
        )
        self.bounds = tuple((names.index(name), bound) for name, bound in call.bounds.items())
        self.updates = tuple(map(names.index, contract.updates))
        self.operands = []
        for operand in contract.operands:
            layout = call.given[operand.name]
            in_place = sum(
                1 << index
                for index, other in enumerate(contract.operands)
                if other.name in operand.may_be and _same_elements(call, operand.name, other.name)
            )
            begin, end = layout.extent if layout else (0, 0)
            self.operands.append((begin, end, in_place))
        self._apart: set[tuple[int, int, int]] = set()

    @property
    def is_built_in(self) -> bool:
        """Whether all its kernels are ours, fused or not, and none a project's or exported."""
        launches = self.plan.launches if self.plan else ()
        return all(each.unit and not each.unit.folder for each in launches)

    @cached_property
    def reach(self) -> Reach | None:
        """For a graph, if the plan is one launch that can look ahead."""
        if not self.plan or len(self.plan.launches) > 1 or not self.is_built_in:
            return None
        launch, contract = self.plan.launches[0], self.call.contract
        if not (launch.early and launch.overlap):
            return None
        sources = sources_of(launch, self.call, self.plan.workspaces)
        places = {each.name: index for index, each in enumerate(contract.operands)}
        if any(sources.get(field) not in places for field in launch.early.fields):
            return None
        operands = {field: places[sources[field]] for field in launch.early.fields}
        struct = launch.struct or contract.struct
        field = struct.field("lookahead")
        assert isinstance(field.kind, Struct)
        weight, prefetches = operands.get(launch.early.weight or ""), launch.early.prefetches
        return Reach(
            (*operands.values(),), weight, prefetches, struct.size, field.offset, field.kind
        )

    def check_overlap(self, result: int, other: int, distance: int) -> None:
        """Refuse two operands, whose ranges of bytes meet, unless they only interleave."""
        if (result, other, distance) in self._apart:
            return
        contract = self.call.contract
        operand = contract.operands[result]
        ours, theirs = (self.call.given[contract.operands[i].name] for i in (result, other))
        if ours and theirs and not theirs.is_number and ours.overlaps(theirs, distance):
            names = {each.name: each.label or each.name for each in contract.inputs}
            allowed = " or ".join(names[name] for name in operand.may_be if name in names)
            itself = f"be {allowed} itself, or " if allowed else ""
            raise ValueError(
                f"{contract.labels[result]} overlaps {contract.labels[other].partition(': ')[2]}; "
                f"it must {itself}share no memory with the other arrays"
            )
        if len(self._apart) >= _REMEMBERED_DISTANCES:
            self._apart.clear()
        self._apart.add((result, other, distance))


def _same_elements(call: Call, one: str, other: str) -> bool:
    a, b = call.arrays[one], call.arrays[other]
    return bool(a and b and (a.itemsize, a.shape, a.axes) == (b.itemsize, b.shape, b.axes))
