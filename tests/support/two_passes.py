"""A project whose op takes two launches and a workspace of each kind."""

from .projects import edit, starter

KERNELS = """
#include "ck/operand.cuh"
#include "contract.h"

namespace ck::kernels {

// A block for each row leaves its largest size in `parts`, and raises `largest` to it.
template <int Threads, class X, class Weight, class Y>
__global__ void measure(const __grid_constant__ Params p) {
  await_earlier_kernels();
  const char* x = p.x.data + row_offset(p.leading, p.x, blockIdx.x);
  float own = 0.0f;
  for (i64 at = 0; at < p.x.columns; ++at)
    own = fmaxf(own, fabsf(load_run<1>(X{p.x}, x, at, 1)[0]));
  reinterpret_cast<float*>(p.parts)[blockIdx.x] = own;
  atomicMax(reinterpret_cast<int*>(p.largest), __float_as_int(own));
  atomicAdd(reinterpret_cast<u32*>(p.arrivals), 1);
}

template <int Threads, class X, class Weight, class Y>
__global__ void divide(const __grid_constant__ Params p) {
  await_earlier_kernels();
  const bool counted = atomicSub(reinterpret_cast<u32*>(p.arrivals), 1) - 1 < gridDim.x;
  const float both = reinterpret_cast<float*>(p.parts)[blockIdx.x] +
                     *reinterpret_cast<float*>(p.largest);
  const char* x = p.x.data + row_offset(p.leading, p.x, blockIdx.x);
  char* y = p.y.data + row_offset(p.leading, p.y, blockIdx.x);
  for (i64 at = 0; at < p.x.columns; ++at) {
    const float value = load_run<1>(X{p.x}, x, at, 1)[0];
    store_run<1>(Y{p.y}, y, at, 1, [&](int) { return counted ? value / both : 0.0f; });
  }
}

}  // namespace ck::kernels
"""
DEFINITION = """
import math
import numpy as np
from cuda_kernels import author


def plan(call, target):
    rows = math.prod(call.leading)
    shared = [
        author.Workspace("parts", 4 * rows),
        author.Workspace("largest", 4, "cleared"),
        author.Workspace("arrivals", 4, "counters"),
    ]
    shape = {"grid": rows, "threads": 1, "overlap": True}
    return author.plan_sequence(
        author.plan_kernel(call, target, "passes", kernel="measure", workspaces=shared, **shape),
        author.plan_kernel(call, target, "passes", kernel="divide", **shape),
    )


def reference(x, weight, eps):
    x = x.astype(np.float64)
    return x / (np.abs(x).max(-1, keepdims=True) + np.abs(x).max())


@author.cases(edges={"rows": (7, 1, 300), "n": (33, 1)}, dtypes=["float32"])
def cases(data, rows=64, n=64):
    return {"x": data.normal(rows, n)}


unit_rows = author.Definition(plan, reference, cases)
"""


def two_passes(parent):
    folder = starter(parent)
    edit(
        folder / "contract.h",
        "Leading leading;",
        "char *parts, *largest, *arrivals; Leading leading;",
    )
    edit(folder / "kernels.toml", ', "sm_80"', "")
    (folder / "kernels.cu").write_text(KERNELS)
    (folder / "definition.py").write_text(DEFINITION)
    return folder
