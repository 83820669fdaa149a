// The Hopper GEMM, with an epilogue that keeps only what the loss needs of a tile's logits.
//
// For each row and tile, `y` gets the largest logit and `gate` the log-sum-exp beyond that.
// `residual` gets each row's logit in the column that `offsets` names, if there is one.
#include "gemm/hopper.cu"

namespace ck::linear {

using Params = Linear;

template <class Targets>
struct LogSums {
  static constexpr int kRowWords = 0, kColumnWords = 0, kResults = 0, kArrays = 0;

  static CK_INLINE const Array& array(const Linear& p, int) { return p.y; }

  // `acc` has a warp's 16 rows from `top` on, and the tile's columns from `first` on.
  template <int Count>
  static CK_INLINE void fold(const Linear& p, float (&acc)[Count], int top, int first) {
    const int t = threadIdx.x % 4, count = int(p.product.n) - first - 2 * t;
    const auto column = [](int i) { return i / 4 * 8 + i % 2; };  // from the lane's first
    if (first + 2 * Count > p.product.n) {
      CK_UNROLL
      for (int i = 0; i < Count; ++i) acc[i] = column(i) < count ? acc[i] : -infinity();
    }
    CK_UNROLL
    for (int r = 0; r < 2; ++r) {
      const i64 row = top + 8 * r + threadIdx.x % 32 / 4;
      const bool exists = row < p.product.m;
      const i64 target =
          exists ? i64{Targets::read(p.offsets.data + row * p.offsets.strides[0])} : -1;
      const auto own = [&](int j) { return j / 2 * 4 + 2 * r + j % 2; };

      float tops[2] = {acc[own(0)], acc[own(1)]}, sums[2] = {};
      CK_UNROLL
      for (int j = 2; j < Count / 2; ++j) tops[j % 2] = fmaxf(tops[j % 2], acc[own(j)]);
      float row_max = fmaxf(tops[0], tops[1]);
      row_max = fmaxf(row_max, __shfl_xor_sync(kAllLanes, row_max, 1));
      row_max = fmaxf(row_max, __shfl_xor_sync(kAllLanes, row_max, 2));
      const float base = row_max == -infinity() ? 0.0f : row_max;
      CK_UNROLL
      for (int j = 0; j < Count / 2; ++j) sums[j % 2] += quick_exp2((acc[own(j)] - base) * kLog2E);
      const float sum = reduce_lanes(ck::Sum{}, sums[0] + sums[1], 4);

      const auto write = [&](const Array& array, int place, float value) {
        reinterpret_cast<float*>(array.data + row * array.strides[0])[place] = value;
      };
      if (exists && t < 2) write(t ? p.gate : p.y, first / (2 * Count), t ? logf(sum) : row_max);
      if (u64(target) - first < 2 * Count && target % 8 / 2 == t) {
        const int wanted = int(target) - first - 2 * t;
        float chosen = 0.0f;
        CK_UNROLL
        for (int j = 0; j < Count / 2; ++j)
          chosen = column(own(j)) == wanted ? acc[own(j)] : chosen;
        write(p.residual, 0, chosen);
      }
    }
  }
};

}  // namespace ck::linear
