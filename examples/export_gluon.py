"""Compile a Gluon kernel and export it. This needs Triton, but no GPU and no torch."""

import argparse

import triton
from triton.backends.compiler import GPUTarget
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon._runtime import GluonASTSource

from cuda_kernels.triton import export


@gluon.jit  # type: ignore[untyped-decorator]
def unit_rows(
    x: gl.tensor, y: gl.tensor, n: gl.tensor, eps: gl.tensor, BLOCK: gl.constexpr
) -> None:
    """A program scales one contiguous row, of up to BLOCK columns, to unit length."""
    columns = gl.arange(0, BLOCK, layout=gl.BlockedLayout([8], [32], [4], [0]))
    places, exists = gl.program_id(0).to(gl.int64) * n + columns, columns < n
    values = gl.load(x + places, mask=exists, other=0.0).to(gl.float32)
    length = gl.maximum(gl.sqrt(gl.sum(values * values, 0)), eps)
    gl.store(y + places, (values / length).to(y.dtype.element_ty), mask=exists)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", help="such as unit_rows.kernel")
    parser.add_argument("--capability", type=int, default=90)
    options = parser.parse_args()
    source = GluonASTSource(
        unit_rows,
        signature={"x": "*fp16", "y": "*fp16", "n": "i32", "eps": "fp32", "BLOCK": "constexpr"},
        constexprs={"BLOCK": 4096},
        attrs={(index,): [["tt.divisibility", 16]] for index in range(3)},  # x, y and n
    )
    target = GPUTarget("cuda", options.capability, 32)
    export(triton.compile(source, target, {"num_warps": 4}), options.file, writes=["y"])
    print(f"Wrote {options.file}. Call it with call_exported.py.")


if __name__ == "__main__":
    main()
