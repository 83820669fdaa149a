// Loads, reductions and stores of fused code, in which a value may have only some of the columns.
#pragma once

#include "ck/math.cuh"
#include "ck/row/engine.cuh"

namespace ck {

// What a plan knows of its `Rows`, so that the compiler can shorten the way to the first load. 0 is
// unknown. Rows may have one segment each, or there may be one row of many segments.
template <int Axes, int Lanes, int Span, bool OneSegment, bool OneRow>
struct Known {
  static CK_INLINE decltype(auto) of(const Rows& given) {
    if constexpr (Axes == 0) {
      return given;
    } else {
      Rows rows = given;
      rows.axes = Axes, rows.lanes = Lanes;
      if (Span) rows.span = Span;
      if (OneSegment || OneRow) rows.segments = {1 + OneRow, 0, 0};  // so every quotient is 0
      return rows;
    }
  }
};

struct AllColumns {};

struct Columns {
  i64 first, end;
};

template <class R>
CK_INLINE auto span_in(const R& row, int slot, AllColumns) {
  return row.span(slot);
}

template <class R>
CK_INLINE Span<R::V, true> span_in(const R& row, int slot, Columns window) {
  const auto whole = row.span(slot);
  const auto within = [&](i64 column) -> int {
    return min(max(column - row.column(slot), i64{0}), i64{R::V});
  };
  const int low = max(R::Shape::kRagged ? whole.low : 0, within(window.first));
  const int high = min(whole.high, within(window.end));
  return {whole.offset, low, low < high ? high : 0};
}

template <class R, class From>
CK_INLINE auto load_in(const R& row, const From& from, const char* start, Columns window) {
  Loaded<typename R::Shape, typename From::Element> tile{};
  load_packs<false>(tile.packs, from, start + row.origin() * from.step(),
                    [&](int slot) { return span_in(row, slot, window); });
  return tile;
}

// The window must start at column 0.
template <class R, class To, class Values>
CK_INLINE void store_in(const R& row, const To& to, const Values& tile, Columns window) {
  if (!row.storing()) return;
  char* const origin = row.start(to) + row.origin() * to.step();
  CK_UNROLL
  for (int slot = 0; slot < R::P; ++slot)
    store_pack(to, origin, span_in(row, slot, window), pack_of<typename To::Element>(tile, slot));
}

// As `generate`, but a slot at a time. Given all of a costly function at once, the compiler runs
// short of registers, and holds a load back until halfway.
template <class R, class Element>
CK_INLINE auto generate_in_turn(const R& row, Element element) {
  Tile<typename R::Shape, decltype(element(0, 0))> tile{};
  CK_UNROLL
  for (int slot = 0; slot < R::P; ++slot) {
    if (!row.span(slot).any()) continue;
    CK_UNROLL
    for (int i = 0; i < R::V; ++i) tile.values[slot][i] = element(slot, i);
  }
  return tile;
}

// Combine this thread's `element(slot, i)` within a window, by a `math::Reduction`.
template <class R, class Op, class Window, class Element>
CK_INLINE auto fold_in(const R& row, Op op, Window window, Element element) {
  using T = decltype(op.value(op.identity()));
  T total = op.neutral;
  CK_UNROLL
  for (int slot = 0; slot < R::P; ++slot) {
    const auto span = span_in(row, slot, window);
    constexpr bool kTiny = R::Shape::kWidth > 0;
    if (!span.kRagged && !span.any()) continue;
    T values[R::V];
    CK_UNROLL
    for (int i = 0; i < R::V; ++i) values[i] = element(slot, i);
    if (span.kRagged && !span.all()) {
      CK_UNROLL
      for (int i = 0; i < R::V; ++i) values[i] = span.has(i) ? values[i] : T(op.neutral);
    }
    CK_UNROLL
    for (int i = 0; i < R::V; ++i) {
      if (!kTiny || span.has(i)) total = op.f(total, values[i]);
    }
  }
  return total;
}

template <class R, class Op, class T>
CK_INLINE T over_row(R& row, Op op, T own) {
  return op.value(row.reduce(op, op.state(own)));
}

// Two reductions of 32 bits or fewer, for the cost of one.
template <class A, class B>
struct Both {
  using State = float2;
  A first;
  B second;

  CK_INLINE float2 identity() const { return {first.identity(), second.identity()}; }
  CK_INLINE float2 combine(float2 a, float2 b) const {
    return {first.combine(a.x, b.x), second.combine(a.y, b.y)};
  }
};

template <class R, class A, class B, class T, class U>
CK_INLINE void over_row(R& row, A first, T& one, B second, U& other) {
  const float2 totals =
      row.reduce(Both<A, B>{first, second}, {first.state(one), second.state(other)});
  one = first.value(totals.x), other = second.value(totals.y);
}

}  // namespace ck
