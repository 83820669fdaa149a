"""`explain` and `force`: see or override the plan that a call gets."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple

from .runtime import call, callers, ops

if TYPE_CHECKING:
    from .dispatch import Operation
    from .plan import Plan

BUILT: dict[Callable[..., Any], "Operation"] = {}  # the functions of users' built packages


class Request(NamedTuple):
    regime: str | None = None
    like: str | None = None
    tuning: tuple[tuple[str, int], ...] = ()
    explain: bool = False
    tracer: Any = None  # takes the calls in place of a launch: `fusion.trace` or `deferred`


@contextmanager
def asking(request: Request) -> Iterator[None]:
    token = call.push_request(request)
    try:
        yield
    finally:
        call.pop_request(token)


def explain(op: Callable[..., Any], /, *args: Any, **kwargs: Any) -> "Plan":
    """Return the regime and launch shape that `op(*args, **kwargs)` would get, running nothing.

    NumPy arrays get the regime "host", except inside `force(like=...)`, where they are planned
    for a typical card of that architecture.
    """
    wrappers = (*BUILT, *(getattr(ops, name) for name in ops.__all__))
    if not isinstance(op, callers.Caller | callers.Loaded) and not any(op is w for w in wrappers):
        raise TypeError(f"op is {op!r}; it must be an op, ours or a project's, or a fused function")
    with asking((call.current_request() or Request())._replace(explain=True)):
        plan: Plan = op(*args, **kwargs)
    return plan


@contextmanager
def force(regime: str | None = None, *, like: str | None = None, **tuning: int) -> Iterator[None]:
    """Override the plans of the calls inside this block, for testing and tuning.

    Parameters
    ----------
    regime : str, optional
        The regime to use. A call that it cannot take raises ValueError.
    like : str, optional
        An older architecture, such as "sm_75", whose plans and instructions to use.
    **tuning : int
        Values that the regime would otherwise choose: `overlap`; for row ops `packs`, `threads`,
        `cluster` and `registers`; for `linear` a tile's `rows` and `columns`; for attention
        on Hopper, `stages`.
    """
    with asking(Request(regime, like, tuple(sorted(tuning.items())))):
        yield
