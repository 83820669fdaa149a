"""The backward passes of attention and of the loss, beside torch's."""

import statistics
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

import cuda_kernels as ck

from ..timing import REST, random

# The batch, the length, heads, key heads, the dim, and causal. The last four were never tuned on.
ATTENTION = [
    *(
        (16384 // length, length, 2048 // dim, 2048 // dim, dim, causal)
        for dim in (64, 128)
        for causal in (False, True)
        for length in (1024, 4096, 16384)
    ),
    *((4, 2048, 32, 8, 64, True), (2, 8192, 32, 8, 128, True)),
    *((6, 1500, 20, 20, 64, False), (3, 3000, 28, 4, 128, True)),
]
LOSSES = [(8192, 4096, 128256), (16384, 768, 50257)]
HEAD_START = 50_000_000  # cycles for which the GPU spins while the host queues a run


def alternate(contenders: Mapping[str, Callable[[], Any]], calls: int) -> dict[str, float]:
    """Median microseconds for a call. None waits for the host, which is slow in autograd."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(5):
        for name, call in contenders.items():
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            time.sleep(REST)
            torch.cuda._sleep(HEAD_START)
            call()
            start.record()
            for _ in range(calls):
                call()
            end.record()
            if start.query():
                raise TimeoutError(f"{name}: the run began before the host had queued it all")
            end.synchronize()
            times[name].append(1e3 * start.elapsed_time(end) / calls)
    return {name: round(statistics.median(each), 1) for name, each in times.items()}


def _assert_close(name: str, ours: Any, theirs: Any) -> None:
    for a, b in zip(ours, theirs, strict=True):
        if not (error := float((a.float() - b.float()).norm() / b.float().norm())) < 0.02:
            raise ArithmeticError(f"{name}: the gradients differ by {error:.1e}")


def attention_calls(
    batch: int, length: int, heads: int, kv_heads: int, dim: int, causal: bool
) -> dict[str, Callable[[], Any]]:
    q, k, v, dy = (random(batch, length, n, dim) for n in (heads, kv_heads, kv_heads, heads))
    _, pullback = ck.vjp(ck.attention, q, k, v, causal=causal)
    leaves = [each.detach().requires_grad_() for each in (q, k, v)]
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        turned = (each.transpose(1, 2) for each in leaves)
        y = functional.scaled_dot_product_attention(
            *turned, is_causal=causal, enable_gqa=heads != kv_heads
        )
    theirs = partial(torch.autograd.grad, y.transpose(1, 2), leaves, dy, retain_graph=True)
    return {"ours": partial(pullback, dy), "cuDNN": theirs}


def measure_attention(*sizes: Any) -> dict[str, Any]:
    batch, length, heads, kv_heads, dim, causal = sizes
    name = (
        f"{batch}x{length}x{heads}{f'/{kv_heads}' * (kv_heads != heads)}x{dim}{' causal' * causal}"
    )
    with ck.force(overlap=0):
        calls = attention_calls(*sizes)
        _assert_close(name, *(call() for call in calls.values()))
        times = alternate(calls, max(8192 // length, 1))
    print(f"{name}: {times['ours'] / times['cuDNN']:.3f}", times, flush=True)
    return {"name": name, "times": times}


def _plain_loss(x: Any, weight: Any, targets: Any) -> Any:
    return functional.cross_entropy((x @ weight.T).float(), targets, reduction="none")


def measure_loss(rows: int, width: int, tokens: int) -> dict[str, Any]:
    """The extra memory is all but the arguments and their gradients."""
    x, weight = random(rows, width), random(tokens, width) * width**-0.5
    targets, dloss = torch.randint(tokens, (rows,), device="cuda"), x.new_ones(rows).float() / rows
    leaves = [each.detach().requires_grad_() for each in (x, weight)]
    compiled = torch.compile(_plain_loss, dynamic=False)
    calls: dict[str, Callable[[], Any]] = {
        "ours": lambda: ck.vjp(ck.linear_cross_entropy, x, weight, targets)[1](dloss)[:2],
        "torch.compile": lambda: torch.autograd.grad(compiled(*leaves, targets), leaves, dloss),
    }
    name, memory = f"{rows}x{width}x{tokens}", {}
    with ck.force(overlap=0):
        _assert_close(name, *(call() for call in calls.values()))
        times = alternate(calls, 1)
    for key, call in calls.items():
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated() + x.nbytes + weight.nbytes
        call()
        memory[key] = (torch.cuda.max_memory_allocated() - before) / 1e6
    plans = (
        ck.explain(ck.linear_cross_entropy, x, weight, targets),
        ck.explain(ck.linear_cross_entropy_backward, x, weight, targets, dloss, dloss),
    )
    memory["ours"] += max(sum(each.size for each in plan.workspaces) for plan in plans) / 1e6
    print(f"{name}: {times['ours'] / times['torch.compile']:.3f}", times, memory, flush=True)
    return {"name": name, "times": times, "MB": {key: round(each) for key, each in memory.items()}}
