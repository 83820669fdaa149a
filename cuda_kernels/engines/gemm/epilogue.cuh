// From accumulators to stored results, two neighbouring columns at a time.
#pragma once

#include "gemm/functions.cuh"
#include "gemm/norms.cuh"
#include "gemm/weights.cuh"

namespace ck::linear {

template <class T>
struct alignas(2 * sizeof(T)) Two {
  T first, second;
};

// Of a function's `Words`.
template <class Y>
CK_INLINE Two<Y> rounded(float first, float second) {
  if constexpr (sizeof(Y) == 4) {
    return same_bits<Two<Y>>(float2{first, second});
  } else if constexpr (!kSmallFloat<Y>) {
    return {narrow<Y>(__float_as_int(first)), narrow<Y>(__float_as_int(second))};
  } else {
    using Bits = Either<sizeof(Y) == 2, u32, u16>;
    return same_bits<Two<Y>>(static_cast<Bits>(narrow_pair<Y>(first, second)));
  }
}

// Columns are given as the tile's `first` and an even `offset`; `count` of them exist from `first`.
template <class P, bool Quick = false>
struct Epilogue {
  using Function = FunctionOf<P, Quick>;
  using Sum = typename P::Sum;
  using Gate = typename P::Gate;
  using Residual = typename P::Residual;
  using ColumnWords = Words<Function::kColumnWords>;
  using RowWords = Words<Function::kRowWords>;

  // Where a row of each array of the result's shape starts.
  struct RowStarts {
    const char *gate, *residual;
    char *y, *others[most(Function::kArrays, 1)];
  };

  // The gate and the residual of two columns.
  struct Tail {
    RunOf<typename Gate::Element, 2> gate;
    RunOf<typename Residual::Element, 2> residual;
  };

  // All that a function may need for one result. The second halves count only if it is gated.
  struct Element {
    Sum sums[2];
    ColumnWords columns[2];
    RowWords row;
    decltype(widen(typename Gate::Element{})) gate;
    decltype(widen(typename Residual::Element{})) residual;
    const RowStarts& starts;
    i64 column;  // never past the last
  };

  struct Results {
    Words<Function::kResults> first, second;
  };

  const typename P::Params& p;

  CK_INLINE ColumnWords of_column(i64 weight_row, i64 batch) const {
    return Function::of_column(p, weight_row, batch);
  }
  CK_INLINE RowWords of_row(i64 row, i64 batch) const { return Function::of_row(p, row, batch); }

  // `Flat` promises that the rows have one axis, and that this one exists.
  template <bool Flat = false>
  CK_INLINE RowStarts row_starts(i64 row, i64 batch) const {
    const auto start = [&](const Array& array) {
      return array.data + batch_offset<P>(p.product, array, batch);
    };
    RowStarts starts{start(p.gate), start(p.residual), start(p.y)};
    CK_UNROLL
    for (int i = 0; i < Function::kArrays; ++i) starts.others[i] = start(Function::array(p, i));
    const auto move = [&](int axis, i64 index) {
      starts.gate += index * p.gate.strides[axis];
      starts.residual += index * p.residual.strides[axis];
      starts.y += index * p.y.strides[axis];
      CK_UNROLL
      for (int i = 0; i < Function::kArrays; ++i)
        starts.others[i] += index * Function::array(p, i).strides[axis];
    };
    Flat ? move(0, u32(row)) : for_each_axis(p.product.leading, row, move);
    return starts;
  }

  CK_INLINE Tail tail(const RowStarts& row, i64 first, int offset, int count) const {
    return {load_two<Gate>(p.gate, row.gate, first, offset, count),
            load_two<Residual>(p.residual, row.residual, first, offset, count)};
  }

  // `sum(half, i)` and `words(half, i)` are those of the pair's `i`-th column.
  template <class SumOf, class WordsOf>
  CK_INLINE Results finish(SumOf sum, WordsOf words, const RowWords& row, const Tail& tail,
                           const RowStarts& starts, i64 column) const {
    const auto one = [&](int i) {
      return Function::apply(p, Element{{sum(0, i), sum(P::kGated, i)},
                                        {words(0, i), words(P::kGated, i)},
                                        row,
                                        widen(tail.gate.element(i)),
                                        widen(tail.residual.element(i)),
                                        starts,
                                        min(column + i, p.product.n - 1)});
    };
    return {one(0), one(1)};
  }

  CK_INLINE void store_first(const RowStarts& row, i64 first, int offset, int count,
                             const Results& two) const {
    store_two<typename P::Y, 0>(p.y, row.y, first, offset, count, two);
  }

  template <class Other>
  CK_INLINE void store_other(const RowStarts& row, i64 first, int offset, int count,
                             const Results& two) const {
    store_two<typename Other::Y, Other::kIndex + 1>(
        Function::array(p, Other::kIndex), row.others[Other::kIndex], first, offset, count, two);
  }

  CK_INLINE void store(const RowStarts& row, i64 first, int offset, int count,
                       const Results& two) const {
    store_first(row, first, offset, count, two);
    Function::for_each_other(
        p, [&](auto other) { store_other<decltype(other)>(row, first, offset, count, two); });
  }

  // How many of a tile's columns exist.
  CK_INLINE int columns_from(i64 first) const { return min(p.product.n - first, i64{1024}); }

 private:
  template <class O>
  static CK_INLINE auto load_two(const Array& array, const char* row, i64 first, int offset,
                                 int count) {
    RunOf<typename O::Element, 2> two{};
    const i64 step = O{array}.step();
    const char* from = row + first * step + offset * step;
    if constexpr (O::kAccess == Access::kPacked && two.kSize == 1) {
      if (offset < count) two.words[0] = *reinterpret_cast<const u16*>(from);
    } else if constexpr (O::kAccess == Access::kPacked) {
      if (offset < count) two.load(from);
    } else if constexpr (kPresent<O>) {
      if (offset < count) two.insert(0, O::read(from));
      if (offset + 1 < count) two.insert(1, O::read(from + step));
    }
    return two;
  }

  template <class O, int Index>
  static CK_INLINE void store_two(const Array& array, char* row, i64 first, int offset, int count,
                                  const Results& results) {
    auto two = rounded<typename O::Element>(results.first.at[Index], results.second.at[Index]);
    const i64 step = O{array}.step();
    char* to = row + first * step + offset * step;
    if constexpr (O::kAccess == Access::kPacked) {
      if (offset < count) *reinterpret_cast<decltype(two)*>(to) = two;
    } else {
      if (offset < count) O::write(to, two.first);
      if (offset + 1 < count) O::write(to + step, two.second);
    }
  }
};

// The whole epilogue for a thread that holds `Rows` by `Pairs` pairs of a tile's columns, which
// `row_of(r)` and `column_of(c)` place within the tile. The second half of its pairs are the
// partners of the first. `norms` comes from `measure_rows`.
template <class P, int TileWidth, int Rows, int Pairs, bool Flat = false, class RowOf,
          class ColumnOf, class SumAt>
CK_INLINE void finish_tile(const typename P::Params& p, i64 top, i64 bottom, i64 first,
                           const float* norms, RowOf row_of, ColumnOf column_of, SumAt sum,
                           i64 batch) {
  constexpr int kResults = P::kGated ? Pairs / 2 : Pairs;
  const Epilogue<P> epilogue{p};
  const int count = epilogue.columns_from(first);
  typename Epilogue<P>::ColumnWords columns[Pairs][2];
  CK_UNROLL
  for (int i = 0; i < 2 * Pairs; ++i) {
    const int column = column_of(i / 2) + i % 2;
    columns[i / 2][i % 2] =
        epilogue.of_column(TileColumns<P, TileWidth>::weight_row(p.product, first, column), batch);
  }
  CK_UNROLL
  for (int r = 0; r < Rows; ++r) {
    const i64 row = top + row_of(r);
    if (row >= bottom) continue;
    auto words = epilogue.of_row(row, batch);
    if (P::kNormalizes) words.at[0] *= norms[row_of(r)];
    const auto starts = epilogue.template row_starts<Flat>(row, batch);
    typename Epilogue<P>::Tail tails[kResults];  // all loaded first, since a store may alias them
    CK_UNROLL
    for (int c = 0; c < kResults; ++c) tails[c] = epilogue.tail(starts, first, column_of(c), count);
    CK_UNROLL
    for (int c = 0; c < kResults; ++c) {
      const auto two =
          epilogue.finish([&](int half, int i) { return sum(r, c + half * kResults, i); },
                          [&](int half, int i) { return columns[c + half * kResults][i]; }, words,
                          tails[c], starts, first + column_of(c));
      epilogue.store(starts, first, column_of(c), count, two);
    }
  }
}

}  // namespace ck::linear
