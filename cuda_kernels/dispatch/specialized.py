"""Ops that take functions, such as attention's `score_mod`. Each set of those makes an op."""

from collections.abc import Callable, Hashable
from functools import partial
from types import CodeType, FunctionType
from typing import Any

from ..runtime import callers
from .operation import Operation

MOST_KEPT = 256

_kept: dict[Hashable, tuple[callers.Loaded, list[Any]]] = {}


def _names(code: CodeType) -> list[str]:
    inner = (each for each in code.co_consts if type(each) is CodeType)
    return [*code.co_names, *(name for each in inner for name in _names(each))]


def _identity(value: Any, scope: Any, seen: list[Any]) -> Any:
    """A function is its code and what that reads, so a lambda written in a loop is traced once.

    Only the globals of one `scope` are followed. What is known by its address goes in `seen`.
    """
    kind = type(value)
    if value is None or kind in (int, bool, str):
        return kind, value
    if kind is float:
        return repr(value)
    if kind in (tuple, list):
        return tuple(_identity(each, scope, seen) for each in value)
    if kind is partial:
        return _identity((value.func, value.args, [*value.keywords.items()]), scope, seen)
    is_new = not any(value is each for each in seen)
    seen.append(value)
    if kind is not FunctionType:
        return id(value)
    if not is_new:
        return value.__code__
    read = [value.__defaults__, [*(value.__kwdefaults__ or {}).items()]]
    read += [cell.cell_contents for cell in value.__closure__ or ()]
    if (scope := scope or value.__globals__) is value.__globals__:
        read += map(scope.get, _names(value.__code__))
    return value.__code__, _identity(read, scope, seen)


def specialize(
    operation: Operation, functions: tuple[Any, ...], arguments: Any
) -> Callable[..., Any]:
    """Return what takes the op's inputs, its scalars and then the `arguments`, all by position."""
    if not isinstance(arguments, tuple | list):
        kind = type(arguments).__name__
        raise TypeError(f"{operation.name}: mod_args is of type {kind}; it must be a tuple")
    seen: list[Any] = []
    key = operation, len(arguments), _identity(functions, None, seen)
    if (found := _kept.get(key)) is None:
        assert operation.definition.specialize is not None
        special = operation.definition.specialize(operation, functions, len(arguments))
        scalars = (each.name for each in operation.scalars)
        names = (
            *operation.input_names,
            *scalars,
            *special.input_names[len(operation.input_names) :],
        )
        if len(_kept) >= MOST_KEPT:
            _kept.clear()
        found = _kept[key] = callers.Loaded(special, names, len(names), {}), seen
    return found[0]
