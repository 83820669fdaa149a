// Under `normalize`, each row of x has one more scale, from the sum of its squares.
#pragma once

#include "ck/reduce.cuh"
#include "gemm/scheduler.cuh"

namespace ck::linear {

template <class T, int N>
CK_INLINE float sum_of_squares(const Pack<T, N>& values) {
  float sum = 0.0f;
  CK_UNROLL
  for (int i = 0; i < N; ++i) sum = fmaf(values[i], values[i], sum);
  return sum;
}

// A sum that has overflowed must not pass for a scale of zero.
CK_INLINE float inverse_rms(const Linear& p, float squares) {
  const float mean = __fdividef(squares, max(p.product.k, i64{1}));
  return squares == infinity() ? not_a_number() : rsqrtf(mean + p.eps);
}

// For regimes that have no cheaper way: a block reads its tile's rows once more, eight lanes to a
// row. All its threads must call this, and it returns the scales in shared memory.
template <class P, int Rows>
CK_INLINE const float* measure_rows(const Linear& p, i64 top) {
  if constexpr (P::kNormalizes) {
    constexpr int kLength = 16 / sizeof(typename P::XElement);
    __shared__ float scales[Rows];
    __syncthreads();
    CK_LOOP
    for (int row = threadIdx.x / 8; row < Rows; row += blockDim.x / 8) {
      const char* start = p.x.data + row_offset(p.product.leading, p.x, top + row);
      float sum = 0.0f;
      _Pragma("unroll 4") for (i64 at = threadIdx.x % 8 * kLength; at < p.product.k;
                               at += 8 * kLength) {
        const int count = min(p.product.k - at, i64{kLength});
        sum += sum_of_squares(load_run<kLength>(typename P::X{p.x}, start, at, count));
      }
      sum = reduce_lanes(ck::Sum{}, sum, 8);
      if (threadIdx.x % 8 == 0) scales[row] = inverse_rms(p, sum);
    }
    __syncthreads();
    return scales;
  }
  return nullptr;
}

}  // namespace ck::linear
