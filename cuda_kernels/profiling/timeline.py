"""From CUPTI's records to slices of time, each with the call that it belongs to."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from ..runtime.queued import Queued
from .cupti import Activity


class Slice(NamedTuple):
    """A kernel, a copy or a memset; or a call on the host, whose device is -1."""

    name: str
    device: int
    stream: int
    start: int  # nanoseconds
    end: int
    waited: int  # before `start`, under PDL, for the kernel ahead
    call: Queued | None
    first: bool  # of that call's slices


def _in_graph(
    activities: Iterable[Activity], calls: Sequence[Queued]
) -> Iterator[tuple[Activity, Queued | None, bool]]:
    """Nodes are numbered as they were recorded, and other libraries' may lie among ours."""
    expected = (
        (symbol, call, not index)
        for call in calls
        for index, (symbol, _) in enumerate(call.kernels)
    )
    symbol, call, first = next(expected, ("", None, False))
    for each in sorted(activities, key=lambda each: each.node):
        if each.name == symbol:
            yield each, call, first
            symbol, call, first = next(expected, ("", None, False))
        else:
            yield each, None, True


def slices(
    activities: Iterable[Activity], works: Mapping[int, Queued | Sequence[Queued]]
) -> list[Slice]:
    """`works` has the call, or a graph's calls, for each correlation that is ours."""
    launches, replays = defaultdict(list), defaultdict(list)
    owned: list[tuple[Activity, Queued | None, bool]] = []
    for each in activities:
        work = works.get(each.correlation)
        if work is None:
            owned.append((each, None, True))
        elif isinstance(work, Queued):
            launches[work].append(each)
        else:
            replays[each.correlation].append(each)
    for call, own in launches.items():
        owned += [(each, call, each is own[0]) for each in own]
    for correlation, own in replays.items():
        calls = works[correlation]
        assert not isinstance(calls, Queued)
        owned += _in_graph(own, calls)

    found, ends = [], dict[tuple[int, int], int]()
    for each, owner, first in sorted(owned, key=lambda entry: entry[0].end):
        start = max(each.start, ends.get((each.device, each.stream), 0))
        ends[each.device, each.stream] = each.end
        times = start, each.end, start - each.start
        found.append(Slice(each.name, each.device, each.stream, *times, owner, first))
    return found


def covered(found: Iterable[Slice]) -> int:
    """The nanoseconds in which any of them ran."""
    total = reached = 0
    for each in sorted(found, key=lambda each: each.start):
        total += max(each.end - max(each.start, reached), 0)
        reached = max(reached, each.end)
    return total
