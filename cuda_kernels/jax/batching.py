"""`vmap` of a job as one job: the new axis joins one that the op has, or is added to its graph."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import jax
import jax.numpy as jnp

from ..core.contract import Operand
from ..core.layout import Layout, Shape
from ..dispatch.instances import MOST_KEPT, Instance
from ..dispatch.requests import Request, asking
from ..fusion.axes import batched
from ..fusion.trace import Tracer
from ..gradients.backward import Backward, Flags, trace_of, with_trace
from .axes import is_declared
from .jobs import Job

NUMBERS = "the items' numbers"


@dataclass(frozen=True)
class Place:
    """How the batch of an array of shape `own` is given to the new job.

    Each item is broadcast to `full`. The batch then comes before `axis`, and all gets `shape`.
    """

    own: Shape
    full: Shape
    axis: int
    shape: Shape

    def put(self, array: Any, size: int) -> Any:
        padding = (1,) * (len(self.full) - len(self.own))
        whole = jnp.broadcast_to(array.reshape(size, *padding, *self.own), (size, *self.full))
        return jnp.moveaxis(whole, 0, self.axis).reshape(self.shape)

    def take(self, array: Any, size: int) -> Any:
        """A gradient is summed where its array was broadcast."""
        apart = array.reshape(*self.full[: self.axis], size, *self.full[self.axis :])
        whole, own = jnp.moveaxis(apart, self.axis, 0), (1,) * len(self.full) + self.own
        over = [i for i in range(-len(self.full), 0) if own[i] != self.full[i]]
        return (whole.sum(over) if over else whole).reshape(size, *self.own)


@dataclass(frozen=True)
class Batch:
    instance: Instance
    inputs: Sequence[Place | None]  # None for one that all items share
    results: Sequence[Place]


def _signature(instance: Instance, places: Sequence[Place | None]) -> tuple[Layout | None, ...]:
    pairs = zip(instance.signature, places, strict=True)
    return tuple(
        Layout.contiguous(e.dtype, place.shape) if e and place else e for e, place in pairs
    )


def _joining(instance: Instance, flags: Flags, size: int, names: list[str]) -> Batch | None:
    """Join the leading axes, or the named ones. Only a batch axis repeats shared arrays."""
    call = instance.call

    def place(operand: Operand) -> Place | None:
        layout = call.given[operand.name]
        if layout is None or layout.is_number or not {*operand.shape} & {*names}:
            return None
        count = len(call[operand.name].shape)
        full = [*(1,) * count, *layout.shape][len(layout.shape) :]
        if names == ["..."]:
            return Place(layout.shape, (*full,), 0, (size, *full))
        axis = next(
            i for i, e in enumerate(operand.shape, count - len(operand.shape)) if e in names
        )
        full[axis] = call[operand.name].shape[axis]
        shape = (*full[:axis], size * full[axis], *full[axis + 1 :])
        return Place(layout.shape, (*full,), axis, shape)

    inputs = [place(each) for each in call.contract.inputs]
    for index, (operand, own, flag) in enumerate(
        zip(call.contract.inputs, inputs, flags, strict=True)
    ):
        if flag and not own:
            return None
        if own and not flag:
            single = (
                ((1,) * len(own.full) + own.own)[len(own.own) + own.axis] == 1 if own.full else True
            )
            if (names == ["..."] and index) or (operand.broadcast and single):
                inputs[index] = None
            elif names not in (["..."], ["batch"]):
                return None
    results = [place(each) for each in call.contract.outputs if each.name in instance.results]
    if not all(results):
        return None
    return Batch(instance.under(_signature(instance, inputs)), inputs, [*filter(None, results)])


def _in_graph(instance: Instance, flags: Flags, size: int) -> Batch | None:
    found, names = trace_of(instance), instance.operation.input_names
    inputs = [
        Place(each.shape, each.shape, 0, (size, *each.shape)) if each and flag else None
        for each, flag in zip(instance.signature, flags, strict=True)
    ]
    with suppress(TypeError), asking(Request(tracer=Tracer())):
        if found:
            numbers, varying = (
                NUMBERS + "'" * len(names),
                [n for n, f in zip(names, flags, strict=True) if f],
            )
            grown = batched(found, varying, size, numbers)
            signature = (*_signature(instance, inputs), Layout.contiguous("int32", (size,)))
            made = with_trace(instance, grown, signature, [numbers])
            pairs = zip(instance.results.values(), made.results.values(), strict=True)
            return Batch(made, inputs, [Place(a.shape, a.shape, 0, b.shape) for a, b in pairs])
    return None


@lru_cache(MOST_KEPT)
def _batch(instance: Instance, flags: Flags, size: int) -> Batch | None:
    if is_declared(instance) and not instance.operation.changed:
        for names in instance.operation.parallel(instance.call):
            if found := _joining(instance, flags, size, names.split()):
                return found
    return _in_graph(instance, flags, size)


def _placed(
    places: Sequence[Place | None], arrays: Sequence[Any], flags: Flags, size: int
) -> list[Any]:
    found = []
    for place, array, flag in zip(places, arrays, flags, strict=True):
        if place and array is not None:
            array = place.put(
                array if flag else jnp.broadcast_to(array, (size, *array.shape)), size
            )
        found.append(array)
    return found


def _backward(
    job: Job, inputs: Sequence[Any], flags: Flags, size: int, run: Callable[..., Any]
) -> Any:
    """Each item has its own gradients, so the wanted inputs get the axis too."""
    old = job.instance.operation
    assert isinstance(old, Backward)
    row, varying = (
        dict(zip(old.reads, inputs, strict=True)),
        dict(zip(old.reads, flags, strict=True)),
    )
    own = tuple(wanted or varying.get(i, False) for i, wanted in enumerate(old.wanted))
    if (batch := _batch(old.forward, own, size)) is None:
        return None
    places = [*batch.inputs, *batch.results, *batch.results]
    numbers = range(len(places))
    given = _placed(
        places, [*map(row.get, numbers)], tuple(varying.get(i, False) for i in numbers), size
    )
    count, new = len(old.wanted), old.like(batch.instance)
    given[count:count] = [jnp.arange(size, dtype="int32")] * (len(new.wanted) - count)
    reads = [given[place] for place in new.reads]
    own_job = job.of(new.instance, [None if isinstance(e, jax.Array) else e for e in reads])
    made = run(own_job, [reads[place] for place in own_job.arrays])
    found = new.gradients(given, made)
    return [place.take(found[i], size) for i in old.made if (place := places[i])]


def mapped(
    job: Job, arrays: Sequence[Any], dims: Sequence[int | None], run: Callable[..., Any]
) -> Any:
    """The results have the batch first."""
    arrays = [
        e if dim is None else jnp.moveaxis(e, dim, 0) for e, dim in zip(arrays, dims, strict=True)
    ]
    size = next(len(each) for each, dim in zip(arrays, dims, strict=True) if dim is not None)
    varying = [index for index, dim in enumerate(dims) if dim is not None]
    flags = tuple(place in [job.arrays[i] for i in varying] for place in range(len(job.numbers)))
    if isinstance(job.instance.operation, Backward):
        if (found := _backward(job, job.inputs(arrays), flags, size, run)) is not None:
            return found
    elif batch := _batch(job.instance, flags, size):
        given = _placed(batch.inputs, job.inputs(arrays), flags, size)
        new = job.of(batch.instance)
        given += [jnp.arange(size, dtype="int32")] * (len(new.numbers) - len(given))
        made = run(new, [given[place] for place in new.arrays])
        return [place.take(each, size) for place, each in zip(batch.results, made, strict=True)]

    def one(items: Sequence[Any]) -> Any:
        own = dict(zip(varying, items, strict=True))
        return run(job, [own.get(index, each) for index, each in enumerate(arrays)])

    return jax.lax.map(one, [arrays[index] for index in varying])
