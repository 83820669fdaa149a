"""The decorator, and the callable that it returns."""

import functools
import sys
from collections.abc import Callable
from typing import Any

from ..runtime import callers


class Fused(callers.Caller):
    """A function that runs as one kernel. It takes `out=` and `stream=` like an op."""

    __wrapped__: Callable[..., Any]

    def __init__(self, function: Callable[..., Any]) -> None:
        import inspect

        if not callable(function):
            raise TypeError(f"fuse takes a function, not {function!r}")
        self.__name__ = self.__qualname__ = "fused"
        functools.update_wrapper(self, function, updated=())
        self._signature = inspect.signature(function)
        parameters = self._signature.parameters.values()
        for each in parameters:
            if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD) or each.name in (
                "out",
                "stream",
            ):
                raise TypeError(
                    f"{self.__name__} cannot be fused with the parameter {each}; name each "
                    "parameter, and leave out and stream to the call"
                )
        super().__init__(
            tuple(each.name for each in parameters),
            sum(each.kind != each.KEYWORD_ONLY for each in parameters),
            {each.name: each.default for each in parameters if each.default is not each.empty},
        )

    def __repr__(self) -> str:
        return f"<fused {self.__qualname__}{self._signature}>"

    def __reduce__(self) -> tuple[Any, ...]:
        found: Any = sys.modules.get(self.__module__)
        for part in self.__qualname__.split("."):
            found = getattr(found, part, None)
        if found is self:  # as a decorator, this took the name under which pickle looks
            self.__wrapped__.__qualname__ = f"{self.__qualname__}.__wrapped__"
        return fuse, (self.__wrapped__,)

    def _apply(self, arguments: dict[str, Any]) -> Any:
        """Call the function itself."""
        bound = self._signature.bind_partial()
        bound.arguments.update(arguments)
        return self.__wrapped__(*bound.args, **bound.kwargs)

    def _operation(self, settings: dict[str, Any]) -> Any:
        from .operation import FusedOperation

        names = list(self._signature.parameters)
        return FusedOperation(self.__name__, names, lambda traced: self._apply(traced | settings))


def fuse(function: Callable[..., Any]) -> Fused:
    """Make one kernel of a function written with NumPy and the row ops.

    The kernel reads each input once, keeps intermediates in float32, and writes only what the
    function returns. The function is traced only for a new signature, perhaps twice. Numbers,
    whether arguments or constants, reach the kernel at run time; strings, bools and dtypes are part
    of the signature. What cannot be fused raises an error that names it.
    """
    return function if isinstance(function, Fused) else Fused(function)
