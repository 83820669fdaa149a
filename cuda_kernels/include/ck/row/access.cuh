// Moving a thread's vectors between an array and registers, by the quickest way its layout allows.
#pragma once

#include "ck/operand.cuh"

namespace ck {

// Where a vector of N starts, in columns, and which of its elements exist: from `low` up to `high`.
// Unless `Ragged`, that is all or none.
template <int N, bool Ragged>
struct Span {
  static constexpr int kLength = N;
  static constexpr bool kRagged = Ragged;

  int offset, low, high;

  CK_INLINE bool any() const { return high > 0; }
  CK_INLINE bool all() const { return Ragged ? low <= 0 && high >= N : any(); }
  CK_INLINE bool has(int i) const { return Ragged ? i >= low && i < high : any(); }
};

template <class From, class S>
CK_INLINE auto gather(const From& from, const char* origin, S span) {
  Pack<typename From::Element, S::kLength> pack{};
  const char* place = origin + span.offset * from.step();
  CK_UNROLL
  for (int i = 0; i < S::kLength; ++i) {
    if (span.has(i)) pack.insert(i, From::read(place + i * from.step()));
  }
  return pack;
}

// Load the vector at `span_of(slot)`, counted from `origin`, for each slot. Elements that do not
// exist load as anything. With `OneTest`, a thread near either end of the array gathers all its
// vectors, which suits arrays that have few such threads; later slots must lie further on.
template <bool OneTest, class T, int N, int Slots, class From, class Spans>
CK_INLINE void load_packs(Pack<T, N> (&packs)[Slots], const From& from, const char* origin,
                          Spans span_of) {
  constexpr int kSize = sizeof(T);
  constexpr bool kLoose = From::kAccess == Access::kLoose;
  if constexpr (!From::kContiguous) {
    CK_UNROLL
    for (int slot = 0; slot < Slots; ++slot) packs[slot] = gather(from, origin, span_of(slot));
  } else if constexpr (!kLoose && !decltype(span_of(0))::kRagged) {
    CK_UNROLL
    for (int slot = 0; slot < Slots; ++slot) {
      if (span_of(slot).any()) packs[slot].load(origin + span_of(slot).offset * i64{kSize});
    }
  } else {
    // A chunk may reach past the row as long as it stays within the array. All chunks are asked
    // for before any is used, so that they are in flight together.
    constexpr int kReach = kLoose ? Window<T, N>::kBytes : Pack<T, N>::kBytes;
    const i64 from_data = origin - from.array.data;
    const int first = max(from.array.begin - from_data, -(1ll << 30));
    const int last = min(from.array.end - from_data, 1ll << 30) - kReach;
    const auto shift = [&](int slot) -> int {
      const u32 address = reinterpret_cast<u64>(origin) + span_of(slot).offset * kSize;
      return kLoose ? address % Pack<T, N>::kChunk : 0;
    };
    const auto bytes = [&](int slot) { return span_of(slot).offset * kSize - shift(slot); };
    const auto inside = [&](int slot) { return bytes(slot) >= first && bytes(slot) <= last; };

    const auto near_end = [&](int slot) { return span_of(slot).any() && !inside(slot); };
    const bool careful = !OneTest || bytes(0) < first || bytes(Slots - 1) > last;
    Window<T, N> windows[Slots] = {};
    CK_UNROLL
    for (int slot = 0; slot < Slots; ++slot) {
      if (!span_of(slot).any() || (OneTest ? careful : near_end(slot))) continue;
      kLoose ? windows[slot].load(origin + bytes(slot)) : packs[slot].load(origin + bytes(slot));
    }
    CK_UNROLL
    for (int slot = 0; slot < Slots * kLoose; ++slot) packs[slot] = windows[slot].pack(shift(slot));
    if (careful) {
      CK_UNROLL
      for (int slot = 0; slot < Slots; ++slot) {
        if (OneTest || near_end(slot)) packs[slot] = gather(from, origin, span_of(slot));
      }
    }
  }
}

// Without this the scheduler delays a load until the reduction ahead of its use is done.
CK_INLINE void hold_loads_here() { __syncwarp(); }

template <class To, class P, class S>
CK_INLINE void store_pack(const To& to, char* origin, S span, const P& pack) {
  constexpr int N = S::kLength, kHalf = P::kBytes / 2;
  constexpr bool kInPieces = To::kAccess == Access::kPacked && S::kRagged && kHalf <= 16;
  char* place = origin + span.offset * to.step();
  if (To::kAccess == Access::kPacked && span.all()) return pack.store(place);
  if (!span.any()) return;
  if constexpr (kInPieces) {
    if (span.low <= 0) {
      return store_some<kHalf, P::kSize, false>(place, pack.words, span.high * P::kSize);
    }
    if (span.high >= N) {
      return store_some<kHalf, P::kSize, true>(place, pack.words, (N - span.low) * P::kSize);
    }
  }
  CK_UNROLL
  for (int i = 0; i < N; ++i) {
    if (span.has(i)) To::write(place + i * to.step(), pack.element(i));
  }
}

// Ask the L2 cache for some bytes that will soon be loaded, if they are in the array.
CK_INLINE void prefetch(const Array& array, const char* from, int bytes) {
#if CK_ARCH >= 900
  const char* aligned = from + (-reinterpret_cast<u64>(from) & 15);
  const int whole = (bytes - static_cast<int>(aligned - from)) & ~15;
  if (whole > 0 && from - array.data >= array.begin && from + bytes - array.data <= array.end) {
    asm volatile(
        "cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(__cvta_generic_to_global(aligned)),
        "r"(whole));
  }
#endif
}

}  // namespace ck
