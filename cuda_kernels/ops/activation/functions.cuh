// The activations of one number, accurate relative to their result.
#pragma once

#include "ck/numbers.cuh"

namespace ck {

// x · sigmoid(t). The exponential's argument is never positive, so nothing overflows.
CK_INLINE float times_sigmoid(float x, float t) {
  const float small = expf(-fabsf(t));
  return x * quick_inverse(1.0f + small) * (t < 0.0f ? small : 1.0f);
}

// Φ(-|x|) is exp(-x²/2) times a slowly varying function. That is a polynomial in 1 / (1 + 0.3 |x|),
// fitted for the least relative error, 1.7e-7, up to where the exponential vanishes. erfcf would
// take more time than the memory does.
CK_INLINE float times_normal_distribution(float x) {
  constexpr float kFit[] = {0.0354240084f, -0.156159504f, 0.204558452f, -0.052035403f,
                            0.127692424f,  0.100175775f,  0.12071216f,  0.119632006f};
  const float t = quick_inverse(fmaf(fabsf(x), 0.3f, 1.0f));
  float sum = kFit[0];
  CK_UNROLL
  for (int i = 1; i < 8; ++i) sum = fmaf(sum, t, kFit[i]);
  const float tail = sum * t * quick_exp2(x * x * (-0.5f * kLog2E));
  return x * (x < 0.0f ? tail : 1.0f - tail);
}

// GELU's tanh form: (1 + tanh(u)) / 2 is sigmoid(2u).
CK_INLINE float times_tanh_distribution(float x) {
  return times_sigmoid(x, x * fmaf(x * x, 0.0713548163f, 1.59576912f));
}

// The quick forms are accurate relative to their argument rather than to their result. They use
// x · (1 + tanh(u)) / 2, which is x · sigmoid(2u) with one special instruction instead of two.
CK_INLINE float times_half_tanh(float x, float u) {
  return fmaf(0.5f * x, quick_tanh(u), 0.5f * x);
}

CK_INLINE float quick_silu(float x) { return times_half_tanh(x, 0.5f * x); }

CK_INLINE float quick_gelu_tanh(float x) {
  return times_half_tanh(x, x * fmaf(x * x, 0.0356774081f, 0.797884561f));
}

CK_INLINE float quick_gelu(float x) {
  // atanh(erf(x / √2)) / x as a polynomial in x², fitted for the least error in Φ: 1.4e-6.
  constexpr float kFit[] = {-3.66941185e-5f, -8.78234488e-5f, 0.0363922817f, 0.797869714f};
  float sum = 1.42504844e-6f;
  CK_UNROLL
  for (int i = 0; i < 4; ++i) sum = fmaf(sum, x * x, kFit[i]);
  return times_half_tanh(x, x * sum);
}

}  // namespace ck
