#pragma once

#include "ck/row/engine.cuh"

namespace ck {

// The normalised row is `x · scale · inverse`. One factor could overflow.
struct Rms {
  float scale, inverse;
};

// `scaling(scale)` runs only where some row's is not 1.
template <class R, class X, class Scaling>
CK_INLINE Rms rms_of(R& row, X& x, float eps, Scaling scaling) {
  const float inverse_width = row.rows.inverse_width;
  x = row.padded(x, 0.0f);
  float square = row.sum([](float v) { return v * v; }, x) * inverse_width + eps;
  // Squares that overflow or vanish are summed again, of the row times a power of two.
  const float scale = square == infinity() ? 0x1p-80f : square < 0x1p-100f ? 0x1p90f : 1.0f;
  if (row.any(scale != 1.0f)) {
    row.forget(x);
    const float sum = row.sum([=](float v) { return (v * scale) * (v * scale); }, x);
    row.forget(x);
    if (scale != 1.0f) square = sum * inverse_width + eps * scale * scale;
    scaling(fmaxf(scale, 1.0f));
  }
  return {fmaxf(scale, 1.0f), rsqrtf(square) * fminf(scale, 1.0f)};
}

template <class R, class X>
CK_INLINE Rms rms_of(R& row, X& x, float eps) {
  return rms_of(row, x, eps, [](float) {});
}

// Return 1 / sqrt(mean(x²) + eps). Where that would overflow, `x` is scaled up to go with it.
template <class R, class X>
CK_INLINE float inverse_rms(R& row, X& x, float eps) {
  return rms_of(row, x, eps, [&](float scale) { assign(x, x * scale); }).inverse;
}

template <class R, class X, class W>
CK_INLINE auto rms_norm(R& row, X x, const W& weight, float eps, float weight_offset) {
  const float inverse = inverse_rms(row, x, eps);
  if constexpr (kGiven<W>) {
    return x * inverse * (weight + weight_offset);
  } else {
    return x * inverse;
  }
}

// The normalised row is `(x · scale - mean - error) · inverse`.
struct Moments {
  float scale, mean, error, inverse;
};

template <class R, class X>
CK_INLINE Moments moments_of(R& row, X& x, float eps) {
  x = row.padded(x, 0.0f);
  const float inverse_width = row.rows.inverse_width;
  float scale = 1.0f, mean = 0.0f, error, variance;
  // Sums are taken about a guess at the mean, at first zero, which serves if it is within the
  // spread. Otherwise the row is centred, twice if need be. One whose squares then overflow or
  // vanish starts again, rescaled. So there are six attempts at most, and usually one.
  // Tiny rows are centred at once, since some in each warp would need it.
  constexpr bool kTiny = R::Shape::kWidth > 0;
  if (kTiny) mean = row.sum([](float v) { return v; }, x) * inverse_width;
  CK_LOOP
  for (int centred = kTiny;;) {
    row.forget(x);
    const auto add = [](float2 sums, float d) -> float2 {
      return {sums.x + d, fmaf(d, d, sums.y)};
    };
    const auto differences =
        row.padded(map([=](float v) { return fmaf(v, scale, -mean); }, x), 0.0f);
    const float2 sums =
        row.reduce(SumOfPairs{}, row.fold(SumOfPairs::identity(), add, differences));
    error = sums.x * inverse_width;  // of `mean`
    const float spread = sums.y * inverse_width - error * error;
    variance = (spread < 0.0f ? 0.0f : spread) + eps * scale * scale;

    const bool tiny = variance < 0x1p-100f && fabsf(mean + error) < 0x1p-20f;
    const bool extreme = tiny || !(variance < infinity());
    const bool rescale = extreme && centred > 0 && scale == 1.0f;
    const bool doubtful = extreme || (spread < 0x1p-100f && error != 0.0f);
    const bool centre = centred < 2 && (error * error > spread || (doubtful && !centred));
    if (!row.any(rescale || centre)) break;
    if (rescale) {
      scale = tiny ? 0x1p90f : 0x1p-80f, mean = 0.0f, centred = 0;
    } else if (centre) {
      mean += error, ++centred;
    }
  }
  if (R::Shape::kFrugal) row.forget(x);
  // A huge, constant row has lost its eps to the scaling.
  return {scale, mean, error, variance == 0.0f && eps > 0.0f ? 0.0f : rsqrtf(variance)};
}

// (x - mean) / sqrt(variance + eps)
template <class R, class X>
CK_INLINE auto unit_variance(R& row, X x, float eps) {
  const Moments m = moments_of(row, x, eps);
  return map([=](float v) { return (fmaf(v, m.scale, -m.mean) - m.error) * m.inverse; }, x);
}

template <class R, class X, class W, class B>
CK_INLINE auto layer_norm(R& row, const X& x, const W& weight, const B& bias, float eps) {
  auto y = unit_variance(row, x, eps);
  if constexpr (kGiven<W>) y = y * weight;
  if constexpr (kGiven<B>) y = y + bias;
  return y;
}

template <bool Layer, class R, class X, class Scale, class Shift>
CK_INLINE auto adaln(R& row, X x, const Scale& scale, const Shift& shift, float eps) {
  if constexpr (Layer) {
    return unit_variance(row, x, eps) * (scale + 1.0f) + shift;
  } else {
    const float inverse = inverse_rms(row, x, eps);
    const auto modulate = [=](float v, float a, float b) {
      return fmaf(v, fmaf(a, inverse, inverse), b);
    };
    return map(modulate, x, scale, shift);
  }
}

}  // namespace ck
