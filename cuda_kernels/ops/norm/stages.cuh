#pragma once

#include "ck/row/engine.cuh"

namespace ck {

// x / sqrt(mean(x²) + eps)
template <class R, class X>
CK_INLINE auto unit_rms(R& row, const X& x, float eps) {
  const float inverse_width = row.rows.inverse_width;
  float square = row.sum([](float v) { return v * v; }, x) * inverse_width + eps;
  // Squares that overflow or vanish are summed again, of the row times a power of two.
  const float scale = square == infinity() ? 0x1p-80f : square < 0x1p-100f ? 0x1p90f : 1.0f;
  if (row.any(scale != 1.0f)) {
    const float sum = row.sum([=](float v) { return (v * scale) * (v * scale); }, x);
    if (scale != 1.0f) square = sum * inverse_width + eps * scale * scale;
  }
  return x * scale * rsqrtf(square);
}

template <class R, class X, class W>
CK_INLINE auto rms_norm(R& row, const X& x, const W& weight, float eps, float weight_offset) {
  if constexpr (kGiven<W>) {
    return unit_rms(row, x, eps) * (weight + weight_offset);
  } else {
    return unit_rms(row, x, eps);
  }
}

}  // namespace ck
