"""Who is told of each call that runs: `profile`, and NVTX ranges."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

# Given a `Queued`, or the list of those in a graph, it returns a block to queue that work in.
Watcher = Callable[[Any], AbstractContextManager[object]]

watchers: list[Watcher] = []  # of all threads


@contextmanager
def watching(watcher: Watcher) -> Iterator[None]:
    from . import call  # which is loaded after the module of graphs, and that needs this one

    watchers.append(watcher)
    call.set_watched(True)
    try:
        yield
    finally:
        watchers.remove(watcher)
        call.set_watched(bool(watchers))


@contextmanager
def watched(work: object) -> Iterator[None]:
    with ExitStack() as stack:
        for each in tuple(watchers) if work is not None else ():
            stack.enter_context(each(work))
        yield
