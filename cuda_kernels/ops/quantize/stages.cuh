#pragma once

#include "ck/row/engine.cuh"

namespace ck {

template <class Q>
constexpr float kQuantizedLargest = kSame<Q, i8>     ? 127.0f
                                    : kSame<Q, e4m3> ? 448.0f
                                                     : 57344.0f;

// The largest size in the row, or in each group. A group is a power of two that lies within one
// slot of the team's lanes.
template <i64 Group, class R, class X>
CK_INLINE auto largest_sizes(R& row, const X& x) {
  using S = typename R::Shape;
  const auto larger = [](float most, float v) { return Largest::combine(most, fabsf(v)); };
  if constexpr (Group == kWholeRow) {
    return filled<S>(row.reduce(Largest{}, row.fold(0.0f, larger, row.padded(x, 0.0f))));
  } else {
    constexpr int kRun = Group < S::kVector ? Group : S::kVector;
    Tile<S> sizes;
    CK_UNROLL
    for (int slot = 0; slot < S::kPacks; ++slot) {
      CK_UNROLL
      for (int start = 0; start < S::kVector; start += kRun) {
        float most = 0.0f;
        CK_UNROLL
        for (int i = start; i < start + kRun; ++i) most = larger(most, x(slot, i));
        most = reduce_lanes(Largest{}, most, Group / kRun);
        CK_UNROLL
        for (int i = start; i < start + kRun; ++i) sizes.values[slot][i] = most;
      }
    }
    return sizes;
  }
}

// x / y for a normal y, given its inverse. One Newton step makes ties come out as in a division.
CK_INLINE float refined_quotient(float x, float y, float inverse) {
  const float rough = x * inverse;
  return fmaf(fmaf(-rough, y, x), inverse, rough);
}

template <class Q, i64 Group, class R, class X>
CK_INLINE auto scales_for(R& row, const X& x) {
  constexpr float kLargest = kQuantizedLargest<Q>;
  return map(
      [](float most) {
        const float scale = fmaxf(refined_quotient(most, kLargest, 1.0f / kLargest), 0x1p-126f);
        return most < infinity() ? scale : not_a_number();
      },
      largest_sizes<Group>(row, x));
}

// With scales from `scales_for`, under which nothing is out of range. Ties are common only in data
// as it was stored, so computed values are spared the exact quotient.
template <class Q, class X, class Scales>
CK_INLINE auto quantize_fitted(const X& x, const Scales& scales) {
  using S = typename X::Shape;
  const auto quotients = map(
      [](float v, float scale) {
        const float rough = quick_inverse(scale);
        const float inverse = fmaf(fmaf(-rough, scale, 1.0f), rough, rough);
        return kSame<X, Tile<S>> ? v * inverse : refined_quotient(v, scale, inverse);
      },
      x, scales);
  if constexpr (kSame<Q, i8>) {
    // Adding 1.5 · 2^23 leaves the nearest integer in the low byte, with no slow conversion.
    auto q = rounded_to<Q>(map([](float v) { return __float_as_int(v + 0x1.8p23f); }, quotients));
    CK_UNROLL
    for (int slot = 0; slot < S::kPacks; ++slot) {
      CK_UNROLL
      for (int i = 0; i < S::kVector; i += 4) {
        const auto nan = [&](int j) -> u32 { return scales(slot, i + j) != scales(slot, i + j); };
        q.packs[slot].words[i / 4] &=
            ~(nan(0) * 0xff | nan(1) * 0xff00 | nan(2) * 0xff0000 | nan(3) * 0xff000000);
      }
    }
    return q;
  } else {
    return rounded_to<Q>(quotients);
  }
}

template <class Q, class X, class Scales>
CK_INLINE auto quantize_saturating(const X& x, const Scales& scales) {
  if constexpr (kSame<Q, i8>) {
    const auto nearest = [](float v) { return min(max(__float2int_rn(v), -127), 127); };
    return rounded_to<Q>(map(nearest, x / scales));
  } else {
    return rounded_to<Q>(x / scales);
  }
}

}  // namespace ck
