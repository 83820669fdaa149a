// One thread's place in a segment of a row, and its loads and stores there.
#pragma once

#include "ck/row/access.cuh"
#include "ck/row/tile.cuh"
#include "ck/rows.h"

namespace ck {

CK_INLINE u64 quotient(u64 dividend, const Divisor& divisor) {
  return __umul64hi(dividend, divisor.multiplier) >> divisor.shift;
}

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

  // `thread` counts within the team, whose warps have `lanes` members each. A warp's packs are
  // neighbours: its lanes' first packs, then their second ones, and so on.
  CK_INLINE Segment(const Rows& rows, u64 row, int thread, int lanes)
      : rows(rows),
        inner_(row),
        pitch_(lanes * V),
        first_(((thread & -lanes) * (S::kPaired ? P / 2 : P) + (thread & (lanes - 1))) * V) {
    if (!S::kDeep && rows.axes > 1) {
      const u64 above = quotient(row, rows.sizes[0]);
      inner_ = row - above * rows.sizes[0].value;
      outer_ = rows.axes > 2 ? quotient(above, rows.sizes[1]) : 0;
      middle_ = above - outer_ * rows.sizes[1].value;
    }
  }

  // Packs start where `anchor` is aligned, so in ragged rows the first may start before column 0.
  template <class Anchor>
  CK_INLINE void seek(u64 segment, const Anchor& anchor, bool idle = false) {
    leads_ = segment == 0 && first_ == 0 && !idle;
    if constexpr (S::kPaired) {
      skipped_ = segment * rows.span;
      high_ = idle ? 0 : rows.width;
    } else {
      origin_ = segment * rows.span;
      if constexpr (S::kRagged) {
        const u64 address = reinterpret_cast<u64>(start(anchor));
        origin_ -= address / sizeof(typename Anchor::Element) & rows.phase_mask;
        low_ = origin_ < 0 ? -origin_ : 0;
      }
      high_ = idle ? 0 : max(min(rows.width - origin_, i64{rows.span}), 0ll);
    }
  }

  // The column that spans count from.
  CK_INLINE i64 origin() const { return origin_; }
  CK_INLINE i64 column(int slot) const { return origin_ + span(slot).offset; }

  CK_INLINE Span<V, S::kRagged> span(int slot) const {
    if constexpr (!S::kPaired) {
      const int offset = first_ + slot * pitch_;
      return {offset, slot == 0 ? low_ - offset : 0, high_ - offset};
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
      return array.data + inner_ * array.strides[0] + middle_ * array.strides[1] +
             outer_ * array.strides[2];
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
    } else {
      return load(from, Pick{start(from), true});
    }
  }

  template <class From>
  CK_INLINE auto load(const From& from, Pick row) const {
    Loaded<S, typename From::Element> tile{};
    // Short rows have an end in nearly every pack of a loose weight, which must be gathered anyway.
    constexpr bool kGather =
        From::kShared && From::kAccess == Access::kLoose && S::kTeam == Team::kLanes;
    load_packs<kGather>(tile.packs, from, row.start + origin_ * from.step(), [&](int slot) {
      auto place = span(slot);
      if (!row.valid) place.high = 0;
      return place;
    });
    return tile;
  }

  // Spread an array that has one value for each `Group` columns. Packs must start at column 0.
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
    char* origin = start(to) + origin_ * to.step();
    CK_UNROLL
    for (int slot = 0; slot < P; ++slot) {
      store_pack(to, origin, span(slot), pack_of<typename To::Element>(tile, slot));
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

  // Combine this thread's elements of the row, `state = f(state, element)`.
  template <class State, class F, class Values>
  CK_INLINE State fold(State state, F f, const Values& tile) const {
    CK_UNROLL
    for (int slot = 0; slot < P; ++slot) {
      const auto place = span(slot);
      // In short rows nearly every warp has an edge, so a branch would only add its cost.
      if (place.all() && !(S::kRagged && S::kTeam == Team::kLanes)) {
        CK_UNROLL
        for (int i = 0; i < V; ++i) state = f(state, tile(slot, i));
      } else if (S::kRagged && (S::kTeam == Team::kLanes || place.any())) {
        CK_UNROLL
        for (int i = 0; i < V; ++i) {
          const State next = f(state, tile(slot, i));
          if (place.has(i)) state = next;
        }
      }
    }
    return state;
  }

 private:
  u64 inner_;  // the row's index along each leading axis, or in deep layouts along all at once
  u32 middle_ = 0, outer_ = 0;
  int pitch_;  // columns from one of the thread's packs to its next
  int first_;  // these three count from `origin_`
  int low_ = 0, high_;
  i64 origin_ = 0;   // the segment's first column; paired rows count from column 0
  int skipped_ = 0;  // pairs in the segments before this one
  bool leads_;       // whether this is the row's first thread
};

}  // namespace ck
