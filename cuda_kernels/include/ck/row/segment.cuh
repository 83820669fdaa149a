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

// A `Shared` array has one row, which serves all rows of the others.
template <class T, Access How, bool Shared = false>
struct Operand {
  using Element = T;
  static constexpr Access kAccess = How;
  static constexpr bool kShared = Shared;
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
        pitch_(lanes * V),
        first_(((thread & -lanes) * P + (thread & (lanes - 1))) * V) {
    inner_ = row;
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
    origin_ = segment * rows.span;
    if constexpr (S::kRagged) {
      const u64 address = reinterpret_cast<u64>(start(anchor));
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

  // Elements outside the row load as anything; reductions and stores leave them out.
  template <class T, Access How, bool Shared>
  CK_INLINE auto load(const Operand<T, How, Shared>& from) const {
    if constexpr (How == Access::kAbsent) {
      return Nothing{};
    } else if constexpr (How == Access::kUniform) {
      const auto value = widen(load_element<T, true>(start(from)));
      return generate<S>([&](int, int) { return value; });
    } else {
      Loaded<S, T> tile{};
      const char* row = start(from);
      if constexpr (How == Access::kPacked || How == Access::kLoose) {
        load_packs<How == Access::kLoose>(tile, from.array, row);
      } else {
        CK_UNROLL
        for (int slot = 0; slot < P; ++slot) {
          tile.packs[slot] = gather<T, How != Access::kBytewise>(row, from.array.step, slot);
        }
      }
      __syncwarp();  // or the scheduler delays a load until the reduction ahead of its use is done
      return tile;
    }
  }

  template <class T, Access How, class Values>
  CK_INLINE void store(const Operand<T, How>& to, const Values& tile) const {
    constexpr bool kContiguous = How == Access::kPacked || How == Access::kLoose;
    const i64 step = kContiguous ? sizeof(T) : to.array.step;
    char* mine = start(to) + column(0) * step;
    CK_UNROLL
    for (int slot = 0; slot < P; ++slot) {
      const auto pack = Pack<T, V>::of([&](int i) { return tile(slot, i); });
      char* place = mine + slot * pitch_ * step;
      if (How == Access::kPacked && has_all(slot)) {
        pack.store(place);
      } else if (How == Access::kPacked) {
        if (S::kRagged && has_any(slot))
          pack.store_part(place, low_ - offset(slot), high_ - offset(slot));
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
        if (has_any(slot) && !inside(slot)) {
          const char* place = mine + slot * pitch_ * kSize;
          tile.packs[slot].load_part(place, low_ - offset(slot), high_ - offset(slot));
        }
      }
    }
  }

  u64 inner_;  // the row's index along each leading axis, or in deep layouts along all at once
  u32 middle_ = 0, outer_ = 0;
  int pitch_;  // columns from one of the thread's packs to its next
  int first_;  // these three count from `origin_`
  int low_ = 0, high_;
  i64 origin_;  // the segment's first column
};

}  // namespace ck
