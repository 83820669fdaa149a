// Which tiles a block of the Hopper kernel takes. Blocks are persistent.
//
// Where sequences have one length, each warp works the tiles out for itself. Packed ones have tiles
// of any cost, as a mask function makes them, so a block draws a ticket for its next, and its first
// warp tells the others.
#pragma once

#include "attention/hopper_tile.cuh"

namespace ck::attention {

// `head` counts tiles' heads.
template <class H>
CK_INLINE Work work_of(const Heads& sizes, Tile tile, u32 head, u32 part) {
  // Under a causal mask the tile that is not full should be the first, which has the fewest keys.
  if (H::kRows % H::kKeys && sizes.causal && !H::kPacks && !H::P::kListed)
    tile.top -= H::kRows - 1 - (tile.sequence.queries - 1) % H::kRows;
  KeyRange<typename H::P> range(sizes, tile.sequence, max(tile.top, 0),
                                min(tile.top + H::span(sizes), tile.sequence.queries) - 1);
  if (H::P::kPaged) range.first &= -sizes.box;
  const auto steps = Steps<typename H::P, H::kKeys>::of(sizes, tile, head, range, part);
  return {tile,
          int(head * H::pack(sizes)),
          int(H::kPacks ? head : head / sizes.group),
          steps.first,
          steps.count,
          int(part)};
}

template <class H, class Visit>
CK_INLINE void for_each_even_tile(const Arguments& a, Visit visit) {
  const Heads& sizes = a.sizes;
  const u32 items = u32(sizes.tiles + sizes.paired) >> sizes.paired, heads = H::heads(sizes);
  const u32 splits = H::P::kSplits ? sizes.splits : 1;
  const u32 all = heads * sizes.batch, count = items * all * splits;
  CK_LOOP
  for (u32 turn = 0;; ++turn) {
    const u32 own = turn & sizes.snakes ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
    u32 item = own + (turn >> sizes.paired) * gridDim.x, part = 0;
    if (item >= count) return;
    part = item % splits, item /= splits;
    u32 head_index = item / items, early = item - head_index * items;
    if (sizes.snakes) early = item / all, head_index = item - early * all;
    const u32 late = sizes.tiles - 1 - early;
    if (turn & sizes.paired && early == late) continue;
    const u32 sequence = head_index / heads, number = turn & sizes.paired ? early : late;
    const Tile tile = find_tile<typename H::P>(a, sequence, number, H::span(sizes), 1);
    if (tile.top < tile.sequence.queries)
      visit(work_of<H>(sizes, tile, head_index - sequence * heads, part));
  }
}

// The order in which one head's packed tiles are drawn. The whole warp must call these.
//
// The tiles with the most keys should start first. With a lane for each piece they do, if the
// sequences that then run together fit in the L2 cache or are few. Otherwise the order is from the
// last tile to the first, which keeps a sequence's together.
template <class H>
struct PackedOrder {
  using P = typename H::P;
  static constexpr int kByKeys = -1;

  int count, end;  // of the tiles, as `find_tile` numbers them, unless `end` is kByKeys

  // The items of a tile.
  static CK_INLINE u32 each(const Heads& sizes) {
    return H::heads(sizes) * (P::kSplits ? sizes.splits : 1);
  }

  CK_INLINE explicit PackedOrder(const Arguments& a) : count(a.sizes.tiles), end(count) {
    if (count * each(a.sizes) <= gridDim.x) return;  // all start at once
    const int pieces = a.sizes.batch + 2;
    if (pieces <= 32) {
      const Sequence own = piece_at<P, false>(a, threadIdx.x % 32);
      const int keys = __reduce_add_sync(kAllLanes, own.queries ? min(own.keys, 1 << 25) : 0);
      const int busy = __popc(__ballot_sync(kAllLanes, own.queries));
      if (keys <= a.sizes.cached_keys || 4 * busy * a.sizes.kv_heads <= gridDim.x) {
        count = __reduce_add_sync(kAllLanes, tiles_of(a, own)), end = kByKeys;
        return;
      }
    }
    if (!P::kPaged || !a.sizes.few) return;
    int first = pieces, last = -1;  // that decoding leaves any work in
    CK_LOOP
    for (int piece = threadIdx.x % 32; piece < pieces; piece += 32) {
      if (piece_at<P, false>(a, piece).queries) first = min(first, piece), last = piece;
    }
    first = __reduce_min_sync(kAllLanes, first), last = __reduce_max_sync(kAllLanes, last);
    end = first_tile<P>(a, last + 1, H::span(a.sizes), 1);
    count = max(end - first_tile<P>(a, first, H::span(a.sizes), 1), 0);
  }

  CK_INLINE Tile at(const Arguments& a, int index) const {
    if (end != kByKeys) return find_tile<P>(a, 0, end - 1 - index, H::span(a.sizes), 1);
    // A tile's level is its keys, in spans. Find the highest at or above which there are enough.
    const int lane = threadIdx.x % 32;
    const Sequence own = piece_at<P, false>(a, lane);
    const int tiles = tiles_of(a, own), top = tiles + in_spans(a, max(own.keys - own.queries, 0));
    const auto from = [&](int level) { return min(max(top - level, 0), tiles); };
    int level = 0;
    CK_LOOP
    for (int bit = 1 << 31 - __clz(__reduce_max_sync(kAllLanes, top)); bit; bit >>= 1)
      level += __reduce_add_sync(kAllLanes, from(level + bit)) > index ? bit : 0;
    index -= __reduce_add_sync(kAllLanes, from(level + 1));
    const u32 having = __ballot_sync(kAllLanes, from(level) > from(level + 1));
    const int piece = __popc(__ballot_sync(kAllLanes, __popc(having << 31 - lane) <= index));
    return of_lane({own, (tiles - from(level)) * H::span(a.sizes)}, piece);
  }

 private:
  static CK_INLINE int in_spans(const Arguments& a, u32 count) { return count / H::span(a.sizes); }
  static CK_INLINE int tiles_of(const Arguments& a, const Sequence& sequence) {
    return in_spans(a, sequence.queries + H::span(a.sizes) - 1);
  }
};

// That of sequences of one length: a head's tiles stay together, and the last comes first.
template <class H>
struct EvenOrder {
  int count;

  static CK_INLINE u32 each(const Heads& sizes) { return H::P::kSplits ? sizes.splits : 1; }

  CK_INLINE explicit EvenOrder(const Arguments& a)
      : count(a.sizes.tiles * H::heads(a.sizes) * a.sizes.batch) {}
};

template <class H>
using Order = Either<H::P::kPacked, PackedOrder<H>, EvenOrder<H>>;

// Find a block's first work, or else draw its next. With none left it has -1 steps.
template <class H>
CK_INLINE Work draw_work(const typename H::P::Params& p, Order<H> order, bool is_first) {
  const Arguments a = arguments_of(p);
  const u32 splits = H::P::kSplits ? a.sizes.splits : 1, heads = H::heads(a.sizes);
  const u32 count = order.count * order.each(a.sizes);
  CK_LOOP
  for (;; is_first = false) {
    u32 item = is_first ? blockIdx.x : count;
    // Each item is followed by one draw, so the counter wraps to zero with the last.
    if (!is_first && count > gridDim.x && threadIdx.x == 0)
      item = gridDim.x + atomicInc(reinterpret_cast<u32*>(p.tickets), count - 1);
    item = __shfl_sync(kAllLanes, item, 0);
    if (item >= count) return {{}, 0, 0, 0, -1};
    const u32 whole = item / splits, part = item - whole * splits;
    if constexpr (H::P::kPacked) {
      const u32 index = whole / heads;
      const Tile tile = order.at(a, index);
      if (tile.top < tile.sequence.queries)
        return work_of<H>(a.sizes, tile, whole - index * heads, part);
    } else {
      const u32 tiles = a.sizes.tiles, head_index = whole / tiles, sequence = head_index / heads;
      const int number = (head_index + 1) * tiles - 1 - whole;
      const Tile tile = find_tile<typename H::P>(a, sequence, number, H::span(a.sizes), 1);
      return work_of<H>(a.sizes, tile, head_index - sequence * heads, part);
    }
  }
}

// Call `visit(work)` for this block's tiles. The whole warp must call this, and only the block's
// first warp `leads`.
template <class H, class Visit>
CK_INLINE void for_each_tile(const typename H::P::Params& p, typename H::Storage& shared,
                             bool leads, Visit visit) {
  if constexpr (!H::kDraws) {
    for_each_even_tile<H>(arguments_of(p), visit);
  } else {
    constexpr int kWords = sizeof(Work) / 4;
    CK_LOOP
    for (u32 turn = 0;; ++turn) {
      const Cursor<2> at{int(turn % 2), int(turn / 2 % 2)};
      if (leads) {
        auto& order = reinterpret_cast<Order<H>&>(shared.order);
        if (turn == 0) {
          const Order<H> made(arguments_of(p));
          if (threadIdx.x == 0) order = made;
          __syncwarp();
        }
        const Work work = draw_work<H>(p, order, turn == 0);
        shared.work_ring.await_empty(at);
        if (threadIdx.x == 0) shared.works[at.stage] = work;
        arrive_as_warp(shared.work_ring.full(at.stage));
      }
      shared.work_ring.await_full(at);
      // After a shuffle its fields are known as uniform, and take none of a thread's registers.
      const int word = reinterpret_cast<int*>(shared.works + at.stage)[threadIdx.x % 32 % kWords];
      const auto field = [=](int i) { return __shfl_sync(kAllLanes, word, i); };
      const Sequence sequence{field(0), field(1), field(2),
                              field(3), field(4), (field(5) & 1) != 0};
      const Work work{{sequence, field(6)}, field(7), field(8), field(9), field(10), field(11)};
      static_assert(kWords == 12);
      arrive_as_warp(shared.work_ring.empty(at.stage));
      if (work.steps < 0) return;
      visit(work);
    }
  }
}

}  // namespace ck::attention
