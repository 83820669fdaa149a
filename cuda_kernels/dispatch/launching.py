"""From a launch of a plan to a kernel that is loaded on a GPU and ready to launch."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache

from ..build import helper
from ..core.contract import Call
from ..core.plan import Launch, Workspace
from ..core.units import Binary, Unit
from ..runtime import devices, launch

_LAST_RENAMED = 90  # later GPUs have another kind of cubin, on which renaming is untried


_module = cache(launch.Module)


def _profiler_names(unit: Unit, dtype: str) -> dict[str, str]:
    """Not every profiler demangles, and a mangled name here runs to hundreds of letters."""
    templates = (kernel.partition("<")[0].rpartition("::")[2] for kernel in unit.kernels)
    endings = ("", "_few_rows")  # only the row engine compiles two kernels together
    names = (f"ck_{each}_{dtype}{end}" for each, end in zip(templates, endings, strict=False))
    return dict(zip(unit.kernels, names, strict=False))


@cache
def _load(device: devices.Device, unit: Unit, dtype: str) -> tuple[launch.Module, Binary]:
    binary = helper.build(unit, device.card.arch)
    if device.card.capability <= _LAST_RENAMED:
        binary = binary.renamed(_profiler_names(unit, dtype))
    return launch.Module(device, binary.cubin), binary


def acting_as(unit: Unit, device: devices.Device, capability: int) -> Unit:
    if capability == device.card.capability:
        return unit
    return replace(unit, options=(*unit.options, f"-DCK_ARCH={10 * capability}"))


def make_launch(device: devices.Device, spec: Launch, call: Call, capability: int) -> launch.Launch:
    """`capability` is that of the GPU which the plan is for, and may be below the real one."""
    if spec.unit:
        unit = acting_as(spec.unit, device, capability)
        dtype = next(each.dtype for each in call.given.values() if each and not each.is_number)
        module, binary = _load(device, unit, dtype)
        symbol = binary.symbols[spec.kernel]
    else:
        assert spec.binary is not None
        module, symbol = _module(device, spec.binary.cubin), spec.kernel
    struct, offsets = spec.struct or call.contract.struct, []
    params = struct.pack(spec.params)
    for each in spec.arguments:
        offsets.append(each if isinstance(each, int) else len(params))
        params += each if isinstance(each, bytes) else b""
    return launch.Launch(
        module,
        symbol,
        params,
        spec.grid,
        spec.block,
        cluster=spec.cluster,
        shared=spec.shared_memory,
        overlap=spec.overlap,
        maps=[(m, struct.field(m.field).offset, struct.field(m.operand).offset) for m in spec.maps],
        offsets=offsets,
    )


def sources_of(spec: Launch, call: Call, workspaces: Sequence[Workspace]) -> dict[str, str]:
    """Each field that a call fills in, with the name of what goes there."""
    contract = call.contract
    offsets = (spec.struct or contract.struct).offsets
    passed = [each.name for each in contract.operands]
    passed += [each.name for each in contract.scalars if not each.is_option]
    names = [each.name for each in workspaces] + ([] if spec.struct else passed)
    return {name: name for name in names if name in offsets} | dict(spec.sources)


def fillings(
    spec: Launch, call: Call, workspaces: Sequence[Workspace]
) -> list[tuple[int, str, int]]:
    """As a `Program` takes them."""
    offsets, sources = (
        (spec.struct or call.contract.struct).offsets,
        sources_of(spec, call, workspaces),
    )
    return [(offsets[field], name, spec.shifts.get(field, 0)) for field, name in sources.items()]
