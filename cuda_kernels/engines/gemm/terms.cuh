// float32 on the tensor cores, with no loss: a number is the sum of three bfloat16 terms, and a
// product the sum of the six largest products of terms.
#pragma once

#include "gemm/problem.cuh"

namespace ck::linear {

constexpr int kTermColumns = 64;  // a row has this many of each term in turn
// Each term is stored this much larger than the one before, so that small ones do not underflow.
constexpr float kTermRatio = 128.0f;

// Take a term off `rest`. All but the last are cut and not rounded, so that none overflows.
CK_INLINE float take_term(float& rest, bool last) {
  const bool finite = fabsf(rest) < infinity();
  const float term = last || !finite ? rest : __uint_as_float(__float_as_uint(rest) & 0xffff0000);
  rest = finite ? (rest - term) * kTermRatio : 0.0f;
  return term;
}

template <class P>
constexpr int kProducts = P::kXTerms == 1 ? P::kWeightTerms : 6;

// What a step of the main loop multiplies.
template <class P>
struct TermPair {
  int x, weight, run;

  CK_INLINE explicit TermPair(u32 step) : run(step / kProducts<P>) {
    const int nibble = 4 * (step % kProducts<P>);
    x = 0x211000 >> nibble & 3, weight = 0x010210 >> nibble & 3;
  }

  // In steps along the operands' rows.
  CK_INLINE int x_step() const { return run * P::kXTerms + x; }
  CK_INLINE int weight_step() const { return run * P::kWeightTerms + weight; }

  // An infinite operand is all in its first term. Times the other's zero terms it would give NaN.
  CK_INLINE void add(float& acc, float part) const {
    if constexpr (kProducts<P> == 1) {
      acc += part;
    } else {
      const int order = x + weight;
      const float scale = order == 0   ? 1.0f
                          : order == 1 ? 1 / kTermRatio
                                       : 1 / (kTermRatio * kTermRatio);
      if (order == 0 || part == part) acc = fmaf(part, scale, acc);
    }
  }
};

}  // namespace ck::linear
