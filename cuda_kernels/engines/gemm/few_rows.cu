// Few rows, where reading the weights is all the cost.
//
// A block takes a few rows of the weight, and its warps share out k. Their accumulators are added
// in a fixed order.
#include "gemm/few_rows.cuh"

namespace ck::kernels {

template <class P, int Rows, int Columns, int Warps, int Steps, bool Ragged = false,
          bool LooksAhead = false>
__global__ __launch_bounds__(32 * Warps, Rows <= 8 && Steps <= 4 && !CK_SPILLED
                                             ? 2
                                             : 1) void linear_few_rows(const __grid_constant__
                                                                       typename P::Params p) {
  using namespace linear;
  using Sum = typename P::Sum;
  using Tile = TileColumns<P, Columns>;
  constexpr int kPairs = Tile::kResults / 2;
  auto& parts = dynamic_shared<Sum[Warps][Rows][partial_row_bytes(Columns) / sizeof(Sum)]>();

  const Product& product = p.product;
  const u32 row_tiles = product.row_tiles, in_matrix = row_tiles * product.column_tiles;
  u32 batch = P::kBatched ? blockIdx.x / in_matrix : 0;
  const u32 tile = blockIdx.x - batch * in_matrix;
  i64 top = i64{tile % row_tiles} * Rows, bottom = product.m;
  if constexpr (P::kGroupsRows) {
    await_earlier_kernels();
    const RowTile rows = find_rows<P, Rows>(p, tile % row_tiles);
    clear_outside<P>(p, threadIdx.x, 32 * Warps);
    if (rows.top == rows.bottom) return;
    batch = rows.group, top = rows.top, bottom = rows.bottom;
  }
  const i64 first = i64{tile / row_tiles} * Tile::kResults;
  const auto weight_row = [&](int column) { return Tile::weight_row(product, first, column); };
  const int warp = threadIdx.x / 32,
            chunks = product.k * sizeof(typename P::WeightElement) / (16 << P::kNibbles);
  WarpAccumulators<P, Columns / 16, (Rows + 7) / 8, Ragged, Rows == 2> acc(
      p, p.x.data + batch_offset<P>(product, p.x, batch), batch, top, bottom,
      4 * Steps * warp + threadIdx.x % 4, weight_row);

  // The first weights can be on their way while the kernel ahead is still running.
  const int ahead = min(chunks, product.ahead / 16);
  CK_LOOP
  for (int chunk = 32 * warp + threadIdx.x % 4 * 8; chunk < ahead; chunk += 32 * Warps)
    acc.prefetch(chunk);

  // A thread ends by finishing pairs of results. What its first pair needs is loaded early.
  const Epilogue<P> epilogue{p};
  const int count = epilogue.columns_from(first);
  struct Terms {
    typename Epilogue<P>::RowWords row;
    typename Epilogue<P>::RowStarts starts;
    typename Epilogue<P>::ColumnWords columns[2][2];
    typename Epilogue<P>::Tail tail;
  } terms;
  const int items = min(bottom - top, i64{Rows}) * kPairs;
  const auto load_terms = [&](int item, bool placed = false) {  // `placed`: it has its `starts`
    const int column = item % kPairs * 2;
    terms.row = epilogue.of_row(top + item / kPairs, batch);
    if (!placed) terms.starts = epilogue.row_starts(top + item / kPairs, batch);
    terms.tail = epilogue.tail(terms.starts, first, column, count);
    CK_UNROLL
    for (int i = 0; i < (P::kGated ? 4 : 2); ++i) {
      const i64 row = weight_row(column + i / 2 * Tile::kResults + i % 2);
      terms.columns[i / 2][i % 2] = epilogue.of_column(row, batch);
    }
  };

  const bool early = await_early_operands(LooksAhead ? p.lookahead : Lookahead{});
  const auto await_x = [&] {
    terms.starts = epilogue.row_starts(top + threadIdx.x / kPairs, batch);
    prefetch_while_waiting(p.lookahead);
  };
  const auto meanwhile = [&] {
    if (threadIdx.x < items) load_terms(threadIdx.x, early);
    if (Ragged && warp == Warps - 1) acc.add_ends(product.k);
  };
  acc.template add<Steps>(4 * Steps * Warps, chunks, meanwhile, early, await_x);
  acc.hand_over([&](int row, int column, Sum sum) { parts[warp][row][column] = sum; });
  __syncthreads();

  CK_LOOP
  for (int item = threadIdx.x; item < items; item += 32 * Warps) {
    if (item != threadIdx.x) load_terms(item);
    const int row = item / kPairs, column = item % kPairs * 2;
    const auto over_warps = [&](int at) {
      Sum sum = 0;
      CK_UNROLL
      for (int w = 0; w < Warps; ++w) sum += parts[w][row][at];
      return sum;
    };
    if constexpr (P::kNormalizes) terms.row.at[0] *= inverse_rms(p, over_warps(Columns));
    const auto two = epilogue.finish(
        [&](int half, int i) { return over_warps(half * Tile::kResults + column + i); },
        [&](int half, int i) { return terms.columns[half][i]; }, terms.row, terms.tail,
        terms.starts, first + column);
    epilogue.store(terms.starts, first, column, count, two);
  }
}

}  // namespace ck::kernels
