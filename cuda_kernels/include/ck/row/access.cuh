// Moving a thread's packs between an array and registers, by the quickest way its layout allows.
#pragma once

#include "ck/contract.h"
#include "ck/pack.cuh"

namespace ck {

enum class Access {
  kAbsent,
  kNumber,    // a Python number, whose bits stand in place of the address
  kPacked,    // contiguous, and every pack is aligned
  kLoose,     // contiguous, with packs at any element
  kUniform,   // one value for the row
  kStrided,   // element by element
  kBytewise,  // the same, at any address
};

// A `Shared` array has one row, which serves all rows of the others.
template <class T, Access How, bool Shared = false>
struct Operand {
  using Element = T;
  static constexpr Access kAccess = How;
  static constexpr bool kShared = Shared;
  static constexpr bool kContiguous = How == Access::kPacked || How == Access::kLoose;

  const Array& array;

  CK_INLINE i64 step() const { return kContiguous ? sizeof(T) : array.step; }

  static CK_INLINE T read(const char* from) {
    return load_element<T, How != Access::kBytewise>(from);
  }
  static CK_INLINE void write(char* to, T x) { store_element<T, How != Access::kBytewise>(to, x); }
};

// Where a pack of N starts, in columns, and which of its elements exist: from `low` up to `high`.
// Unless `Ragged`, that is all or none.
template <int N, bool Ragged>
struct Span {
  static constexpr int kLength = N;
  static constexpr bool kRagged = Ragged;

  int offset, low, high;

  CK_INLINE bool any() const { return high > 0; }
  CK_INLINE bool all() const { return Ragged ? low <= 0 && high >= N : any(); }
  CK_INLINE bool has(int i) const {
    if (!Ragged) return any();
    const u32 bits = ((1u << min(max(high, 0), N)) - 1) & ~0u << max(low, 0);
    return bits >> i & 1;
  }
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

// Load the pack at `span_of(slot)`, counted from `origin`, for each slot. Elements that do not
// exist load as anything.
template <bool Gather = false, class T, int N, int Slots, class From, class Spans>
CK_INLINE void load_packs(Pack<T, N> (&packs)[Slots], const From& from, const char* origin,
                          Spans span_of) {
  constexpr int kSize = sizeof(T);
  constexpr bool kLoose = From::kAccess == Access::kLoose;
  if constexpr (Gather || !From::kContiguous) {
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

    Window<T, N> windows[Slots] = {};
    CK_UNROLL
    for (int slot = 0; slot < Slots; ++slot) {
      if (!span_of(slot).any() || !inside(slot)) continue;
      kLoose ? windows[slot].load(origin + bytes(slot)) : packs[slot].load(origin + bytes(slot));
    }
    CK_UNROLL
    for (int slot = 0; slot < Slots; ++slot) {
      if (kLoose) packs[slot] = windows[slot].pack(shift(slot));
      if (span_of(slot).any() && !inside(slot)) packs[slot] = gather(from, origin, span_of(slot));
    }
  }
  __syncwarp();  // or the scheduler delays a load until the reduction ahead of its use is done
}

template <class To, class P, class S>
CK_INLINE void store_pack(const To& to, char* origin, S span, const P& pack) {
  char* place = origin + span.offset * to.step();
  if (To::kAccess == Access::kPacked && span.all()) {
    pack.store(place);
  } else if (span.any()) {
    CK_UNROLL
    for (int i = 0; i < S::kLength; ++i) {
      if (span.has(i)) To::write(place + i * to.step(), pack.element(i));
    }
  }
}

}  // namespace ck
