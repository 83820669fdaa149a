// Rows that each name their own matrix of weights, for a mixture of experts on few tokens.
//
// The rows' axes are tokens and their choices, and `offsets` has each one's id. Each `shared`
// choices make one result, the sum of theirs, to which an id of -1 adds nothing. A block takes a
// few columns of a result, and `splits` of its warps share out each row's k. Blocks with the same
// columns are neighbours, so a matrix that several rows name comes from memory once.
#include "gemm/few_rows.cuh"

namespace ck::kernels {

template <class P, int Columns, int Warps, int Steps>
__global__ __launch_bounds__(32 * Warps, CK_SPILLED ? 1 : 16 / Warps) void linear_indexed(
    const __grid_constant__ Linear p) {
  using namespace linear;
  using Tile = TileColumns<P, Columns>;
  constexpr int kPairs = Tile::kResults / 2;
  __shared__ float parts[Warps][Columns];
  __shared__ float2 terms[Warps][kPairs];

  const Product& product = p.product;
  const auto row_of = [](const Array& array, int choice) {
    return array.data + blockIdx.y * array.strides[1] + choice * array.strides[0];
  };
  const int top = blockIdx.x * product.shared, first = blockIdx.z * Tile::kResults;
  const auto weight_row = [&](int column) { return Tile::weight_row(product, first, column); };
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, splits = product.splits;
  const int slot = warp >> 31 - __clz(splits), part = warp & splits - 1, column = lane % kPairs * 2;
  const int slots = Warps >> 31 - __clz(splits);
  const int chunks = product.k * sizeof(typename P::WeightElement) / (16 << P::kNibbles);
  const Epilogue<P> epilogue{p};
  const int count = epilogue.columns_from(first);
  await_earlier_kernels();

  float2 total{};
  CK_LOOP
  for (int done = 0; done < product.shared; done += slots) {
    const int choice = top + min(done + slot, product.shared - 1);
    const i64 id = P::Offsets::read(row_of(p.offsets, choice));
    const bool exists = done + slot < product.shared && id != -1;
    const bool valid = exists && u64(id) < product.batches.count;
    const typename Epilogue<P>::RowStarts starts{row_of(p.gate, choice)};
    typename Epilogue<P>::ColumnWords columns[2][2];
    typename Epilogue<P>::Tail tail;
    if (valid) {
      WarpAccumulators<P, Columns / 16, 1, false, P::kNibbles> acc(
          p, row_of(p.x, choice), id, 0, 1, 4 * Steps * part + lane % 4, weight_row);
      acc.template add<Steps>(4 * Steps * splits, chunks, [&] {
        tail = epilogue.tail(starts, first, column, count);
        CK_UNROLL
        for (int i = 0; i < (P::kGated ? 4 : 2); ++i) {
          const i64 own = weight_row(column + i / 2 * Tile::kResults + i % 2);
          columns[i / 2][i % 2] = epilogue.of_column(own, id);
        }
      });
      acc.hand_over([&](int row, int column, float sum) {
        if (row == 0) parts[warp][column] = sum;
      });
    }
    __syncthreads();
    if (part == 0 && lane < kPairs) {
      const float otherwise = exists ? not_a_number() : 0.0f;
      float2 two{otherwise, otherwise};
      if (valid) {
        const auto sum = [&](int half, int i) {
          float found = 0.0f;
          CK_UNROLL
          for (int w = 0; w < Warps; ++w)
            found += w < splits ? parts[warp + w][half * Tile::kResults + column + i] : 0.0f;
          return found;
        };
        const auto made = epilogue.finish(
            sum, [&](int half, int i) { return columns[half][i]; }, {}, tail, starts,
            first + column);
        two = {made.first.at[0], made.second.at[0]};
      }
      terms[slot][lane] = two;
    }
    __syncthreads();
    CK_UNROLL
    for (int i = 0; i < Warps; ++i) {
      if (i < slots && threadIdx.x < kPairs)
        total.x += terms[i][lane].x, total.y += terms[i][lane].y;
    }
  }
  if (threadIdx.x < kPairs)
    epilogue.store({nullptr, nullptr, row_of(p.y, top)}, first, column, count,
                   {{total.x}, {total.y}});
}

}  // namespace ck::kernels
