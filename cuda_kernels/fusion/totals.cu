// The frame of a fused row kernel with reductions across rows, and of the one that finishes those.
// Python's string.Template fills it.
// clang-format off
#include "ck/row/totals.cuh"
$includes

namespace ck::kernels {

struct Params {
  $fields
};

template <$parameters>
CK_ROW_KERNEL($name, Params) {
  const Rows& rows = Plan::of(p.rows);
  $before
  for_many_rows<S, Pipe, $traversal>(rows, $anchor, [&](auto& row) {
    $body
  }, [&](auto& row, u64 part, bool wanted) {
    $after
  }$streams);
}

template <int Threads>
__global__ void __launch_bounds__(Threads, 1) ${name}_totals(const __grid_constant__ Params p) {
  static_assert(Threads == kJoiningThreads);
  const i64 column = blockIdx.x * p.columns + (threadIdx.x & (p.columns - 1));
  await_earlier_kernels();
  $joins
  if (threadIdx.x >= p.columns) return;
  $writes
}

}  // namespace ck::kernels
