// What the three ops of attention have in common, and how a tile of queries finds its sequence.
#pragma once

#include "attention/contract.h"
#include "ck/mma.cuh"
#include "ck/operand.cuh"

namespace ck::attention {

// The score and mask functions of a call; fusion/scores.cu has the form of those that it is given.
struct NoMods {
  static constexpr bool kScores = false, kMasks = false, kListed = false;
  static constexpr int kTables = 0, kKeyWords = 0;
  struct Row {};
};

// Each array is an `Operand`, for which kPacked means rows that start at multiples of 16 bytes.
// `KeyPlaces` is `key_start` or `seq_lens`. A mask over `KeysAlone` is the same for a warp's rows.
template <class Params_, class Q_, class K_, class V_, class Mask_, class QScale_, class KScale_,
          class VScale_, class QueryStart_, class KeyPlaces_, class Table_, class Y_, class Lse_,
          bool KeysAlone, bool TwoSided = false, bool Splits = false, bool Tf32 = false,
          class Mods_ = NoMods, class Sinks_ = Operand<float, Access::kAbsent>>
struct Problem {
  using Params = Params_;
  using Q = Q_;
  using K = K_;
  using V = V_;
  using Mask = Mask_;
  using QScale = QScale_;
  using KScale = KScale_;
  using VScale = VScale_;
  using QueryStart = QueryStart_;
  using KeyPlaces = KeyPlaces_;
  using Table = Table_;
  using Y = Y_;
  using Lse = Lse_;
  using Mods = Mods_;
  using Sinks = Sinks_;
  static constexpr bool kListed = Mods::kListed;  // a tile takes only the steps in its list
  static constexpr bool kKeysAlone = KeysAlone, kPaged = kPresent<Table>;
  static constexpr bool kPacked = kPresent<QueryStart>;
  static constexpr bool kTwoSided = TwoSided, kSplits = Splits, kTf32 = Tf32;
};

// An array that an op does not have stands as `q`, and its type says that it is absent.
struct Arguments {
  const Heads& sizes;
  const Array &q, &k, &v, &mask, &q_scale, &k_scale, &v_scale;
  const Array &query_start, &key_places, &table, &y, &lse;
  float scale, softcap;  // NaN for None
  char* parts;
  const void* whole;  // the kernel's parameter

  template <class P>
  CK_INLINE const typename P::Params& params() const {
    return *static_cast<const typename P::Params*>(whole);
  }
};

// clang-format off
CK_INLINE Arguments arguments_of(const Attention& p) {
  return {p.sizes, p.q, p.k, p.v, p.mask, p.q_scale, p.k_scale, p.v_scale,
          p.q, p.q, p.q, p.y, p.lse, p.scale, p.softcap, p.parts, &p};
}
CK_INLINE Arguments arguments_of(const VarlenAttention& p) {
  return {p.sizes, p.q, p.k, p.v, p.q, p.q_scale, p.k_scale, p.v_scale,
          p.query_start, p.key_start, p.q, p.y, p.lse, p.scale, p.softcap, p.parts, &p};
}
CK_INLINE Arguments arguments_of(const PagedAttention& p) {
  return {p.sizes, p.q, p.k_cache, p.v_cache, p.q, p.q, p.k_scale, p.v_scale,
          p.query_start, p.seq_lens, p.block_table, p.y, p.lse, p.scale, p.softcap, p.parts, &p};
}
// clang-format on

CK_INLINE i64 offset_of(const Array& array, i64 token, int head, i64 sequence) {
  return token * array.strides[0] + head * array.strides[1] + sequence * array.strides[2];
}

CK_INLINE u32 divided(u32 dividend, const Divisor& divisor) {
  return u32(divisor.value) == 1 ? dividend : quotient(dividend, divisor);
}

// Or 0, unless it is `wanted`.
template <class O>
CK_INLINE auto read_index(const Array& array, u32 index, bool wanted) {
  const char* from = array.data + index * array.step;
  asm("" : "+l"(from));  // or the compiler branches around the arithmetic
  __builtin_assume(__isGlobal(from));
  return wanted ? O::read(from) : 0;
}

// A paged kernel's first keys wait on three lookups, one after another. Where those arrays are
// small, the block asks for them all at once.
template <class P>
CK_INLINE void prefetch_lookups(const Arguments& a) {
  const auto prefetch = [](const Array& array) {
    const i64 at = array.begin + 32 * threadIdx.x;
    if (at < array.end && array.end - array.begin <= 32 * blockDim.x)
      asm volatile("prefetch.global.L1 [%0];" ::"l"(array.data + at) : "memory");
  };
  if (P::kPaged) prefetch(a.key_places), prefetch(a.table);
}

struct Sequence {
  int index;
  int first_query, queries;
  int first_key, keys;
  bool broken;  // its keys are out of range, so it has none and its results are NaN

  // A query sees the keys before this one, as far back as the window goes. It may be past the last.
  template <class P>
  CK_INLINE int causal_limit(const Heads& sizes, int query) const {
    return sizes.causal ? keys - queries + query + 1 + P::kTwoSided * sizes.ahead : keys;
  }
};

// One of the warp's queries, with one of its heads.
struct Row {
  int query, head;
  bool exists;  // if not, it is a copy of the last that does
};

// The keys that a tile of queries needs.
template <class P>
struct KeyRange {
  int first, end;

  CK_INLINE KeyRange(const Heads& sizes, const Sequence& sequence, int first_query, int last_query)
      : first(max(max(sequence.causal_limit<P>(sizes, first_query), 0) - sizes.window, 0)),
        end(max(sequence.causal_limit<P>(sizes, last_query), 0)) {
    if (P::kTwoSided) end = min(end, sequence.keys);
  }

  // Under split-KV, keep one part of the steps of `Keys` keys.
  template <int Keys>
  CK_INLINE void keep_part(const Heads& sizes, int part) {
    if (!P::kSplits) return;
    const u32 steps = (end - first + Keys - 1) / Keys,
              each = (steps + sizes.splits - 1) / sizes.splits;
    first += min(part * each, steps) * Keys;
    end = max(min(end, first + int(each) * Keys), first);
  }
};

// Fill in a sequence's keys, of which it has none unless it is `real`. This and the next two have
// no branches, so that their loads are on their way together.
template <class P>
CK_INLINE Sequence with_keys(const Arguments& a, Sequence sequence, bool real = true) {
  i64 first = 0, end = a.sizes.keys;
  if constexpr (kPresent<typename P::KeyPlaces>) {
    using Places = typename P::KeyPlaces;
    first = P::kPaged ? 0 : read_index<Places>(a.key_places, sequence.index, real);
    end = read_index<Places>(a.key_places, sequence.index + !P::kPaged, real);
    sequence.broken = (first < 0) | (end < first) | (end > a.sizes.keys);
  }
  sequence.first_key = sequence.broken ? 0 : first,
  sequence.keys = sequence.broken ? 0 : end - first;
  return sequence;
}

// Packed queries are cut into pieces: before the first sequence, each sequence, and after the last.
template <class P>
CK_INLINE int piece_start(const Arguments& a, int piece) {
  using Offset = typename P::QueryStart::Element;
  const bool listed = u32(piece - 1) <= a.sizes.batch;
  const Offset offset = read_index<typename P::QueryStart>(a.query_start, piece - 1, listed);
  const int start = min(max(offset, Offset{0}), Offset(a.sizes.queries));
  return piece > a.sizes.batch + 1 ? a.sizes.queries : start;
}

// A piece that is no sequence has no keys. One that the other of two launches takes has no queries.
template <class P, bool Decoding>
CK_INLINE Sequence piece_at(const Arguments& a, int piece) {
  const int start = piece_start<P>(a, piece),
            queries = max(piece_start<P>(a, piece + 1) - start, 0);
  const bool real = u32(piece - 1) < a.sizes.batch;
  const bool others =
      P::kPaged & (a.sizes.few > 0) & ((real & (queries <= a.sizes.few)) != Decoding);
  return with_keys<P>(a, {piece - 1, start, others ? 0 : queries}, real);
}

// Numbering a piece's tiles from this one on leaves room for them, with no sum over the pieces.
template <class P>
CK_INLINE int first_tile(const Arguments& a, int piece, int rows, int group) {
  return int(u32(piece_start<P>(a, piece) * group) / rows) + piece;
}

struct Tile {
  Sequence sequence;
  int top;  // its first row, within the sequence. It may be past the last
};

CK_INLINE Tile of_lane(const Tile& tile, int lane) {
  const auto its = [=](int value) { return __shfl_sync(kAllLanes, value, lane); };
  const Sequence& own = tile.sequence;
  return {{its(own.index), its(own.first_query), its(own.queries), its(own.first_key),
           its(own.keys), its(own.broken) != 0},
          its(tile.top)};
}

// Find a tile of `rows` rows, of which each query has `group`. The whole warp must call this.
template <class P>
CK_INLINE Tile find_tile(const Arguments& a, int sequence, int tile, int rows, int group) {
  if constexpr (!P::kPacked) {
    return {with_keys<P>(a, {sequence, 0, P::kPaged ? 1 : a.sizes.queries}), tile * rows};
  } else {
    const int lane = threadIdx.x % 32;
    const auto last_that = [=](bool reached) {
      return 31 - __clz(__ballot_sync(kAllLanes, reached) | 1);
    };
    int piece = 0, count = a.sizes.batch + 2;
    CK_LOOP
    while (count > 32) {
      const int stride = (count + 31) / 32, ahead = lane * stride;
      const int skipped =
          stride * last_that(ahead < count && first_tile<P>(a, piece + ahead, rows, group) <= tile);
      piece += skipped, count = min(count - skipped, stride);
    }
    const Sequence own = piece_at<P, false>(a, piece + lane);
    const int number = tile - piece - lane - u32(own.first_query * group) / rows;
    const int top = min(number, int(u32(own.queries * group) / rows) + 1) * rows;
    return of_lane({own, top}, last_that(lane < count && number >= 0));
  }
}

}  // namespace ck::attention
