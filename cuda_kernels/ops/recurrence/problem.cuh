// What the regimes of `linear_attention` share.
#pragma once

#include "recurrence/runs.cuh"

namespace ck::recurrence {

// Each array is an `Operand`, for which kPacked means rows that start at multiples of 16 bytes.
template <class Q_, class K_, class V_, class Decay_, class Beta_, class State_, class Starts_,
          class Y_, class NewState_>
struct Problem {
  using Q = Q_;
  using K = K_;
  using V = V_;
  using Decay = Decay_;
  using Beta = Beta_;
  using State = State_;
  using Y = Y_;
  using NewState = NewState_;
  using Own = Piece<Starts_>;
  using T = typename Q::Element;
  static constexpr bool kDelta = kPresent<Beta>;
};

CK_INLINE float scale_of(const LinearAttention& p) {
  return p.scale == p.scale ? p.scale : 1.0f / sqrtf(p.sizes.k_dim);
}

// A state's columns do not depend on each other, so each slice of them is an item of work.
struct Slice {
  int piece, head, first;

  CK_INLINE Slice(const Scan& sizes, u32 item, int columns) {
    const u32 slices = (sizes.v_dim + columns - 1) / columns;
    first = item % slices * columns, head = item / slices % sizes.heads;
    piece = item / slices / sizes.heads;
  }
};

// The results of tokens outside all sequences. `threads` threads share the slice's `columns`.
template <class P>
CK_INLINE void clear_piece(const LinearAttention& p, typename P::Own piece, Slice slice,
                           int columns, int thread, int threads) {
  CK_LOOP
  for (i64 i = thread; i < i64{piece.count} * columns; i += threads) {
    const int column = slice.first + i % columns;
    if (column < p.sizes.v_dim)
      P::Y::write(at(p.y, piece.first + i / columns, slice.head, 0) + column * p.y.step, {});
  }
}

}  // namespace ck::recurrence
