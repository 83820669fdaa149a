// What a block does with a row of logits, or with a short list of its best: find an edge without
// sorting, and draw. Sums are of integers or in a fixed order, so the answers repeat exactly.
//
// A source has `packs()` vectors of `kLength` logits. `load` pads the last with -inf, and
// `load_whole` is quicker for the others.
#pragma once

#include "ck/pack.cuh"
#include "ck/reduce.cuh"

namespace ck {

// Call `visit(index, logit)` for the vectors from `first` up to `end`, `stride` apart.
template <class Source, class Visit>
CK_INLINE void for_each_logit(const Source& source, int first, int end, int stride, Visit visit) {
  constexpr int kAtOnce = Source::kAtOnce, kLength = Source::kLength;
  const auto visit_pack = [&](int index, const auto& pack) {
    CK_UNROLL
    for (int i = 0; i < kLength; ++i) visit(index * kLength + i, widen(pack.element(i)));
  };
  const int whole = min(end, source.whole_packs());
  CK_LOOP
  for (int index = first; index < whole; index += kAtOnce * stride) {
    decltype(source.load_whole(0)) packs[kAtOnce];
    CK_UNROLL
    for (int i = 0; i < kAtOnce; ++i)
      packs[i] = source.load_whole(min(index + i * stride, whole - 1));
    CK_UNROLL
    for (int i = 0; i < kAtOnce; ++i) {
      if (index + i * stride < whole) visit_pack(index + i * stride, packs[i]);
    }
  }
  if (whole < end && whole >= first && (whole - first) % stride == 0)
    visit_pack(whole, source.load(whole));
}

// Integers in the order of the floats. The two zeros are one.
CK_INLINE u32 key_of(float x) {
  const u32 bits = __float_as_uint(__fadd_rn(x, 0.0f));
  return bits >> 31 ? ~bits : bits | 0x80000000;
}
CK_INLINE float float_of(u32 key) { return __uint_as_float(key >> 31 ? key & 0x7fffffff : ~key); }

template <int Threads>
class Selector {
 public:
  // The largest logit such that those from it up measure `goal(total)` or more, which must be from
  // 1 to the total. `each(take)` offers this thread's logits as `take(logit, measure)`. With two
  // rounds instead of three, the answer may be a little too low.
  template <class Each, class Goal>
  CK_INLINE float edge(Each each, Goal goal, int rounds = 3) {
    u32 found = 0, known = 0, wanted = 0;  // the key's leading bits, and a mask of those
    CK_LOOP
    for (int shift = 21; rounds--; shift -= 11) {
      const int low = max(shift, 0);
      for (int bin = threadIdx.x; bin < kBins; bin += Threads) bins_[bin] = 0;
      __syncthreads();
      each([&](float logit, u32 measure) {
        const u32 key = key_of(logit);
        if (measure && (key & known) == found) atomicAdd(bins_ + (key >> low) % kBins, measure);
      });
      __syncthreads();

      const int top = kBins - 1 - threadIdx.x * kEach;
      u32 own = 0, total;
      for (int i = 0; i < kEach; ++i) own += bins_[top - i];
      u32 above = sum_before(own, total);
      if (!known) wanted = goal(total);
      for (int i = 0; i < kEach; above += bins_[top - i++]) {
        if (above < wanted && wanted <= above + bins_[top - i]) chosen_ = {u32(top - i), above};
      }
      __syncthreads();
      found |= chosen_.x << low, known |= (kBins - 1u) << low, wanted -= chosen_.y;
    }
    return fmaxf(float_of(found), -infinity());  // the low bits of -inf are needed to be a number
  }

  // The first index at which the running sum of `weight(logit)` passes the part `part` of the
  // whole. Each round gives the warps equal shares of a range, and goes on in one of them.
  template <class Source, class Weight>
  CK_INLINE int draw(const Source& source, Weight weight, double part) {
    const int lane = threadIdx.x % 32;
    int first = 0, end = source.packs();
    CK_LOOP
    while (end - first > 1) {
      const int share = (end - first + kWarps - 1) / kWarps, own = first + threadIdx.x / 32 * share;
      float sum = 0.0f;
      for_each_logit(source, own + lane, min(own + share, end), 32,
                     [&](int, float logit) { sum += weight(logit); });
      sum = reduce_lanes(Sum{}, sum);
      __syncthreads();
      if (lane == 0) sums_[threadIdx.x / 32] = __float_as_uint(sum);
      __syncthreads();
      first += share * pick(lane < kWarps ? __uint_as_float(sums_[lane]) : 0.0f, part);
      end = min(first + share, end);
    }
    const auto pack = source.load(first);
    float own = 0.0f;
    CK_UNROLL
    for (int i = 0; i < Source::kLength; ++i)
      own = lane == i ? weight(widen(pack.element(i))) : own;
    return first * Source::kLength + pick(own, part);
  }

 private:
  static constexpr int kBins = 2048, kEach = kBins / Threads, kWarps = Threads / 32;

  CK_INLINE u32 sum_before(u32 own, u32& total) {
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    const u32 in_warp = running_sum(own);
    if (lane == 31) sums_[warp] = in_warp;
    __syncthreads();
    const u32 of_warp = lane < kWarps ? sums_[lane] : 0, of_warps = running_sum(of_warp);
    total = __shfl_sync(kAllLanes, of_warps, 31);
    return __shfl_sync(kAllLanes, of_warps - of_warp, warp) + in_warp - own;
  }

  // The lane in whose weight `part` falls, which then becomes its place within that weight.
  // Whatever the rounding, it is a lane that has weight.
  static CK_INLINE int pick(float weight, double& part) {
    const float through = running_sum(weight);
    const double point = part * __shfl_sync(kAllLanes, through, 31);
    const u32 possible = __ballot_sync(kAllLanes, weight > 0.0f);
    const u32 past = possible & __ballot_sync(kAllLanes, through > point);
    const int lane = past ? __ffs(past) - 1 : 31 - __clz(possible | 1);
    const float own = __shfl_sync(kAllLanes, weight, lane);
    const double before = __shfl_sync(kAllLanes, through, max(lane - 1, 0)) * (lane > 0);
    part = fmin(fmax((point - before) / own, 0.0), 1.0);
    return lane;
  }

  u32 bins_[kBins], sums_[32];
  uint2 chosen_;  // a bin, and the measure above it
};

}  // namespace ck
