// A warp's two GEMMs from tiles in shared memory, for `Slabs` times 16 queries and `Keys` keys:
// on mma.sync, or in float32 without tensor cores. Both lay their accumulators out as mma.cuh does.
#pragma once

#include "attention/loader.cuh"

namespace ck::attention {

// With `Holds`, the queries stay in registers.
template <class T, int Dim, int Slabs, int Keys, bool Holds = Slabs * Dim <= 128>
class Products {
 public:
  CK_INLINE explicit Products(const char* queries)
      : queries_(shared_address(queries) + lane() % 16 * kRow + lane() / 16 * 16) {
    CK_UNROLL
    for (int i = 0; i < Holds * Slabs * kSteps; ++i) load_queries(held_[i], i / kSteps, i % kSteps);
  }

  CK_INLINE void score(float (&scores)[Slabs][Keys / 2], const char* keys) const {
    const u32 own =
        shared_address(keys) + (lane() / 16 * 8 + lane() % 8) * kRow + lane() / 8 % 2 * 16;
    CK_UNROLL
    for (int step = 0; step < kSteps; ++step) {
      u32 loaded[Slabs][4], b[4];
      CK_UNROLL
      for (int slab = 0; slab < !Holds * Slabs; ++slab) load_queries(loaded[slab], slab, step);
      CK_UNROLL
      for (int key = 0; key < Keys; key += 16) {
        load_matrices(b, own + key * kRow + step * 32);
        CK_UNROLL
        for (int slab = 0; slab < Slabs; ++slab)
          multiply(scores[slab] + key / 2, Holds ? held_[slab * kSteps + step] : loaded[slab], b);
      }
    }
  }

  static CK_INLINE void add_values(float (&acc)[Slabs][Dim / 2],
                                   const float (&weights)[Slabs][Keys / 2], const char* values) {
    const u32 own = shared_address(values) + lane() % 16 * kRow + lane() / 16 * 16;
    CK_UNROLL
    for (int key = 0; key < Keys; key += 16) {
      u32 a[Slabs][4], b[4];
      CK_UNROLL
      for (int i = 0; i < 4 * Slabs; ++i) {
        const float* pair = weights[i / 4] + key / 2 + i % 4 * 2;
        a[i / 4][i % 4] = narrow_pair<T>(pair[0], pair[1]);
      }
      CK_UNROLL
      for (int step = 0; step < kSteps; ++step) {
        load_transposed(b, own + key * kRow + step * 32);
        CK_UNROLL
        for (int slab = 0; slab < Slabs; ++slab) multiply(acc[slab] + 8 * step, a[slab], b);
      }
    }
  }

 private:
  static constexpr int kRow = kPitch<T, Dim>, kSteps = Dim / 16;

  static CK_INLINE int lane() { return threadIdx.x % 32; }

  CK_INLINE void load_queries(u32* words, int slab, int step) const {
    load_matrices(words, queries_ + slab * 16 * kRow + step * 32);
  }

  // 16 by 16 by 16.
  static CK_INLINE void multiply(float* acc, const u32* a, const u32* b) {
    mma<T, T>(acc, a[0], a[1], a[2], a[3], b[0], b[1]);
    mma<T, T>(acc + 4, a[0], a[1], a[2], a[3], b[2], b[3]);
  }

  u32 queries_, held_[Slabs * kSteps][4];
};

// Float32 on the tensor cores. Lane `t` takes keys 2t and 2t + 1 of each 8 as its depths t and
// t + 4, since those are the weights that it holds.
template <int Dim, int Slabs, int Keys>
class Tf32Products {
 public:
  CK_INLINE explicit Tf32Products(const char* queries)
      : queries_(shared_address(queries) + lane() % 16 * kRow + lane() / 16 * 16) {}

  CK_INLINE void score(float (&scores)[Slabs][Keys / 2], const char* keys) const {
    const u32 own =
        shared_address(keys) + (lane() / 16 * 8 + lane() % 8) * kRow + lane() / 8 % 2 * 16;
    _Pragma("unroll 4") for (int at = 0; at < 4 * Dim; at += 32) {
      u32 a[Slabs][4], b[4];
      CK_UNROLL
      for (int slab = 0; slab < Slabs; ++slab)
        load_matrices(a[slab], queries_ + slab * 16 * kRow + at);
      CK_UNROLL
      for (int key = 0; key < Keys; key += 16) {
        load_matrices(b, own + key * kRow + at);
        CK_UNROLL
        for (int i = 0; i < 2 * Slabs; ++i) {
          const u32 *q = a[i / 2], *k = b + i % 2 * 2;
          mma<float, float>(scores[i / 2] + key / 2 + i % 2 * 4, q[0], q[1], q[2], q[3], k[0],
                            k[1]);
        }
      }
    }
  }

  static CK_INLINE void add_values(float (&acc)[Slabs][Dim / 2],
                                   const float (&weights)[Slabs][Keys / 2], const char* values) {
    const u32* own = reinterpret_cast<const u32*>(values + lane() % 4 * 2 * kRow) + lane() / 4;
    CK_UNROLL
    for (int key = 0; key < Keys; key += 8) {
      CK_UNROLL
      for (int column = 0; column < Dim; column += 8) {
        const u32 even = own[key * kRow / 4 + column], odd = own[(key + 1) * kRow / 4 + column];
        CK_UNROLL
        for (int slab = 0; slab < Slabs; ++slab) {
          const auto w = [&](int i) { return __float_as_uint(weights[slab][key / 2 + i]); };
          mma<float, float>(acc[slab] + column / 2, w(0), w(2), w(1), w(3), even, odd);
        }
      }
    }
  }

 private:
  static constexpr int kRow = kPitch<float, Dim>;

  static CK_INLINE int lane() { return threadIdx.x % 32; }

  u32 queries_;
};

template <int Dim, int Keys, bool Holds>
class Products<float, Dim, 1, Keys, Holds> {
 public:
  CK_INLINE explicit Products(const char* queries)
      : queries_(queries + threadIdx.x % 32 / 4 * kRow) {}

  CK_INLINE void score(float (&scores)[1][Keys / 2], const char* keys) const {
    const char* own = keys + threadIdx.x % 4 * 2 * kRow;
    _Pragma("unroll 2") for (int at = 0; at < 4 * Dim; at += 16) {
      CK_UNROLL
      for (int i = 0; i < Keys / 2; ++i) {
        const float4 q = *reinterpret_cast<const float4*>(queries_ + i / 2 % 2 * 8 * kRow + at);
        const float4 k = *reinterpret_cast<const float4*>(own + (i / 4 * 8 + i % 2) * kRow + at);
        scores[0][i] += fmaf(q.x, k.x, fmaf(q.y, k.y, fmaf(q.z, k.z, q.w * k.w)));
      }
    }
  }

  static CK_INLINE void add_values(float (&acc)[1][Dim / 2], const float (&weights)[1][Keys / 2],
                                   const char* values) {
    CK_LOOP
    for (int owner = 0; owner < 4; ++owner) {
      CK_UNROLL
      for (int i = 0; i < Keys / 2; i += i % 2 ? 3 : 1) {
        const float upper = __shfl_sync(kAllLanes, weights[0][i], owner, 4);
        const float lower = __shfl_sync(kAllLanes, weights[0][i + 2], owner, 4);
        const char* row = values + (i / 4 * 8 + 2 * owner + i % 2) * kRow + threadIdx.x % 4 * 8;
        CK_UNROLL
        for (int j = 0; j < Dim / 2; j += 4) {
          const float2 v = *reinterpret_cast<const float2*>(row + 8 * j);
          acc[0][j] += upper * v.x, acc[0][j + 1] += upper * v.y;
          acc[0][j + 2] += lower * v.x, acc[0][j + 3] += lower * v.y;
        }
      }
    }
  }

 private:
  static constexpr int kRow = kPitch<float, Dim>;

  const char* queries_;
};

}  // namespace ck::attention
