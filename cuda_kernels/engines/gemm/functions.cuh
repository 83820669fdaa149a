// What an epilogue makes of the sums: a function of one element. `fuse` writes others like this
// one.
//
// What depends only on a column or a row is computed once for it, as `Words`: floats, or the bits
// of other types. Under `normalize`, a row's first word is then multiplied by its inverse RMS.
// On Hopper, a function without results may `fold` a tile's rows instead; see loss/log_sums.cu.
#pragma once

#include "activation/functions.cuh"
#include "gemm/problem.cuh"

namespace ck::linear {

template <int Count>
struct Words {
  float at[most(Count, 1)];
};

// A function's result after the first. It comes `Index`-th among the function's other arrays too.
template <int Index, class O, bool Boxed = false>
struct OtherResult {
  using Y = O;
  static constexpr int kIndex = Index;
  static constexpr bool kBoxed = Boxed;  // TMA can write it, by these maps
  const TensorMap *map, *rest_map;
};

template <Activation A, bool Quick>
CK_INLINE float activate(float x) {
  if constexpr (A == Activation::relu) {
    return x < 0.0f ? 0.0f : x;
  } else if constexpr (A == Activation::silu || A == Activation::swiglu) {
    return Quick ? quick_silu(x) : times_sigmoid(x, x);
  } else if constexpr (A == Activation::gelu_tanh || A == Activation::geglu_tanh) {
    return Quick ? quick_gelu_tanh(x) : times_tanh_distribution(x);
  } else if constexpr (A != Activation::none) {
    return Quick ? quick_gelu(x) : times_normal_distribution(x);
  } else {
    return x;
  }
}

// That of `linear` itself.
template <class P, bool Quick>
struct Standard {
  static constexpr bool kScaled = kPresent<typename P::WeightScale> && !P::kWeightScalesAlongK;
  static constexpr bool kBiased = kPresent<typename P::Bias>;
  static constexpr int kColumnWords = 2 * (kScaled || kBiased), kRowWords = P::kScalesRows;
  static constexpr int kResults = 1, kArrays = 0;

  // The arrays of the result's shape beside `gate`, `residual` and `y`.
  static CK_INLINE const Array& array(const Linear& p, int) { return p.y; }
  template <class Visit>
  static CK_INLINE void for_each_other(const Linear&, Visit) {}

  static CK_INLINE Words<kColumnWords> of_column(const Linear& p, i64 weight_row, i64 batch) {
    if constexpr (kColumnWords) {
      const i64 scale = weight_row * p.weight_scale.strides[0] +
                        batch_offset<P>(p.product, p.weight_scale, batch);
      const i64 bias = weight_row * p.bias.step + batch_offset<P>(p.product, p.bias, batch);
      return {kScaled ? read_value<typename P::WeightScale>(p.weight_scale, scale, 1.0f) : 1.0f,
              read_value<typename P::Bias>(p.bias, bias, 0.0f)};
    }
    return {};
  }

  static CK_INLINE Words<kRowWords> of_row(const Linear& p, i64 row, i64) {
    if constexpr (!kPresent<typename P::XScale> || P::kXScalesAlongK) return {1.0f};
    const i64 offset = row_offset(p.product.leading, p.x_scale, row);
    return {read_value<typename P::XScale>(p.x_scale, offset, 1.0f)};
  }

  // `e` is an `Epilogue::Element`.
  template <class Element>
  static CK_INLINE Words<kResults> apply(const Linear&, const Element& e) {
    if constexpr (kSame<typename P::YElement, int>) return {__int_as_float(e.sums[0])};
    const auto affine = [&](int half) {
      float value = static_cast<float>(e.sums[half]);
      if constexpr (P::kScalesRows) value *= e.row.at[0];
      if constexpr (kScaled) value *= e.columns[half].at[0];
      if constexpr (kBiased) value += e.columns[half].at[1];
      return value;
    };
    float value = activate<P::kActivation, Quick>(affine(0));
    if constexpr (P::kGated) value *= affine(1);
    if constexpr (kPresent<typename P::Gate>) value *= e.gate;
    if constexpr (kPresent<typename P::Residual>) value += e.residual;
    return {value};
  }
};

template <class P, bool Quick = false>
using FunctionOf = Either<kSame<typename P::Fused, void>, Standard<P, Quick>, typename P::Fused>;

}  // namespace ck::linear
