"""Trace any op into one XLA custom call, from its contract and definition."""

import hashlib
import inspect
from collections.abc import Callable, Mapping
from functools import cache, wraps
from typing import Any

import jax
import numpy as np

from ..core import dtypes
from ..core.layout import Layout
from ..dispatch.deferred import GENERATOR_STATE, Deferred, is_number
from ..dispatch.registry import Op, plain
from ..fusion.function import Fused
from ..runtime import call, xla
from .pure import Pure
from .site import Site

_TARGET = "cuda_kernels"
_names: dict[tuple[object, str, object], str] = {}

for _platform, _handler in xla.HANDLERS.items():
    jax.ffi.register_ffi_target(_TARGET, _handler, platform=_platform)


@cache
def _gpus() -> list[int]:
    try:
        return [each.local_hardware_id for each in jax.local_devices(backend="cuda")]
    except RuntimeError:
        return []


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


def _site(
    op: Op, others: Mapping[str, Any], deferred: Deferred, layouts: dict[str, Layout]
) -> tuple[str, Site]:
    """Find or make a call's site. Its name repeats from run to run, for JAX's compilation cache."""
    request = call.current_request()
    shown = {name: each for name, each in others.items() if not inspect.isfunction(each)}
    key = op, repr((shown, layouts, request)), deferred.operation
    if key not in _names:
        site = Site(op, others, deferred, layouts, _gpus(), request)
        digest = hashlib.sha256(f"{len(_names)} {key[1]}".encode()).hexdigest()[:16]
        while xla.sites.setdefault(name := f"{op.__name__}.{digest}".encode(), site) is not site:
            digest += "+"  # another thread took it
        _names[key] = name.decode()
    return _names[key], xla.sites[_names[key].encode()]


def _result_type(label: str, layout: Layout) -> Any:
    dtype = dtypes.numpy_dtype(layout.dtype)
    if jax.dtypes.canonicalize_dtype(dtype) != dtype:
        raise TypeError(f"{label} would be {dtype}, which JAX holds only with jax_enable_x64")
    return jax.ShapeDtypeStruct(layout.shape, dtype)


def _varying(array: Any) -> frozenset[Any]:
    """The mesh axes along which it differs, within `shard_map`."""
    kind = jax.typeof(array)
    return frozenset(kind.mat.varying if hasattr(kind, "mat") else kind.vma)


def _emit(op: Op, deferred: Deferred, arguments: Mapping[str, Any]) -> Any:
    generators, request = deferred.generators, call.current_request()
    arrays = {
        name: _array(deferred.label(name), value)
        for name, value in deferred.inputs.items()
        if not is_number(value) and name not in generators
    }
    layouts = {
        name: Layout.contiguous(dtypes.of_array(each.dtype, deferred.label(name)), each.shape)
        for name, each in arrays.items()
    } | dict.fromkeys(generators, GENERATOR_STATE)
    if request and request.explain:
        return deferred.operation.plan_on(deferred.bind(layouts), [*_gpus(), -1][0], request)
    arrays |= {name: _state(deferred, name) for name in generators}
    others = {name: value for name, value in arguments.items() if name not in arrays}
    if "mod_args" in others and not isinstance(op, Fused):
        places = enumerate(others["mod_args"])
        others["mod_args"] = [None if f"mod_args[{i}]" in arrays else each for i, each in places]
    name, site = _site(op, others, deferred, layouts)

    types = [_result_type(deferred.label("a result"), site.layout(r.name)) for r in site.results]
    aliases = {}
    for index, (operand, array) in enumerate(zip(site.buffers, arrays.values(), strict=False)):
        if operand.changed:
            aliases[index] = len(types)
            types.append(jax.ShapeDtypeStruct(array.shape, array.dtype))
    types += [jax.ShapeDtypeStruct((site.scratch,), "uint8")] * bool(site.scratch)
    written = jax.ffi.ffi_call(
        _TARGET, types, vmap_method="sequential", input_output_aliases=aliases
    )(*arrays.values(), site=name)
    if axes := frozenset().union(*map(_varying, arrays.values())):
        written = [jax.lax.pcast(w, tuple(axes - _varying(w)), to="varying") for w in written]

    contract = site.call.contract
    found = dict(zip((each.name for each in site.results + site.changed), written, strict=False))
    results = [
        found.get(each.name, deferred.inputs.get(each.given or "")) for each in contract.outputs
    ]
    results += [found[each.name] for each in site.changed if not each.generator]
    return tuple(results) if len(results) > 1 or contract.returns_tuple else results[0]


def wrap(op: Op) -> Callable[..., Any]:
    """Make a JAX function of an op, such as a project's, or of a fused function."""
    op = plain(op)
    signature = inspect.signature(op)
    pure = {size: Pure(op, size) for size in (4, 8) if isinstance(op, Fused)}

    @wraps(op, updated=())
    def traceable(*args: Any, **kwargs: Any) -> Any:
        if (request := call.current_request()) and request.tracer:  # within a fused function
            return op(*args, **kwargs)
        own = pure.get(jax.dtypes.canonicalize_dtype("int64").itemsize, op)
        deferred = Deferred(own, *args, **kwargs)
        kwargs = {name: v for name, v in kwargs.items() if name not in ("out", "stream")}
        return _emit(own, deferred, signature.bind(*args, **kwargs).arguments)

    vars(traceable)["_plain"] = op
    return traceable
