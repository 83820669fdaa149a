// The inverse of I + A, where A has 64 rows and lies below the diagonal, by squares of 16.
//
// Those on the diagonal come from forward substitution. With X for the inverse, each other one is
//   X[i][j] = -(sum of X[i][m] · A[m][j] over j < m <= i) · X[j][j]
// so a warp goes along its own 16 rows from right to left, on the tensor cores.
#pragma once

#include "ck/mma.cuh"

namespace ck::recurrence {

using Square = float[64][68];

// Add `a · b` to `acc`. Both are laid out as accumulators, and `b` starts at that row and column.
// Each factor is two terms of TF32, which keeps nearly all bits of float32.
CK_INLINE void add_product(float* acc, const float* a, const Square& b, int row, int column) {
  const auto split = [](float value) {
    const u32 high = tf32_bits(__float_as_uint(value));
    return uint2{high, __float_as_uint(value - __uint_as_float(high))};
  };
  CK_UNROLL
  for (int i = 0; i < 4; ++i) {
    const int depth = i / 2 * 8, across = i % 2 * 8;
    const float* const own = a + depth / 2;
    const uint2 a0 = split(own[0]), a1 = split(own[2]), a2 = split(own[1]), a3 = split(own[3]);
    const float* const from =
        &b[row + depth + threadIdx.x % 4 * 2][column + across + threadIdx.x % 32 / 4];
    const uint2 b0 = split(from[0]), b1 = split(from[sizeof(b[0]) / 4]);
    mma<float, float>(acc + across / 2, a0.y, a1.y, a2.y, a3.y, b0.x, b1.x);
    mma<float, float>(acc + across / 2, a0.x, a1.x, a2.x, a3.x, b0.y, b1.y);
    mma<float, float>(acc + across / 2, a0.x, a1.x, a2.x, a3.x, b0.x, b1.x);
  }
}

// Each of the block's four warps has written its 16 rows of A, and gets those of the inverse, as
// far as the diagonal.
CK_INLINE void invert(float (&rows)[32], Square& square, int warp) {
  const int lane = threadIdx.x % 32, corner = 16 * warp;
  float column[16];
  __syncwarp();
  CK_UNROLL
  for (int i = 0; i < 16; ++i) {
    column[i] = i == lane % 16 ? 1.0f : 0.0f;
    CK_UNROLL
    for (int j = 0; j < i; j += 4) {
      Pack<float, 4> four;
      four.load(reinterpret_cast<const char*>(square[corner + i] + corner + j));
      CK_UNROLL
      for (int m = j; m < j + 4; ++m) {
        if (m < i) column[i] = fmaf(-four[m - j], column[m], column[i]);
      }
    }
  }
  __syncwarp();
  CK_UNROLL
  for (int i = 0; i < 16; ++i) {
    if (lane < 16) square[corner + i][corner + lane] = column[i];
  }
  __syncthreads();

  CK_UNROLL
  for (int j = 3; j >= 0; --j) {
    float* const own = rows + 8 * j;
    float sum[8] = {};
    CK_UNROLL
    for (int i = 0; i < 8; ++i)
      own[i] =
          j == warp
              ? square[corner + i / 2 % 2 * 8 + lane / 4][corner + i / 4 * 8 + lane % 4 * 2 + i % 2]
              : 0.0f;
    if (j >= warp) continue;
    CK_UNROLL
    for (int m = j + 1; m < 4; ++m) {
      if (m <= warp) add_product(sum, rows + 8 * m, square, 16 * m, 16 * j);
    }
    CK_UNROLL
    for (float& each : sum) each = -each;
    add_product(own, sum, square, 16 * j, 16 * j);
  }
}

}  // namespace ck::recurrence
