"""The primitive that every call is, with its rules.

It is batched before it is differentiated, so a weight that the items share gets one gradient. A
`custom_vjp` would make one for each item, and then add them.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import jax
from jax._src import dispatch
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from ..dispatch.instances import MOST_KEPT
from ..fusion.errors import NoGradient
from ..gradients.backward import Flags, backward_of, is_float, saving
from .batching import mapped
from .jobs import Job
from .sharding import by_compiler, by_types
from .site import custom_call

_call, _tangents = Primitive("cuda_kernels"), Primitive("cuda_kernels_tangents")
_call.multiple_results = _tangents.multiple_results = True


def _varying(array: Any) -> frozenset[Any]:
    """The mesh axes along which it differs, within `shard_map`."""
    kind = jax.typeof(array)
    return frozenset(kind.mat.varying if hasattr(kind, "mat") else kind.vma)


def run(job: Job, arrays: Sequence[Any]) -> list[Any]:
    if not job.types:
        return []
    if (found := by_types(job, arrays, run)) is not None:
        return [*found]
    axes = frozenset().union(*map(_varying, arrays))
    lacked = (tuple(axes - _varying(each)) for each in arrays)
    alike = (
        jax.lax.pcast(e, own, to="varying") if own else e
        for e, own in zip(arrays, lacked, strict=True)
    )
    return [*_call.bind(*alike, job=job)]


def _types(*given: Any, job: Job) -> list[Any]:
    like = max(given, key=lambda each: len(each.sharding.mesh.axis_names))
    whole = like.sharding.update(spec=jax.sharding.PartitionSpec())
    return [
        like.update(shape=shape, dtype=dtype, weak_type=False, sharding=whole)
        for shape, dtype in job.types
    ]


@lru_cache(MOST_KEPT)
def _compiled(job: Job) -> Any:
    return jax.jit(partial(_call.bind, job=job))


def _eagerly(*arrays: Any, job: Job) -> Any:
    with jax.disable_jit(False):
        return _compiled(job)(*arrays)


def _lower(context: Any, *arrays: Any, job: Job) -> Any:
    shared = getattr(context.module_context.axis_context, "num_devices", 1) > 1 and not job.changed
    function = partial(by_compiler, job) if shared else custom_call(job)
    return mlir.lower_fun(function, multiple_results=True)(context, *arrays)


def _batch(arrays: Sequence[Any], dims: Sequence[int | None], job: Job) -> Any:
    return mapped(job, arrays, dims, run), [0] * len(job.types)


@dataclass(frozen=True)
class Linearized:
    """`_tangents` takes the arrays at the `kept` places, then the `wanted` inputs' tangents."""

    job: Job
    wanted: Flags
    kept: tuple[int, ...]  # among the inputs and the results
    floats: Flags  # what the job gives that has a tangent
    types: tuple[Any, ...]  # of those

    def __repr__(self) -> str:
        return repr(self.job)


def _jvp(arrays: Sequence[Any], tangents: Sequence[Any], job: Job) -> Any:
    moving = {
        p: t
        for p, t in zip(job.arrays, tangents, strict=True)
        if type(t) is not ad.Zero and is_float(job.layout(p))
    }
    wanted, count = tuple(place in moving for place in range(len(job.numbers))), len(job.types)
    forward = job.of(saving(job.instance, wanted))
    made = run(forward, arrays)
    types = [jax.typeof(each).to_tangent_aval() for each in made]
    floats = tuple(
        i < count and bool(moving) and each.dtype != jax.float0 for i, each in enumerate(types)
    )
    row = [*forward.inputs(arrays), *made][: len(wanted) + len(forward.instance.results)]
    kept = [place for place, each in enumerate(row) if isinstance(each, jax.Array)]
    # What has no gradient says so only when one reaches it, which `stop_gradient` prevents.
    with suppress(NoGradient):
        if any(floats) and not job.changed:
            reads = backward_of(forward.instance, wanted, floats, True).reads
            kept = [place for place in kept if place in reads]
    own = tuple(each for each, flag in zip(types, floats, strict=True) if flag)
    how = Linearized(forward, wanted, (*kept,), floats, own)
    found = iter(_tangents.bind(*(row[e] for e in kept), *moving.values(), how=how) if own else ())
    return made[:count], [
        next(found) if flag else ad.Zero(each)
        for each, flag in zip(types[:count], floats, strict=False)
    ]


def _transpose(given: Sequence[Any], *arrays: Any, how: Linearized) -> list[Any]:
    job, found = how.job, iter(given)
    later = [
        each if flag and type(each := next(found)) is not ad.Zero else None for flag in how.floats
    ]
    present = tuple(each is not None for each in later)
    if not any(present):
        return [None] * len(arrays)
    if job.changed:
        raise NoGradient(f"{job} has no gradient")
    backward, kept = (
        backward_of(job.instance, how.wanted, present, True),
        dict(zip(how.kept, arrays, strict=False)),
    )
    known = [*job.numbers, *[None] * len(later)]
    row = [*(kept.get(place, each) for place, each in enumerate(known)), *map(_as_array, later)]
    own = job.of(backward.instance, [known[e] if e < len(known) else None for e in backward.reads])
    made = run(own, [row[backward.reads[place]] for place in own.arrays])
    gradients = (each for each in backward.gradients(row, made) if each is not None)
    return [*[None] * len(kept), *gradients]


def _as_array(given: Any) -> Any:
    return None if given is None else jax.numpy.asarray(given)


def _refuse(*_: Any, how: Linearized) -> Any:
    name = how.job.instance.name
    if name.endswith("_backward"):
        raise NoGradient(f"{name.removesuffix('_backward')} has no second derivative")
    raise NoGradient(f"{name} has no forward-mode derivative; use jax.grad, jax.vjp or jax.jacrev")


_call.def_impl(_eagerly)
_call.def_abstract_eval(_types)
mlir.register_lowering(_call, _lower)
# As for JAX's own cuDNN attention: `custom_partitioning` must know the devices when it is lowered.
dispatch.prim_requires_devices_during_lowering.add(_call)
batching.primitive_batchers[_call] = _batch
ad.primitive_jvps[_call] = _jvp

_tangents.def_impl(_refuse)
_tangents.def_abstract_eval(lambda *_, how: how.types)
mlir.register_lowering(_tangents, _refuse)
batching.primitive_batchers[_tangents] = ad.primitive_jvps[_tangents] = _refuse
ad.primitive_transposes[_tangents] = _transpose
