"""Time a chain beside a copy and its peers, by the profiler, as JAX cannot be captured."""

import inspect
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from importlib import import_module
from itertools import cycle, islice
from os import environ
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

import cuda_kernels as ck

from ..timing import Launch, copies_needed, plain_copies
from .chains import CHAINS, Chain

SIZES = {"large": 256 << 20, "small": 4 << 20}  # bytes of the streamed inputs
LEAST_CALLS = 12
_ONE_ROW = ("w", "v", "ids")


def bound(chain: Chain, library: Any, erf: Callable[..., Any]) -> Any:
    """The chain for one library, with a signature of its own."""
    xp = SimpleNamespace(**vars(library) | {"erf": erf})

    def function(*arrays: Any) -> Any:
        return chain.function(xp, *arrays)

    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    parameters = [inspect.Parameter(name, kind) for name in chain.parameters]
    vars(function)["__signature__"] = inspect.Signature(parameters)
    return function


def ours(chain: Chain) -> Any:
    return ck.fuse(bound(chain, np, ck.erf))


def compiled(chain: Chain) -> Any:
    torch.compiler.reset()
    return torch.compile(partial(chain.function, torch), dynamic=False, fullgraph=True)


def inputs(chain: Chain, size: int) -> list[Any]:
    dtype, streams = getattr(torch, chain.dtype), sum(n not in _ONE_ROW for n in chain.parameters)
    rows = size // (streams * chain.width * dtype.itemsize)

    def one(name: str) -> Any:
        if name == "ids":
            return torch.randperm(rows, device="cuda", dtype=torch.int32)
        made = torch.randn((rows, chain.width)[name in _ONE_ROW :], device="cuda", dtype=dtype)
        return made.abs() + 0.1 if name in ("p", "q", "t") else made

    return [one(name) for name in chain.parameters]


def device_microseconds(launches: Sequence[Launch], finish: Callable[[Any], Any] = id) -> float:
    """The time that a call's kernels take, without the gaps between them."""
    finish(launches[0]())
    torch.cuda.synchronize()
    count = max(LEAST_CALLS, len(launches))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        finish([launch() for launch in islice(cycle(launches), 1, count + 1)])
        torch.cuda.synchronize()
    events = (e for e in profile.profiler.kineto_results.events() if e.device_type().name == "CUDA")
    return round(float(sum(each.duration_ns() for each in events)) / count / 1e3, 2)


def _listed(results: Any) -> list[Any]:
    return list(results) if isinstance(results, tuple) else [results]


def _check(chain: Chain, name: str, got: Any, exact: Sequence[Any]) -> None:
    for ours, theirs in zip(map(torch.from_dlpack, _listed(got)), exact, strict=True):
        error = float((ours - theirs).norm() / theirs.norm())
        if not error < (1e-4 if chain.dtype == "float32" else 5e-2):
            raise ArithmeticError(f"{chain.name}: {name} is off by {error:.1e}")


def _peers(chain: Chain) -> Iterator[tuple[str, Any, Callable[[Any], Any]]]:
    """Each one's function, and how it takes a tensor."""
    jax, cupy = map(import_module, ("jax", "cupy"))
    yield "torch.compile", compiled(chain), lambda tensor: tensor
    erf = import_module("jax.scipy.special").erf
    yield "jax.jit", jax.jit(bound(chain, jax.numpy, erf)), jax.numpy.from_dlpack
    plain = bound(chain, cupy, import_module("cupyx.scipy.special").erf)
    yield "CuPy", plain, cupy.from_dlpack
    yield "cupy.fuse", cupy.fuse(plain), cupy.from_dlpack


def measure(chain: Chain, size: str, with_peers: bool = True) -> dict[str, Any]:
    sets = [inputs(chain, SIZES[size]) for _ in range(copies_needed(SIZES[size]))]
    function = ours(chain)
    exact = _listed(
        chain.function(torch, *(e.double() if e.is_floating_point() else e for e in sets[0]))
    )
    _check(chain, "ours", results := function(*sets[0]), exact)
    moved = sum(each.nbytes for each in (*sets[0], *_listed(results)))
    times = {"copy": min(map(device_microseconds, plain_copies(moved).values()))}
    with ck.force(overlap=0):
        times["ours"] = device_microseconds([partial(function, *each) for each in sets])
    for name, peer, take in _peers(chain) if with_peers else ():
        with suppress(*[Exception] * ("CuPy" in name or "cupy" in name)):  # it lacks much
            launches = [partial(peer, *map(take, each)) for each in sets]
            _check(chain, name, launches[0](), exact)
            times[name] = device_microseconds(launches, import_module("jax").block_until_ready)
    rows = len(sets[0][0])
    print(
        f"{chain.name} {rows}x{chain.width}: {times['ours'] / times['copy']:.3f}", times, flush=True
    )
    return {
        "name": f"{chain.name} {rows}x{chain.width} {chain.dtype}",
        "size": size,
        "times": times,
    }


def first_call(contender: str) -> None:
    """Print the seconds that it takes, once the GPU and the arrays are ready."""
    arrays = inputs(CHAINS[0], SIZES["small"])
    function = (ours if contender == "ours" else compiled)(CHAINS[0])
    torch.cuda.synchronize()
    start = time.perf_counter()
    function(*arrays)
    torch.cuda.synchronize()
    print(time.perf_counter() - start)


def cold_seconds(contender: str) -> float:
    """In a new process, with empty caches."""
    with tempfile.TemporaryDirectory() as folder:
        caches = ("CUDA_KERNELS_CACHE", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")
        program = f"import sys, {__name__} as rows; rows.first_call(sys.argv[1])"
        environment = environ | {name: f"{folder}/{name}" for name in caches}
        printed = subprocess.check_output(
            [sys.executable, "-c", program, contender], env=environment
        )
    return round(float(printed.split()[-1]), 3)
