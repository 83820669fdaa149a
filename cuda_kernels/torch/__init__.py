"""The ops for autograd and `torch.compile`, and `inject`, which puts them in a model.

They take what the plain ops take, less `out` and `stream`. Draws follow torch's generator.
"""

from collections.abc import Callable
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from ..core.errors import missing_peer

if find_spec("torch") is None:
    raise missing_peer(__name__, "torch")

from ..fusion import function as fusion
from ..fusion import special
from .custom import OPS, wrap
from .injection import Injection, inject

__all__ = ["Injection", "erf", "fuse", "inject", "rsqrt", "sigmoid", "wrap", *OPS]
globals().update(OPS)
erf, rsqrt, sigmoid = map(wrap, (special.erf, special.rsqrt, special.sigmoid))


def fuse(function: Callable[..., Any]) -> Callable[..., Any]:
    """Make one custom op of a function that the plain `fuse` takes, or of its result."""
    return wrap(fusion.fuse(function))


if TYPE_CHECKING:

    def __getattr__(name: str) -> Callable[..., Any]: ...
