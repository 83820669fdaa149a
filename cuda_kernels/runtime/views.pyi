from typing import Any

from ..core.layout import Shape

class View:
    ptr: int
    device: int
    readonly: bool
    owner: Any
    dtype: str
    shape: Shape
    strides: Shape
    library_name: str
    is_number: bool
    number: float
    def derive(self, offset: int, dtype: str, shape: Shape, strides: Shape) -> View: ...

class Holder:
    _view: View
    def __init__(self, view: View) -> None: ...
