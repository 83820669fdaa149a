// How decoding shares its keys out, from lengths that only the device knows.
//
// The sequences' keys are counted in units and laid end to end, and each range is an equal run of
// those units. So uneven lengths cost nothing, and a range splits two sequences at most. A sequence
// with more rows than the blocks of a range hold is there once for each pass that they need.
#pragma once

#include "attention/problem.cuh"
#include "ck/reduce.cuh"

namespace ck::attention {

template <class P>
class Shares {
 public:
  static constexpr bool kPacked = kPresent<typename P::QueryStart>;

  int quota;       // units in each range
  int begin, end;  // this range's units
  int index, at;   // the present sequence, and its first unit

  // The whole warp must call this.
  CK_INLINE Shares(const Arguments& a, int range) : a_(a) {
    const int count = a.sizes.batch + 2 * kPacked;
    const int lane = threadIdx.x % 32, each = (count + 31) / 32;
    const int first = min(lane * each, count), last = min(first + each, count);
    int own = 0;
    _Pragma("unroll 4") for (int i = first; i < last; ++i) own += all_units(i);
    const int through = running_sum(own), total = __shfl_sync(kAllLanes, through, 31);
    quota = (total + a.sizes.ranges - 1) / a.sizes.ranges;
    begin = min(range * quota, total), end = min(begin + quota, total);

    // The lane that has the range's first unit names its sequences, which all lanes then search.
    const int owner = __ffs(__ballot_sync(kAllLanes, through > begin) | 1u << 31) - 1;
    index = owner * each, at = __shfl_sync(kAllLanes, through - own, owner);
    CK_LOOP
    for (int skipped = each > 1 && begin < end ? 32 : 0; skipped == 32;) {
      const int size = index + lane < count ? all_units(index + lane) : 0;
      const int reached = running_sum(size);
      skipped = __popc(__ballot_sync(kAllLanes, at + reached <= begin));
      const int passed = __shfl_sync(kAllLanes, reached, max(skipped - 1, 0));
      index += skipped, at += skipped ? passed : 0;
    }
  }

  CK_INLINE Sequence sequence(int i) const {
    if constexpr (kPacked) return piece_at<P, true>(a_, i);
    return with_keys<P>(a_, {i, 0, 1});
  }

  CK_INLINE int first_key(const Sequence& sequence) const {
    return max(max(sequence.keys - sequence.queries + 1, 0) - a_.sizes.window, 0);
  }

  // Of one pass. A sequence with no keys has one, since its results must be written.
  CK_INLINE int units(const Sequence& sequence) const {
    return max((sequence.keys - first_key(sequence) + a_.sizes.unit - 1) / u32(a_.sizes.unit), 1u);
  }

  CK_INLINE int passes(const Sequence& sequence) const {
    if (!kPacked) return 1;
    return ((sequence.queries * a_.sizes.group + 15) / 16u + a_.sizes.tiles - 1) / a_.sizes.tiles;
  }

 private:
  CK_INLINE int all_units(int i) const {
    const Sequence one = sequence(i);
    return units(one) * passes(one);
  }

  const Arguments& a_;
};

}  // namespace ck::attention
