"""A piece of work beside its peer, and how the two are timed."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import cuda_kernels as ck

from ..timing import REST, Launch, Recording, copies_needed, plain_copies, race


@dataclass(frozen=True)
class Work:
    ours: Sequence[Launch]
    peers: Mapping[str, Sequence[Launch]]  # one, or the two plain copies
    operations: float = 0  # if its goal is a rate


def rotated(op: Callable[..., Any], make: Callable[[], Sequence[Any]], size: int) -> list[Launch]:
    return [partial(op, *make()) for _ in range(copies_needed(size))]


def beside_a_copy(ours: Sequence[Launch], moved: float) -> Work:
    return Work(ours, plain_copies(int(moved)))


def assert_close(ours: Any, theirs: Any) -> None:
    if not (error := float((ours.float() - theirs.float()).norm() / theirs.float().norm())) < 0.02:
        raise ArithmeticError(f"ours and the peer's differ by {error:.1e}")


def measure(name: str, work: Work) -> dict[str, Any]:
    with ck.force(overlap=0):
        recordings = {key: Recording(e) for key, e in {"ours": work.ours, **work.peers}.items()}
    recordings["with PDL"] = Recording(work.ours)
    times = race(recordings, 5, 0 if "memcpy" in recordings else REST)
    if work.operations:
        times["550 TFLOP/s"] = work.operations / 550e6
    print(name, times := {key: round(each, 2) for key, each in times.items()}, flush=True)
    return {"name": name, "times": times}
