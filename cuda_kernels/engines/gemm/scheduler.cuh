// Which tile a block takes and which part of k, and how the parts of a tile are summed.
//
// Work comes in items. The first are whole tiles. With split-K, the tiles that would leave most of
// the GPU idle in the last wave follow, as the first part of each, then the second, and so on.
#pragma once

#include "gemm/groups.cuh"

namespace ck::linear {

struct Work {
  u32 item, tile;
  int first, steps;  // of the main loop
  bool is_part;
  bool finishes;  // it has the tile's last part, and so its epilogue
  bool is_empty;  // a group with none of k, which takes one step and drops its sums
};

CK_INLINE u32 items(const Product& product) {
  return product.whole + product.shared * product.splits;
}

template <bool Splits>
CK_INLINE Work work_of(const Product& product, u32 item, int steps) {
  if (!Splits || item < product.whole) return {item, item, 0, steps, false, true};
  const u32 part = (item - u32(product.whole)) / product.shared, splits = product.splits;
  const int first = part * steps / splits, end = (part + 1) * steps / splits;
  return {item, item - part * product.shared, first, end - first, true, part + 1 == splits};
}

struct Place {
  u32 row, column;  // in tiles
  u32 batch;
};

// Tiles that run together should share rows and columns in the L2 cache. So they go in bands of a
// few rows, each band across and the next one back.
template <class P>
CK_INLINE Place place_of(const Product& product, u32 tile, u32 rows) {
  const u32 columns = product.column_tiles, in_band = product.band * columns;
  const u32 in_matrix = rows * columns,
            batch = P::kBatched && !P::kGroupsRows ? tile / in_matrix : 0;
  tile -= batch * in_matrix;
  const u32 band = tile / in_band, within = tile - band * in_band, top = band * product.band;
  const u32 height = min(rows - top, product.band);
  const u32 column = within / height;
  return {top + within - column * height, band % 2 ? columns - 1 - column : column, batch};
}

// How many tiles of `Height` rows go down the result. In a grouped GEMM, this and `spot_of` are for
// whole warps, once the earlier kernels have ended.
template <class P, int Height>
CK_INLINE u32 row_tiles(const Linear& p) {
  if constexpr (P::kGroupsRows) return find_rows<P, Height>(p, ~0u).count;
  return p.product.row_tiles;
}

struct Spot {
  int top, bottom;  // the tile's first row, and the end of those that it may have
  u32 column, batch;
};

template <class P, int Height>
CK_INLINE Spot spot_of(const Linear& p, Place place) {
  if constexpr (P::kGroupsRows) {
    const RowTile rows = find_rows<P, Height>(p, place.row);
    return {rows.top, rows.bottom, place.column, u32(rows.group)};
  } else {
    return {int(place.row) * Height, int(p.product.m), place.column, place.batch};
  }
}

// For persistent blocks: call `visit(work, spot)` for every `stride`-th item from `first` on.
// `spot()` finds the tile. Only a block's last item can be a part of one.
template <class P, int Height, int Depth, bool Splits, class Visit>
CK_INLINE void for_each_item(const Linear& p, int steps, u32 first, u32 stride, Visit visit) {
  const Product& product = p.product;
  const u32 rows = row_tiles<P, Height>(p);
  const u32 count = P::kGroupsRows ? rows * product.column_tiles
                    : Splits       ? items(product)
                                   : product.whole;
  CK_LOOP
  for (u32 item = first; item < count; item += stride) {
    Work work = work_of<Splits>(product, item, steps);
    if constexpr (P::kGroupsDepth) {
      const int length = group_rows<P>(p, item / (rows * u32(product.column_tiles))).y;
      work.steps = max((length + Depth - 1) / Depth, 1), work.is_empty = length == 0;
    }
    visit(work, [&] { return spot_of<P, Height>(p, place_of<P>(product, work.tile, rows)); });
  }
}

// Pass a warp's accumulators on to the block that finishes the tile, or in that block add the other
// parts' to them, in order. `warp` is its number among the `Warps` that share an item.
//
// A block waits only for blocks before it in the grid, which have started and wait for none.
template <int Warps, int Count, class Sum>
CK_INLINE void sum_parts(const Linear& p, const Work& work, int warp, Sum* acc) {
  const Product& product = p.product;
  const int lane = threadIdx.x % 32, tile = work.tile - u32(product.whole);
  u32* const counter = reinterpret_cast<u32*>(p.counters) + tile * Warps + warp;
  const auto slot = [&](int index) {
    return reinterpret_cast<uint4*>(p.partials) + (index * Warps + warp) * (8 * Count) + lane;
  };
  if (!work.finishes) {
    uint4* const to = slot(work.item - u32(product.whole));
    CK_UNROLL
    for (int i = 0; i < Count; i += 4) {
      const auto bits = [&](int j) { return same_bits<u32>(acc[i + j]); };
      __stcg(to + 8 * i, uint4{bits(0), bits(1), bits(2), bits(3)});
    }
    __syncwarp();
    if (lane == 0)
      asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(counter) : "memory");
    return;
  }
  for (u32 arrived = 0; arrived + 1 < product.splits;)
    asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(arrived) : "l"(counter) : "memory");
  __syncwarp();
  if (lane == 0) *counter = 0;
  constexpr int kTogether = most(96 / Count, 1);  // parts on their way at once
  _Pragma("unroll kTogether") for (int part = 0; part + 1 < product.splits; ++part) {
    const uint4* const from = slot(part * product.shared + tile);
    CK_UNROLL
    for (int i = 0; i < Count; i += 4) {
      const uint4 bits = __ldcg(from + 8 * i);
      acc[i] += same_bits<Sum>(bits.x), acc[i + 1] += same_bits<Sum>(bits.y);
      acc[i + 2] += same_bits<Sum>(bits.z), acc[i + 3] += same_bits<Sum>(bits.w);
    }
  }
}

}  // namespace ck::linear
