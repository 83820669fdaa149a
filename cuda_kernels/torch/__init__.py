"""The ops as custom ops that `torch.compile` accepts, and `inject`, which puts them in a model.

They take what the plain ops take, less `out` and `stream`. Draws follow torch's generator.
"""

from collections.abc import Callable
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from ..core.errors import missing_peer

if find_spec("torch") is None:
    raise missing_peer(__name__, "torch")

from .custom import OPS, wrap
from .injection import Injection, inject

__all__ = ["Injection", "inject", "wrap", *OPS]
globals().update(OPS)

if TYPE_CHECKING:

    def __getattr__(name: str) -> Callable[..., Any]: ...
