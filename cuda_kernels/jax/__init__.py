"""The ops as JAX functions, which run under `jax.jit`, `grad` and `vmap` through XLA's FFI.

They take what the plain ops take, less `out` and `stream`. An op returns any arrays that it changes
after its results, and takes a JAX key in place of a `Generator`.
"""

from collections.abc import Callable
from functools import wraps
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from ..core.errors import missing_peer

if find_spec("jax") is None:
    raise missing_peer(__name__, "jax")

import jax

from ..fusion import function as fusion
from ..fusion import special
from ..ops.rope import tables
from ..ops.weights.quantized import VERSION, QuantizedWeight
from ..runtime import ops
from .calls import wrap
from .nn import dot_product_attention, flax_attention, guarded

__all__ = [
    "dot_product_attention",
    "erf",
    "flax_attention",
    "fuse",
    "rope_tables",
    "rsqrt",
    "sigmoid",
    "wrap",
    *ops.__all__,
]
erf, rsqrt, sigmoid = map(wrap, (special.erf, special.rsqrt, special.sigmoid))
jax.tree_util.register_pytree_node(
    QuantizedWeight,
    lambda weight: (weight.arrays, VERSION),
    lambda version, arrays: QuantizedWeight._restore(version, *arrays),
)


def fuse(function: Callable[..., Any]) -> Callable[..., Any]:
    """Make one custom call of a function that the plain `fuse` takes, or of its result."""
    return wrap(fusion.fuse(function))


@wraps(tables.rope_tables, assigned=("__doc__",))
def rope_tables(*args: Any, **kwargs: Any) -> tuple[Any, ...]:
    return tuple(map(jax.numpy.asarray, tables.rope_tables(*args, **kwargs)))


for _name in ops.__all__:
    globals()[_name] = guarded(wrap(getattr(ops, _name)))
    globals()[_name].__module__ = __name__

if TYPE_CHECKING:

    def __getattr__(name: str) -> Callable[..., Any]: ...
