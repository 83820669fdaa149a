// The shape of the Hopper kernel, its shared memory, and which tiles a block takes.
//
// One warp loads, three more help with pages or transpose 8-bit values, and each further warpgroup
// has 64 rows. A row is a query with one of the heads that share a key head.
#pragma once

#include "attention/problem.cuh"
#include "attention/sizes.h"
#include "ck/shared.cuh"
#include "ck/tma.cuh"
#include "ck/wgmma.cuh"

namespace ck::attention {

// The first of the tiles that decoding leaves any work in, and their end. For the whole warp.
template <class P>
CK_INLINE int2 tiles_left(const Arguments& a, int rows) {
  int first = a.sizes.batch + 2, last = -1;
  _Pragma("unroll 4") for (int piece = threadIdx.x % 32; piece < a.sizes.batch + 2; piece += 32) {
    if (piece_at<P, false>(a, piece).queries) first = min(first, piece), last = piece;
  }
  first = __reduce_min_sync(kAllLanes, first), last = __reduce_max_sync(kAllLanes, last);
  if (last < 0) return {};
  const int begin = first_tile<P>(a, first, rows, 1);
  return {begin, max(first_tile<P>(a, last + 1, rows, 1), begin)};
}

template <class Problem, int Dim, int Groups, int Keys, int Stages, bool Packs = false>
struct HopperTile {
  using P = Problem;
  using T = typename P::Q::Element;
  static constexpr int kDim = Dim, kGroups = Groups, kKeys = Keys, kStages = Stages;
  static constexpr int kRows = 64 * Groups, kThreads = 128 * (Groups + 1);
  static constexpr bool kEightBits = sizeof(T) == 1, kPacks = Packs;
  static constexpr int kPanelColumns = 128 / sizeof(T), kPanels = panels(Dim, sizeof(T));
  static_assert(!kEightBits || Keys == 128);

  struct Storage {
    char q[kPanels][kRows * 128];
    char k[Stages][kPanels][Keys * 128];
    // With 8 bits, the first `Stages` are as they were loaded and the others transposed.
    char v[value_tiles(Stages, sizeof(T))][kPanels][Keys * 128];
    Ring<1> q_ring;
    Ring<Stages> k_ring, v_ring, transposed_ring;
  };

  // The heads and the queries of a tile.
  static CK_INLINE int pack(const Heads& sizes) { return Packs ? sizes.group : 1; }
  static CK_INLINE int span(const Heads& sizes) { return Packs ? sizes.span : kRows; }

  struct Work {
    Tile tile;
    int head, kv_head;  // the first of the tile's heads
    int first_key, steps, part;
  };

  // Call `visit(work)` for this block's tiles. The whole warp must call this.
  template <class Visit>
  static CK_INLINE void for_each(const Arguments& a, Visit visit) {
    const Heads& sizes = a.sizes;
    int2 left{0, sizes.tiles};
    if constexpr (P::kPaged) {
      if (sizes.few) left = tiles_left<P>(a, span(sizes));
      // Known as uniform, they take none of a thread's registers.
      left = {__shfl_sync(kAllLanes, left.x, 0), __shfl_sync(kAllLanes, left.y, 0)};
    }
    const u32 tiles = left.y - left.x, items = (tiles + sizes.paired) >> sizes.paired;
    const u32 splits = P::kSplits ? sizes.splits : 1;
    const u32 heads = Packs ? sizes.kv_heads : sizes.heads;
    constexpr bool kPacked = kPresent<typename P::QueryStart>;
    const u32 all = heads * (kPacked ? 1 : sizes.batch), count = items * all * splits;
    CK_LOOP
    for (u32 turn = 0;; ++turn) {
      const u32 own = !kPacked && turn & sizes.snakes ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
      u32 item = own + (turn >> sizes.paired) * gridDim.x, part = 0;
      if (item >= count) return;
      part = item % splits, item /= splits;
      u32 head_index = item / items, early = item - head_index * items;
      // The hardware shares packed tiles out in order, so all heads' late and long ones go first.
      if (kPacked || sizes.snakes) early = item / all, head_index = item - early * all;
      const u32 late = left.y - 1 - early;
      if (turn & sizes.paired && early == late) continue;
      const u32 sequence = head_index / heads, head = head_index - sequence * heads;
      Tile tile = find_tile<P>(a, sequence, turn & sizes.paired ? early : late, span(sizes), 1);
      if (tile.top >= tile.sequence.queries) continue;
      // Under a causal mask the tile that is not full should be the first, which has the fewest
      // keys.
      if (kRows % Keys && sizes.causal && !Packs)
        tile.top -= kRows - 1 - (tile.sequence.queries - 1) % kRows;
      KeyRange<P> range(sizes, tile.sequence, max(tile.top, 0),
                        min(tile.top + span(sizes), tile.sequence.queries) - 1);
      if (P::kPaged) range.first &= -sizes.box;
      range.template keep_part<Keys>(sizes, part);
      visit(Work{tile, int(head * pack(sizes)), int(Packs ? head : head / sizes.group), range.first,
                 (range.end - range.first + Keys - 1) / Keys, int(part)});
    }
  }
};

}  // namespace ck::attention
