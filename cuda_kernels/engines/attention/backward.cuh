// What the kernels of attention's backward pass share.
//
// A first launch finds each query's `delta`, the sum of dy · y. Two passes then recompute the
// weights from `lse`. One holds a tile of keys and values and streams the queries, for dk and dv.
// The other holds a tile of queries and streams the keys, for dq. So one block makes each sum, in
// one order, for two more GEMMs than atomic additions to dq would take.
//
// In both, the scores are the first held tile times the first streamed one, and the gradients of
// the weights the second times the second: q and dy on one side, k and v on the other.
#pragma once

#include "attention/results.cuh"

namespace ck::attention {

template <class P, class Dy_, class DLse_, class Dq_, class Dk_, class Dv_, class DMask_>
struct Gradients : P {
  using Dy = Dy_;
  using DLse = DLse_;
  using Dq = Dq_;
  using Dk = Dk_;
  using Dv = Dv_;
  using DMask = DMask_;
};

// The gradients that a pass makes. Wide heads leave no registers for two.
enum class Pass { kQueries, kKeys, kValues, kKeysAndValues };

// clang-format off
CK_INLINE Arguments arguments_of(const AttentionBackward& p) {
  return {p.sizes, p.q, p.k, p.v, p.mask, p.q, p.q, p.q,
          p.q, p.q, p.q, p.y, p.lse, p.scale, p.softcap, nullptr, &p};
}
CK_INLINE Arguments arguments_of(const VarlenAttentionBackward& p) {
  return {p.sizes, p.q, p.k, p.v, p.q, p.q, p.q, p.q,
          p.query_start, p.key_start, p.q, p.y, p.lse, p.scale, p.softcap, nullptr, &p};
}
// clang-format on

// Whether a score is only the dot product times the scale. Then `lse` is kept in base 2.
template <class G>
CK_INLINE bool is_plain(const Arguments& a) {
  return !kPresent<typename G::Mask> && !kPresent<typename G::DMask> && !G::Mods::kScores &&
         a.softcap != a.softcap;
}

// Of a packed sequence's cells of queries, as `find_tile` numbers them.
template <class G>
CK_INLINE int first_cell(const Sequence& sequence) {
  return G::kPacked ? sequence.first_query / backward_cell() + sequence.index + 1 : 0;
}

// For one head of a sequence: `lse` in plane 0 and `delta` in plane 1, padded to whole cells.
template <class G>
CK_INLINE float* statistics_of(const typename G::Params& p, const Sequence& sequence, int head,
                               int plane) {
  const i64 list = G::kPacked ? head : i64{sequence.index} * p.sizes.heads + head;
  float* const all = reinterpret_cast<float*>(p.statistics);
  __builtin_assume(__isGlobal(all));
  return all + plane * p.passes.plane +
         (list * p.sizes.tiles + first_cell<G>(sequence)) * backward_cell();
}

// What the mask function leaves of each square cell of scores, as a `TileSurvey::Seen`.
template <class G>
CK_INLINE u8* cells_of(const Heads& sizes, const Sequence& sequence, int head, int query_cell) {
  const Survey& survey = sizes.survey;
  const int before = survey.sequences > 1 ? sequence.index * sizes.tiles : first_cell<G>(sequence);
  const int list = (before + query_cell) * survey.heads + (survey.heads > 1 ? head : 0);
  u8* const all = reinterpret_cast<u8*>(survey.steps);
  __builtin_assume(__isGlobal(all));
  return all + list * survey.pitch;
}

// A held tile.
struct Held {
  Sequence sequence;
  int head;   // of the held arrays
  int top;    // its first row, within the sequence
  int first;  // that row's token
  int count;  // of the rows from there to the sequence's end
};

template <class G>
struct ByKeys : G {
  using QueryStart = typename G::KeyPlaces;
  using KeyPlaces = typename G::QueryStart;
};

// Items go through a few heads at a time, which stay in the L2 cache, and there from the longest
// tiles to the shortest. The whole warp must call this.
template <class G, bool HoldsKeys, int Rows>
CK_INLINE Held find_held(const typename G::Params& p, u32 item) {
  const Arguments a = arguments_of(p);
  const Passes& passes = p.passes;
  const u32 skipped = item / (passes.chunk * passes.tiles) * passes.chunk;
  const u32 size = min(passes.chunk, passes.lists - skipped), rest = item - skipped * passes.tiles;
  const u32 list = skipped + rest % size, heads = HoldsKeys ? a.sizes.kv_heads : a.sizes.heads;
  const int head = list % heads, index = list / heads;
  const int number = HoldsKeys ? rest / size : passes.tiles - 1 - rest / size;
  if constexpr (HoldsKeys && G::kPacked) {
    Heads swapped = a.sizes;
    swapped.queries = a.sizes.keys, swapped.keys = a.sizes.queries;
    const Arguments b{swapped, a.q,          a.q,           a.q, a.q, a.q, a.q,
                      a.q,     a.key_places, a.query_start, a.q, a.q, a.q};
    const Tile tile = find_tile<ByKeys<G>>(b, 0, number, Rows, 1);
    return {piece_at<G, false>(a, tile.sequence.index + 1), head, tile.top,
            tile.sequence.first_query + tile.top, tile.sequence.queries - tile.top};
  } else {
    const Tile tile = find_tile<G>(a, index, number, Rows, 1);
    const Sequence& own = tile.sequence;
    return {own, head, tile.top, own.first_query + tile.top,
            (HoldsKeys ? own.keys : own.queries) - tile.top};
  }
}

// A query sees a key if `shift + query - key` is from 0 to `window - 1`.
struct Band {
  int shift;
  u32 window;

  CK_INLINE Band(const Heads& sizes, const Sequence& sequence)
      : shift(sizes.causal ? sequence.keys - sequence.queries + sizes.ahead : 1 << 30),
        window(sizes.causal ? sizes.window : ~0u >> 1) {}

  CK_INLINE bool has(int query, int key) const { return u32(shift + query - key) < window; }
};

// The steps that a held tile takes. The whole warp must use it together.
template <class G, bool HoldsKeys, int Rows, int Step>
class Walk {
  static constexpr int kCell = backward_cell();
  // Every element of a mask's gradient must be written.
  static constexpr bool kAll = !HoldsKeys && kPresent<typename G::DMask>;
  static_assert(kCell % Step == 0 && (!G::kListed || kCell % Rows == 0));

 public:
  int at, head;       // the step's first streamed row, and its head of queries
  bool hides = true;  // the mask function may hide some of its scores

  CK_INLINE Walk(const Heads& sizes, const Held& held) : sizes_(sizes), held_(held) {
    const Sequence& sequence = held.sequence;
    const Band band(sizes, sequence);
    const i64 low = held.top + (HoldsKeys ? -i64{band.shift} : i64{band.shift} + 1 - band.window);
    const i64 high = low + band.window + min(held.count, Rows) - 1;
    const int length = HoldsKeys ? sequence.queries : sequence.keys;
    first_ = kAll ? 0 : min(max(low, i64{0}), i64{length});
    end_ = kAll ? length : min(max(high, i64{0}), i64{length});
    head = HoldsKeys ? held.head * sizes.group : held.head;
    const bool any = first_ < end_ && held.count > 0 && sequence.keys > 0;
    end_head_ = head + any * (HoldsKeys ? sizes.group : 1);
    at = first_ &= -Step;
    skip_hidden();
  }

  CK_INLINE bool more() const { return head < end_head_; }

  CK_INLINE void advance() {
    move_to(at + Step);
    skip_hidden();
  }

 private:
  CK_INLINE void move_to(int row) {
    at = row < end_ ? row : first_;
    head += row >= end_;
  }

  CK_INLINE void skip_hidden() {
    if constexpr (G::kListed && !kAll) {
      CK_LOOP
      while (more()) {
        const int cell = at / kCell + threadIdx.x % 32, own = held_.top / kCell;
        int seen = 0;
        if (cell * kCell < end_)
          seen = cells_of<G>(sizes_, held_.sequence, head,
                             HoldsKeys ? cell : own)[HoldsKeys ? own : cell];
        const u32 any = __ballot_sync(kAllLanes, seen);
        hides = __shfl_sync(kAllLanes, seen, 0) == 2;
        if (any & 1) return;
        move_to((at / kCell + (any ? __ffs(any) - 1 : 32)) * kCell);
      }
    }
  }

  const Heads& sizes_;
  const Held& held_;
  int first_, end_, end_head_;
};

// From a warp's 16 rows of dot products to weights, and to the gradients of those products, which
// lack the scale. A lane has them as the accumulators of mma.cuh.
template <class G, class T, bool HoldsKeys, int Step>
class Weigher {
  using Mods = typename G::Mods;
  using Mask = typename G::Mask;
  using Tile = float[Step / 2];

 public:
  // `down` is the warp's first row of the held tile.
  CK_INLINE Weigher(const typename G::Params& p, const Held& held, int down)
      : p_(p),
        held_(held),
        band_(p.sizes, held.sequence),
        scale_(p.scale == p.scale ? p.scale : 1.0f / sqrtf(p.sizes.dim)),
        top_(held.top + down) {
    CK_UNROLL
    for (int i = 0; i < 4 * !HoldsKeys; ++i) {
      const int query = min(own_row(2 * i), held.sequence.queries - 1);
      own_[i / 2][i % 2] = statistics_of<G>(p, held.sequence, held.head, i / 2)[query];
    }
  }

  // With keys held, `streamed` has the step's `lse` and then its `delta`, in shared memory.
  template <class Walk>
  CK_INLINE void begin(const Walk& walk, const float* streamed) {
    first_ = walk.at, head_ = walk.head, hides_ = Mods::kMasks && walk.hides;
    streamed_ = streamed + threadIdx.x % 4 * 2;
  }

  // All that needs no gradients of the weights, so that it can overlap their GEMM. A branch here
  // would make the compiler wait for each wgmma.
  template <bool Plain>
  CK_INLINE void weigh(Tile& scores) const {
    CK_UNROLL
    for (int i = 0; i < Plain * Step / 2; ++i)
      scores[i] = quick_exp2(fmaf(scores[i], scale_ * kLog2E, -statistic(0, i)));
  }

  template <bool Plain>
  CK_INLINE void finish(Tile& scores, Tile& slopes) const {
    if constexpr (Plain) {
      if (at_edge() || hides_) {
        CK_UNROLL
        for (int i = 0; i < Step / 2; ++i) scores[i] = is_seen(i) ? scores[i] : 0.0f;
      }
      CK_UNROLL
      for (int i = 0; i < Step / 2; ++i) slopes[i] = scores[i] * (slopes[i] - statistic(1, i));
    } else if ((kPresent<Mask> || kPresent<typename G::DMask> || Mods::kScores) &&
               p_.softcap != p_.softcap) {
      transform<false>(scores, slopes);
    } else {
      transform<true>(scores, slopes);
    }
  }

  // Store the warp's rows of a gradient. That of the values lacks no scale.
  template <class To, int Count>
  CK_INLINE void store(const Array& array, float (&sums)[Count], bool scaled) const {
    const float factor = held_.sequence.broken ? not_a_number() : scaled ? scale_ : 1.0f;
    multiply_rows(sums, {factor, factor});
    CK_UNROLL
    for (int r = 0; r < 2; ++r) {
      const int row = own_row(2 * r) - held_.top;
      const i64 offset = offset_of(array, held_.first + row, held_.head, held_.sequence.index);
      store_row(To{array}, array.data + offset, row < held_.count ? p_.sizes.dim : 0, sums, r);
    }
  }

 private:
  CK_INLINE int own_row(int i) const { return top_ + threadIdx.x % 32 / 4 + i / 2 % 2 * 8; }
  CK_INLINE int column(int i) const { return first_ + threadIdx.x % 4 * 2 + i / 4 * 8 + i % 2; }
  CK_INLINE int query(int i) const { return HoldsKeys ? column(i) : own_row(i); }
  CK_INLINE int key(int i) const { return HoldsKeys ? own_row(i) : column(i); }

  CK_INLINE float statistic(int plane, int i) const {
    if (!HoldsKeys) return own_[plane][i / 2 % 2];
    const float2 pair = *reinterpret_cast<const float2*>(streamed_ + plane * Step + i / 4 * 8);
    return i % 2 ? pair.y : pair.x;
  }

  // Queries past the last have an `lse` of infinity, and held rows past the last are not stored.
  CK_INLINE bool at_edge() const {
    const int queries = HoldsKeys ? first_ : top_, keys = HoldsKeys ? top_ : first_;
    return !band_.has(queries, keys + (HoldsKeys ? 15 : Step - 1)) |
           !band_.has(queries + (HoldsKeys ? Step - 1 : 15), keys) |
           (!HoldsKeys && first_ + Step > held_.sequence.keys);
  }

  CK_INLINE auto mods_row(int i) const {
    const Sequence& sequence = held_.sequence;
    return Mods::of_row(p_, sequence.index, head_, sequence.keys - sequence.queries + query(i));
  }

  CK_INLINE bool is_seen(int i) const {
    bool seen = band_.has(query(i), key(i)) & (HoldsKeys || key(i) < held_.sequence.keys);
    if constexpr (Mods::kMasks) {
      float words[most(Mods::kKeyWords, 1)];
      Mods::of_key(p_, held_.sequence.index, key(i), words);
      seen &= Mods::mask(p_, mods_row(i), key(i), words);
    }
    return seen;
  }

  CK_INLINE char* place_in(const Array& mask, int query, int key) const {
    const Sequence& sequence = held_.sequence;
    char* const place = mask.data + min(key, sequence.keys - 1) * mask.step +
                        offset_of(mask, min(query, sequence.queries - 1), head_, sequence.index);
    __builtin_assume(__isGlobal(place));
    return place;
  }

  template <bool Capped>
  CK_INLINE void transform(Tile& scores, Tile& slopes) const {
    const float inverse = Capped ? quick_inverse(p_.softcap) : 1.0f;
    CK_UNROLL
    for (int i = 0; i < Step / 2; ++i) {
      float score = scores[i] * scale_, slope = 1.0f;
      bool seen = is_seen(i) & (query(i) < held_.sequence.queries);
      if constexpr (Capped) {
        const float share = hyperbolic_tangent<T>(score * inverse);
        score = p_.softcap * share, slope = fmaf(-share, share, 1.0f);
      }
      if constexpr (Mods::kScores) {
        slope *= Mods::slope(p_, mods_row(i), key(i), score);
        score = Mods::score(p_, mods_row(i), key(i), score, nullptr);
      }
      if constexpr (kPresent<Mask>) {
        score += mask_addend(Mask::read(place_in(p_.mask, G::kKeysAlone ? 0 : query(i), key(i))));
      }
      seen &= score != -infinity();
      scores[i] = seen ? quick_exp2((score - statistic(0, i)) * kLog2E) : 0.0f;
      const float gradient = scores[i] * (slopes[i] - statistic(1, i));
      slopes[i] = seen ? gradient * slope : 0.0f;
      if constexpr (!HoldsKeys && kPresent<typename G::DMask>) {
        if (query(i) < held_.sequence.queries && key(i) < held_.sequence.keys)
          G::DMask::write(place_in(p_.dmask, query(i), key(i)), seen ? gradient : 0.0f);
      }
    }
  }

  const typename G::Params& p_;
  const Held& held_;
  const Band band_;
  const float scale_;
  const int top_;
  float own_[2][2];  // with queries held, by plane and row
  int first_, head_;
  bool hides_;
  const float* streamed_;
};

}  // namespace ck::attention
