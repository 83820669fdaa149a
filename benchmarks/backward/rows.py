"""The backward passes of row ops, beside a copy of the bytes that they read and write."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

import cuda_kernels as ck

from ..timing import Recording, copies_needed, plain_copies, race, random

ELEMENTS = 1 << 25


def _vector(width: int) -> Any:
    return random(width, dtype=torch.float32)


def _modulated(rows: int, width: int) -> list[Any]:
    return [random(8, rows // 8, width), random(8, 1, width), random(8, 1, width)]


# Each op's positional arguments, and its widths. The last of those was never tuned on.
OPS: dict[str, tuple[Callable[[int, int], list[Any]], tuple[int, ...]]] = {
    "rms_norm": (lambda m, n: [random(m, n), _vector(n)], (2048, 4096, 5120)),
    "layer_norm": (lambda m, n: [random(m, n), _vector(n), _vector(n)], (768, 4096, 1280)),
    "add_rms_norm": (lambda m, n: [random(m, n), random(m, n), _vector(n)], (4096, 3584)),
    "adaln": (_modulated, (2048, 1152)),
    "softmax": (lambda m, n: [random(m, n)], (1024, 6000)),
    "swiglu": (lambda m, n: [random(m, n), random(m, n)], (8192, 14336)),
    "geglu": (lambda m, n: [random(m, n), random(m, n)], (8192, 9216)),
    "gelu": (lambda m, n: [random(m, n)], (3072, 5120)),
    "cross_entropy": (
        lambda m, n: [random(m, n), torch.randint(n, (m,), device="cuda")],
        (32000, 128256, 50257),
    ),
}
WORK = [(name, width) for name, (_, widths) in OPS.items() for width in widths]


def _flat(arrays: Any) -> list[Any]:
    return [e for e in (arrays if isinstance(arrays, tuple) else [arrays]) if e is not None]


def launches(name: str, width: int) -> tuple[list[Callable[[], Any]], int, int]:
    """With the rows, and the bytes that each moves."""
    rows = ELEMENTS * (4 if name == "cross_entropy" else 1) // width // 8 * 8
    found, moved = list[Callable[[], Any]](), 0
    while not found or len(found) < copies_needed(moved):
        args = OPS[name][0](rows, width)
        results, pullback = ck.vjp(getattr(ck, name), *args)
        later = tuple(map(torch.randn_like, _flat(results)))
        given = later if isinstance(results, tuple) else later[0]
        gradients = pullback(given)
        moved = sum(each.nbytes for each in (*args, *later, *_flat(gradients)))
        found.append(partial(pullback, given, out=gradients))
    return found, rows, moved


def measure(name: str, width: int) -> dict[str, Any]:
    with ck.force(overlap=0):
        ours, rows, moved = launches(name, width)
        recordings = {"ours": Recording(ours)}
    recordings |= {key: Recording(each) for key, each in plain_copies(moved).items()}
    times = {key: round(each, 2) for key, each in race(recordings, 7).items()}
    print(f"{name} {rows}x{width}: {times['ours'] / times['copy']:.3f}", times, flush=True)
    return {"name": f"{name} {rows}x{width}", "times": times}
