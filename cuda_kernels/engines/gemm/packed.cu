// 4-bit weights on wgmma, fed by TMA (sm_90a). Blocks are persistent.
//
// Only the 64-row side of an MMA can come from registers, so the weights take that side, and are
// dequantised on their way to it. The rows of x are the other side, which may be as few as 16.
// One warp loads, and two warpgroups each have half of the tile's columns.
#include "ck/shared.cuh"
#include "ck/tma.cuh"
#include "ck/wgmma.cuh"
#include "gemm/epilogue.cuh"

namespace ck::linear {

// A pipeline stage has 128 of k, and `Groups` scales for each column: one, or one for each 32.
template <class Problem, int Rows, int Columns, int Stages, int Groups, bool Splits>
struct PackedTile : TileColumns<Problem, Columns> {
  using P = Problem;
  using Scale = typename P::WeightScale::Element;
  static constexpr int kRows = Rows, kColumns = Columns, kStages = Stages, kGroups = Groups;
  static constexpr int kDepth = 128, kSlabs = Columns / 128, kHalf = Columns / 2;

  struct Storage {
    struct {
      char x[2][Rows * 128], weight[Columns * 64];
    } stages[Stages];
    Scale scales[Stages][Groups][Columns];
    u8 zeros[Stages][Groups][Columns];
    Ring<Stages> ring;
  };

  template <class Visit>
  static CK_INLINE void for_each(const Linear& p, Visit visit) {
    const int steps = (int(p.product.k) - 1) / kDepth + 1;
    for_each_item<P, Rows, kDepth, Splits>(p, steps, blockIdx.x, gridDim.x, visit);
  }

  // The tile's column for row `g` of the upper or lower half of a warp's 16 rows of an MMA. A lane
  // so ends with neighbouring columns, and its second slab has the first one's partners. Under a
  // gated activation, a single slab has those in its halves instead.
  static constexpr bool kPairs = P::kGated && kSlabs == 1;
  static CK_INLINE int column(int warp, int slab, int lower, int g) {
    return kPairs ? lower * kHalf + 8 * warp + g : slab * 128 + 16 * warp + 2 * g + lower;
  }
};

// For one warp, of which one thread loads. All wait, or the others would run on to the next tile.
template <class T>
CK_INLINE void load_packed(const Linear& p, typename T::Storage& shared) {
  using P = typename T::P;
  const Product& product = p.product;
  Cursor<T::kStages> at;
  T::for_each(p, [&](const Work& work, auto find_spot) {
    const Spot spot = find_spot();
    const int rows = min(spot.bottom - spot.top, T::kRows), first = spot.column * T::kResults;
    const int height = !P::kGroupsRows ? rows : rows <= kFewRows ? kFewRows : T::kRows;
    const TensorMap& x_map = height == T::kRows ? p.x_map : p.x_rest_map;
    const int count = min(int(product.n) - first, T::kResults);
    constexpr int kRuns = 1 + P::kGated, kEach = sizeof(typename T::Scale) + P::kZeros;
    const int bytes = 256 * height + 64 * T::kColumns + T::kGroups * kRuns * count * kEach;
    const int expert = p.weight.strides[1] ? spot.batch : 0;
    CK_LOOP
    for (int step = work.first; step < work.first + work.steps; ++step, at.advance()) {
      auto& stage = shared.stages[at.stage];
      const Barrier full = shared.ring.full(at.stage);
      const auto load = [&](const char* to, const TensorMap& map, int column, int row, int batch) {
        P::kBatched ? load_box(shared_address(to), map, int4{column, row, batch, 0}, full)
                    : load_box(shared_address(to), map, column, row, full);
      };
      shared.ring.await_empty(at);
      if (!elected()) continue;
      full.arrive_expecting(bytes);
      CK_UNROLL
      for (int run = 0; run < kRuns; ++run) {
        const int row = first + run * product.n, column = run * T::kHalf;
        load(stage.weight + column * 64, p.weight_map, step * 64, row, expert);
        CK_UNROLL
        for (int i = 0; i < T::kGroups; ++i) {
          const u32 depth = min(step * T::kDepth + 32 * i, int(product.k) - 1);
          const auto load_line = [&](auto* to, const Array& array) {
            const char* const from = array.data + batch_offset<P>(product, array, spot.batch) +
                                     i64(quotient(depth, product.group)) * array.step;
            load_bytes(shared_address(to), from + row * sizeof(*to), count * sizeof(*to), full);
          };
          load_line(shared.scales[at.stage][i] + column, p.weight_scale);
          if (P::kZeros) load_line(shared.zeros[at.stage][i] + column, p.weight_zero);
        }
      }
      CK_UNROLL
      for (int i = 0; i < 2; ++i) load(stage.x[i], x_map, step * T::kDepth + 64 * i, spot.top, 0);
    }
  });
}

template <class T>
CK_INLINE void finish_packed(const Linear& p, Spot spot, int warp,
                             float (&acc)[T::kSlabs][T::kRows / 2]) {
  using P = typename T::P;
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4, first = spot.column * T::kResults;
  if constexpr (T::kPairs) {
    // Neighbouring columns are in lanes 4 apart, which each take one of their two rows.
    CK_UNROLL
    for (int i = 0; i < T::kRows / 2; i += 2) {
      float* const two = acc[0] + i;
      const float taken = __shfl_xor_sync(kAllLanes, g % 2 ? two[0] : two[1], 4);
      two[0] = g % 2 ? taken : two[0], two[1] = g % 2 ? two[1] : taken;
    }
    finish_tile<P, T::kColumns, T::kRows / 8, 2>(
        p, spot.top, spot.bottom, first, nullptr, [&](int r) { return 8 * r + 2 * t + g % 2; },
        [&](int c) { return T::column(warp, 0, c, g & 6); },
        [&](int r, int c, int i) { return acc[0][4 * r + 2 * c + i]; }, spot.batch);
  } else {
    finish_tile<P, T::kColumns, T::kRows / 4, T::kSlabs>(
        p, spot.top, spot.bottom, first, nullptr, [&](int r) { return r / 2 * 8 + 2 * t + r % 2; },
        [&](int c) { return T::column(warp, c, 0, g); },
        [&](int r, int c, int i) { return acc[c][r / 2 * 4 + 2 * i + r % 2]; }, spot.batch);
  }
}

template <class T>
CK_INLINE void multiply_packed(const Linear& p, typename T::Storage& shared, int warp) {
  using P = typename T::P;
  // So many chunks of 32 are dequantised while as many are multiplied. With one, ptxas serialises
  // the MMAs.
  constexpr int kChunks = 2;
  const int lane = threadIdx.x % 32;
  Cursor<T::kStages> at;
  T::for_each(p, [&](const Work& work, auto find_spot) {
    float acc[T::kSlabs][T::kRows / 2];
    int previous = 0;
    CK_LOOP
    for (int step = 0; step < work.steps; ++step, at.advance()) {
      const auto& stage = shared.stages[at.stage];
      shared.ring.await_full(at);
      u32 codes[T::kSlabs][2][4];
      GroupScale<P> scales[T::kSlabs][2][T::kGroups];
      CK_UNROLL
      for (int i = 0; i < 2 * T::kSlabs; ++i) {
        const int slab = i / 2, lower = i % 2, column = T::column(warp, slab, lower, lane / 4);
        const u32 line = swizzled<64>(T::column(warp, slab, lower, lane % 8), lane / 8);
        load_matrices(codes[slab][lower], shared_address(stage.weight) + line);
        CK_UNROLL
        for (int j = 0; j < T::kGroups; ++j) {
          scales[slab][lower][j].scale = shared.scales[at.stage][j][column];
          if (P::kZeros) scales[slab][lower][j].zero = shared.zeros[at.stage][j][column];
        }
      }
      CK_UNROLL
      for (int first = 0; first < 4; first += kChunks) {
        u32 weights[kChunks * T::kSlabs * 8];
        CK_UNROLL
        for (int i = 0; i < kChunks * T::kSlabs * 8; ++i) {
          const int chunk = first + i / 8 / T::kSlabs, slab = i / 8 % T::kSlabs;
          const Dequantizer<P> own(scales[slab][i % 2][chunk % T::kGroups]);
          weights[i] = own.pair(codes[slab][i % 2][chunk], i % 8 / 2);
        }
        pin(weights);
        begin_products();
        CK_UNROLL
        for (int i = 0; i < kChunks * 2 * T::kSlabs; ++i) {
          const int slab = i % T::kSlabs, own = i / T::kSlabs, depth = 2 * first + own;  // in 16s
          wgmma_held<typename P::XElement, true>(
              acc[slab], weights + (own / 2 * T::kSlabs + slab) * 8 + own % 2 * 4,
              SharedMatrix(shared_address(stage.x[depth / 4])) + depth % 4 * 32,
              step > 0 || depth > 0);
        }
        commit_products();
        await_products<1>();
        if (first == 0 && step > 0) arrive_as_warp(shared.ring.empty(previous));
      }
      previous = at.stage;
    }
    const Spot spot = find_spot();
    await_products<0>();
    CK_UNROLL
    for (int slab = 0; slab < T::kSlabs; ++slab) pin(acc[slab]);
    arrive_as_warp(shared.ring.empty(previous));
    if (work.is_part) sum_parts<8, T::kSlabs * T::kRows / 2>(p, work, warp, &acc[0][0]);
    if (work.finishes) finish_packed<T>(p, spot, warp, acc);
  });
}

}  // namespace ck::linear

namespace ck::kernels {

template <class T, int SharedBytes>
__global__ __launch_bounds__(384, 1) void linear_packed(const __grid_constant__ Linear p) {
  using namespace linear;
  static_assert(sizeof(typename T::Storage) <= SharedBytes);
  auto& shared = dynamic_shared<typename T::Storage>();
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / 32, 0);  // so that it is known as uniform

  if (threadIdx.x == 0) {
    prefetch_map(p.x_map), prefetch_map(p.x_rest_map), prefetch_map(p.weight_map);
    shared.ring.init(1, 8);
    publish_barriers();
  }
  __syncthreads();
  await_earlier_kernels();

  if (warp < 4) {
    lower_registers<40>();
    if (warp == 0) {
      load_packed<T>(p, shared);
    } else {
      clear_outside<typename T::P>(p, threadIdx.x - 32, 96);
    }
  } else {
    raise_registers<232>();
    multiply_packed<T>(p, shared, warp - 4);
  }
}

}  // namespace ck::kernels
