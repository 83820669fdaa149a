// Where a grouped GEMM's tiles lie. Each group is a batch, and its rows are known only on the
// device.
#pragma once

#include "ck/reduce.cuh"
#include "gemm/problem.cuh"

namespace ck::linear {

constexpr int kFewRows = 16;  // that TMA loads for the last of a group, if they are no more

// Offsets past either end count as that end.
template <class P>
CK_INLINE int group_start(const Linear& p, int group) {
  const i64 offset = P::Offsets::read(p.offsets.data + group * p.offsets.step);
  return min(max(offset, i64{0}), P::kGroupsRows ? p.product.m : p.product.k);
}

// Its first row and its number of rows.
template <class P>
CK_INLINE int2 group_rows(const Linear& p, int group) {
  const int start = group_start<P>(p, group);
  return {start, max(group_start<P>(p, group + 1) - start, 0)};
}

struct RowTile {
  int group, top, bottom;  // `bottom` is the group's end
  u32 count;               // of all groups' tiles. The others are zero for an index past that
};

// Find a tile of `Height` rows, counting through all groups. The whole warp must call this: its
// lanes share out the groups, and then those of the lane that has the tile.
template <class P, int Height>
CK_INLINE RowTile find_rows(const Linear& p, u32 index) {
  int first = 0, end = p.product.batches.count;
  u32 count = 0;
  CK_LOOP
  for (bool again = false;; again = true) {
    const int each = (end - first + 31) / 32, own = first + threadIdx.x % 32 * each;
    int2 rows{};
    u32 tiles = 0;
    _Pragma("unroll 4") for (int group = own; group < min(own + each, end); ++group) {
      rows = group_rows<P>(p, group);
      tiles += u32(rows.y + Height - 1) / Height;
    }
    const u32 through = running_sum(tiles), past = __ballot_sync(kAllLanes, through > index);
    // Offsets that decrease could make more tiles than the plan has room for.
    if (!again) count = min(__shfl_sync(kAllLanes, through, 31), u32(p.product.row_tiles));
    if (!past) return {0, 0, 0, count};
    const int lane = __ffs(past) - 1;
    index -= __shfl_sync(kAllLanes, through - tiles, lane);
    first += lane * each, end = min(first + each, end);
    if (each == 1) {
      const int start = __shfl_sync(kAllLanes, rows.x, lane);
      return {first, start + int(index) * Height, start + __shfl_sync(kAllLanes, rows.y, lane),
              count};
    }
  }
}

// Write the zeros of the rows outside all groups. `threads` threads of each block must call this.
template <class P>
CK_INLINE void clear_outside(const Linear& p, int thread, int threads) {
  if constexpr (P::kGroupsRows) {
    const int before = group_start<P>(p, 0), end = group_start<P>(p, p.product.batches.count);
    CK_LOOP
    for (i64 index = blockIdx.x; index < before + p.product.m - end; index += gridDim.x) {
      char* const row = p.y.data + (index < before ? index : index - before + end) * p.y.strides[0];
      CK_LOOP
      for (i64 column = thread; column < p.product.n; column += threads)
        P::Y::write(row + column * p.y.step, {});
    }
  }
}

}  // namespace ck::linear
