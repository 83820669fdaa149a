// What all regimes share: the types of a GEMM, and where its rows lie.
#pragma once

#include "ck/mma.cuh"
#include "ck/operand.cuh"
#include "linear/contract.h"

namespace ck::linear {

// Under `halves`, a fused function takes two sums for each result, as the gated ones do.
enum class Activation { none, relu, silu, gelu, gelu_tanh, swiglu, geglu, geglu_tanh, halves };

// What the offsets of a grouped GEMM cut into its batches: the rows of x and y, or k.
enum class Grouping { none, rows, depth };

// A scale that changes `AlongK` cannot wait for the epilogue. Weights of uint8 are pairs of 4-bit
// codes; see weights.cuh.
template <bool XScalesAlongK = false, bool WeightScalesAlongK = false, bool Zeros = false,
          Grouping Grouped = Grouping::none, class Offsets_ = Operand<int, Access::kAbsent>>
struct Kind {
  static constexpr bool kXScalesAlongK = XScalesAlongK, kWeightScalesAlongK = WeightScalesAlongK;
  static constexpr bool kZeros = Zeros;
  static constexpr bool kGroupsRows = Grouped == Grouping::rows;
  static constexpr bool kGroupsDepth = Grouped == Grouping::depth;
  using Offsets = Offsets_;
};

// Each array is an `Operand`. For `x` and `weight`, kPacked means rows that start at multiples of
// 16 bytes; for the arrays of the result's shape, aligned pairs. An operand with several `Terms` is
// a copy that repack.cu has split. `Fused` is a function as in functions.cuh, with its `Params`.
template <class X_, class Weight_, class Bias_, class XScale_, class WeightScale_, class Gate_,
          class Residual_, class Y_, Activation Applied, bool Fast, bool Normalizes,
          bool Batched = false, int XTerms = 1, int WeightTerms = 1, class Fused_ = void,
          class Params_ = Linear, class Kind_ = Kind<>>
struct Problem : Kind_ {
  using Fused = Fused_;
  using Params = Params_;
  using X = X_;
  using Weight = Weight_;
  using Bias = Bias_;
  using XScale = XScale_;
  using WeightScale = WeightScale_;
  using Gate = Gate_;
  using Residual = Residual_;
  using Y = Y_;
  using XElement = typename X::Element;
  using WeightElement = typename Weight::Element;
  using YElement = typename Y::Element;
  using Sum = SumOf<XElement>;

  static constexpr Activation kActivation = Applied;
  static constexpr bool kFast = Fast, kNormalizes = Normalizes, kBatched = Batched;
  static constexpr int kXTerms = XTerms, kWeightTerms = WeightTerms;
  static constexpr bool kScalesRows = (kPresent<XScale> && !Kind_::kXScalesAlongK) || Normalizes;
  static constexpr bool kGated = Applied >= Activation::swiglu;
  static constexpr bool kUpcasts = sizeof(WeightElement) < sizeof(XElement);
  static constexpr bool kNibbles = kSame<WeightElement, u8>;
  // Scales along k go into weights as they are upcast, or else into each 128 of k's sums.
  static constexpr bool kDequantizes = kUpcasts && Kind_::kWeightScalesAlongK;
  static constexpr bool kScalesBlocks =
      !kUpcasts && (Kind_::kXScalesAlongK || Kind_::kWeightScalesAlongK);
};

// The type that weights have by the time they are multiplied.
template <class P>
using MultipliedWeight = Either<P::kUpcasts, typename P::XElement, typename P::WeightElement>;

// A tile takes `Columns` rows of the weight. Under a gated activation its first half are gates and
// its second half their partners, so that one thread ends with both.
template <class P, int Columns>
struct TileColumns {
  static constexpr int kResults = P::kGated ? Columns / 2 : Columns;

  static CK_INLINE i64 weight_row(const Product& product, i64 first, int column) {
    const bool up = column >= kResults;
    return min(first + column - up * kResults, product.n - 1) + up * product.n;
  }
};

// From an array's first matrix to another of the batch, in bytes.
template <class P>
CK_INLINE i64 batch_offset(const Product& product, const Array& array, i64 batch) {
  i64 offset = 0;
  if constexpr (P::kGroupsRows || P::kGroupsDepth) {
    offset = batch * array.strides[1];
  } else if constexpr (P::kBatched) {
    for_each_axis(product.batches, batch,
                  [&](int axis, i64 index) { offset += index * array.strides[axis + 1]; });
  }
  return offset;
}

}  // namespace ck::linear
