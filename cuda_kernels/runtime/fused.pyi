from typing import Any

from ..typing import StreamLike

class Caller:
    def __init__(
        self, names: tuple[str, ...], positional: int, defaults: dict[str, Any]
    ) -> None: ...
    def __call__(
        self, *args: Any, out: Any = None, stream: StreamLike | None = None, **kwargs: Any
    ) -> Any: ...
