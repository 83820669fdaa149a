"""The three kinds of plan that a project's `plan.py` makes."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

from ..contract import Call
from ..exported import Kernel
from ..ops.simple import LeadingAxes, plan_template
from ..plan import Plan, Scratch, Target, TensorMap, check_grid
from ..projects import Project
from ..rows.arrays import MAX_AXES, RowArray
from ..rows.job import Job
from ..rows.planner import plan_rows

Grid = int | Sequence[int]


def _arrays(call: Call) -> tuple[list[RowArray], dict[str, Any]]:
    """Describe each array, and the leading axes of those that are rows or one value for each."""
    contract, by_row, others = call.contract, [], []
    for operand in contract.operands:
        name, layout = operand.name, call.arrays[operand.name]
        if layout is None:
            continue
        if operand.has_leading and len(operand.axes) <= 1:
            by_row.append(
                RowArray(name, layout) if operand.axes else RowArray.for_each_row(call, name)
            )
        elif len(layout.shape) > MAX_AXES + 1:
            raise ValueError(f"{contract.name}: {name} has more than {MAX_AXES + 1} axes")
        else:
            others.append(
                RowArray(name, layout.broadcast_to((1, 1)[len(layout.shape) :] + layout.shape))
            )
    if not by_row:
        return others, {}
    axes = LeadingAxes.of(contract.name, by_row)
    has_field = any(field.name == "leading" for field in contract.struct.fields)
    return [*axes.arrays, *others], axes.params() if has_field else {}


def plan_kernel(
    call: Call,
    target: Target,
    regime: str,
    *,
    grid: Grid,
    threads: int,
    constants: Sequence[object] = (),
    fields: Mapping[str, Any] | None = None,
    shared_memory: int = 0,
    cluster: int = 1,
    scratch: int = 0,
    maps: Sequence[TensorMap] = (),
    overlap: bool = False,
    kernel: str = "",
    file: str = "kernels.cu",
) -> Plan:
    """Plan a kernel template in `ck::kernels`, whose one parameter is the op's struct.

    Its template arguments are `threads`, a `ck::Operand` type for each array of the contract, and
    then `constants`. A field `Leading leading` is filled in, and `fields` fills any others.

    Parameters
    ----------
    shared_memory
        The bytes of dynamic shared memory.
    cluster
        The blocks in a cluster, along the grid's first axis.
    scratch
        Bytes for this launch alone, not cleared, whose address goes in a field `char* scratch`.
    maps
        Tensor maps, which each launch writes into the fields that they name.
    overlap
        Let it start while the kernel ahead is ending. It must then call `await_earlier_kernels()`
        before it touches global memory.
    kernel
        The template's name, if it is not the op's.
    """
    contract, card = call.contract, target.card
    op, fields = contract.name, dict(fields or {})
    if not 1 <= threads <= 1024 or not 0 <= shared_memory <= card.shared_memory:
        raise ValueError(
            f"{op}: a block has {threads} threads and {shared_memory} bytes of shared memory; "
            f"{card.arch} has room for 1024 and {card.shared_memory}"
        )
    if cluster > (largest := min(card.largest_cluster, target.largest_cluster)):
        raise ValueError(f"{op}: a cluster has {cluster} blocks, and this card places {largest}")
    needed = {*fields, *(each.field for each in maps), *["scratch"] * bool(scratch)}
    for name in needed - {field.name for field in contract.struct.fields}:
        raise TypeError(f"{op}: {contract.struct.name} has no field {name}")
    arrays, leading = _arrays(call)
    blocks = check_grid(op, grid)
    plan = plan_template(
        call, target, regime, arrays, blocks, threads, leading | fields, constants, kernel, file
    )
    if overlap and plan.unit and not any("await_earlier" in text for _, text in plan.unit.own):
        raise TypeError(f"{op}: under overlap=True the kernel must call await_earlier_kernels()")
    return replace(
        plan,
        shared_memory=shared_memory,
        cluster=cluster,
        scratch=Scratch(scratch, 0) if scratch else None,
        maps=tuple(maps),
        overlap=overlap and plan.overlap,
    )


def plan_row_kernel(call: Call, target: Target, *, reduces: bool) -> Plan:
    """Plan a `CK_ROW_KERNEL`, with all the regimes of the built-in row ops.

    Every array has the shape `... n`. `reduces` says whether the body reduces over a row.
    """
    return plan_rows(call, target, Job.of(call, reduces=reduces))


@cache
def _exported(project: Project, file: str) -> Kernel:
    return Kernel(project.folder / file)


def plan_exported(
    call: Call, target: Target, regime: str, file: str, /, *, grid: Grid, **values: Any
) -> Plan:
    """Plan a kernel that `cuda_kernels.triton.export` wrote into the project's folder.

    Its arguments come from `values`, or else from the contract's fields of the same names.
    """
    return _exported(call.contract.family, file).plan(call, target, regime, grid, values)
