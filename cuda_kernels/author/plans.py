"""The plans that a project's definitions make."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

from ..core.contract import Call
from ..core.plan import Plan, Target, TensorMap, Workspace, check_grid
from ..dispatch.exported import Kernel
from ..engines.rows.arrays import MAX_AXES, RowArray
from ..engines.rows.job import MOST_REDUCTIONS, Job
from ..engines.rows.planner import plan_rows
from ..engines.simple import LeadingAxes, plan_template
from .projects import Project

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
    workspaces: Sequence[Workspace] = (),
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
    workspaces
        Global memory for the call. Each one's address goes in the `char*` field of its name.
    scratch
        Short for `Workspace("scratch", scratch)`.
    maps
        Tensor maps, which each launch writes into the fields that they name.
    overlap
        Let it start while the kernel ahead is ending. It must then call `await_earlier_kernels()`
        before it touches global memory.
    kernel
        The template's name, if it is not the op's.
    """
    contract, gpu = call.contract, target.card
    op, fields = contract.name, dict(fields or {})
    if not 1 <= threads <= 1024 or not 0 <= shared_memory <= gpu.shared_memory:
        raise ValueError(
            f"{op}: a block has {threads} threads and {shared_memory} bytes of shared memory; "
            f"{gpu.arch} has room for 1024 and {gpu.shared_memory}"
        )
    if cluster > (largest := min(gpu.largest_cluster, target.largest_cluster)):
        raise ValueError(f"{op}: a cluster has {cluster} blocks, and this GPU places {largest}")
    workspaces = [*workspaces, *[Workspace("scratch", scratch)] * bool(scratch)]
    needed = {*fields, *(each.field for each in maps), *(each.name for each in workspaces)}
    for name in needed - {field.name for field in contract.struct.fields}:
        raise TypeError(f"{op}: {contract.struct.name} has no field {name}")
    for each in workspaces:
        if (field := contract.struct.field(each.name)).kind != "Q" or field.count:
            raise TypeError(f"{op}: the field of the workspace {each.name} must be a pointer")
    arrays, leading = _arrays(call)
    blocks = check_grid(op, grid)
    plan = plan_template(
        call, target, regime, arrays, blocks, threads, leading | fields, constants, kernel, file
    )
    if overlap and plan.unit and not any("await_earlier" in text for _, text in plan.unit.own):
        raise TypeError(f"{op}: under overlap=True the kernel must call await_earlier_kernels()")
    launches = [
        replace(
            each,
            shared_memory=shared_memory,
            cluster=cluster,
            maps=tuple(maps),
            overlap=overlap and each.overlap,
        )
        for each in plan.launches
    ]
    return replace(plan, launches=tuple(launches), workspaces=_distinct(op, workspaces))


def _distinct(op: str, workspaces: Iterable[Workspace]) -> tuple[Workspace, ...]:
    found: dict[str, Workspace] = {}
    for each in workspaces:
        first = found.setdefault(each.name, each)
        if each.name.startswith("rows."):  # the row engine's, which each launch uses afresh
            found[each.name] = max(first, each, key=lambda one: one.size)
        elif first != each:
            raise ValueError(f"{op}: one field cannot hold both {first} and {each}")
    return tuple(found.values())


def plan_sequence(first: Plan, *later: Plan) -> Plan:
    """Join plans into one that makes their launches in order, under the first one's regime.

    Every launch gets the whole struct, and so the workspaces that any of the plans asks for.
    """
    plans = (first, *later)
    launches = [each for plan in plans for each in plan.launches]
    workspaces = _distinct(first.op, (each for plan in plans for each in plan.workspaces))
    regime = next((plan.regime for plan in plans if plan.launches), first.regime)
    return Plan(first.op, regime, launches=launches, workspaces=workspaces)


def plan_row_kernel(
    call: Call,
    target: Target,
    *,
    reduces: bool,
    weights: Collection[str] = ("weight", "bias", "scale", "shift"),
) -> Plan:
    """Plan a `CK_ROW_KERNEL`, with all the regimes of the built-in row ops.

    Every array has the shape `... n`. `reduces` says whether the body reduces over a row, and
    `weights` which arrays it reads with `load_weight`.
    """
    job = Job.of(call, weights=weights, reduces=reduces, reductions=MOST_REDUCTIONS, stages=False)
    return plan_rows(call, target, job)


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
