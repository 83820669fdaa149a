"""Plan a call once more on symbols, so that calls of other sizes need no Python."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ..core.contract import Call
from ..core.layout import Layout
from ..core.plan import Launch, Plan
from ..core.symbols import Symbol, Tape
from .prepared import Prepared

# What a patch sets, as in plans.pyx. One of the parameter has its `struct` code instead.
GRID, MAP_SIZE, MAP_STRIDE, MAP_BOX, MAP_OFFSET, WORKSPACE, LOW, HIGH = range(8)


class Patch(NamedTuple):
    kind: int
    launch: int
    item: int  # an axis, a tensor map, a workspace, an operand, or an offset in the parameter
    axis: int  # of a tensor map
    number: Any  # and in the end its register


class Traced(NamedTuple):
    code: bytes
    patches: list[Patch]
    results: list[tuple[int, ...] | None]  # the registers of each one's bytes, then of its shape


def symbolic(layouts: Sequence[Layout | None]) -> tuple[Tape, list[Layout | None]]:
    """Make each size and stride a variable, but fix the width: it selects kernels anyway."""
    arrays = [each for each in layouts if each and not each.is_number]
    axes = (axis for each in arrays for axis in zip(each.shape, each.strides, strict=True))
    tape = Tape(number for axis in axes for number in axis)
    variables: Iterator[Any] = iter(tape.variables)
    width, found = None, []
    for layout in layouts:
        if layout and layout.shape:
            pairs = [(next(variables), next(variables)) for _ in layout.shape]
            (*shape, columns), (*strides, step) = zip(*pairs, strict=True)
            if layout is arrays[0] and shape:
                width = columns.pin()
            shape.append(width if columns == width else columns)
            strides.append(layout.itemsize if step == layout.itemsize else step)
            layout = replace(layout, shape=tuple(shape), strides=tuple(strides))
        found.append(layout)
    return tape, found


def _launch_patches(index: int, launch: Launch, call: Call) -> Iterator[Patch]:
    for offset, code, number in (launch.struct or call.contract.struct).places(launch.params):
        yield Patch(ord(code), index, offset, 0, number)
    for axis, size in enumerate(launch.grid):
        yield Patch(GRID, index, axis, 0, size)
    for item, each in enumerate(launch.maps):
        yield Patch(MAP_OFFSET, index, item, 0, each.offset)
        for kind, numbers in enumerate((each.sizes, each.strides, each.box), MAP_SIZE):
            yield from (Patch(kind, index, item, *pair) for pair in enumerate(numbers))


def _patches(plan: Plan, prepared: Prepared) -> list[Patch]:
    """Every number that a template can change."""
    found = [Patch(WORKSPACE, 0, i, 0, each.size) for i, each in enumerate(plan.workspaces)]
    for index, (begin, end, _) in enumerate(prepared.operands):
        found += [Patch(LOW, 0, index, 0, begin), Patch(HIGH, 0, index, 0, end)]
    for index, launch in enumerate(plan.launches):
        found += _launch_patches(index, launch, prepared.call)
    return found


def _fixed(plan: Plan, prepared: Prepared) -> list[object]:
    """All else that reaches a launch. Comparing it pins any symbol there."""
    launches = [
        (replace(each, grid=(0, 0, 0), params={}, maps=()), [m.swizzle for m in each.maps])
        for each in plan.launches
    ]
    in_place = [each[2] for each in prepared.operands]
    return [launches, [(w.name, w.kind) for w in plan.workspaces], in_place, prepared.bounds]


def finish(tape: Tape, plan: Plan, prepared: Prepared, plain: Prepared) -> Traced | None:
    """Join what was planned on symbols, unless it differs from what the `plain` numbers gave."""
    assert plain.plan is not None
    patches = _patches(plan, prepared)
    values = [p._replace(number=getattr(p.number, "value", p.number)) for p in patches]
    if _fixed(plan, prepared) != _fixed(plain.plan, plain) or values != _patches(plain.plan, plain):
        return None
    results = [
        None if isinstance(each, int) else tuple(map(tape.register, (each[3], *each[0])))
        for each in prepared.results
    ]
    changing = [
        each._replace(number=tape.register(each.number, real=chr(each.kind) in "fd"))
        for each in patches
        if type(each.number) is Symbol and not each.number.pinned
    ]
    return Traced(tape.dump(), changing, results)
