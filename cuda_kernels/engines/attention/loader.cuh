// Bringing rows of queries, keys or values into shared memory, for the regimes without TMA.
#pragma once

#include "attention/problem.cuh"
#include "attention/sizes.h"
#include "ck/shared.cuh"

namespace ck::attention {

template <class T, int Dim>
constexpr int kPitch = row_pitch(Dim, sizeof(T));

struct RowSource {
  const char* start;
  bool present;  // if not, it loads as zeros
  bool broken;   // it is not present, and loads as NaN
};

// Where a key lies in a paged cache. Keys from `end` on are not looked up.
template <class P>
struct Slot {
  typename P::Table::Element page;
  int offset;
  bool exists;

  CK_INLINE Slot(const Arguments& a, const Sequence& sequence, int key, int end)
      : exists(key < end) {
    const u32 size = a.sizes.page_size.value, entry = divided(key, a.sizes.page_size);
    const char* table = a.table.data + sequence.index * a.table.strides[2];
    page = exists ? P::Table::read(table + entry * a.table.step) : 0;
    offset = key - entry * size;
  }

  // A page out of range makes a key NaN, and so the rows that see it.
  CK_INLINE RowSource in(const Arguments& a, const Array& cache, bool of_keys, int kv_head) const {
    const bool valid = exists && static_cast<u64>(i64{page}) < a.sizes.pages;
    const char* start = cache.data + (valid ? offset_of(cache, offset, kv_head, page) : 0);
    return {start, valid, exists && !valid && of_keys};
  }
};

// `Threads` threads fill a tile of `Rows` rows of T. Aligned rows are copied asynchronously; if
// they have 8 bits, they land apart and are upcast afterwards. Given `PanelRows`, the tile is part
// of swizzled panels of that height, as wgmma reads them, and is upcast in place. Its rows may be
// part of longer ones, of `Whole` elements.
template <class O, class T, int Dim, int Rows, int Threads, bool Once = false, int PanelRows = 0,
          int Whole = Dim>
class Loader {
  using Stored = typename O::Element;
  static constexpr bool kAsynchronous = CK_ARCH >= 800 && O::kAccess == Access::kPacked &&
                                        (kSame<T, Stored> || (sizeof(T) == 2 && kFloat8<Stored>));

 public:
  static constexpr bool kUpcasts = kAsynchronous && !kSame<T, Stored>;
  static constexpr int kTileBytes = Rows * kPitch<T, Whole>;
  static constexpr int kLandingBytes = Rows * landing_pitch(Whole, sizeof(T), kUpcasts);

  // `source(i, row)` gives the RowSource of this thread's `i`-th row.
  template <class Source>
  static CK_INLINE void start(char* landing, const Array& array, int dim, Source source) {
    const int first = chunk() * kLength, count = min(max(dim - first, 0), kLength);
    CK_LOOP
    for (int i = 0; i < kEach; ++i) {
      const RowSource from = source(i, row(i));
      const int present = from.present ? count : 0;
      const u32 to = place(landing, i), spoiled[4] = {~0u, ~0u, ~0u, ~0u};
      if (kStride > Rows && row(0) >= Rows) continue;
      if (from.broken) {
        store_shared(to, spoiled);
      } else if constexpr (kAsynchronous) {
        copy_chunk(to, from.start + chunk() * 16, present * sizeof(Stored));
      } else {
        const auto run = load_run<kLength>(O{array}, from.start, first, present);
        store_shared(to, Pack<T, kLength>::of([&](int j) { return run[j]; }).words);
      }
    }
  }

  // For rows that are evenly spaced from `first` on, of which `count` exist. `Short` adds a
  // quicker way to load part of a tile, which costs registers.
  template <bool Short>
  static CK_INLINE void start_even(char* landing, const Array& array, int dim, const char* first,
                                   int count) {
    if (!kWhole || dim % kLength || (!Short && count < Rows)) {
      return start(landing, array, dim, [&](int, int row) {
        return RowSource{first + row * array.strides[0], row < count};
      });
    }
    const char* from = first + row(0) * array.strides[0] + chunk() * 16;
    if (Short && count < Rows) {  // as in short sequences, whose time is mostly this
      CK_LOOP
      for (int i = 0; i < kEach; ++i, from += kStride * array.strides[0])
        copy_whole_chunk<false>(place(landing, i), from, chunk() * kLength < dim && row(i) < count);
      return;
    }
    CK_UNROLL
    for (int i = 0; i < kEach; ++i, from += kStride * array.strides[0])
      copy_whole_chunk<false>(place(landing, i), from, chunk() * kLength < dim);
  }

  // For rows that must be looked up. Each lane does that for `own_row()`, one of its warp's.
  static CK_INLINE int own_row() {
    const int lane = threadIdx.x % 32 % (kEach * kInWarp);
    return threadIdx.x % Threads / 32 * 32 / kChunks + lane % kInWarp + lane / kInWarp * kStride;
  }

  static CK_INLINE void start_scattered(char* landing, const Array& array, int dim, RowSource own) {
    static_assert(kEach * kInWarp <= 32);
    const auto from = [&](int i, auto value) {
      return __shfl_sync(kAllLanes, value, i * kInWarp + threadIdx.x % 32 / kChunks);
    };
    const auto start_of = [&](int i) {
      return reinterpret_cast<const char*>(from(i, u64(own.start)));
    };
    if (!kWhole || dim % kLength || __any_sync(kAllLanes, own.broken)) {
      return start(landing, array, dim, [&](int i, int) {
        return RowSource{start_of(i), from(i, +own.present) != 0, from(i, +own.broken) != 0};
      });
    }
    const u32 rows = __ballot_sync(kAllLanes, own.present) >> threadIdx.x % 32 / kChunks;
    const u32 present = chunk() * kLength < dim ? rows : 0;
    const u32 first = Once ? hidden(place(landing, 0)) : place(landing, 0);
    CK_UNROLL
    for (int i = 0; i < kEach; ++i) {
      copy_whole_chunk<Once>(first + (offset(i) - offset(0)), start_of(i) + chunk() * 16,
                             present & 1u << i * kInWarp);
    }
  }

  // Call once this thread's copies have landed, and before the barrier that shares them. If the
  // tile is upcast, it goes to `spare`.
  static CK_INLINE void settle(char* landing, char* spare) {
    if constexpr (kUpcasts) {
      CK_UNROLL
      for (int i = 0; i < kEach; ++i) {
        if (kStride > Rows && row(0) >= Rows) continue;
        u32 words[4], wide[4];
        load_chunk<16>(words, landing + offset(i));
        CK_UNROLL
        for (int turn = 0; turn < 2; ++turn) {
          const int half = turn ^ flipped();
          const u32 own[2] = {half ? words[2] : words[0], half ? words[3] : words[1]};
          widen_eight<T, Stored>(wide, own);
          const u32 padded = row(i) * kPitch<T, Whole> + chunk() * 32 + half * 16;
          store_shared(shared_address(spare) + (PanelRows ? offset(i) ^ 16 * turn : padded), wide);
        }
      }
    }
  }

 private:
  static constexpr int kLength = 16 / (kUpcasts ? 1 : sizeof(T)), kChunks = Dim / kLength;
  static constexpr int kStride = Threads / kChunks, kEach = most(Rows / kStride, 1);
  static constexpr int kLandedPitch = kLandingBytes / Rows;
  static_assert(Threads % kChunks == 0 && (Rows % kStride == 0 || kStride > Rows));

  static constexpr int kInWarp = most(32 / kChunks, 1);  // rows that a warp copies at once
  static constexpr bool kWhole = kAsynchronous && kStride <= Rows;  // whole tiles have a quick way

  static CK_INLINE u32 place(char* landing, int i) { return shared_address(landing) + offset(i); }
  static CK_INLINE u32 offset(int i) {
    if (!PanelRows) return row(0) * kLandedPitch + chunk() * 16 + i * kStride * kLandedPitch;
    const u32 own = kUpcasts ? 2 * chunk() + flipped() : chunk();
    return own / 8 * PanelRows * 128 + swizzled<128>(row(i), own % 8);
  }
  // Every other panel takes the halves of a chunk in the other order, against bank conflicts.
  static CK_INLINE int flipped() { return PanelRows ? chunk() / 4 % 2 : 0; }
  static CK_INLINE int chunk() { return threadIdx.x % kChunks; }
  static CK_INLINE int row(int i) { return threadIdx.x % Threads / kChunks + i * kStride; }
};

// As a `Loader`, for rows that are too long for one: it takes them 64 columns at a time.
template <class O, class T, int Dim, int Rows, int Threads, int PanelRows = 0>
class WideLoader {
  using Part = Loader<O, T, 64, Rows, Threads, false, PanelRows, Dim>;

 public:
  static constexpr bool kUpcasts = Part::kUpcasts;
  static constexpr int kTileBytes = Part::kTileBytes, kLandingBytes = Part::kLandingBytes;

  static CK_INLINE int own_row() { return Part::own_row(); }

  template <bool Short>
  static CK_INLINE void start_even(char* landing, const Array& array, int dim, const char* first,
                                   int count) {
    CK_LOOP
    for (int column = 0; column < Dim; column += 64)
      Part::template start_even<Short>(landing + place(column), array, dim - column,
                                       first + column * O{array}.step(), count);
  }

  static CK_INLINE void start_scattered(char* landing, const Array& array, int dim, RowSource own) {
    CK_LOOP
    for (int column = 0; column < Dim; column += 64, own.start += 64 * O{array}.step())
      Part::start_scattered(landing + place(column), array, dim - column, own);
  }

  static CK_INLINE void settle(char* landing, char* spare) {
    CK_LOOP
    for (int column = 0; column < kUpcasts * Dim; column += 64)
      Part::settle(landing + column, spare + column * sizeof(T));
  }

 private:
  static CK_INLINE int place(int column) {
    return column * (PanelRows ? 2 * PanelRows : kUpcasts ? 1 : sizeof(T));
  }
};

// Wait for all but the latest `Pending` calls of `commit_rows`.
template <int Pending>
CK_INLINE void await_rows() {
  if constexpr (CK_ARCH >= 800) await_copies<Pending>();
}
CK_INLINE void commit_rows() {
  if constexpr (CK_ARCH >= 800) commit_copies();
}

}  // namespace ck::attention
