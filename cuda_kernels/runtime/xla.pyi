from typing import Any

from .launch import Launch

sites: dict[bytes, Any]
HANDLERS: dict[str, object]

class Filled:
    def __init__(
        self, launch: Launch, params: bytes, slots: tuple[int, ...], zeroed: int
    ) -> None: ...
