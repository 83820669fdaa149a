// Layouts whose neighbouring elements belong to different rows. They pass through shared memory, so
// that global memory is still read and written in whole chunks.
#pragma once

#include "ck/operand.cuh"
#include "ck/row/tile.cuh"
#include "ck/shared.cuh"
#include "rows/sizes.h"

namespace ck {

// Neighbouring rows that pass through together: a block's if transposed, and a warp's if joined.
struct Band {
  int down;    // this thread's row among them
  int height;  // how many exist
};

constexpr int kJoinedThreads = 128;  // in a block that stores joined rows, or takes tiny ones

// Copy the chunk at an aligned address.
CK_INLINE void stage_chunk(char* to, const char* from) {
  if constexpr (CK_ARCH >= 800) {
    copy_chunk(shared_address(to), from, 16);
  } else {
    *reinterpret_cast<uint4*>(to) = *reinterpret_cast<const uint4*>(from);
  }
}

// The same, as far as it lies within the array.
CK_INLINE void stage_chunk(char* to, const char* from, const Array& array) {
  const i64 at = from - array.data;
  if (at >= array.begin && at + 16 <= array.end) return stage_chunk(to, from);
  CK_LOOP
  for (int i = 0; i < 16; ++i) {
    if (at + i >= array.begin && at + i < array.end) to[i] = from[i];
  }
}

// Load the segment that starts at column `first`, less this row's `phase`. `row` is the address of
// its column 0. The whole block must call this.
template <class S, class From>
CK_INLINE auto load_transposed(const From& from, const char* row, Band band, i64 first, int phase,
                               i64 width) {
  using T = typename From::Element;
  constexpr int V = S::kVector, kLanes = S::kBandLanes, kSize = sizeof(T);
  constexpr int kHeight = S::kThreads / kLanes, kVectors = kLanes * S::kPacks;
  constexpr int kPitch = column_pitch(kHeight, kSize), kChunks = kHeight * kSize / 16 + 1;
  constexpr int kEarly = S::kRagged * V, kColumns = kVectors * V + kEarly;
  static_assert(kPitch >= 16 * kChunks && kLanes * V % 16 == 0);
  char* const staged = &dynamic_shared<char>();
  // The columns that a warp reads at once, a vector apart, lie side by side.
  const auto place = [](u32 column) { return (column % V * (kVectors + 1) + column / V) * kPitch; };
  const i64 step = from.step();
  const char* const corner = row - band.down * kSize + (first - kEarly) * step;
  const int low = first ? 0 : kEarly, high = min(width - first + kEarly, i64{kColumns});

  // A thread copies the same chunk of columns so far apart that they are aligned alike.
  constexpr int kPeriod = most(V, 16 / kSize), kApart = S::kThreads / kChunks / kPeriod * kPeriod;
  static_assert(kApart > 0);
  const int start = threadIdx.x / kChunks + low, chunk = 16 * (threadIdx.x % kChunks);
  const char* const top = corner + start * step;
  const int offset = reinterpret_cast<u64>(top) % 16;
  const bool copies = threadIdx.x < kApart * kChunks && chunk < offset + band.height * kSize;
  const char* source = top - offset + chunk;
  const i64 near = source - from.array.data, far = near + (high - 1 - start) * step;
  const auto copy_all = [&](auto copy) {
    char* to = staged + place(start) + chunk;
    CK_LOOP
    for (int column = copies ? start : high; column < high; column += kApart) {
      copy(to);
      to += kApart / V * kPitch, source += kApart * step;
    }
  };
  __syncthreads();
  if (min(near, far) >= from.array.begin && max(near, far) + 16 <= from.array.end) {
    copy_all([&](char* to) { stage_chunk(to, source); });
  } else {
    copy_all([&](char* to) { stage_chunk(to, source, from.array); });
  }
  if constexpr (CK_ARCH >= 800) commit_copies(), await_copies<0>();
  __syncthreads();

  Loaded<S, T> tile{};
  CK_UNROLL
  for (int i = 0; i < V; ++i) {
    const u32 column = threadIdx.x % kLanes * V + i + kEarly - phase;
    const u32 shift = (u32(reinterpret_cast<u64>(corner)) + column * u32(step)) % 16;
    const char* const own = staged + place(column) + shift + band.down * kSize;
    CK_UNROLL
    for (int slot = 0; slot < S::kPacks; ++slot)
      tile.packs[slot].insert(i, *reinterpret_cast<const T*>(own + slot * kLanes * kPitch));
  }
  return tile;
}

// Store a tile of rows whose band starts at a multiple of 16 bytes. `row` is the address of this
// thread's row, or if it has none, anything. The whole warp must call this.
template <class S, class T, class Spans>
CK_INLINE void store_joined(const Loaded<S, T>& tile, char* row, Band band, int width,
                            Spans span_of) {
  constexpr int kEach = (S::kWidth ? S::kWidth : S::kPacks * S::kVector) * sizeof(T);
  const int lane = threadIdx.x % 32, bytes = max(band.height, 0) * width * sizeof(T);
  u32 all;  // results of different sizes must agree on each warp's share
  asm("mov.u32 %0, %%dynamic_smem_size;" : "=r"(all));
  char* const staged = &dynamic_shared<char>() + threadIdx.x / 32 * (all / (kJoinedThreads / 32));
  T* const own = reinterpret_cast<T*>(staged) + band.down * width;
  __syncwarp();
  CK_UNROLL
  for (int slot = 0; slot < S::kPacks; ++slot) {
    const auto span = span_of(slot);
    CK_UNROLL
    for (int i = 0; i < S::kVector; ++i) {
      if (i < span.high) own[span.offset + i] = tile.packs[slot].element(i);
    }
  }
  char* const to = reinterpret_cast<char*>(__shfl_sync(kAllLanes, reinterpret_cast<u64>(row), 0));
  __syncwarp();
  CK_UNROLL
  for (int i = 0; i < kEach; i += 16) {
    const int at = 32 * i + 16 * lane;
    u32 words[4];
    if (at + 16 <= bytes) load_chunk<16>(words, staged + at), store_chunk<16>(to + at, words);
  }
  if (const int at = (bytes & -16) + lane; at < bytes) to[at] = staged[at];
}

}  // namespace ck
