// How decoding shares its keys out, from lengths that only the device knows.
//
// The sequences' keys are counted in units and laid end to end, and each range is an equal run of
// those units. So uneven lengths cost nothing, and a range splits two sequences at most. A sequence
// with more rows than the blocks of a range hold is there once for each pass that they need.
#pragma once

#include "attention/problem.cuh"
#include "ck/reduce.cuh"

namespace ck::attention {

// What a block does of one sequence in one pass.
struct Share {
  Sequence sequence;
  int top, rows;       // of the sequence's rows. With none, the block is done
  int first, end;      // keys
  int earlier, later;  // ranges that have the keys before these; or if none do, those after
};

// For a block of `Rows` rows, which is the `tile`-th of those that read the same keys.
template <class P, int Rows>
class Shares {
 public:
  // The whole warp must call this.
  CK_INLINE Shares(const Arguments& a, int range, int tile) : a_(a), range_(range), tile_(tile) {
    const int count = a.sizes.batch + 2 * P::kPacked;
    const int lane = threadIdx.x % 32, each = (count + 31) / 32;
    const int first = min(lane * each, count), last = min(first + each, count);
    int own = 0;
    _Pragma("unroll 4") for (int i = first; i < last; ++i) own += all_units(i);
    const int through = running_sum(own), total = __shfl_sync(kAllLanes, through, 31);
    quota_ = __shfl_sync(kAllLanes, (total + a.sizes.ranges - 1) / u32(a.sizes.ranges), 0);
    unit_ = min(range * quota_, total), end_ = min(unit_ + quota_, total);

    // The lane that has the range's first unit names its sequences, which all lanes then search.
    const int owner = __ffs(__ballot_sync(kAllLanes, through > unit_) | 1u << 31) - 1;
    index_ = owner * each, at_ = __shfl_sync(kAllLanes, through - own, owner);
    CK_LOOP
    for (int skipped = each > 1 && unit_ < end_ ? 32 : 0; skipped == 32;) {
      const int size = index_ + lane < count ? all_units(index_ + lane) : 0;
      const int reached = running_sum(size);
      skipped = __popc(__ballot_sync(kAllLanes, at_ + reached <= unit_));
      const int passed = __shfl_sync(kAllLanes, reached, max(skipped - 1, 0));
      index_ += skipped, at_ += skipped ? passed : 0;
    }
  }

  CK_INLINE Share next() {
    CK_LOOP
    while (unit_ < end_) {
      Sequence sequence = sequence_at(index_);
      // Known as uniform, they take none of a thread's registers.
      const auto uniform = [](auto& field) { field = __shfl_sync(kAllLanes, +field, 0); };
      uniform(sequence.keys), uniform(sequence.broken);
      if (P::kPacked) uniform(sequence.first_query), uniform(sequence.queries);
      const int count = units(sequence), all = passes(sequence);
      if (all == 0) {
        ++index_;
        continue;
      }
      const int pass = all > 1 ? (unit_ - at_) / u32(count) : 0, start = at_ + pass * count;
      const int top = Rows * ((pass << a_.sizes.tile_bits) + tile_), seen = first_key(sequence);
      Share share{sequence, top, min(sequence.queries * a_.sizes.group - top, Rows),
                  seen + ((unit_ - start) << a_.sizes.unit_bits),
                  min(seen + (min(count, end_ - start) << a_.sizes.unit_bits), sequence.keys)};
      if (start < unit_) {
        share.earlier = range_ - start / u32(quota_);
      } else if (start + count > end_) {
        share.later = (start + count - 1) / u32(quota_) - range_;
      }
      unit_ = start + count;
      if (pass + 1 == all) at_ = unit_, ++index_;
      if (share.rows > 0) return share;
    }
    return {};
  }

 private:
  CK_INLINE Sequence sequence_at(int i) const {
    if constexpr (P::kPacked) return piece_at<P, true>(a_, i);
    return with_keys<P>(a_, {i, 0, 1});
  }

  CK_INLINE int first_key(const Sequence& sequence) const {
    return max(max(sequence.keys - sequence.queries + 1, 0) - a_.sizes.window, 0);
  }

  // Of one pass. A sequence with no keys has one, since its results must be written.
  CK_INLINE int units(const Sequence& sequence) const {
    return (max(sequence.keys - first_key(sequence) - 1, 0) >> a_.sizes.unit_bits) + 1;
  }

  CK_INLINE int passes(const Sequence& sequence) const {
    if (!P::kPacked) return 1;
    const u32 tiles = u32(sequence.queries * a_.sizes.group + Rows - 1) / Rows;
    return (tiles + (1 << a_.sizes.tile_bits) - 1) >> a_.sizes.tile_bits;
  }

  CK_INLINE int all_units(int i) const {
    const Sequence one = sequence_at(i);
    return units(one) * passes(one);
  }

  const Arguments& a_;
  const int range_, tile_;
  int quota_;       // units in each range
  int unit_, end_;  // this range's that are left
  int index_, at_;  // the present sequence, and its first unit
};

}  // namespace ck::attention
