// One thread's place in a segment of a row, and its loads and stores there.
#pragma once

#include "ck/row/access.cuh"
#include "ck/row/staging.cuh"
#include "ck/row/tile.cuh"
#include "ck/rows.h"

namespace ck {

// A row of a table. If the index that picked it is out of range, nothing may be read.
struct Pick {
  const char* start;
  bool valid;
};

template <class S>
class Segment {
 public:
  using Shape = S;
  static constexpr int V = S::kVector, P = S::kPacks;

  const Rows& rows;

  // `thread` counts within the team, whose warps have `lanes` members each. A warp's vectors are
  // neighbours: its lanes' first vectors, then their second ones, and so on.
  CK_INLINE Segment(const Rows& rows, u64 row, int thread, int lanes, Band band = {})
      : rows(rows),
        band_(band),
        pitch_(lanes * V),
        first_(((thread & -lanes) * (S::kPaired ? P / 2 : P) + (thread & (lanes - 1))) * V) {
    move_to(row);
  }

  // `seek` must follow.
  CK_INLINE void move_to(u64 row) {
    inner_ = row;
    if (!S::kDeep && !S::kWidth && rows.axes > 1) {
      const u64 above = quotient(row, rows.sizes[0]);
      inner_ = row - above * rows.sizes[0].value;
      outer_ = rows.axes > 2 ? quotient(above, rows.sizes[1]) : 0;
      middle_ = above - outer_ * rows.sizes[1].value;
    }
  }

  // Vectors start where `anchor` is aligned, so in ragged rows the first may start before column 0.
  template <class Anchor>
  CK_INLINE void seek(u64 segment, const Anchor& anchor, bool idle = false) {
    leads_ = segment == 0 && first_ == 0 && !idle;
    if constexpr (S::kPaired) {
      skipped_ = segment * rows.span;
      high_ = idle ? 0 : rows.width;
    } else {
      // The first segment is often the only one, and then 32 bits are enough.
      int left = min(rows.width, 1ll << 30);
      origin_ = 0;
      if (segment != 0) {
        origin_ = segment * rows.span;
        left = min(rows.width - origin_, 1ll << 30);
      }
      if constexpr (S::kRagged) {
        const u32 address = reinterpret_cast<u64>(start(anchor));
        const int phase = address / sizeof(typename Anchor::Element) & rows.phase_mask;
        origin_ -= phase, left += phase, phase_ = phase;
        low_ = segment == 0 ? phase : 0;
      }
      high_ = idle ? 0 : min(left, rows.span);
    }
  }

  // In place of `seek`, for a Shape with a width. A thread past the last row reads that one again.
  CK_INLINE void take_whole(bool prefetches) { leads_ = true, prefetches_ = prefetches; }
  CK_INLINE bool exists() const { return !S::kWidth || band_.down < band_.height; }

  // Whether this is the row's first thread.
  CK_INLINE bool leads() const { return leads_; }

  // The column that spans count from.
  CK_INLINE i64 origin() const { return origin_; }
  CK_INLINE i64 column(int slot) const { return origin_ + span(slot).offset; }

  CK_INLINE Span<V, S::kRagged> span(int slot) const {
    if constexpr (S::kWidth) {
      return {slot * V, 0, S::kWidth - slot * V};
    } else if constexpr (!S::kPaired) {
      const int offset = first_ + slot * pitch_;
      return {offset, slot == 0 ? low_ - offset : 0, S::kFull ? 32 * P * V : high_ - offset};
    } else {
      // Even slots run through the first `half` columns and odd slots through the next. Then the
      // two share what is left of the row in the same way.
      const int half = rows.half, past = (half + V - 1) / V * V;
      const int place = skipped_ + first_ + slot / 2 * pitch_;
      const int length = place < past ? half : rows.rest;
      const int begin = (place < past ? 0 : 2 * half) + slot % 2 * length;
      const int offset = begin + (place < past ? place : place - past);
      return {offset, 0, min(begin + length, high_) - offset};
    }
  }

  // The address of the row's column 0.
  template <class Which>
  CK_INLINE char* start(const Which& operand) const {
    const Array& array = operand.array;
    if constexpr (Which::kShared) {
      return array.data;
    } else if constexpr (!S::kDeep) {
      char* place = array.data + inner_ * array.strides[0];
      // Each thread pays for this.
      if (S::kWidth || (S::kTeam == Team::kLanes && rows.axes == 1)) return place;
      return place + middle_ * array.strides[1] + outer_ * array.strides[2];
    } else {
      char* place = array.data;
      u64 rest = inner_;
      CK_LOOP
      for (int axis = 0; axis < rows.axes - 1; ++axis) {
        const u64 above = quotient(rest, rows.sizes[axis]);
        place += (rest - above * rows.sizes[axis].value) * array.strides[axis];
        rest = above;
      }
      return place + rest * array.strides[rows.axes - 1];
    }
  }

  // The value of a number, or of an array that has one for each row.
  template <class From>
  CK_INLINE auto value(const From& from) const {
    if constexpr (From::kAccess == Access::kNumber) {
      return __uint_as_float(reinterpret_cast<u64>(from.array.data));
    } else {
      return widen(From::read(start(from)));
    }
  }

  // The row of `table` that `index` names or, with no index, the one that matches this row.
  template <class Table, class Index>
  CK_INLINE Pick pick(const Table& table, const Index& index) const {
    if constexpr (Index::kAccess == Access::kAbsent) {
      return {start(table), true};
    } else {
      const u64 which = i64{value(index)};
      const bool valid = which < table.array.rows;
      return {table.array.data + (valid ? which : 0) * table.array.strides[0], valid};
    }
  }

  // Elements outside the row load as anything; reductions and stores leave them out.
  template <class From>
  CK_INLINE auto load(const From& from) const {
    if constexpr (From::kAccess == Access::kAbsent) {
      return Nothing{};
    } else if constexpr (From::kAccess == Access::kUniform || From::kAccess == Access::kNumber) {
      return filled<S>(value(from));
    } else if constexpr (From::kAccess == Access::kTransposed) {
      return load_transposed<S>(from, start(from), band_, origin_ + phase_, phase_, rows.width);
    } else {
      const auto tile = load(from, Pick{start(from), true});
      if constexpr (S::kPrefetching && From::kContiguous && !From::kShared) prefetch_ahead(from);
      return tile;
    }
  }

  // For an array that is needed once, after a reduction, and is likely to be in a cache. Where
  // registers are short, it is loaded only then.
  template <class From>
  CK_INLINE auto load_weight(const From& from) const {
    constexpr bool kLoose = From::kAccess == Access::kLoose;
    if constexpr (kLoose && (S::kFrugal || S::kTeam == Team::kLanes || S::kBandLanes)) {
      // Element by element: it takes fewer registers, and in short rows most vectors are edges.
      return defer<S>([this, from] {
        const char* origin = start(from) + origin_ * from.step();
        return generate<S>([&](int slot, int i) -> float {
          const char* place = origin + span(slot).offset * from.step();
          return span(slot).has(i) ? widen(From::read(place + i * from.step())) : 0.0f;
        });
      });
    } else if constexpr (S::kFrugal && From::kAccess == Access::kPacked) {
      return defer<S>([this, from] { return load<false>(from, Pick{start(from), true}); });
    } else {
      return load(from);
    }
  }

  template <bool Now = true, class From>
  CK_INLINE auto load(const From& from, Pick row) const {
    Loaded<S, typename From::Element> tile{};
    constexpr bool kOneTest = !S::kPaired && !From::kShared;
    const auto span_of = [&](int slot) {
      auto place = span(slot);
      if (!row.valid) place.high = 0;
      return place;
    };
    if constexpr (S::kWidth && (S::kRagged || From::kAccess != Access::kPacked)) {
      CK_UNROLL
      for (int slot = 0; slot < P; ++slot)
        tile.packs[slot] = gather(from, row.start, span_of(slot));
    } else {
      load_packs<kOneTest>(tile.packs, from, row.start + origin_ * from.step(), span_of);
    }
    if (Now) hold_loads_here();
    return tile;
  }

  // Spread an array that has one value for each `Group` columns. Vectors must start at column 0.
  template <i64 Group, class From>
  CK_INLINE auto load_groups(const From& from) const {
    constexpr int kRun = Group % V == 0 ? V : 1;
    const char* row = start(from);
    Tile<S> tile{};
    CK_UNROLL
    for (int slot = 0; slot < P; ++slot) {
      CK_UNROLL
      for (int i = 0; i < V; ++i) {
        if (i % kRun != 0) {
          tile.values[slot][i] = tile.values[slot][0];
        } else if (span(slot).has(i)) {
          const i64 group = static_cast<u64>(column(slot) + i) / Group;
          tile.values[slot][i] = widen(From::read(row + group * from.step()));
        }
      }
    }
    return tile;
  }

  template <class To, class Values>
  CK_INLINE void store(const To& to, const Values& tile) const {
    if constexpr (To::kAccess == Access::kJoined) {
      store_joined(rounded_to<typename To::Element>(tile), start(to), band_,
                   S::kWidth ? S::kWidth : rows.width, [&](int slot) { return span(slot); });
    } else if (exists()) {
      char* origin = start(to) + origin_ * to.step();
      CK_UNROLL
      for (int slot = 0; slot < P; ++slot) {
        store_pack(to, origin, span(slot), pack_of<typename To::Element>(tile, slot));
      }
    }
  }

  // Store a tile that has one value for the whole row, or for each `Group` columns.
  template <i64 Group, class To, class Values>
  CK_INLINE void store_groups(const To& to, const Values& tile) const {
    using T = typename To::Element;
    char* row = start(to);
    if constexpr (Group == kWholeRow) {
      if (leads_) To::write(row, narrow<T>(tile(0, 0)));
    } else {
      CK_UNROLL
      for (int slot = 0; slot < P; ++slot) {
        CK_UNROLL
        for (int i = 0; i < (Group % V == 0 ? 1 : V); ++i) {
          const u64 at = column(slot) + i;
          if (span(slot).has(i) && at % Group == 0) {
            To::write(row + i64(at / Group) * to.step(), narrow<T>(tile(slot, i)));
          }
        }
      }
    }
  }

  // Put `value` in place of the elements that share a vector with the row but are outside it.
  template <class T>
  CK_INLINE auto padded(Loaded<S, T> tile, float value) const {
    const auto padding = Pack<T, V>::of([=](int) { return value; });
    CK_UNROLL
    for (int slot = 0; slot < P * S::kRagged; ++slot) {
      const auto place = span(slot);
      if (!place.all())
        tile.packs[slot].keep(max(place.low, 0), min(max(place.high, 0), V), padding);
    }
    return tile;
  }

  template <class T>
  CK_INLINE auto padded(Tile<S, T> tile, float value) const {
    CK_UNROLL
    for (int slot = 0; slot < P * S::kRagged; ++slot) {
      if (span(slot).all()) continue;
      CK_UNROLL
      for (int i = 0; i < V; ++i) tile.values[slot][i] = span(slot).has(i) ? tile(slot, i) : value;
    }
    return tile;
  }

  // Make the assembler forget that it has upcast a tile, so that it does not keep the floats.
  template <class T>
  CK_INLINE void forget(Loaded<S, T>& tile) const {
    const u32 zero = rows.axes >> 8;  // which it cannot know
    CK_UNROLL
    for (int slot = 0; slot < P * (sizeof(T) < 4); ++slot) {
      CK_UNROLL
      for (u32& word : tile.packs[slot].words)
        asm volatile("add.u32 %0, %0, %1;" : "+r"(word) : "r"(zero));
    }
  }
  CK_INLINE void forget(Tile<S>&) const {}

  // Combine this thread's elements, `state = f(state, element)`. The tile must have been padded
  // with a value that leaves the state as it is.
  template <class State, class F, class Values>
  CK_INLINE State fold(State state, F f, const Values& tile) const {
    CK_UNROLL
    for (int slot = 0; slot < P; ++slot) {
      if (!S::kRagged && !span(slot).any()) continue;
      CK_UNROLL
      for (int i = 0; i < V; ++i) {
        if (!S::kWidth || span(slot).has(i)) state = f(state, tile(slot, i));
      }
    }
    return state;
  }

  // Ask the L2 cache for this warp's part of the row, or of one `rows` further on.
  template <class From>
  CK_INLINE void prefetch_part(const From& from, int rows) const {
    if constexpr (From::kContiguous && !S::kPaired) {
      if (threadIdx.x % 32 != 0) return;
      const char* part = start(from) + rows * from.array.strides[0] + column(0) * from.step();
      prefetch(from.array, part, min(span(0).high, 32 * P * V) * from.step());
    }
  }

 private:
  // Short rows are asked for a block at a time.
  template <class From>
  CK_INLINE void prefetch_ahead(const From& from) const {
    const i64 stride = from.array.strides[0], size = from.step();
    if constexpr (S::kWidth) {
      if (prefetches_ && stride <= 32 * size)
        prefetch(from.array, start(from), rows.run * kJoinedThreads * stride);
    } else if constexpr (S::kTeam == Team::kLanes) {
      if (threadIdx.x != 0 || stride != rows.width * size) return;
      prefetch(from.array, start(from) + rows.ahead * stride,
               (blockDim.x >> (31 - __clz(rows.lanes))) * stride);
    } else if (stride != 0) {
      prefetch_part(from, rows.ahead);
    }
  }

  Band band_;
  u64 inner_;  // the row's index along each leading axis, or in deep layouts along all at once
  u32 middle_ = 0, outer_ = 0;
  int pitch_;  // columns from one of the thread's vectors to its next
  int first_;  // these three count from `origin_`
  int low_ = 0, high_;
  int phase_ = 0;    // the columns by which a ragged row's segments start early
  i64 origin_ = 0;   // the segment's first column; paired rows count from column 0
  int skipped_ = 0;  // pairs in the segments before this one
  bool leads_;
  bool prefetches_;  // all the block's tiny rows
};

}  // namespace ck
