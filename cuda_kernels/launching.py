"""From a plan to a kernel that is loaded on a card and ready to launch."""

import re
from dataclasses import replace
from functools import cache

from .build import helper
from .build.units import Binary, Unit
from .contract import Call
from .plan import Plan
from .runtime import devices, launch

_LAST_RENAMED = 90  # later cards have another kind of cubin, on which renaming is untried


def profiler_name(plan: Plan, call: Call) -> str:
    """Not every profiler demangles, and a mangled name here runs to hundreds of letters."""
    dtype = next(each.dtype for each in call.given.values() if each and not each.is_number)
    return re.sub(r"\W", "", f"ck_{plan.op}_{plan.regime}_{dtype}", flags=re.ASCII)


_module = cache(launch.Module)


@cache
def _load(device: devices.Device, unit: Unit, kernel: str, name: str) -> tuple[launch.Module, str]:
    binary = _built(unit, device.card.arch)
    if device.card.capability > _LAST_RENAMED:
        return _module(device, binary.cubin), binary.symbols[kernel]
    cubin, symbol = binary.renamed(kernel, name)
    return launch.Module(device, cubin), symbol


@cache
def _built(unit: Unit, arch: str) -> Binary:
    return helper.build(unit, arch)


def make_launch(device: devices.Device, plan: Plan, call: Call, capability: int) -> launch.Launch:
    """`capability` is that of the card which the plan is for, and may be below the real one."""
    if unit := plan.unit:
        if capability != device.card.capability:
            unit = replace(unit, options=(*unit.options, f"-DCK_ARCH={10 * capability}"))
        module, symbol = _load(device, unit, plan.kernel, profiler_name(plan, call))
    else:
        assert plan.binary is not None
        module, symbol = _module(device, plan.binary.cubin), plan.kernel
    struct, offsets = call.contract.struct, []
    params = struct.pack(plan.params)
    for each in plan.arguments:
        offsets.append(each if isinstance(each, int) else len(params))
        params += each if isinstance(each, bytes) else b""
    return launch.Launch(
        module,
        symbol,
        params,
        plan.grid,
        plan.block,
        cluster=plan.cluster,
        shared=plan.shared_memory,
        overlap=plan.overlap,
        maps=[(m, struct.field(m.field).offset, struct.field(m.operand).offset) for m in plan.maps],
        offsets=offsets,
    )
