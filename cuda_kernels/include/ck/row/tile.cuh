// A tile is one thread's share of a row: `kPacks` packs of `kVector` neighbouring columns.
// Arithmetic on tiles is elementwise, and a plain number stands for a tile of that number.
#pragma once

#include "ck/pack.cuh"

namespace ck {

// Who shares a segment of a row.
enum class Team {
  kLanes,    // some lanes of a warp; a reduction needs the segment to be the whole row
  kBlock,    // a block has the whole row
  kCluster,  // each block of a cluster has a segment
  kLoop,     // a block goes through all segments, once for each reduction and once to store
};

// In `Ragged` rows the first and the last pack may be partly outside the row. A `Deep` layout has
// more than three leading axes, or 2^32 rows or more.
template <Team Sharing, int Vector, int Packs, int Threads, int Registers, bool Ragged,
          bool Deep = false>
struct Shape {
  static constexpr Team kTeam = Sharing;
  static constexpr int kVector = Vector;
  static constexpr int kPacks = Packs;
  static constexpr int kThreads = Threads;  // at most
#ifdef CK_SPILLED                           // the build helper's second attempt
  static constexpr int kRegisters = Threads > 256 ? 65536 / Threads : 255;
#else
  static constexpr int kRegisters = Registers;
#endif
  static constexpr bool kRagged = Ragged;
  static constexpr bool kDeep = Deep;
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

// `f` of the matching elements of a tile and of further tiles or numbers.
template <class F, class First, class... Others>
CK_INLINE auto map(F f, const First& first, const Others&... others) {
  return generate<typename First::Shape>(
      [&](int slot, int i) { return f(first(slot, i), at(others, slot, i)...); });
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
