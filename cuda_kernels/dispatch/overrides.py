"""`explain` and `force`: see or override the plan that a call gets."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from ..runtime import call
from .registry import plain
from .requests import Request, asking

if TYPE_CHECKING:
    from ..core.plan import Plan


def explain(op: Callable[..., Any], /, *args: Any, **kwargs: Any) -> "Plan":
    """Return the regime and launches that `op(*args, **kwargs)` would get, running nothing.

    `op` may be a pullback. NumPy arrays get the regime "host", except inside
    `force(like=...)`, where they are planned for a typical GPU of that architecture.
    """
    if not hasattr(op, "_explains"):
        plain(op)  # refuses any other function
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
        `cluster`, `registers`, `staged=0`, a staged row's `lanes`, and in the regime general the
        `helpers` that share a row and the `run` of segments that each takes; with reductions
        across rows, the pipeline `stages`; for `linear` and
        `matmul` a tile's `rows` and `columns`, `splits` of k, and `repack=0`; for attention
        `splits` of the keys, decoding's `warps`, and on Hopper `stages`, `groups` and `snakes`;
        for its backward pass on Hopper `keys`, `stages`, `groups` and `turns`.
    """
    dry = (call.current_request() or Request()).precompiled
    with asking(Request(regime, like, tuple(sorted(tuning.items())), precompiled=dry)):
        yield
