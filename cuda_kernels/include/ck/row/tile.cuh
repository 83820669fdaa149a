// A tile is one thread's share of a row: `kPacks` vectors of `kVector` neighbouring columns.
// Arithmetic on tiles is elementwise, and a plain number stands for a tile of that number.
#pragma once

#include "ck/pack.cuh"

namespace ck {

// Who shares a segment of a row.
enum class Team {
  kLanes,    // some lanes of a warp; a reduction needs the segment to be the whole row
  kBlock,    // a block has the whole row
  kCluster,  // each block of a cluster has a segment
  kLoop,     // blocks go through all segments, once for each reduction and once to store
};

enum Traits {
  kPlain = 0,
  kRaggedRows = 1,   // the first and the last vector may be partly outside the row
  kDeepLayout = 2,   // more than three leading axes, or 2^32 rows or more
  kPairedSlots = 4,  // each odd slot holds the columns `rows.half` after those of the slot before
  kFrugalUse = 8,    // registers are short, so weights are loaded late
  kPrefetch = 16,    // blocks are too few to keep memory busy, so each fetches a later row too
  kFewRows = 32,     // the time is mostly latency
  kFullBlock = 64,   // the row fills the block exactly
};

constexpr i64 kWholeRow = 0;  // as a number of columns in a group

// With a transposed input a block takes a band of rows, each with `BandLanes` of its lanes, which
// then stand for the block in what `Team` says. Given the rows' `Width`, a thread takes whole rows,
// one after another.
template <Team Sharing, int Vector, int Packs, int Threads, int Registers, int With = kPlain,
          int BandLanes = 0, int Width = 0>
struct Shape {
  static constexpr int kBandLanes = BandLanes, kWidth = Width;
  static constexpr Team kTeam = Sharing;
  static constexpr int kVector = Vector;
  static constexpr int kPacks = Packs;
  static constexpr int kThreads = Threads;  // at most
  static constexpr int kRegisters = least(Registers + CK_SPILLED, least(65536 / Threads, 255));
  static constexpr bool kRagged = With & kRaggedRows;
  static constexpr bool kDeep = With & kDeepLayout;
  static constexpr bool kFrugal = With & kFrugalUse;
  static constexpr bool kPrefetching = With & kPrefetch;
  static constexpr bool kFew = With & kFewRows;
  static constexpr bool kFull = With & kFullBlock;
  static constexpr bool kPaired = With & kPairedSlots;
};

template <class S, class T = float>
struct Tile {
  using Shape = S;
  T values[S::kPacks][S::kVector];
  CK_INLINE T operator()(int slot, int i) const { return values[slot][i]; }
};

// A tile as it was loaded, which takes fewer registers than its floats would.
template <class S, class T>
struct Loaded {
  using Shape = S;
  Pack<T, S::kVector> packs[S::kPacks];
  CK_INLINE auto operator()(int slot, int i) const { return packs[slot][i]; }
};

// A tile that is loaded when `map` uses it.
template <class S, class Load>
struct Deferred {
  using Shape = S;
  Load load;
};

template <class S, class Load>
CK_INLINE Deferred<S, Load> defer(Load load) {
  return {load};
}

template <class T>
CK_INLINE const T& ready(const T& tile) {
  return tile;
}
template <class S, class Load>
CK_INLINE auto ready(const Deferred<S, Load>& tile) {
  return tile.load();
}

// What an optional array that was not given loads as.
struct Nothing {};
template <class T>
constexpr bool kGiven = !kSame<T, Nothing>;

template <class T, class = typename T::Shape>
CK_INLINE auto at(const T& tile, int slot, int i) {
  return tile(slot, i);
}
CK_INLINE float at(float number, int, int) { return number; }

template <class S, class F>
CK_INLINE auto generate(F f) {
  Tile<S, decltype(f(0, 0))> result;
  CK_UNROLL
  for (int slot = 0; slot < S::kPacks; ++slot) {
    CK_UNROLL
    for (int i = 0; i < S::kVector; ++i) result.values[slot][i] = f(slot, i);
  }
  return result;
}

template <class S, class T>
CK_INLINE auto filled(T value) {
  return generate<S>([=](int, int) { return value; });
}

// One slot of a tile, rounded to T.
template <class T, class Values>
CK_INLINE auto pack_of(const Values& tile, int slot) {
  using S = typename Values::Shape;
  if constexpr (kSame<Values, Loaded<S, T>>) {
    return tile.packs[slot];
  } else {
    return Pack<T, S::kVector>::of([&](int i) { return tile(slot, i); });
  }
}

template <class T, class Values>
CK_INLINE auto rounded_to(const Values& tile) {
  Loaded<typename Values::Shape, T> result;
  CK_UNROLL
  for (int slot = 0; slot < Values::Shape::kPacks; ++slot)
    result.packs[slot] = pack_of<T>(tile, slot);
  return result;
}

// Give a tile of either kind new values.
template <class S, class T>
CK_INLINE void assign(Loaded<S, T>& tile, const Tile<S>& values) {
  tile = rounded_to<T>(values);
}
template <class S>
CK_INLINE void assign(Tile<S>& tile, const Tile<S>& values) {
  tile = values;
}

template <class Values>
CK_INLINE auto nan_unless(bool valid, const Values& tile) {
  return generate<typename Values::Shape>(
      [&](int slot, int i) -> float { return valid ? tile(slot, i) : not_a_number(); });
}

// `f` of the matching elements of a tile and of further tiles or numbers.
template <class F, class First, class... Others>
CK_INLINE auto map(F f, const First& first, const Others&... others) {
  const auto apply = [&](const auto&... tiles) {
    return generate<typename First::Shape>(
        [&](int slot, int i) { return f(at(tiles, slot, i)...); });
  };
  return apply(ready(first), ready(others)...);
}

#define CK_TILE_OPERATOR(symbol)                                   \
  template <class A, class B, class = typename A::Shape>           \
  CK_INLINE auto operator symbol(const A& a, const B& b) {         \
    return map([](float x, float y) { return x symbol y; }, a, b); \
  }                                                                \
  template <class B, class = typename B::Shape>                    \
  CK_INLINE auto operator symbol(float a, const B& b) {            \
    return map([a](float y) { return a symbol y; }, b);            \
  }
CK_TILE_OPERATOR(+)
CK_TILE_OPERATOR(-)
CK_TILE_OPERATOR(*)
CK_TILE_OPERATOR(/)
#undef CK_TILE_OPERATOR

}  // namespace ck
