#pragma once

#include "ck/row/engine.cuh"

namespace ck {

// Finite, so that subtracting a row max from -inf gives -inf and not NaN.
constexpr float kLowestMax = -3.40282347e38f;

// The state is a row max, and the sum of 2^((t - row max) · rate).
struct MaxAndSum {
  using State = float2;
  float rate;

  static CK_INLINE float2 identity() { return {kLowestMax, 0.0f}; }
  CK_INLINE float2 combine(float2 a, float2 b) const {
    const float2 high = a.x > b.x ? a : b, low = a.x > b.x ? b : a;
    return {high.x, fmaf(low.y, rebase(low.x, high.x), high.y)};
  }
  // The difference of two row maxima may overflow.
  CK_INLINE float rebase(float low, float high) const {
    return quick_exp2(fmaxf(low - high, kLowestMax) * rate);
  }
};

// Finding the row max first takes one power where combining in pairs would take five.
CK_INLINE float2 reduce_lanes(MaxAndSum op, float2 state, int lanes = 32) {
  float row_max = state.x;
#if CK_ARCH >= 800
  if (lanes == 32) {  // floats order as integers do, once the negative ones are flipped
    const auto flip = [](int bits) { return bits ^ (bits >> 31 & 0x7fffffff); };
    row_max = __int_as_float(flip(__reduce_max_sync(kAllLanes, flip(__float_as_int(row_max)))));
  } else
#endif
  {
    CK_UNROLL
    for (int distance = 1; distance < 32; distance *= 2) {
      if (distance < lanes) row_max = fmaxf(row_max, exchange(row_max, distance));
    }
  }
  return {row_max, reduce_lanes(Sum{}, __fmul_rn(state.y, op.rebase(state.x, row_max)), lanes)};
}

// Each thread takes powers about its own row max, so that one reduction is enough. The scale is
// split into a sign and a size, and differences are taken before the size is applied, which is
// exact.
template <class S, class X>
struct Powers {
  MaxAndSum op;
  float sign, own_max, row_max, sum;
  X x;  // padded
  Tile<S> own_powers;

  // The rate is never zero, so that -inf stays masked.
  template <class R>
  CK_INLINE Powers(R& row, const X& logits, float scale)
      : op{fmaxf(fabsf(scale) * kLog2E, 0x1p-149f)},
        sign(scale < 0.0f ? -1.0f : 1.0f),
        x(row.padded(logits, -infinity() * sign)) {
    own_max = row.fold(kLowestMax, [&](float most, float v) { return fmaxf(most, v * sign); }, x);
    own_powers = map([&](float v) { return quick_exp2(fmaf(v, sign, -own_max) * op.rate); }, x);
    const float own_sum =
        row.fold(0.0f, [](float total, float v) { return total + v; }, own_powers);
    const float2 total = row.reduce(op, {own_max, own_sum});
    row_max = total.x, sum = total.y;
  }

  CK_INLINE float log_sum() const { return sum == 0.0f ? 0.0f : logf(sum); }
};

template <class R, class X>
CK_INLINE auto softmax(R& row, const X& x, float scale) {
  using S = typename R::Shape;
  const Powers<S, X> e(row, x, scale);
  const float inverse = e.sum == 0.0f ? 0.0f : quick_inverse(e.sum);
  return e.own_powers * (e.op.rebase(e.own_max, e.row_max) * inverse);
}

// The log-softmax is `(x · sign - row_max) · size - log_sum`.
struct LogSum {
  float sign, row_max, size, log_sum;
};

template <class R, class X>
CK_INLINE LogSum log_sum_of(R& row, const X& x, float scale) {
  const Powers<typename R::Shape, X> e(row, x, scale);
  return {e.sign, e.row_max, fmaxf(fabsf(scale), 0x1p-149f), e.log_sum()};
}

template <class R, class X>
CK_INLINE auto log_softmax(R& row, X x, float scale) {
  x = row.padded(x, scale < 0.0f ? infinity() : -infinity());  // so that one copy serves both
  const LogSum e = log_sum_of(row, x, scale);
  return map([&](float v) { return fmaf(fmaf(v, e.sign, -e.row_max), e.size, -e.log_sum); }, x);
}

template <class R, class X>
CK_INLINE auto cross_entropy(R& row, const X& logits, i64 target, i64 ignore_index) {
  using S = typename R::Shape;
  float chosen = 0.0f;
  CK_UNROLL
  for (int slot = 0; slot < S::kPacks; ++slot) {
    const u64 place = static_cast<u64>(target) - row.column(slot);
    if (place >= S::kVector) continue;
    CK_UNROLL
    for (int i = 0; i < S::kVector; ++i) {
      if (place == i && row.span(slot).has(i)) chosen = logits(slot, i);
    }
  }
  const Powers<S, X> e(row, logits, 1.0f);
  const float loss = e.log_sum() + (e.row_max - row.reduce(Sum{}, chosen));
  const bool valid = target >= 0 && target < row.rows.width;
  return filled<S>(target == ignore_index ? 0.0f : valid ? loss : not_a_number());
}

}  // namespace ck
