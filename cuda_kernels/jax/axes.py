"""The axes along which a job's work is independent, and the job of one part of it."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache

from ..core.contract import Operand
from ..core.layout import Layout
from ..dispatch.instances import MOST_KEPT, Instance
from ..fusion.axes import Cuts, Labels
from ..fusion.operation import FusedOperation
from ..gradients.backward import Backward, trace_of, with_trace
from .jobs import Job


@dataclass(frozen=True)
class Axes:
    """A label is a number. A result that lacks one is a sum over that axis."""

    inputs: list[Labels]
    results: list[Labels]


def is_declared(instance: Instance) -> bool:
    return getattr(getattr(instance.operation, "definition", None), "parallel", None) is not None


def _declared(instance: Instance) -> Axes:
    call = instance.call
    groups = [each.split() for each in instance.operation.parallel(call)]
    named = {axis: label for label, names in enumerate(groups) for axis in names}

    def labels(operand: Operand) -> Labels:
        shape = layout.shape if (layout := call.given[operand.name]) else ()
        found: list[Hashable | None] = [named.get(axis) for axis in operand.axes[::-1]]
        found += [len(groups) + i if "..." in named else None for i in range(len(shape))]
        return tuple(None if n == 1 else e for e, n in zip(found, shape[::-1], strict=False))[::-1]

    results = [labels(each) for each in call.contract.outputs if each.name in instance.results]
    return Axes([*map(labels, call.contract.inputs)], results)


@lru_cache(MOST_KEPT)
def _cuts(instance: Instance) -> Cuts | None:
    found = None if is_declared(instance) else trace_of(instance)
    named = zip(instance.operation.input_names, instance.signature, strict=True)
    return Cuts(found, {name: e.shape if e else () for name, e in named}) if found else None


@lru_cache(MOST_KEPT)
def axes_of(instance: Instance) -> Axes:
    operation = instance.operation
    if isinstance(operation, Backward):
        forward = axes_of(operation.forward)
        row = [*forward.inputs, *forward.results, *forward.results]
        return Axes(*([row[place] for place in e] for e in (operation.reads, operation.made)))
    if cuts := _cuts(instance):
        inputs = [cuts.labels(*each) for each in cuts.shapes.items()]
        return Axes(inputs, [cuts.labels(each, each.shape) for each in cuts.found.results])
    return _declared(instance)


@lru_cache(MOST_KEPT)
def _part(instance: Instance, parts: tuple[tuple[Hashable, int], ...]) -> Instance:
    operation, counts = instance.operation, dict(parts)
    if isinstance(operation, Backward):
        forward = _part(operation.forward, parts)
        return operation.like(forward).instance

    def cut(layout: Layout | None, labels: Labels) -> Layout | None:
        if layout is None or layout.is_number:
            return layout
        sizes = (n // counts.get(label, 1) for n, label in zip(layout.shape, labels, strict=True))
        return Layout.contiguous(layout.dtype, tuple(sizes))

    signature = tuple(map(cut, instance.signature, axes_of(instance).inputs))
    if isinstance(operation, FusedOperation) and (cuts := _cuts(instance)):
        return with_trace(instance, cuts.cut(counts), signature)
    return instance.under(signature)


def part_of(job: Job, parts: Mapping[Hashable, int]) -> Job:
    return replace(job, instance=_part(job.instance, tuple(parts.items())))
