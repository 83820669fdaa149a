// The regimes `mma` (T has 16 bits, or is float for TF32) and `general` (T is float). A block takes
// a tile of rows, which are the queries of all heads that share a key head, and passes over their
// keys. Values load while the scores are made, and the next keys while the values are weighed.
// A block holds 256 columns of the results at most, so wider heads take a block for each slice.
#include "attention/products.cuh"
#include "attention/results.cuh"

namespace ck::attention {

template <bool Wide, class O, class T, int Dim, int Rows, int Threads>
using AnyLoader =
    Either<Wide, WideLoader<O, T, Dim, Rows, Threads>, Loader<O, T, Dim, Rows, Threads>>;

template <class P, class T, int Dim, int Slabs, int Keys>
using ProductsOf = Either<P::kTf32, Tf32Products<Dim, Slabs, Keys>, Products<T, Dim, Slabs, Keys>>;

}  // namespace ck::attention

namespace ck::kernels {

template <class P, class T, int Dim, int Warps, int Slabs, int Keys>
__global__ __launch_bounds__(32 * Warps,
                             1) void attention_tiled(const __grid_constant__ typename P::Params p) {
  using namespace attention;
  constexpr int kRows = 16 * Slabs * Warps, kValueDim = least(Dim, 256);
  constexpr bool kWide = Dim > kValueDim;
  // Queries are loaded once, so 8-bit ones are simply gathered.
  using Q = Either<kSame<typename P::Q::Element, T> || kSame<T, float>, typename P::Q,
                   Operand<typename P::Q::Element, Access::kStrided>>;
  using QLoader = AnyLoader<kWide, Q, T, Dim, kRows, 32 * Warps>;
  using KLoader = AnyLoader<kWide, typename P::K, T, Dim, Keys, 32 * Warps>;
  using VLoader = AnyLoader<kWide, typename P::V, T, kValueDim, Keys, 32 * Warps>;
  using OwnSoftmax = Softmax<P, T, Keys>;
  char* const queries = &dynamic_shared<char>();
  char *const keys = queries + QLoader::kTileBytes, *const values = keys + KLoader::kTileBytes;
  char* const k_landing = KLoader::kUpcasts
                              ? queries + tiled_bytes(kRows, Keys, Dim, kValueDim, sizeof(T), false)
                              : keys;
  char* const v_landing =
      VLoader::kUpcasts ? queries + tiled_bytes(kRows, Keys, Dim, kValueDim, sizeof(T), true) -
                              VLoader::kLandingBytes
                        : values;

  const Arguments a = arguments_of(p);
  const Heads& sizes = a.sizes;
  const u32 splits = P::kSplits ? sizes.splits : 1;
  const u32 tiles = sizes.tiles, slices = kWide ? sizes.slices : 1, block = blockIdx.x / slices;
  const u32 item = block / splits, head_index = item / tiles;
  const int part = block - item * splits, column = (blockIdx.x - block * slices) * kValueDim;
  const int kv_head = head_index % sizes.kv_heads, group = sizes.group;
  await_earlier_kernels();
  prefetch_lookups<P>(a);
  // Late tiles see the most keys, so they start first.
  const Tile tile =
      find_tile<P>(a, head_index / sizes.kv_heads, tiles - 1 - item % tiles, kRows, group);
  const Sequence& sequence = tile.sequence;
  const int count = sequence.queries * group - tile.top;  // of rows from the tile's first on
  if (count <= 0) return;
  const auto row_at = [&](int row) {
    const u32 index = tile.top + min(row, count - 1);
    const u32 query = Slabs > 1 ? index / group : divided(index, sizes.by_group);
    return Row{int(query), kv_head * group + int(index - query * group), row < count};
  };
  KeyRange<P> range(sizes, sequence, row_at(0).query, row_at(kRows - 1).query);
  const auto steps = Steps<P, Keys>::of(sizes, tile, kv_head, range, part);
  const auto key_at = [&](int step) {
    return step < steps.count ? steps.key(sizes, step) : range.end;
  };
  if (P::kListed) range.first = key_at(0);
  const auto start = [&](auto loader, char* landing, const Array& array, bool is_key, int first) {
    if (first >= range.end) return;
    const int dim = is_key ? sizes.dim : sizes.v_dim - column;
    const i64 skipped = is_key ? 0 : column * array.step;
    if constexpr (P::kPaged) {
      const Slot<P> slot(a, sequence, first + loader.own_row(), range.end);
      RowSource source = slot.in(a, array, is_key, kv_head);
      source.start += skipped;
      loader.start_scattered(landing, array, dim, source);
    } else {
      const i64 offset = offset_of(array, sequence.first_key + first, kv_head, sequence.index);
      loader.template start_even<(Slabs == 1 && Keys <= 64)>(
          landing, array, dim, array.data + offset + skipped, range.end - first);
    }
    commit_rows();
  };

  const auto query_at = [&](int row) {
    return RowSource{row_start(a.q, sequence, row_at(row)), true};
  };
  if constexpr (Slabs == 1) {  // quicker, but it costs registers
    QLoader::start_scattered(queries, a.q, sizes.dim, query_at(QLoader::own_row()));
  } else {
    QLoader::start(queries, a.q, sizes.dim, [&](int, int row) { return query_at(row); });
  }
  commit_rows();
  start(KLoader{}, k_landing, a.k, true, range.first);

  const int down = threadIdx.x / 32 * Slabs * 16, own = down + threadIdx.x % 32 / 4;
  const auto make_softmax = [&](int slab) {
    const Row rows[2] = {row_at(own + 16 * slab), row_at(own + 16 * slab + 8)};
    return OwnSoftmax(a, sequence, rows, kv_head);
  };
  OwnSoftmax softmax[2] = {make_softmax(0), make_softmax(1)};
  static_assert(Slabs <= 2);
  // Small tiles often have few queries. A warp with none only helps to load.
  const bool works = Slabs > 1 || down < count;
  float acc[Slabs][kValueDim / 2] = {};
  await_rows<0>();
  __syncthreads();
  const ProductsOf<P, T, Dim, Slabs, Keys> products(queries + down * kPitch<T, Dim>);

  CK_LOOP
  for (int first = range.first, next, step = 0; first < range.end; first = next, ++step) {
    next = P::kListed ? key_at(step + 1) : first + Keys;
    await_rows<0>();
    KLoader::settle(k_landing, keys);
    __syncthreads();
    start(VLoader{}, v_landing, a.v, false, first);
    float scores[Slabs][Keys / 2] = {};
    CK_UNROLL
    for (int slab = 0; slab < Slabs; ++slab)
      softmax[slab].look_ahead(first, steps.hides(sizes, step));
    if (works) products.score(scores, keys);

    await_rows<0>();
    VLoader::settle(v_landing, values);
    __syncthreads();
    start(KLoader{}, k_landing, a.k, true, next);
    if (!works) continue;
    CK_UNROLL
    for (int slab = 0; slab < Slabs; ++slab)
      multiply_rows(acc[slab], softmax[slab].weigh(scores[slab], first));
    ProductsOf<P, T, kValueDim, Slabs, Keys>::add_values(acc, scores, values);
  }

  CK_UNROLL
  for (int slab = 0; slab < Slabs; ++slab) {
    const Row rows[2] = {row_at(own + 16 * slab), row_at(own + 16 * slab + 8)};
    store_rows<P, kWide>(a, sequence, rows, kv_head, softmax[slab], acc[slab], part, column);
  }
}

}  // namespace ck::kernels
