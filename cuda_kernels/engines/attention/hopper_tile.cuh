// The shape of the Hopper kernel, its shared memory, and which tiles a block takes.
//
// One warp loads, three transpose 8-bit values, and each further warpgroup has 64 queries.
#pragma once

#include "attention/problem.cuh"
#include "attention/sizes.h"
#include "ck/shared.cuh"
#include "ck/tma.cuh"
#include "ck/wgmma.cuh"

namespace ck::attention {

template <class Problem, int Dim, int Groups, int Keys, int Stages>
struct HopperTile {
  using P = Problem;
  using T = typename P::Q::Element;
  static constexpr int kDim = Dim, kGroups = Groups, kKeys = Keys, kStages = Stages;
  static constexpr int kRows = 64 * Groups, kThreads = 128 * (Groups + 1);
  static constexpr bool kEightBits = sizeof(T) == 1;
  static constexpr int kPanelColumns = 128 / sizeof(T), kPanels = panels(Dim, sizeof(T));
  static_assert(!kEightBits || (Keys == 128 && kPanels == 1));

  struct Storage {
    char q[kPanels][kRows * 128];
    char k[Stages][kPanels][Keys * 128];
    // With 8 bits, the first `Stages` are as they were loaded and the others transposed.
    char v[value_tiles(Stages, sizeof(T))][kPanels][Keys * 128];
    Ring<1> q_ring;
    Ring<Stages> k_ring, v_ring, transposed_ring;
  };

  struct Work {
    Tile tile;
    int head, kv_head, first_key, steps;
  };

  // Call `visit(work)` for this block's tiles. The whole warp must call this.
  template <class Visit>
  static CK_INLINE void for_each(const Arguments& a, Visit visit) {
    const Heads& sizes = a.sizes;
    const u32 tiles = sizes.tiles, items = (tiles + sizes.paired) >> sizes.paired;
    const u32 count = items * sizes.heads * (kPresent<typename P::QueryStart> ? 1 : sizes.batch);
    CK_LOOP
    for (u32 turn = 0;; ++turn) {
      const u32 item = blockIdx.x + (turn >> sizes.paired) * gridDim.x;
      if (item >= count) return;
      const u32 head_index = item / items, early = item - head_index * items,
                late = tiles - 1 - early;
      if (turn & sizes.paired && early == late) continue;
      const u32 sequence = head_index / sizes.heads, head = head_index - sequence * sizes.heads;
      Tile tile = find_tile<P, kRows>(a, sequence, turn & sizes.paired ? early : late, 1);
      if (tile.top >= tile.sequence.queries) continue;
      // Under a causal mask the tile that is not full should be the first, which has the fewest
      // keys.
      if (kRows % Keys && sizes.causal) tile.top -= kRows - 1 - (tile.sequence.queries - 1) % kRows;
      const KeyRange range(sizes, tile.sequence, max(tile.top, 0),
                           min(tile.top + kRows, tile.sequence.queries) - 1);
      visit(Work{tile, int(head), int(head / sizes.group), range.first,
                 (range.end - range.first + Keys - 1) / Keys});
    }
  }
};

}  // namespace ck::attention
