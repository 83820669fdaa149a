"""A fused function as JAX needs it."""

from typing import Any

from ..fusion.arrays import Traced
from ..fusion.function import Fused


class Pure(Fused):
    """It leaves its arguments as they are, and no result has elements of more than `size` bytes."""

    def __init__(self, function: Fused, size: int) -> None:
        super().__init__(function.__wrapped__)
        self._size = size

    def _narrowed(self, result: Any) -> Any:
        wide = isinstance(result, Traced) and result._traced.layout.itemsize > self._size
        return result.astype(result.dtype.name.replace("64", "32")) if wide else result

    def _apply(self, arguments: dict[str, Any]) -> Any:
        copies = {n: Traced(e._traced) for n, e in arguments.items() if isinstance(e, Traced)}
        returned = super()._apply(arguments | copies)
        many = isinstance(returned, tuple | list)
        return tuple(map(self._narrowed, returned)) if many else self._narrowed(returned)
