// One thread's place in a segment of a row, and its loads and stores there.
#pragma once

#include "ck/row/tile.cuh"
#include "ck/rows.h"

namespace ck {

// How an array can be reached. The plan picks the quickest that its layout allows.
enum class Access {
  kAbsent,
  kPacked,    // contiguous, and every pack is aligned
  kLoose,     // contiguous, with packs at any element
  kUniform,   // one value for the row
  kStrided,   // element by element
  kBytewise,  // the same, at any address
};

template <class T, Access How>
struct Operand {
  using Element = T;
  static constexpr Access kAccess = How;
  const Array& array;
};

CK_INLINE u64 quotient(u64 dividend, const Divisor& divisor) {
  return __umul64hi(dividend, divisor.multiplier) >> divisor.shift;
}

template <class S>
class Segment {
 public:
  using Shape = S;
  static constexpr int V = S::kVector, P = S::kPacks;

  const Rows& rows;

  // `thread` counts within the team, whose warps have `lanes` members each.
  CK_INLINE Segment(const Rows& rows, u64 row, int thread, int lanes)
      : rows(rows),
        inner_(row),
        pitch_(lanes * V),
        first_(((thread & -lanes) * P + (thread & (lanes - 1))) * V) {
    if (rows.axes > 1) {
      outer_ = quotient(row, rows.sizes[0]);
      inner_ = row - outer_ * rows.sizes[0].value;
    }
  }

  // Packs start where `anchor` is aligned, so in ragged rows the first may start before column 0.
  template <class Anchor>
  CK_INLINE void seek(u64 segment, const Anchor& anchor, bool idle = false) {
    origin_ = segment * rows.span;
    if constexpr (S::kRagged) {
      const u64 address = reinterpret_cast<u64>(start(anchor.array));
      origin_ -= address / sizeof(typename Anchor::Element) & rows.phase_mask;
      low_ = origin_ < 0 ? -origin_ : 0;
    }
    high_ = idle ? 0 : max(min(rows.width - origin_, i64{rows.span}), 0ll);
  }

  // The column of a pack's first element.
  CK_INLINE i64 column(int slot) const { return origin_ + offset(slot); }
  CK_INLINE bool has_any(int slot) const { return offset(slot) < high_; }
  CK_INLINE bool has_all(int slot) const {
    return S::kRagged ? offset(slot) >= low_ && offset(slot) + V <= high_ : has_any(slot);
  }
  CK_INLINE bool has(int slot, int i) const {
    return S::kRagged ? offset(slot) + i >= low_ && offset(slot) + i < high_ : has_any(slot);
  }

  // The address of the row's column 0.
  CK_INLINE char* start(const Array& array) const {
    i64 bytes = inner_ * array.strides[0];
    if (rows.axes > 1) {
      u64 rest = outer_;
      int axis = 1;
      _Pragma("unroll 1") for (; axis < rows.axes - 1; ++axis) {
        const u64 above = quotient(rest, rows.sizes[axis]);
        bytes += (rest - above * rows.sizes[axis].value) * array.strides[axis];
        rest = above;
      }
      bytes += rest * array.strides[axis];
    }
    return array.data + bytes;
  }

  // Elements outside the row load as anything; reductions and stores leave them out.
  template <class T, Access How>
  CK_INLINE auto load(const Operand<T, How>& from) const {
    if constexpr (How == Access::kAbsent) {
      return Nothing{};
    } else if constexpr (How == Access::kUniform) {
      const auto value = widen(load_element<T, true>(start(from.array)));
      return generate<S>([&](int, int) { return value; });
    } else {
      Loaded<S, T> tile{};
      const char* row = start(from.array);
      if constexpr (How == Access::kPacked || How == Access::kLoose) {
        load_packs<How == Access::kLoose>(tile, from.array, row);
      } else {
        CK_UNROLL
        for (int slot = 0; slot < P; ++slot) {
          tile.packs[slot] = gather<T, How != Access::kBytewise>(row, from.array.step, slot);
        }
      }
      return tile;
    }
  }

  template <class T, Access How, class Values>
  CK_INLINE void store(const Operand<T, How>& to, const Values& tile) const {
    constexpr bool kContiguous = How == Access::kPacked || How == Access::kLoose;
    const i64 step = kContiguous ? sizeof(T) : to.array.step;
    char* mine = start(to.array) + column(0) * step;
    CK_UNROLL
    for (int slot = 0; slot < P; ++slot) {
      const auto pack = Pack<T, V>::of([&](int i) { return tile(slot, i); });
      char* place = mine + slot * pitch_ * step;
      if (How == Access::kPacked && has_all(slot)) {
        pack.store(place);
      } else if (has_any(slot)) {
        CK_UNROLL
        for (int i = 0; i < V; ++i) {
          if (!has(slot, i)) continue;
          store_element<T, How != Access::kBytewise>(place + i * step, pack.element(i));
        }
      }
    }
  }

  // Combine this thread's elements of the row, `state = f(state, element)`.
  template <class State, class F, class Values>
  CK_INLINE State fold(State state, F f, const Values& tile) const {
    CK_UNROLL
    for (int slot = 0; slot < P; ++slot) {
      if (has_all(slot)) {
        CK_UNROLL
        for (int i = 0; i < V; ++i) state = f(state, tile(slot, i));
      } else if (S::kRagged && has_any(slot)) {
        CK_UNROLL
        for (int i = 0; i < V; ++i) state = has(slot, i) ? f(state, tile(slot, i)) : state;
      }
    }
    return state;
  }

 private:
  CK_INLINE int offset(int slot) const { return first_ + slot * pitch_; }

  template <class T, bool Aligned>
  CK_INLINE Pack<T, V> gather(const char* row, i64 step, int slot) const {
    Pack<T, V> pack{};
    const char* place = row + column(slot) * step;
    CK_UNROLL
    for (int i = 0; i < V; ++i) {
      if (has(slot, i)) pack.insert(i, load_element<T, Aligned>(place + i * step));
    }
    return pack;
  }

  // A chunk may reach past the row as long as it stays within the array. All chunks are asked for
  // before any is used, so that they are in flight together.
  template <bool Loose, class T>
  CK_INLINE void load_packs(Loaded<S, T>& tile, const Array& array, const char* row) const {
    constexpr int kSize = sizeof(T);
    const char* mine = row + column(0) * kSize;
    if constexpr (!Loose && !S::kRagged) {
      CK_UNROLL
      for (int slot = 0; slot < P; ++slot) {
        if (has_any(slot)) tile.packs[slot].load(mine + slot * pitch_ * kSize);
      }
    } else {
      constexpr int kReach = Loose ? Window<T, V>::kBytes : Pack<T, V>::kBytes;
      const int shift = Loose ? reinterpret_cast<u64>(mine) % Pack<T, V>::kChunk : 0;
      const i64 from_data = mine - shift - array.data;
      const int room = min(array.end - from_data, 1ll << 30) - kReach;
      const bool early = from_data < array.begin;
      const auto inside = [&](int slot) {
        return slot * pitch_ * kSize <= room && !(slot == 0 && early);
      };
      Window<T, V> windows[P] = {};
      CK_UNROLL
      for (int slot = 0; slot < P; ++slot) {
        const char* place = mine - shift + slot * pitch_ * kSize;
        if (!has_any(slot) || !inside(slot)) continue;
        Loose ? windows[slot].load(place) : tile.packs[slot].load(place);
      }
      CK_UNROLL
      for (int slot = 0; slot < P; ++slot) {
        if (Loose) tile.packs[slot] = windows[slot].pack(shift);
        if (has_any(slot) && !inside(slot)) tile.packs[slot] = gather<T, true>(row, kSize, slot);
      }
    }
  }

  u64 inner_, outer_ = 0;  // the row's index along the innermost leading axis, and above it
  int pitch_;              // columns from one of the thread's packs to its next
  int first_;              // these three count from `origin_`
  int low_ = 0, high_;
  i64 origin_;  // the segment's first column
};

}  // namespace ck
