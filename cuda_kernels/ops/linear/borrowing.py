"""What other ops need to plan the GEMM engine's kernels as their own."""

from collections.abc import Mapping
from dataclasses import replace

from ...core.contract import Call
from ...core.plan import Plan
from ...dispatch.registry import named


def as_linear(call: Call, **changes: object) -> Call:
    """The changes must give it the arrays of `linear`, and its sizes `k` and `p`."""
    contract = replace(named("linear").contract, name=call.contract.name)
    call = replace(call, contract=contract, **changes)  # type: ignore[arg-type]
    return replace(
        call, options={"activation": None, "normalize": False, "fast": False, **call.options}
    )


def borrowed(plan: Plan, names: Mapping[str, str]) -> Plan:
    """`names` has what the op calls each of those arrays."""
    struct = named("linear").contract.struct
    return replace(plan, launches=tuple(each.borrowed(struct, names) for each in plan.launches))
