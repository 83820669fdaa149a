"""`vjp`, for arrays of any library."""

from collections.abc import Callable
from typing import Any

from ..core.typing import StreamLike


def vjp(
    op: Callable[..., Any],
    /,
    *args: Any,
    out: Any = None,
    stream: StreamLike | None = None,
    **kwargs: Any,
) -> tuple[Any, Callable[..., tuple[Any, ...]]]:
    """Call an op or a fused function, and return its result with a function for the gradients.

    `pullback(dy, *, out=None, stream=None)` takes the gradient of the result, or a tuple if there
    are several, with None for zeros. It returns one gradient for each positional argument, with
    that one's shape, dtype and library, or None if it is no array of floats. It reads the
    arguments again, so they must not change in between.

    For the gradient of a keyword argument, let `op` be a function that only passes its arguments
    on, such as `lambda q, k, v, bias: attention(q, k, v, mask=bias)`.
    """
    from .pullback import differentiate  # only now, to keep the package's import short

    return differentiate(op, args, kwargs, out, stream)
