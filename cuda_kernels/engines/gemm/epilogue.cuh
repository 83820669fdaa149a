// From accumulators to stored results, two neighbouring columns at a time.
#pragma once

#include "activation/functions.cuh"
#include "gemm/norms.cuh"

namespace ck::linear {

// x · (1 + tanh(u)) / 2, which is x · sigmoid(2u) with one special instruction instead of two.
CK_INLINE float times_half_tanh(float x, float u) {
  return fmaf(0.5f * x, quick_tanh(u), 0.5f * x);
}

// `Quick` forms are accurate relative to their argument rather than to their result.
template <Activation A, bool Quick>
CK_INLINE float activate(float x) {
  if constexpr (A == Activation::relu) {
    return x < 0.0f ? 0.0f : x;
  } else if constexpr (A == Activation::silu || A == Activation::swiglu) {
    return Quick ? times_half_tanh(x, 0.5f * x) : times_sigmoid(x, x);
  } else if constexpr (A == Activation::gelu_tanh) {
    return Quick ? times_half_tanh(x, x * fmaf(x * x, 0.0356774081f, 0.797884561f))
                 : times_tanh_distribution(x);
  } else if constexpr (A != Activation::none && Quick) {
    // atanh(erf(x / √2)) / x as a polynomial in x², fitted for the least error in Φ: 1.4e-6.
    constexpr float kFit[] = {-3.66941185e-5f, -8.78234488e-5f, 0.0363922817f, 0.797869714f};
    float sum = 1.42504844e-6f;
    CK_UNROLL
    for (int i = 0; i < 4; ++i) sum = fmaf(sum, x * x, kFit[i]);
    return times_half_tanh(x, x * sum);
  } else if constexpr (A != Activation::none) {
    return times_normal_distribution(x);
  } else {
    return x;
  }
}

template <class T>
struct alignas(2 * sizeof(T)) Two {
  T first, second;
};

// What belongs to one row of the weight.
struct ColumnTerms {
  float scale, bias;
};

// Where a row of each array of the result's shape starts.
struct RowStarts {
  const char *gate, *residual;
  char* y;
};

template <class P, bool Quick = false>
struct Epilogue {
  using Sum = typename P::Sum;
  using Y = typename P::YElement;
  using Gate = typename P::Gate;
  using Residual = typename P::Residual;

  static constexpr bool kHasColumnTerms =
      kPresent<typename P::Bias> || kPresent<typename P::WeightScale>;

  // The gate and the residual of two columns.
  struct Tail {
    Pack<typename Gate::Element, 2> gate;
    Pack<typename Residual::Element, 2> residual;
  };

  const Linear& p;

  CK_INLINE ColumnTerms column_terms(i64 weight_row) const {
    const i64 scale = weight_row * p.weight_scale.strides[0];
    return {read_value<typename P::WeightScale>(p.weight_scale, scale, 1.0f),
            read_value<typename P::Bias>(p.bias, weight_row * p.bias.step, 0.0f)};
  }

  CK_INLINE float row_scale(i64 row) const {
    if constexpr (!kPresent<typename P::XScale>) return 1.0f;
    return read_value<typename P::XScale>(p.x_scale, row_offset(p.product.leading, p.x_scale, row),
                                          1.0f);
  }

  CK_INLINE RowStarts row_starts(i64 row, i64 batch = 0) const {
    RowStarts starts{p.gate.data, p.residual.data,
                     p.y.data + batch_offset<P>(p.product, p.y, batch)};
    for_each_axis(p.product.leading, row, [&](int axis, i64 index) {
      starts.gate += index * p.gate.strides[axis];
      starts.residual += index * p.residual.strides[axis];
      starts.y += index * p.y.strides[axis];
    });
    return starts;
  }

  // Columns are given as the tile's `first` and an even `offset`; `count` of them exist from
  // `first`.
  CK_INLINE Tail tail(const RowStarts& row, i64 first, int offset, int count) const {
    return {load_two<Gate>(p.gate, row.gate, first, offset, count),
            load_two<Residual>(p.residual, row.residual, first, offset, count)};
  }

  // The sum, scaled and biased. A result in int32 passes through all of this as bits.
  static CK_INLINE float affine(Sum sum, float row_scale, ColumnTerms column) {
    if constexpr (kSame<Y, int>) return __int_as_float(sum);
    float value = static_cast<float>(sum);
    if constexpr (P::kScalesRows) value *= row_scale;
    if constexpr (kPresent<typename P::WeightScale>) value *= column.scale;
    return kPresent<typename P::Bias> ? value + column.bias : value;
  }

  // `up` counts only under a gated activation.
  static CK_INLINE float2 finish(float2 value, float2 up, const Tail& tail) {
    value = {activate<P::kActivation, Quick>(value.x), activate<P::kActivation, Quick>(value.y)};
    if constexpr (P::kGated) value = {value.x * up.x, value.y * up.y};
    if constexpr (kPresent<Gate>) value = {value.x * tail.gate[0], value.y * tail.gate[1]};
    if constexpr (kPresent<Residual>)
      value = {value.x + tail.residual[0], value.y + tail.residual[1]};
    return value;
  }

  CK_INLINE void store(const RowStarts& row, i64 first, int offset, int count, float2 value) const {
    const Two<Y> two = rounded(value);
    const i64 step = typename P::Y{p.y}.step();
    char* to = row.y + first * step + offset * step;
    if constexpr (P::Y::kAccess == Access::kPacked) {
      if (offset < count) *reinterpret_cast<Two<Y>*>(to) = two;
    } else {
      if (offset < count) P::Y::write(to, two.first);
      if (offset + 1 < count) P::Y::write(to + step, two.second);
    }
  }

  // How many of a tile's columns exist.
  CK_INLINE int columns_from(i64 first) const { return min(p.product.n - first, i64{1024}); }

 private:
  template <class O>
  static CK_INLINE auto load_two(const Array& array, const char* row, i64 first, int offset,
                                 int count) {
    Pack<typename O::Element, 2> two{};
    const i64 step = O{array}.step();
    const char* from = row + first * step + offset * step;
    if constexpr (O::kAccess == Access::kPacked) {
      if (offset < count) two.load(from);
    } else if constexpr (kPresent<O>) {
      if (offset < count) two.insert(0, O::read(from));
      if (offset + 1 < count) two.insert(1, O::read(from + step));
    }
    return two;
  }

  static CK_INLINE Two<Y> rounded(float2 value) {
    if constexpr (sizeof(Y) == 4) {
      return same_bits<Two<Y>>(value);
    } else if constexpr (sizeof(Y) == 2) {
      return same_bits<Two<Y>>(narrow_pair<Y>(value.x, value.y));
    } else {
      return same_bits<Two<Y>>(static_cast<u16>(narrow_pair<Y>(value.x, value.y)));
    }
  }
};

// The whole epilogue for a thread that holds `Rows` by `Pairs` pairs of a tile's columns, which
// `row_of(r)` and `column_of(c)` place within the tile. The second half of its pairs are the
// partners of the first. `norms` comes from `measure_rows`.
template <class P, int TileWidth, int Rows, int Pairs, class RowOf, class ColumnOf, class SumAt>
CK_INLINE void finish_tile(const Linear& p, i64 top, i64 first, const float* norms, RowOf row_of,
                           ColumnOf column_of, SumAt sum, i64 batch = 0) {
  constexpr int kResults = P::kGated ? Pairs / 2 : Pairs;
  const Epilogue<P> epilogue{p};
  const int count = epilogue.columns_from(first);
  ColumnTerms terms[Pairs][2];
  CK_UNROLL
  for (int i = 0; i < 2 * Pairs; ++i) {
    const int column = column_of(i / 2) + i % 2;
    terms[i / 2][i % 2] =
        epilogue.column_terms(TileColumns<P, TileWidth>::weight_row(p.product, first, column));
  }
  CK_UNROLL
  for (int r = 0; r < Rows; ++r) {
    const i64 row = top + row_of(r);
    if (row >= p.product.m) continue;
    const float scale = epilogue.row_scale(row) * (P::kNormalizes ? norms[row_of(r)] : 1.0f);
    const RowStarts starts = epilogue.row_starts(row, batch);
    const auto affine = [&](int c) {
      return float2{epilogue.affine(sum(r, c, 0), scale, terms[c][0]),
                    epilogue.affine(sum(r, c, 1), scale, terms[c][1])};
    };
    typename Epilogue<P>::Tail tails[kResults];  // all loaded first, since a store may alias them
    CK_UNROLL
    for (int c = 0; c < kResults; ++c) tails[c] = epilogue.tail(starts, first, column_of(c), count);
    CK_UNROLL
    for (int c = 0; c < kResults; ++c) {
      const float2 value = epilogue.finish(affine(c), affine((c + kResults) % Pairs), tails[c]);
      epilogue.store(starts, first, column_of(c), count, value);
    }
  }
}

}  // namespace ck::linear
