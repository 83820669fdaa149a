"""Run a job on each device's shard, along the axes that its work is independent in."""

import hashlib
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import NamedSharding, PartitionSpec

from ..fusion.axes import Labels
from .axes import axes_of, part_of
from .jobs import Job
from .site import custom_call, name_of


class Split:
    """Gives labels the mesh axes that the arrays have along them. The largest array goes first."""

    def __init__(self, job: Job, mesh: Any, specs: Sequence[Any]) -> None:
        axes, self.over = axes_of(job.instance), dict[Hashable, tuple[Any, ...]]()
        self.inputs, self.results = [axes.inputs[place] for place in job.arrays], axes.results
        self.results = self.results + [(None,) * len(job.layout(e).shape) for e in job.changed]
        units = _units(job)
        given = zip(job.arrays, self.inputs, specs, strict=True)
        for _, labels, spec in sorted(given, key=lambda each: -job.layout(each[0]).nbytes):
            for label, names in zip(labels, spec, strict=False):
                names = names if isinstance(names, tuple) else (names,) * (names is not None)
                free = not any(name in each for name in names for each in self.over.values())
                count = math.prod(mesh.shape[name] for name in names)
                if label is not None and count > 1 and free and units[label] % count == 0:
                    self.over.setdefault(label, names)
        self.parts = {
            label: math.prod(mesh.shape[name] for name in names)
            for label, names in self.over.items()
        }

    def spec(self, labels: Labels) -> Any:
        return PartitionSpec(*map(self.over.get, labels))

    def summed(self, made: Sequence[Any]) -> list[Any]:
        """Add up the shards of each result over the labels that it lacks."""
        lacked = (
            tuple(name for label, names in self.over.items() if label not in own for name in names)
            for own in self.results
        )
        return [
            jax.lax.psum(e, names) if names else e for e, names in zip(made, lacked, strict=True)
        ]


def _units(job: Job) -> dict[Hashable, int]:
    """For each label, the size that all its axes are multiples of."""
    axes, found = axes_of(job.instance), dict[Hashable, int]()
    layouts = [*job.instance.signature, *job.instance.results.values()]
    for layout, labels in zip(layouts, [*axes.inputs, *axes.results], strict=True):
        for size, label in zip(layout.shape if layout else (), labels, strict=True):
            found[label] = math.gcd(found.get(label, 0), size)
    return found


def by_types(job: Job, arrays: Sequence[Any], run: Callable[..., Any]) -> Any:
    """For arrays that are sharded along a mesh's explicit axes. Otherwise None."""
    shardings = [jax.typeof(each).sharding for each in arrays]
    mesh = next((e.mesh for e in shardings if any(names is not None for names in e.spec)), None)
    if mesh is None:
        return None
    split = Split(job, mesh, [each.spec for each in shardings])
    own, specs = part_of(job, split.parts), tuple(map(split.spec, split.inputs))
    mapped = jax.shard_map(
        lambda *shards: split.summed(run(own, shards)),
        mesh=mesh,
        in_specs=specs,
        out_specs=[*map(split.spec, split.results)],
        axis_names=set(mesh.explicit_axes),
    )
    placed = [NamedSharding(mesh, spec) for spec in specs]
    return jax.jit(lambda *given: mapped(*map(jax.sharding.reshard, given, placed)))(*arrays)


def _rule(job: Job, shapes: Sequence[Any]) -> tuple[str, dict[str, Any]]:
    """In Shardy's notation. An axis with several heads to each of another's has two factors."""
    axes, units, sizes, whole = axes_of(job.instance), _units(job), {}, list[str]()

    def factor(size: int, label: Hashable) -> str:
        if label is None:
            whole.append(f"w{len(whole)}")
            return whole[-1]
        if size == units[label]:
            return f"a{label}"
        sizes[name := f"g{label}_{size}"] = size // units[label]
        return f"(a{label} {name})"

    inputs = [axes.inputs[place] for place in job.arrays]
    given = zip(shapes, [*inputs, (None,), *axes.results], strict=True)
    texts = [" ".join(map(factor, shape, labels)) for shape, labels in given]
    summed = {e for labels in inputs for e in labels} - {e for own in axes.results for e in own}
    return f"{', '.join(texts[: len(inputs) + 1])} -> {', '.join(texts[len(inputs) + 1 :])}", {
        "reduction_factors": tuple(f"a{label}" for label in sorted(summed - {None}, key=str)),
        "need_replication_factors": (*whole,),
        **sizes,
    }


def by_compiler(job: Job, *arrays: Any) -> Any:
    """For a mesh's automatic axes, along which XLA settles the shardings."""
    if not jax.config.jax_use_shardy_partitioner or all(e is None for e in _units(job)):
        return custom_call(job)(*arrays)

    def partition(mesh: Any, given: Sequence[Any], results: Any) -> Any:
        split = Split(job, mesh, [getattr(each.sharding, "spec", ()) for each in given[:-1]])
        call = custom_call(job, [*split.parts.items()])  # type: ignore[list-item]
        inputs = [NamedSharding(mesh, split.spec(e)) for e in (*split.inputs, (None,))]
        made = [NamedSharding(mesh, split.spec(each)) for each in split.results]
        return mesh, lambda *shards: split.summed(call(*shards[:-1])), made, tuple(inputs)

    # The call is no part of the program until it is partitioned. This last operand names it there,
    # so that JAX's compilation cache tells programs apart.
    mark = np.frombuffer(hashlib.sha256(name_of(job).encode()).digest(), "uint32")
    shapes = [*(each.shape for each in (*arrays, mark)), *(shape for shape, _ in job.types)]
    rule, factors = _rule(job, shapes)
    whole = custom_partitioning(lambda *given: custom_call(job)(*given[:-1]))
    whole.def_partition(partition, sharding_rule=rule, **factors)
    return whole(*arrays, jax.numpy.asarray(mark))
