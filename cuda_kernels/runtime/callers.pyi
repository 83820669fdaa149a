from typing import Any

from ..core.typing import StreamLike

class Caller:
    def __init__(
        self, names: tuple[str, ...], positional: int, defaults: dict[str, Any]
    ) -> None: ...
    def __call__(
        self, *args: Any, out: Any = None, stream: StreamLike | None = None, **kwargs: Any
    ) -> Any: ...

class Loaded:
    operation: Any
    def __init__(
        self,
        operation: Any,
        names: tuple[str, ...],
        positional: int,
        defaults: dict[str, Any],
    ) -> None: ...
    def __call__(
        self, *args: Any, out: Any = None, stream: StreamLike | None = None, **kwargs: Any
    ) -> Any: ...
