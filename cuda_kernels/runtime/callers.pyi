from typing import Any

from ..dispatch import Operation
from ..typing import StreamLike

class Caller:
    def __init__(
        self, names: tuple[str, ...], positional: int, defaults: dict[str, Any]
    ) -> None: ...
    def __call__(
        self, *args: Any, out: Any = None, stream: StreamLike | None = None, **kwargs: Any
    ) -> Any: ...

class Loaded:
    operation: Operation
    def __init__(
        self,
        operation: Operation,
        names: tuple[str, ...],
        positional: int,
        defaults: dict[str, Any],
    ) -> None: ...
    def __call__(
        self, *args: Any, out: Any = None, stream: StreamLike | None = None, **kwargs: Any
    ) -> Any: ...
