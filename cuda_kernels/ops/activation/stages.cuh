#pragma once

#include "activation/functions.cuh"
#include "ck/row/engine.cuh"

namespace ck {

template <class X>
CK_INLINE auto silu(const X& x) {
  return map([](float v) { return times_sigmoid(v, v); }, x);
}

template <bool Approximate, class X>
CK_INLINE auto gelu(const X& x) {
  const auto one = [](float v) {
    return Approximate ? times_tanh_distribution(v) : times_normal_distribution(v);
  };
  return map(one, x);
}

}  // namespace ck
