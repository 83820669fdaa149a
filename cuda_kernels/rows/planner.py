"""Turn a call of a row op into a plan."""

import math
from collections.abc import Sequence

from ..build.units import Unit, read_source
from ..contract import Call
from ..plan import Plan, Target
from . import regimes
from .arrays import MAX_AXES, RowArray, access, divisor, merge_axes, operand_type
from .regimes import Geometry, ceil_div

MAX_GRID_X = 1 << 30
MAX_GRID_Y = 65535


def row_arrays(call: Call) -> list[RowArray]:
    """List the arrays of a call whose operands all have one full shape."""
    arrays = []
    for operand in call.contract.operands:
        layout, given = call.arrays[operand.name], call.given[operand.name]
        if layout and given:
            layout = layout.broadcast_to(layout.shape or (1,))
            shared = operand.broadcast and len(given.shape) <= 1
            arrays.append(RowArray(operand.name, layout, operand in call.contract.outputs, shared))
    return arrays


def plan_rows(
    call: Call, target: Target, *, reduces: bool, arrays: Sequence[RowArray] | None = None
) -> Plan:
    """Plan the kernel named after the op, whose template takes a Shape and then each operand.

    Unless it `reduces`, a row may be cut anywhere and joined to the next.
    """
    contract = call.contract
    arrays = arrays or row_arrays(call)
    given_width = arrays[0].layout.shape[-1]
    arrays = merge_axes(arrays, columns_too=not reduces)
    anchor = next(array for array in arrays if array.written)
    *leading, width = anchor.layout.shape
    if len(leading) > MAX_AXES:
        raise ValueError(
            f"{contract.name}: these strides leave {len(leading)} leading axes that cannot be "
            f"merged, and {MAX_AXES} is the limit; copy an array in parts, or drop an axis"
        )

    vector = max(4, min(8, 16 // max(a.layout.itemsize for a in arrays if not a.shared)))
    period = anchor.period(vector) if anchor.is_dense else 1
    ragged = bool(
        width % vector
        or given_width % vector
        or any(anchor.phases(period))
        or (target.regime or "").endswith("_ragged")
    )
    phase_mask = period - 1 if ragged else 0
    types = dict.fromkeys(
        (each.name for each in contract.operands), operand_type("float32", "kAbsent")
    )
    words = 0
    for array in arrays:
        how = access(array, vector, anchor if phase_mask else None)
        types[array.name] = operand_type(array.layout.dtype, how, array.shared)
        if not array.written:
            words += vector * array.layout.itemsize // 4 * (1 if how == "kPacked" else 2)

    length, count = ceil_div(width + phase_mask, vector), math.prod(leading)
    deep = len(leading) > 3 or (len(leading) > 1 and count >= 1 << 32)
    flags = str(ragged).lower() + ", true" * deep

    def kernel(geometry: Geometry) -> str:
        sizes = f"{vector}, {geometry.packs}, {geometry.thread_bound}"
        sizes += f", {geometry.registers(words, target)}"
        shape = f"ck::Shape<ck::Team::{geometry.team}, {sizes}, {flags}>"
        arguments = [shape, *types.values()]
        return f"ck::kernels::{contract.name}<{', '.join(arguments)}>"

    # The kernels for few and for many rows are compiled together, so no row count compiles anew.
    both = [regimes.choose(contract.name, length, few, reduces, target) for few in (False, True)]
    geometry = both[regimes.has_few_rows(count, target)]
    name = f"{contract.family}/kernels.cu"
    text = f"{read_source(name)}\n{contract.struct.proof()}"

    span = geometry.team_size * geometry.packs
    segments = geometry.cluster if geometry.cluster > 1 else ceil_div(length, span)
    teams = count * (1 if geometry.team == "kLoop" else segments)
    rows = {
        "teams": teams,
        "width": width,
        "inverse_width": 1 / width,
        "span": span * vector,
        "lanes": geometry.lanes,
        "phase_mask": phase_mask,
        "axes": len(leading),
        "segments": divisor(segments),
        "sizes": [divisor(size) for size in leading[:0:-1]],
    }
    return Plan(
        contract.name,
        geometry.regime + "_ragged" * ragged,
        kernel(geometry),
        _grid(contract.name, ceil_div(teams * geometry.team_size, geometry.threads)),
        geometry.threads,
        geometry.cluster,
        overlap=target.card.overlaps_launches and bool(target.tuning.get("overlap", 1)),
        unit=Unit(name, text, tuple(dict.fromkeys(map(kernel, both)))),
        params={"rows": rows} | {array.name: array.params() for array in arrays},
    )


def _grid(op: str, blocks: int) -> tuple[int, int, int]:
    if blocks > MAX_GRID_X * MAX_GRID_Y:
        raise ValueError(f"{op}: this call needs {blocks} blocks, far more than any card can hold")
    return min(blocks, MAX_GRID_X), ceil_div(blocks, MAX_GRID_X), 1
