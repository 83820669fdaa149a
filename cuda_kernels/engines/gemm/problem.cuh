// What all regimes share: the types of a GEMM, where its rows lie, and the order of its tiles.
#pragma once

#include "ck/mma.cuh"
#include "ck/operand.cuh"
#include "linear/contract.h"

namespace ck::linear {

enum class Activation { none, relu, silu, gelu, gelu_tanh, swiglu, geglu };

// Each array is an `Operand`. For `x` and `weight`, kPacked means rows that start at multiples of
// 16 bytes; for the arrays of the result's shape, aligned pairs.
template <class X_, class Weight_, class Bias_, class XScale_, class WeightScale_, class Gate_,
          class Residual_, class Y_, Activation Applied, bool Fast, bool Normalizes>
struct Problem {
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
  static constexpr bool kFast = Fast, kNormalizes = Normalizes;
  static constexpr bool kScalesRows = kPresent<XScale> || Normalizes;
  static constexpr bool kGated = Applied == Activation::swiglu || Applied == Activation::geglu;
  static constexpr bool kUpcasts = sizeof(WeightElement) < sizeof(XElement);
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

struct Place {
  u32 row, column;  // in tiles
};

// Tiles that run together should share rows and columns in the L2 cache. So they go in bands of a
// few rows, each band across and the next one back.
CK_INLINE Place place_of(const Product& product, u32 tile) {
  const u32 columns = product.column_tiles, in_band = product.band * columns;
  const u32 band = tile / in_band, within = tile - band * in_band, top = band * product.band;
  const u32 height = min(static_cast<u32>(product.row_tiles) - top, product.band);
  const u32 column = within / height;
  return {top + within - column * height, band % 2 ? columns - 1 - column : column};
}

}  // namespace ck::linear
