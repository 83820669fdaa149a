#pragma once

#include "ck/row/engine.cuh"

namespace ck {

// x · sigmoid(t). The exponential's argument is never positive, so nothing overflows.
CK_INLINE float times_sigmoid(float x, float t) {
  const float small = expf(-fabsf(t));
  return __fdividef(x, 1.0f + small) * (t < 0.0f ? small : 1.0f);
}

template <class X>
CK_INLINE auto silu(const X& x) {
  return map([](float v) { return times_sigmoid(v, v); }, x);
}

}  // namespace ck
