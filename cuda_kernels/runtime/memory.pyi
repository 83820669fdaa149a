from typing import Any

class Foreign:
    ptr: int
    def __init__(self, allocation: Any, ordinal: int) -> None: ...

def trim(ordinal: int | None) -> None: ...
