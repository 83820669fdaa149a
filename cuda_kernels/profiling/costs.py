"""What a call had to move and to multiply, and how soon its GPU could do that."""

import math
from dataclasses import dataclass
from functools import cache
from typing import Any

from ..core.contract import Call
from ..core.layout import Layout
from ..core.plan import Plan
from ..runtime import devices
from ..runtime.array import DeviceArray, host_array
from ..runtime.queued import Queued

# Dense 16-bit FLOPs for each SM and cycle, by compute capability; of the quickest such GPU.
TENSOR_RATES = {75: 1024, 80: 2048, 86: 1024, 89: 1024, 90: 4096, 100: 8192, 120: 1024}


@dataclass(frozen=True)
class Cost:
    regime: str
    bytes: int
    flops: int
    limit: str | None  # "memory" or "tensor cores", whichever needs longer
    least: float  # seconds, at that limit


@cache
def limits(device: int) -> tuple[float, float | None]:
    """Bytes a second and, if known, 16-bit FLOPs a second, at the highest clocks."""
    gpu, (clock, memory_clock, bus) = devices.get(device).card, devices.clocks(device)
    rate = TENSOR_RATES.get(gpu.capability)
    return 2e3 * memory_clock * bus / 8, rate and 1e3 * rate * gpu.multiprocessors * clock


def _distinct_bytes(layout: Layout) -> int:
    sizes = (size for size, stride in zip(layout.shape, layout.strides, strict=True) if stride)
    return 0 if layout.is_number else min(layout.itemsize * math.prod(sizes), layout.nbytes)


class Costs:
    """A profile may have 100,000 calls, but they have few signatures and share their indices."""

    def __init__(self) -> None:
        self._planned: dict[tuple[Any, ...], tuple[Call, Plan]] = {}
        self._costs: dict[Any, Cost] = {}

    def of(self, queued: Queued) -> Cost:
        signature = queued.prepared, queued.many, *queued.layouts
        key = signature, *(each.ptr for each in queued.indices.values())
        if key not in self._costs:
            if signature not in self._planned:
                self._planned[signature] = _planned(queued)
            self._costs[key] = _cost(queued, *self._planned[signature])
        return self._costs[key]


def _planned(queued: Queued) -> tuple[Call, Plan]:
    """The call's own plan may have come from a template, which has other sizes."""
    prepared = queued.prepared
    call = prepared.operation.bind_all(queued.layouts, queued.many, queued.scalars)
    if queued.device < 0:
        return call, Plan(queued.name, "host")
    return call, prepared.operation.plan_for(
        call, prepared.target
    ) if prepared.target else prepared.plan


def _cost(queued: Queued, call: Call, plan: Plan) -> Cost:
    operation = queued.prepared.operation

    def read(name: str) -> Any:
        view = queued.indices[operation.input_names.index(name)]
        return host_array(view) if view.device < 0 else DeviceArray(view).numpy()

    touched, flops = operation.work(call, read) if operation.work else (dict[str, float](), 0)
    flops += sum(each.flops() for each in plan.launches if each.flops)
    given = {name: layout for name, layout in call.given.items() if layout}
    moved = round(sum(touched.get(name, _distinct_bytes(each)) for name, each in given.items()))
    if queued.device < 0:
        return Cost(plan.regime, moved, flops, None, 0.0)
    bandwidth, rate = limits(queued.device)
    itemsize = next(each.itemsize for each in given.values() if not each.is_number)
    times = {"memory": moved / (bandwidth or math.inf)}
    times["tensor cores"] = flops * itemsize / 2 / (rate or math.inf)
    limit = max(times, key=times.__getitem__)
    return Cost(plan.regime, moved, flops, limit if times[limit] else None, times[limit])
