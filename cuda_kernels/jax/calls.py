"""Trace any op into one XLA custom call, from its contract and definition."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import jax
import numpy as np

from ..core import dtypes
from ..core.layout import Layout
from ..dispatch.deferred import GENERATOR_STATE, Deferred, is_number
from ..dispatch.instances import instance_of
from ..dispatch.registry import Op, plain
from ..fusion.function import Fused
from ..runtime import call
from . import primitives, site
from .jobs import Job
from .pure import Pure


def _array(label: str, value: Any) -> Any:
    if not isinstance(value, jax.Array | np.ndarray):
        raise TypeError(f"{label} is of type {type(value).__name__}; it must be a JAX array")
    return jax.numpy.asarray(value)


def _state(deferred: Deferred, name: str) -> Any:
    """A generator's state from a key, in the 32-bit words that JAX can hold."""
    key = deferred.inputs.get(name)
    if key is None and not deferred.operation.definition.draws(deferred.inputs):
        return jax.numpy.zeros(6, "uint32")
    if not isinstance(key, jax.Array):
        raise TypeError(f"{deferred.label(name)} is {key!r}; it must be a jax.random.key")
    return jax.numpy.pad(jax.random.bits(key, (2,), "uint32"), (0, 4))


def _emit(deferred: Deferred) -> Any:
    operation, generators, request = deferred.operation, deferred.generators, call.current_request()
    arrays = {
        name: _array(deferred.label(name), value)
        for name, value in deferred.inputs.items()
        if not is_number(value) and name not in generators
    }
    layouts = {
        name: Layout.contiguous(dtypes.of_array(each.dtype, deferred.label(name)), each.shape)
        for name, each in arrays.items()
    } | dict.fromkeys(generators, GENERATOR_STATE)
    checked = deferred.bind(layouts)
    if request and request.explain:
        return operation.plan_on(checked, [*site.gpus(), -1][0], request)
    arrays |= {name: _state(deferred, name) for name in generators}
    inputs = [arrays.get(name, deferred.inputs.get(name)) for name in operation.input_names]
    instance = instance_of(operation, deferred.values, tuple(deferred.layouts(layouts)))
    job = Job(instance, tuple(each if is_number(each) else None for each in inputs), request)
    for _, dtype in job.types:
        if jax.dtypes.canonicalize_dtype(dtype) != dtype:
            label = deferred.label("a result")
            raise TypeError(f"{label} would be {dtype}, which JAX holds only with jax_enable_x64")

    made = primitives.run(job, [inputs[place] for place in job.arrays])
    changed = zip(job.changed, made[len(instance.results) :], strict=True)
    results = instance.returned(made, inputs)
    results += [each for place, each in changed if not operation.generators >> place & 1]
    return tuple(results) if len(results) > 1 or checked.contract.returns_tuple else results[0]


def wrap(op: Op) -> Callable[..., Any]:
    """Make a JAX function of an op, such as a project's, or of a fused function."""
    op = plain(op)
    pure = {size: Pure(op, size) for size in (4, 8) if isinstance(op, Fused)}

    @wraps(op, updated=())
    def traceable(*args: Any, **kwargs: Any) -> Any:
        if (request := call.current_request()) and request.tracer:  # within a fused function
            return op(*args, **kwargs)
        own = pure.get(jax.dtypes.canonicalize_dtype("int64").itemsize, op)
        return _emit(Deferred(own, *args, **kwargs))

    vars(traceable)["_plain"] = op
    return traceable
