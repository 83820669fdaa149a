from collections.abc import Callable, Sequence
from typing import Any

from .programs import Program

sites: dict[bytes, Any]
HANDLERS: dict[str, object]

class Filled:
    def __init__(
        self,
        program: Program,
        numbers: dict[int, tuple[Any, bool]],
        values: Sequence[Any],
        operands: tuple[int, ...],
    ) -> None: ...

finders: list[Callable[[bytes], Any]]
