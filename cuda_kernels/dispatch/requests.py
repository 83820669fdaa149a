"""What `explain`, `force` or a tracer asks of the calls inside it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from ..runtime import call


class Request(NamedTuple):
    regime: str | None = None
    like: str | None = None
    tuning: tuple[tuple[str, int], ...] = ()
    explain: bool = False
    precompiled: Any = None  # a `Precompiling`, which takes the calls' units in place of a launch
    tracer: Any = None  # takes the calls in place of a launch: `fusion.trace` or `deferred`


@contextmanager
def asking(request: Request) -> Iterator[None]:
    token = call.push_request(request)
    try:
        yield
    finally:
        call.pop_request(token)
