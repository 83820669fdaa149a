// How decoding joins what warps and blocks have summed over different keys, in a fixed order.
#pragma once

#include "attention/softmax.cuh"

namespace ck::attention {

// A warp's 16 rows of weighted values, as its lanes hold them.
template <int Dim>
struct Part {
  float4 values[Dim / 8][32];
  float4 totals[32];  // the two row maxima, then the lane's shares of the two sums

  // `own` has the columns from `first` on.
  template <class S, int Count>
  CK_INLINE void put(const S& softmax, const float (&own)[Count], int first = 0) {
    const int lane = threadIdx.x % 32;
    if (first == 0)
      totals[lane] = {softmax.row_maxes[0], softmax.row_maxes[1], softmax.sums[0], softmax.sums[1]};
    CK_UNROLL
    for (int i = 0; i < Count; i += 4)
      values[first / 8 + i / 4][lane] = {own[i], own[i + 1], own[i + 2], own[i + 3]};
  }
};

// Add `Parts` parts to a lane's sums. `values_of(part, i)` gives its `i`-th four of one.
template <int Parts, class S, int Count, class ValuesOf>
CK_INLINE void add_weighted(S& softmax, float (&acc)[Count], const float4 (&totals)[Parts],
                            ValuesOf values_of) {
  float2 highest{softmax.row_maxes[0], softmax.row_maxes[1]};
  CK_UNROLL
  for (const float4& each : totals) highest = {fmaxf(highest.x, each.x), fmaxf(highest.y, each.y)};
  const auto weight = [](float row_max, float base) {
    return row_max == -infinity() ? 0.0f : quick_exp2((row_max - base) * kLog2E);
  };
  const float2 own{weight(softmax.row_maxes[0], highest.x),
                   weight(softmax.row_maxes[1], highest.y)};
  softmax.sums[0] *= own.x, softmax.sums[1] *= own.y;
  softmax.row_maxes[0] = highest.x, softmax.row_maxes[1] = highest.y;
  float2 weights[Parts];
  CK_UNROLL
  for (int part = 0; part < Parts; ++part) {
    weights[part] = {weight(totals[part].x, highest.x), weight(totals[part].y, highest.y)};
    softmax.sums[0] += weights[part].x * totals[part].z;
    softmax.sums[1] += weights[part].y * totals[part].w;
  }
  CK_UNROLL
  for (int i = 0; i < Count; i += 4) {
    acc[i] *= own.x, acc[i + 1] *= own.x, acc[i + 2] *= own.y, acc[i + 3] *= own.y;
    CK_UNROLL
    for (int part = 0; part < Parts; ++part) {
      const float4 four = values_of(part, i / 4);
      acc[i] += weights[part].x * four.x, acc[i + 1] += weights[part].x * four.y;
      acc[i + 2] += weights[part].y * four.z, acc[i + 3] += weights[part].y * four.w;
    }
  }
}

// Sum the columns from `first` on over `part_of(0)` and on, which take the place of `softmax`'s
// own.
template <int Parts, class S, int Count, class PartOf>
CK_INLINE void join_parts(S& softmax, float (&slice)[Count], int first, PartOf part_of) {
  const int lane = threadIdx.x % 32;
  float4 totals[Parts];
  CK_UNROLL
  for (int i = 0; i < Parts; ++i) totals[i] = part_of(i).totals[lane];
  softmax.row_maxes[0] = softmax.row_maxes[1] = -infinity();
  softmax.sums[0] = softmax.sums[1] = 0.0f;
  add_weighted(softmax, slice, totals,
               [&](int part, int i) { return part_of(part).values[first / 8 + i][lane]; });
}

// Add those columns of `count` parts of other blocks, `step` apart. As many are on their way as
// registers can hold, or of the widest, as much of one.
template <int Dim, class S, int Count>
CK_INLINE void add_parts(S& softmax, float (&slice)[Count], int first, const Part<Dim>* from,
                         int step, int count) {
  constexpr int kTogether = least(most((200 - Count) / (Count + 4), 1), 16);
  constexpr int kEarly = Count > 64 ? 8 : Count / 4;
  const int lane = threadIdx.x % 32;
  const auto load = [&](int part, int i) {
    return __ldcg(from[part * step].values[first / 8 + i] + lane);
  };
  CK_LOOP
  for (; count > 0; count -= kTogether, from += kTogether * step) {
    float4 totals[kTogether], values[kTogether][kEarly] = {};
    CK_UNROLL
    for (int part = 0; part < kTogether; ++part) {
      totals[part] = {-infinity(), -infinity(), 0.0f, 0.0f};
      if (part >= count) continue;
      totals[part] = __ldcg(from[part * step].totals + lane);
      CK_UNROLL
      for (int i = 0; i < kEarly; ++i) values[part][i] = load(part, i);
    }
    add_weighted(softmax, slice, totals, [&](int part, int i) {
      return i < kEarly ? values[part][i % kEarly] : load(part, i);
    });
  }
}

// Each warp of a block calls this once it has put its columns of a part into the workspace.
CK_INLINE void announce_part(u32* counter) {
  __syncwarp();
  if (threadIdx.x % 32 == 0)
    asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(counter) : "memory");
}

// Wait for so many of those calls, and clear their counter. The whole block must call this.
CK_INLINE void await_parts(u32* counter, u32 count) {
  if (threadIdx.x == 0) {
    for (u32 arrived = 0; arrived < count;)
      asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(arrived) : "l"(counter) : "memory");
    *counter = 0;
  }
  __syncthreads();
}

}  // namespace ck::attention
