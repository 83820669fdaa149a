// The launches before the two passes of backward.cuh. A block takes one cell of a head's queries.
#pragma once

#include "attention/backward.cuh"
#include "attention/survey.cuh"

namespace ck::kernels {

template <class G, int Dim>
__global__ __launch_bounds__(256, 1) void attention_deltas(const __grid_constant__
                                                           typename G::Params p) {
  using namespace attention;
  constexpr int kLanes = least(Dim / 8, 16), kRows = 256 / kLanes;
  const Arguments a = arguments_of(p);
  const u32 head = blockIdx.x % a.sizes.heads, index = blockIdx.x / a.sizes.heads;
  await_earlier_kernels();
  if (blockIdx.x == 0 && threadIdx.x < 4) reinterpret_cast<u32*>(p.tickets)[threadIdx.x] = 0;
  const Tile tile =
      find_tile<G>(a, index / a.sizes.tiles, index % a.sizes.tiles, backward_cell(), 1);
  const Sequence& sequence = tile.sequence;
  if (tile.top >= sequence.queries) return;
  float sums[backward_cell() / kRows] = {};
  const auto row_at = [&](int i) {
    const int query = tile.top + threadIdx.x / kLanes + i * kRows;
    return Row{min(query, sequence.queries - 1), int(head), query < sequence.queries};
  };
  CK_UNROLL
  for (int i = 0; i < backward_cell() / kRows; ++i) {
    CK_UNROLL
    for (int first = 0; first < Dim; first += 8 * kLanes) {
      const int column = first + threadIdx.x % kLanes * 8, count = a.sizes.dim - column;
      const auto y =
          load_run<8>(typename G::Y{a.y}, row_start(a.y, sequence, row_at(i)), column, count);
      const auto dy =
          load_run<8>(typename G::Dy{p.dy}, row_start(p.dy, sequence, row_at(i)), column, count);
      CK_UNROLL
      for (int j = 0; j < 8; ++j) sums[i] = fmaf(y[j], dy[j], sums[i]);
    }
  }
  // Each row's lanes take turns to write.
  static_assert(backward_cell() / kRows <= kLanes);
  const int own = threadIdx.x % kLanes;
  float delta = 0.0f;
  CK_UNROLL
  for (int i = 0; i < backward_cell() / kRows; ++i) {
    const float total = reduce_lanes(Sum{}, sums[i], kLanes);
    delta = own == i ? total : delta;
  }
  if (own >= backward_cell() / kRows) return;
  const Row row = row_at(own);
  const float lse = G::Lse::read(row_start(a.lse, sequence, row));
  if constexpr (kPresent<typename G::DLse>)
    delta -= G::DLse::read(row_start(p.dlse, sequence, row));
  const bool sees = row.exists && lse != -infinity();
  const int query = tile.top + threadIdx.x / kLanes + own * kRows;
  statistics_of<G>(p, sequence, head, 0)[query] =
      sees ? lse * (is_plain<G>(a) ? kLog2E : 1.0f) : infinity();
  statistics_of<G>(p, sequence, head, 1)[query] = sees ? delta : 0.0f;
}

template <class G>
__global__ __launch_bounds__(256,
                             1) void attention_cells(const __grid_constant__ typename G::Params p) {
  using namespace attention;
  constexpr int kCell = backward_cell();
  using Own = TileSurvey<G, kCell>;
  const Arguments a = arguments_of(p);
  const u32 head = blockIdx.x % a.sizes.survey.heads, index = blockIdx.x / a.sizes.survey.heads;
  await_earlier_kernels();
  const Tile tile = find_tile<G>(a, index / a.sizes.tiles, index % a.sizes.tiles, kCell, 1);
  const Sequence& sequence = tile.sequence;
  const int last = min(tile.top + kCell, sequence.queries) - 1;
  if (last < tile.top || !sequence.keys) return;
  const KeyRange<G> range(a.sizes, sequence, tile.top, last);
  const Own own(a, sequence, head, tile.top, last);
  u8* const cells = cells_of<G>(a.sizes, sequence, head, tile.top / kCell);
  CK_LOOP
  for (int key = threadIdx.x / 32 * kCell; key < sequence.keys; key += 8 * kCell) {
    const auto seen = key + kCell > range.first && key < range.end ? own.seen(key) : Own::kNone;
    if (threadIdx.x % 32 == 0) cells[key / kCell] = seen;
  }
}

}  // namespace ck::kernels
