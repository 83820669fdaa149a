"""Which `Operation` is behind a function: one of ours, a built package's or a framework's."""

from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import TYPE_CHECKING, Any

from ..runtime import call, callers, ops

if TYPE_CHECKING:
    from .operation import Operation

Op = Callable[..., Any]
_WRAPPERS: dict[Op, Callable[[], "Operation"]] = {}


def register(wrappers: ModuleType, find: Callable[[str], "Operation"]) -> None:
    """Serve a module of generated wrappers. Each asks `find` for its op at its first call."""
    call.finders[wrappers.__name__] = find
    _WRAPPERS.update({getattr(wrappers, name): partial(find, name) for name in wrappers.__all__})


def named(name: str, module: str = "") -> "Operation":
    """The op whose generated wrapper is in `module`; by default one of ours."""
    operation: Operation = call.finders[module or ops.__name__](name)
    return operation


def plain(function: Any) -> Op:
    """Return the op or fused function that `function` is, or that it wraps for a framework."""
    op: Op = getattr(function, "_plain", function)
    if isinstance(op, callers.Caller | callers.Loaded) or any(op is each for each in _WRAPPERS):
        return op
    raise TypeError(f"op is {op!r}; it must be an op, ours or a project's, or a fused function")


def operation_of(op: Op) -> "Operation":
    """A fused function has none of its own, as its contract depends on the call."""
    if isinstance(op := plain(op), callers.Caller):
        raise TypeError(f"{op!r} is a fused function; it must be an op, ours or a project's")
    return op.operation if isinstance(op, callers.Loaded) else _WRAPPERS[op]()
