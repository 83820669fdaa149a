"""The ops as JAX functions, which run under `jax.jit` through XLA's FFI.

They take what the plain ops take, less `out` and `stream`. `append_kv` and `rope_append_kv` return
the caches that they write, and `sample` takes a JAX key as `rng`.
"""

import hashlib
import inspect
from collections.abc import Callable, Mapping
from functools import cache, wraps
from typing import TYPE_CHECKING, Any

import numpy as np

from .. import dtypes
from ..deferred import Deferred, is_number
from ..errors import missing_peer
from ..fusion import function as fusion
from ..layout import Layout
from ..runtime import call, ops, xla
from .site import Site

try:
    import jax
except ModuleNotFoundError as error:
    raise missing_peer(__name__, "jax") from error

_TARGET = "cuda_kernels"
_STATE = Layout.contiguous("uint64", (3,))  # of a generator; JAX holds it as six 32-bit words
_names: dict[tuple[object, str], str] = {}

for _platform, _handler in xla.HANDLERS.items():
    jax.ffi.register_ffi_target(_TARGET, _handler, platform=_platform)


@cache
def _cards() -> list[int]:
    try:
        return [each.local_hardware_id for each in jax.local_devices(backend="cuda")]
    except RuntimeError:
        return []


def _array(label: str, value: Any) -> Any:
    if not isinstance(value, jax.Array | np.ndarray):
        raise TypeError(f"{label} is of type {type(value).__name__}; it must be a JAX array")
    return jax.numpy.asarray(value)


def _state(deferred: Deferred) -> Any:
    key, temperature = deferred.inputs.get("rng"), deferred.inputs.get("temperature")
    if key is None and is_number(temperature) and temperature == 0:
        return jax.numpy.zeros(6, "uint32")
    if not isinstance(key, jax.Array):
        raise TypeError(f"{deferred.label('rng')} is {key!r}; it must be a jax.random.key")
    return jax.numpy.pad(jax.random.bits(key, (2,), "uint32"), (0, 4))


def _site(
    op: Callable[..., Any], plain: Mapping[str, Any], deferred: Deferred, layouts: dict[str, Layout]
) -> tuple[str, Site]:
    """Find or make a call's site. Its name repeats from run to run, for JAX's compilation cache."""
    key = op, repr((plain, layouts))
    if key not in _names:
        site = Site(op, plain, deferred, layouts, _cards())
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


def _emit(op: Callable[..., Any], deferred: Deferred, arguments: Mapping[str, Any]) -> Any:
    arrays = {
        name: _array(deferred.label(name), value)
        for name, value in deferred.inputs.items()
        if not is_number(value) and (op, name) != (ops.sample, "rng")
    }
    layouts = {
        name: Layout.contiguous(dtypes.of_array(each.dtype, deferred.label(name)), each.shape)
        for name, each in arrays.items()
    }
    if op is ops.sample:
        arrays["rng"], layouts["rng"] = _state(deferred), _STATE
    plain = {name: value for name, value in arguments.items() if name not in arrays}
    name, site = _site(op, plain, deferred, layouts)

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

    contract = site.call.contract
    found = dict(zip((each.name for each in site.results + site.changed), written, strict=False))
    results = [
        found.get(each.name, deferred.inputs.get(each.given or "")) for each in contract.outputs
    ]
    results += [found[each.name] for each in site.changed if not each.generator]
    return tuple(results) if len(results) > 1 or contract.returns_tuple else results[0]


def _traceable(op: Callable[..., Any]) -> Callable[..., Any]:
    signature = inspect.signature(op)

    @wraps(op, updated=())
    def traceable(*args: Any, **kwargs: Any) -> Any:
        if (request := call.current_request()) and request.tracer:  # within a fused function
            return op(*args, **kwargs)
        deferred = Deferred(op, *args, **kwargs)
        kwargs = {name: v for name, v in kwargs.items() if name not in ("out", "stream")}
        return _emit(op, deferred, signature.bind(*args, **kwargs).arguments)

    return traceable


def fuse(function: Callable[..., Any]) -> Callable[..., Any]:
    """Make one custom call of a function that the plain `fuse` takes, or of its result."""
    return _traceable(fusion.fuse(function))


__all__ = ["fuse", *ops.__all__]
for _name in ops.__all__:
    globals()[_name] = _traceable(getattr(ops, _name))
    globals()[_name].__module__ = __name__

if TYPE_CHECKING:

    def __getattr__(name: str) -> Callable[..., Any]: ...
