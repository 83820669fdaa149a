"""A transformer block of our ops on generated weights: checked, then timed op by op.

It needs no download. Without a GPU, a small block takes the NumPy host path.
"""

import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import ml_dtypes
import numpy as np

import cuda_kernels as ck

TOLERANCE = 0.01  # in norm. Each of the block's results is rounded to bfloat16, which costs 0.2%
# Dense 16-bit FLOPs for each SM and cycle, by compute capability; of the quickest such GPU.
TENSOR_RATES = {7.5: 1024, 8.0: 2048, 8.6: 1024, 8.9: 1024, 9.0: 4096, 10.0: 8192, 12.0: 1024}


@dataclass(frozen=True)
class Shape:
    batch: int
    tokens: int
    heads: int
    kv_heads: int
    dim: int
    hidden: int

    @property
    def width(self) -> int:
        return self.heads * self.dim


LARGE = Shape(8, 2048, 16, 4, 128, 8192)  # no activation fits in the L2 cache
SMALL = Shape(2, 64, 4, 2, 32, 256)


@dataclass(frozen=True)
class Step:
    name: str
    call: Callable[[], Any]
    moved: int  # bytes
    flops: int


def generate(shape: Shape) -> dict[str, Any]:
    rng, width = np.random.default_rng(0), shape.width

    def normal(*sizes: int, scale: float = 1.0, mean: float = 0.0) -> np.ndarray:
        return (mean + scale * rng.standard_normal(sizes, np.float32)).astype(ml_dtypes.bfloat16)

    cos, sin = ck.rope_tables(shape.tokens, shape.dim)
    sizes = {
        "qkv": (width + 2 * shape.kv_heads * shape.dim, width),
        "out": (width, width),
        "gate_up": (2 * shape.hidden, width),
        "down": (width, shape.hidden),
    }
    arrays = {name: normal(n, k, scale=k**-0.5) for name, (n, k) in sizes.items()}
    arrays |= {name: normal(width, scale=0.2, mean=1.0) for name in ("norm", "mlp_norm")}
    # Small, so that the result is mostly what the block adds.
    x = normal(shape.batch, shape.tokens, width, scale=0.1)
    return arrays | {"x": x, "cos": cos[:, None], "sin": sin[:, None]}


def block(shape: Shape, a: dict[str, Any], steps: list[Step]) -> Any:
    """Run the block, and note each call in `steps`."""

    def run(name: str, op: Any, *args: Any, flops: int = 0, **options: Any) -> Any:
        y = op(*args, **options)
        arrays = (*args, *options.values(), y)
        moved = sum(getattr(each, "nbytes", 0) for each in arrays)
        steps.append(Step(name, partial(op, *args, **options, out=y), moved, flops))
        return y

    def linear(name: str, x: Any, **epilogue: Any) -> Any:
        flops = 2 * shape.batch * shape.tokens * a[name].size
        return run(f"linear, {name}", ck.linear, x, a[name], flops=flops, **epilogue)

    x, heads, rotated = a["x"], shape.heads, shape.heads + shape.kv_heads
    qkv = linear("qkv", run("rms_norm", ck.rms_norm, x, a["norm"]))
    qkv = qkv.reshape(shape.batch, shape.tokens, -1, shape.dim)
    qk = run("rope", ck.rope, qkv[:, :, :rotated], a["cos"], a["sin"])
    q, k, v = qk[:, :, :heads], qk[:, :, heads:], qkv[:, :, rotated:]
    flops = 2 * shape.batch * shape.tokens * (shape.tokens + 1) * shape.width
    y = run("attention", ck.attention, q, k, v, causal=True, flops=flops)
    x = linear("out", y.reshape(x.shape), residual=x)
    h = linear("gate_up", run("rms_norm", ck.rms_norm, x, a["mlp_norm"]), activation="swiglu")
    return linear("down", h, residual=x)


def in_numpy(shape: Shape, arrays: dict[str, Any]) -> np.ndarray:
    """The last sequence's result in float32, with none of our ops."""
    a = {name: each.astype(np.float32) for name, each in arrays.items() if name != "x"}
    x = arrays["x"][-1].astype(np.float32)

    def norm(x: np.ndarray, weight: np.ndarray) -> Any:
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6) * weight

    def rotate(x: np.ndarray) -> Any:
        one, two = np.split(x, 2, -1)
        return np.concatenate(
            [one * a["cos"] - two * a["sin"], two * a["cos"] + one * a["sin"]], -1
        )

    qkv = (norm(x, a["norm"]) @ a["qkv"].T).reshape(shape.tokens, -1, shape.dim)
    q, k, v = np.split(qkv, [shape.heads, shape.heads + shape.kv_heads], 1)
    q, k, y = rotate(q), rotate(k), np.empty_like(q)
    for head in range(shape.heads):
        own = head * shape.kv_heads // shape.heads
        weights = np.tril(np.exp(q[:, head] @ k[:, own].T / shape.dim**0.5))
        y[:, head] = weights @ v[:, own] / weights.sum(-1, keepdims=True)
    x = x + y.reshape(x.shape) @ a["out"].T
    gate, up = np.split(norm(x, a["mlp_norm"]) @ a["gate_up"].T, 2, -1)
    return np.asarray(x + (gate / (1 + np.exp(-gate)) * up) @ a["down"].T)


def limits() -> tuple[str, float, float | None]:
    """The GPU's name, its bytes a second and, if known, its FLOPs a second at its highest clock."""
    from cuda.bindings import driver

    def fact(name: str) -> int:
        which = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(driver.cuDeviceGetAttribute(which, 0)[1])

    name = driver.cuDeviceGetName(256, 0)[1].partition(b"\0")[0].decode()
    rate = TENSOR_RATES.get(
        fact("COMPUTE_CAPABILITY_MAJOR") + fact("COMPUTE_CAPABILITY_MINOR") / 10
    )
    bandwidth = 2e3 * fact("MEMORY_CLOCK_RATE") * fact("GLOBAL_MEMORY_BUS_WIDTH") / 8
    return name, bandwidth, rate and 1e3 * rate * fact("MULTIPROCESSOR_COUNT") * fact("CLOCK_RATE")


def seconds_on_gpu(call: Callable[[], Any], repeats: int = 5) -> float:
    with ck.Graph() as graph:
        for _ in range(repeats):
            call()
    samples = []
    for _ in range(7):
        time.sleep(0.01)  # so that no op starts with another's heat
        graph.launch()
        start = ck.Event(timing=True).record()
        graph.launch()
        samples.append(ck.Event(timing=True).record().seconds_since(start) / repeats)
    return statistics.median(samples)


def report_gpu(steps: list[Step]) -> None:
    name, bandwidth, rate = limits()
    tensor = f"{rate / 1e12:.0f} TFLOP/s" if rate else "a tensor-core rate that is not known here"
    print(f"{name}: {bandwidth / 1e12:.2f} TB/s, and {tensor} at its highest clock")
    for step in steps:
        seconds = seconds_on_gpu(step.call)
        least, limit = max(
            (step.moved / bandwidth, "memory"), (step.flops / (rate or np.inf), "tensor cores")
        )
        share = f"{least / seconds:5.0%} of the limit of {limit}"
        print(f"  {step.name:<16}{1e6 * seconds:9.1f} us {share}")


def report_host(steps: list[Step]) -> None:
    print("On the host, where there is no hardware limit to compare with:")
    for step in steps:
        start = time.perf_counter()
        step.call()
        print(f"  {step.name:<16}{1e6 * (time.perf_counter() - start):9.1f} us")


def main() -> None:
    on_gpu = ck.is_available()
    shape = LARGE if on_gpu else SMALL
    if not on_gpu:
        print("No usable GPU (`cuda-kernels info` says why), so a small block takes the host path.")
    print(
        f"A bfloat16 Llama block, {shape.width} wide, on {shape.batch} x {shape.tokens} tokens.",
        flush=True,
    )
    arrays, steps = generate(shape), list[Step]()
    y = block(shape, {n: ck.to_device(a) for n, a in arrays.items()} if on_gpu else arrays, steps)
    got, wanted = (y[-1].numpy() if on_gpu else y[-1]).astype(np.float32), in_numpy(shape, arrays)
    error = np.linalg.norm(got - wanted) / np.linalg.norm(wanted)
    if not error < TOLERANCE:
        sys.exit(
            f"WRONG: the result is {error:.2%} from plain NumPy's, and {TOLERANCE:.0%} is allowed."
        )
    print(f"The result is {error:.2%} from plain NumPy's in norm; {TOLERANCE:.0%} is allowed.")
    (report_gpu if on_gpu else report_host)(steps)


if __name__ == "__main__":
    main()
