"""Your CuPy and Numba kernels take turns with ours: on one side stream, then in one graph.

All work on the same memory, and nothing waits for the GPU until the results are read.
"""

import sys
from typing import Any

import cupy
import numpy as np
from numba import cuda

import cuda_kernels as ck

vars(np).setdefault("row_stack", np.vstack)  # numba-cuda 0.30 needs it, and NumPy 2.5 has none

clamp = cupy.ElementwiseKernel("T x", "T y", "y = min(max(x, -1.f), 1.f)", "clamp")


@cuda.jit  # type: ignore[untyped-decorator]
def add_one(x: Any) -> None:
    index = cuda.grid(1)
    if index < x.size:
        x[index] += 1


class Chain:
    """softmax(rms_norm(clamp(x)) + 1), by three libraries."""

    def __init__(self, shape: tuple[int, int]) -> None:
        self.stream = cupy.cuda.Stream(non_blocking=True)
        with self.stream:
            self.x, self.y = cupy.zeros((2, *shape), "float32")
        self.numba_stream = cuda.external_stream(self.stream.ptr)
        self.flat = cuda.as_cuda_array(self.y.ravel(), sync=False)  # a view, with no waiting

    def queue(self) -> None:
        with self.stream:  # our ops follow CuPy's current stream
            clamp(self.x, self.y)
            ck.rms_norm(self.y, out=self.y)
            add_one[-(-self.flat.size // 256), 256, self.numba_stream](self.flat)
            ck.softmax(self.y, out=self.y)

    def error(self, x: np.ndarray) -> float:
        expected = ck.softmax(ck.rms_norm(x.clip(-1, 1)) + 1)  # the host path
        return float(np.abs(self.y.get(self.stream) / expected - 1).max())


def main() -> None:
    first, second = np.random.default_rng(0).standard_normal((2, 64, 1000), np.float32)
    chain = Chain(first.shape)
    chain.x.set(first, chain.stream)
    chain.queue()
    print(f"On a side stream, the largest relative error is {chain.error(first):.1e}")

    with ck.Graph(chain.stream) as graph:
        chain.queue()
    chain.x.set(second, chain.stream)
    graph.launch(chain.stream)
    print(f"From a graph, the largest relative error is {chain.error(second):.1e}")


if __name__ == "__main__":
    if not ck.is_available():
        sys.exit("This needs a GPU; see `cuda-kernels info`.")
    main()
