// Interval arithmetic, which settles most tiles of a mask function without looking at each score.
#pragma once

#include "ck/reduce.cuh"

namespace ck::attention {

// All that an integer or a bool may be. Its functions have NumPy's names.
struct Range {
  i64 low, high;

  template <class T>
  static CK_INLINE Range any() {
    constexpr bool kSigned = T(-1) < T(0);
    constexpr i64 kMost = kSame<T, bool> ? 1 : ~u64{0} >> (64 - 8 * sizeof(T) + kSigned);
    return {kSigned ? -kMost - 1 : 0, kMost};
  }
  static CK_INLINE Range none() { return {any<i64>().high, any<i64>().low}; }

  CK_INLINE void add(i64 value) { low = min(low, value), high = max(high, value); }

  CK_INLINE void join_lanes() {
    CK_UNROLL
    for (int apart = 16; apart; apart /= 2) {
      low = min(low, __shfl_xor_sync(kAllLanes, low, apart));
      high = max(high, __shfl_xor_sync(kAllLanes, high, apart));
    }
  }

  CK_INLINE bool is_short() const { return low > -(i64{1} << 62) && high < i64{1} << 62; }

  // As a T, in which it may have wrapped.
  template <class T>
  CK_INLINE Range as() const {
    return low >= any<T>().low && high <= any<T>().high ? *this : any<T>();
  }
};

namespace ranges {

CK_INLINE Range less(Range a, Range b) { return {a.high < b.low, a.low < b.high}; }
CK_INLINE Range less_equal(Range a, Range b) { return {a.high <= b.low, a.low <= b.high}; }
CK_INLINE Range greater(Range a, Range b) { return less(b, a); }
CK_INLINE Range greater_equal(Range a, Range b) { return less_equal(b, a); }
CK_INLINE Range maximum(Range a, Range b) { return {max(a.low, b.low), max(a.high, b.high)}; }
CK_INLINE Range minimum(Range a, Range b) { return {min(a.low, b.low), min(a.high, b.high)}; }

// These three are for bools.
CK_INLINE Range invert(Range a) { return {!a.high, !a.low}; }
CK_INLINE Range bitwise_and(Range a, Range b) { return minimum(a, b); }
CK_INLINE Range bitwise_or(Range a, Range b) { return maximum(a, b); }

CK_INLINE Range equal(Range a, Range b) { return minimum(less_equal(a, b), less_equal(b, a)); }
CK_INLINE Range not_equal(Range a, Range b) { return invert(equal(a, b)); }

CK_INLINE Range add(Range a, Range b) {
  return a.is_short() && b.is_short() ? Range{a.low + b.low, a.high + b.high} : Range::any<i64>();
}
CK_INLINE Range negative(Range a) {
  return a.is_short() ? Range{-a.high, -a.low} : Range::any<i64>();
}
CK_INLINE Range subtract(Range a, Range b) { return add(a, negative(b)); }
CK_INLINE Range absolute(Range a) {
  return a.is_short() ? maximum(maximum(a, negative(a)), {0, 0}) : Range::any<i64>();
}
CK_INLINE Range cast(Range a) { return a; }

CK_INLINE Range where(Range test, Range a, Range b) {
  return test.low ? a : !test.high ? b : Range{min(a.low, b.low), max(a.high, b.high)};
}

}  // namespace ranges
}  // namespace ck::attention
