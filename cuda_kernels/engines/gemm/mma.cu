// Tiles on mma.sync, from sm_80: a ring in shared memory that all threads fill and then multiply.
#include "gemm/epilogue.cuh"
#include "gemm/mma_loads.cuh"
#include "gemm/sizes.h"

namespace ck::kernels {

template <class P, int Rows, int Columns, int WarpsDown, int WarpsAcross, int Stages,
          bool Splits = false, int XCopies = 0, int WeightCopies = 0>
__global__ __launch_bounds__(32 * WarpsDown * WarpsAcross) void linear_mma(const __grid_constant__
                                                                           typename P::Params p) {
  using namespace linear;
  using A = typename P::XElement;
  using B = MultipliedWeight<P>;
  using Tile = TileColumns<P, Columns>;
  constexpr int kThreads = 32 * WarpsDown * WarpsAcross, kDepth = 128 / sizeof(A);
  constexpr int kDown = Rows / WarpsDown / 16, kAcross = Columns / WarpsAcross / 16;  // 16 by 16
  constexpr int kStageBytes = stage_bytes(Rows, Columns);
  static_assert(kAcross % 2 == 0);

  const Product& product = p.product;
  const Work work = work_of<Splits>(product, blockIdx.x, (int(product.k) - 1) / kDepth + 1);
  if constexpr (P::kGroupsRows || P::kGroupsDepth) await_earlier_kernels();
  clear_outside<P>(p, threadIdx.x, kThreads);
  const u32 rows = row_tiles<P, Rows>(p);
  if (P::kGroupsRows && work.tile >= rows * product.column_tiles) return;
  const Spot place = spot_of<P, Rows>(p, place_of<P>(product, work.tile, rows));
  const i64 x_offset = batch_offset<P>(product, p.x, place.batch);
  const i64 weight_offset = batch_offset<P>(product, p.weight, place.batch);
  const int top = place.top, first = place.column * Tile::kResults;
  const auto x = [&] {
    if constexpr (XCopies) {
      const int count = place.bottom - top;
      const char* const start = p.x.data + x_offset + top * p.x.strides[0];
      return Copier<Rows, kThreads, XCopies>(p.x, start, Rows / 2, {count, count - Rows / 2});
    } else {
      // With few rows, all blocks would crowd one line of the L2 cache for copies of the last.
      return Filler<typename P::X, A, Rows, kThreads>(
          p.x, [&](int row) { return x_offset + row_offset(product.leading, p.x, top + row); },
          Rows == 64 && sizeof(A) == 2 ? min(place.bottom - top, Rows) : Rows);
    }
  }();
  const auto weight = [&] {
    if constexpr (WeightCopies) {
      const int count = product.n - first;
      const char* const start = p.weight.data + weight_offset + first * p.weight.strides[0];
      return Copier<Columns, kThreads, WeightCopies>(p.weight, start,
                                                     P::kGated ? product.n : Columns / 2,
                                                     {count, count - !P::kGated * Columns / 2});
    } else {
      return Filler<typename P::Weight, B, Columns, kThreads>(p.weight, [&](int column) {
        return weight_offset + Tile::weight_row(product, first, column) * p.weight.strides[0];
      });
    }
  }();
  const u32 ring = shared_address(&dynamic_shared<char>());
  int begin = work.first * kDepth;
  int k = work.finishes ? int(product.k) : begin + work.steps * kDepth;
  if constexpr (P::kGroupsDepth) {
    const int2 own = group_rows<P>(p, place.batch);
    begin = own.x, k = own.x + own.y;
  }
  const auto fill = [&](int stage, int start) {
    x.fill(ring + stage * kStageBytes, start, k);
    weight.fill(ring + stage * kStageBytes + Rows * 128, start, k);
    commit_copies();
  };

  // A warp has columns in both halves of the tile.
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const int down = warp / WarpsAcross * kDown * 16, across = warp % WarpsAcross * kAcross * 8;
  const auto spread = [](int c) {
    return c / (kAcross / 2) * (Columns / 2) + c % (kAcross / 2) * 16;
  };
  u32 a[2][kDown][4], b[2][kAcross][4];
  const auto read = [&](int stage, int step) {
    const u32 tile = ring + stage * kStageBytes;
    const u32 xs = tile + swizzled<128>(down + lane % 16, 2 * step + lane / 16);
    const u32 weights =
        tile + swizzled<128>(Rows + across + lane / 16 * 8 + lane % 8, 2 * step + lane / 8 % 2);
    CK_UNROLL
    for (int r = 0; r < kDown; ++r) {
      XCopies& kRowsAlong
          ? load_from_panels(a[step % 2][r], tile, down + 16 * r, step, lane / 16, lane / 8 % 2)
          : load_matrices(a[step % 2][r], xs + r * 16 * 128);
    }
    CK_UNROLL
    for (int c = 0; c < kAcross; ++c) {
      WeightCopies& kRowsAlong ? load_from_panels(b[step % 2][c], tile, Rows + across + spread(c),
                                                  step, lane / 8 % 2, lane / 16)
                               : load_matrices(b[step % 2][c], weights + spread(c) * 128);
    }
  };

  const auto row_of = [&](int r) { return down + r * 8 + lane / 4; };
  const auto column_of = [&](int c) { return across + spread(c / 2) + c % 2 * 8 + lane % 4 * 2; };

  await_earlier_kernels();
  CK_LOOP
  for (int stage = 0; stage < Stages - 1; ++stage) fill(stage, begin + stage * kDepth);
  const float* norms = measure_rows<P, Rows>(p, top);
  await_copies<Stages - 2>();
  __syncthreads();
  read(0, 0);

  typename P::Sum acc[kDown][2 * kAcross][4] = {};
  int stage = 0, spare = Stages - 1;
  CK_LOOP
  for (int start = begin; start < k; start += kDepth) {
    typename P::Sum block[kDown][2 * kAcross][4] = {};  // under scales along k, this step's sums
    CK_UNROLL
    for (int step = 0; step < 4; ++step) {
      if (step == 3) {  // every warp has read this pipeline stage, and the next one has come
        await_copies<Stages - 2>();
        __syncthreads();
        spare = stage, stage = stage + 1 < Stages ? stage + 1 : 0;
      }
      read(stage, (step + 1) % 4);
      if (step == 0) fill(spare, start + (Stages - 1) * kDepth);
      CK_UNROLL
      for (int i = 0; i < kDown * 2 * kAcross; ++i) {
        const int r = i % kDown, c = i / kDown;
        const u32 *left = a[step % 2][r], *right = b[step % 2][c / 2] + c % 2 * 2;
        mma<A, B, P::kFast>((P::kScalesBlocks ? block : acc)[r][c], left[0], left[1], left[2],
                            left[3], right[0], right[1]);
      }
    }
    if constexpr (P::kScalesBlocks) {
      using Scales = BlockScales<P>;
      float of_rows[2 * kDown];
      CK_UNROLL
      for (int r = 0; r < 2 * kDown; ++r)
        of_rows[r] = Scales::of_x(p, Scales::row(p, top + row_of(r)), start / kBlockDepth);
      CK_UNROLL
      for (int c = 0; c < 4 * kAcross; ++c) {
        const i64 weight_row = Tile::weight_row(product, first, column_of(c / 2) + c % 2);
        const float scale = Scales::of_weight(p, place.batch, weight_row, start / kBlockDepth);
        CK_UNROLL
        for (int r = 0; r < 2 * kDown; ++r) {
          const int i = r % 2 * 2 + c % 2;
          acc[r / 2][c / 2][i] += block[r / 2][c / 2][i] * (of_rows[r] * scale);
        }
      }
    }
  }
  await_copies<0>();
  if (work.is_part && top + down < product.m)
    sum_parts<kThreads / 32, kDown * kAcross * 8>(p, work, warp, &acc[0][0][0]);
  if (!work.finishes) return;

  finish_tile<P, Columns, 2 * kDown, 2 * kAcross>(
      p, top, place.bottom, first, norms, row_of, column_of,
      [&](int r, int c, int i) { return acc[r / 2][c][r % 2 * 2 + i]; }, place.batch);
}

}  // namespace ck::kernels
