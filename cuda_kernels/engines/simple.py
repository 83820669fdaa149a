"""What the plans of ops outside the row engine share."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ..core.contract import Call
from ..core.plan import Plan, Target
from ..core.units import Unit
from .rows.arrays import MAX_AXES, RowArray, divisor, merge_axes, operand_type


@dataclass(frozen=True)
class LeadingAxes:
    """Arrays with the same leading axes, merged as far as they go."""

    arrays: list[RowArray]

    @classmethod
    def of(cls, op: str, arrays: Sequence[RowArray]) -> "LeadingAxes":
        merged = cls(merge_axes(arrays, False))
        if len(merged.shape) > MAX_AXES:
            raise ValueError(
                f"{op}: these strides leave {len(merged.shape)} leading axes that cannot be "
                f"merged, and {MAX_AXES} is the limit; copy an array in parts, or drop an axis"
            )
        return merged

    @property
    def shape(self) -> tuple[int, ...]:
        return self.arrays[0].layout.shape[:-1]

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    def params(self) -> dict[str, Any]:
        return {"leading": leading(self.shape)}


def leading(shape: Sequence[int]) -> dict[str, Any]:
    """Fill the `Leading` of contract.h."""
    sizes = [divisor(size or 1) for size in shape[:0:-1]]
    return {"count": math.prod(shape), "axes": len(shape), "sizes": sizes}


def has_aligned_rows(array: RowArray, alignment: int = 16) -> bool:
    starts = (array.layout.misalignment, *array.layout.strides[:-1])
    return array.is_dense and not any(start % alignment for start in starts)


def plain_type(array: RowArray | None, alignment: int = 16) -> str:
    """Spell an `Operand` that is kPacked if its rows are contiguous and aligned."""
    if array is None:
        return operand_type("float32", "kAbsent")
    how = "kStrided" if array.is_aligned else "kBytewise"
    if array.layout.is_number:
        how = "kNumber"
    elif array.role == "row" and has_aligned_rows(array, alignment):
        how = "kPacked"
    return operand_type(array.layout.dtype, how)


def spell(*arguments: object) -> str:
    """Write template arguments."""
    return ", ".join(str(a).lower() if isinstance(a, bool) else str(a) for a in arguments)


def unit_of(call: Call, file: str, kernel: str) -> Unit:
    return call.contract.family.unit(file, call.contract.struct, (kernel,))


def plan_simple(
    call: Call,
    target: Target,
    regime: str,
    arrays: Sequence[RowArray],
    blocks: int,
    threads: int,
    params: Mapping[str, Any],
    constants: Sequence[object] = (),
) -> Plan:
    """Plan the op's one kernel, in `kernels.cu`, which has nothing to tune."""
    target.check_tuning(call.contract.name)
    return plan_template(call, target, regime, arrays, (blocks, 1, 1), threads, params, constants)


def plan_template(
    call: Call,
    target: Target,
    regime: str,
    arrays: Sequence[RowArray],
    grid: tuple[int, int, int],
    threads: int,
    params: Mapping[str, Any],
    constants: Sequence[object],
    template: str = "",
    file: str = "kernels.cu",
) -> Plan:
    """Plan a kernel that is a template of threads, operands, then constants."""
    op, by_name = call.contract.name, {array.name: array for array in arrays}
    if not all(grid):
        return Plan(op, "empty")
    operands = (each.name for each in call.contract.operands if not each.generator)
    types = [plain_type(by_name.get(name)) for name in operands]
    kernel = f"ck::kernels::{template or op}<{spell(threads, *types, *constants)}>"
    return Plan(
        op,
        regime,
        kernel,
        grid,
        threads,
        overlap=target.overlaps,
        unit=unit_of(call, file, kernel),
        params={**params, **{array.name: array.params() for array in arrays}},
    )
