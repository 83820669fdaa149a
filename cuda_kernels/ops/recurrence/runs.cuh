// How a run of tokens finds its sequence.
#pragma once

#include "ck/operand.cuh"
#include "recurrence/contract.h"

namespace ck::recurrence {

CK_INLINE char* at(const Array& array, i64 token, i64 head, i64 sequence) {
  return array.data + token * array.strides[0] + head * array.strides[1] +
         sequence * array.strides[2];
}

// Packed tokens are cut into pieces: before the first sequence, each sequence, and after the last.
// Each has at least one run, even if it is empty.
template <class Starts>
struct Piece {
  int sequence;
  int first, count;  // of its tokens
  int first_run;
  bool real;  // it is a sequence

  template <int Length>
  static CK_INLINE Piece numbered(const Scan& sizes, const Array& starts, int piece) {
    if constexpr (kPresent<Starts>) {
      const int first = start(sizes, starts, piece);
      return {piece - 1, first, max(start(sizes, starts, piece + 1) - first, 0),
              first / Length + piece, u32(piece - 1) < sizes.batch};
    } else {
      return {piece, 0, sizes.tokens, piece * sizes.runs, true};
    }
  }

  // Numbering a piece's runs from `first / Length + piece` on leaves room for them, with no sum
  // over the pieces.
  template <int Length>
  static CK_INLINE Piece of_run(const Scan& sizes, const Array& starts, int run) {
    if constexpr (!kPresent<Starts>) return numbered<Length>(sizes, starts, u32(run) / sizes.runs);
    int piece = 0;
    CK_LOOP
    for (int count = sizes.batch + 2; count > 1;) {
      const int half = count / 2;
      const bool reached = start(sizes, starts, piece + half) / Length + piece + half <= run;
      piece += reached * half, count = reached ? count - half : half;
    }
    return numbered<Length>(sizes, starts, piece);
  }

 private:
  static CK_INLINE int start(const Scan& sizes, const Array& starts, int piece) {
    if (piece == 0 || piece > sizes.batch + 1) return piece ? sizes.tokens : 0;
    const i64 offset = Starts::read(starts.data + (piece - 1) * starts.step);
    return min(max(offset, i64{0}), i64{sizes.tokens});
  }
};

}  // namespace ck::recurrence
