"""A site: one lowered call, with all that XLA's handlers need to run it."""

import hashlib
import json
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import jax
import numpy as np

from ..core import dtypes
from ..core.layout import Layout
from ..runtime import xla
from ..runtime.generator import Lent
from ..runtime.xla import Filled
from .axes import part_of
from .jobs import Job

_TARGET = "cuda_kernels"

for _platform, _handler in xla.HANDLERS.items():
    jax.ffi.register_ffi_target(_TARGET, _handler, platform=_platform)


@cache
def gpus() -> list[int]:
    try:
        return [each.local_hardware_id for each in jax.local_devices(backend="cuda")]
    except RuntimeError:
        return []


class Site:
    """Its buffers are the arrays, the results, the arrays that it changes, and any workspace."""

    def __init__(self, job: Job) -> None:
        self.job, instance = job, job.instance
        operation, call = instance.operation, instance.call
        names = [each.name for each in call.contract.operands]
        self.buffers = (*job.arrays, *map(names.index, instance.results), *job.changed)
        numbers = {
            place: (number, bool(operation.exact >> place & 1))
            for place, number in enumerate(job.numbers)
            if number is not None
        }
        programs = {gpu: operation.load(call, gpu, job.request).program for gpu in gpus()}
        self.scratch = max((p.counters + p.scratch for p in programs.values() if p), default=0)
        self.launches = {
            gpu: each and Filled(each, numbers, instance.values, self.buffers)
            for gpu, each in programs.items()
        }

    def run_on_host(self, addresses: Sequence[int]) -> None:
        job, found = self.job, dict(zip(self.buffers, addresses, strict=False))
        arrays: list[Any] = [_array_at(found[place], job.layout(place)) for place in job.arrays]
        for index, place in enumerate(job.arrays):
            if job.instance.operation.generators >> place & 1:
                arrays[index] = Lent(arrays[index])
        results = zip(addresses[len(arrays) :], job.instance.results.values(), strict=False)
        job.instance(*job.inputs(arrays), out=[_array_at(*each) for each in results])


def _array_at(address: int, layout: Layout) -> np.ndarray:
    dtype = dtypes.numpy_dtype(layout.dtype)
    if not layout.nbytes:
        return np.empty(layout.shape, dtype)
    return layout.at(address).view(dtype)


_jobs: dict[str, Job] = {}


@cache
def name_of(job: Job) -> str:
    """It repeats from run to run, for JAX's compilation cache."""
    described = job.instance.signature, job.instance.values, job.key, job.request
    name = f"{job.instance.name}.{hashlib.sha256(repr(described).encode()).hexdigest()[:16]}"
    while _jobs.setdefault(name, job) is not job:
        name += "+"
    return name


@cache
def _site(job: Job, parts: tuple[tuple[int, int], ...]) -> Site:
    return Site(part_of(job, dict(parts)) if parts else job)


def _find(name: bytes) -> Site | None:
    """A shard's site follows from its name, as a cached executable is not partitioned anew."""
    whole, _, rest = name.decode().partition(" in ")
    if not rest or (job := _jobs.get(whole)) is None:
        return None
    parts, scratch = json.loads(rest)
    site = _site(job, tuple(map(tuple, parts)))
    return xla.sites.setdefault(name, site) if site.scratch == scratch else None


xla.finders.append(_find)


def custom_call(job: Job, parts: Sequence[tuple[int, int]] = ()) -> Callable[..., list[Any]]:
    """The call of a job, or of one shard if its labelled axes are cut into so many `parts`."""
    site = _site(job, tuple(parts))
    name = name_of(job) + f" in {json.dumps([parts, site.scratch])}" * bool(parts)
    xla.sites[name.encode()] = site
    types = [jax.ShapeDtypeStruct(*each) for each in site.job.types]
    count, first = len(types), len(job.instance.results)
    aliases = {job.arrays.index(place): index for index, place in enumerate(job.changed, first)}
    types += [jax.ShapeDtypeStruct((site.scratch,), "uint8")] * bool(site.scratch)
    call = jax.ffi.ffi_call(_TARGET, types, input_output_aliases=aliases)
    return lambda *arrays: [*call(*arrays, site=name)][:count]
