#include "ck/operand.cuh"
#include "merge/contract.h"

namespace ck::kernels {

// `Lanes` lanes take a row.
template <int Threads, class A, class LseA, class B, class LseB, class Y, class Lse, int Lanes>
__global__ __launch_bounds__(Threads) void merge_attention(const
                                                           __grid_constant__ MergeAttention p) {
  constexpr int kLength = 16 / sizeof(typename A::Element);
  const i64 row = (i64{blockIdx.x} * Threads + threadIdx.x) / Lanes;
  const auto start = [&](const Array& array) {
    return array.data + row_offset(p.leading, array, row);
  };
  await_earlier_kernels();
  const float lse_a = LseA::read(start(p.lse_a)), lse_b = LseB::read(start(p.lse_b));
  __syncwarp();  // since a result may overwrite them
  if (row >= p.leading.count) return;

  const bool has_a = lse_a != -infinity(), has_b = lse_b != -infinity();
  const float row_max = has_a || has_b ? fmaxf(lse_a, lse_b) : 0.0f;
  const float of_a = expf(lse_a - row_max), of_b = expf(lse_b - row_max), sum = of_a + of_b;
  const float share_a = has_a ? of_a / sum : 0.0f, share_b = has_b ? of_b / sum : 0.0f;
  if (threadIdx.x % Lanes == 0) Lse::write(start(p.lse), row_max + logf(sum));
  const char *row_a = start(p.out_a), *row_b = start(p.out_b);
  char* row_y = start(p.y);
  CK_LOOP
  for (i64 at = threadIdx.x % Lanes * kLength; at < p.y.columns; at += Lanes * kLength) {
    const int count = min(p.y.columns - at, i64{kLength});
    const auto a = load_run<kLength>(A{p.out_a}, row_a, at, has_a ? count : 0);
    const auto b = load_run<kLength>(B{p.out_b}, row_b, at, has_b ? count : 0);
    store_run<kLength>(Y{p.y}, row_y, at, count,
                       [&](int i) { return share_a * a[i] + share_b * b[i]; });
  }
}

}  // namespace ck::kernels
