// 4-bit weights on wgmma, fed by TMA (sm_90a). Blocks are persistent.
//
// Only the 64-row side of an MMA can come from registers, so the weights take that side, and are
// dequantised on their way to it. The rows of x are the other side, which may be as few as 16.
// Three warps load. A team is two warpgroups, which each have half of the tile's columns. With few
// rows dequantising is most of the work, so two teams share out k to hide each other's latencies.
#include "ck/shared.cuh"
#include "ck/tma.cuh"
#include "ck/wgmma.cuh"
#include "gemm/epilogue.cuh"

namespace ck::linear {

// A pipeline stage has 128 of k for each team, and `Groups` scales for each column.
template <class Problem, int Rows, int Columns, int Teams, int Stages, int Groups, bool Splits,
          bool Flat>
struct PackedTile : TileColumns<Problem, Columns> {
  using P = Problem;
  using Scale = typename P::WeightScale::Element;
  static constexpr int kRows = Rows, kColumns = Columns, kStages = Stages, kGroups = Groups;
  static constexpr int kTeams = Teams, kDepth = 128 * Teams;
  static constexpr bool kFlat = Flat;  // the rows have one axis
  static constexpr int kSlabs = Columns / 128, kHalf = Columns / 2;
  // Columns are loaded in runs, each with boxes of its own.
  static constexpr int kRuns = P::kGated ? 2 : kSlabs, kRun = Columns / kRuns;

  template <class Element>
  struct alignas(128) Lines {
    Element at[Groups * kRun];
  };

  struct Storage {
    struct {
      char x[2 * Teams][Rows * 128], weight[Columns * kDepth / 2];
    } stages[Stages];
    Lines<Scale> scales[Stages][kRuns];
    Lines<u8> zeros[Stages][kRuns];
    float4 sums[Teams > 1 ? kSlabs * Rows / 8 * 256 : 1];
    Spot spots[Stages];  // of a tile, with its first step
    Ring<Stages> ring;
    Ring<1> handed;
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

enum class Loaded { weights, x, scales };

// For one warp, of which one thread loads. All wait, or the others would run on to the next tile.
// The maps of the scales and of the zero points stand in for those of a gate and a residual.
template <class T, Loaded What>
CK_INLINE void load_packed(const Linear& p, typename T::Storage& shared) {
  using P = typename T::P;
  const Product& product = p.product;
  Cursor<T::kStages> at;
  T::for_each(p, [&](const Work& work, auto find_spot) {
    const Spot spot = find_spot();
    const int rows = min(spot.bottom - spot.top, T::kRows), first = spot.column * T::kResults;
    const int height = !P::kGroupsRows ? rows : rows <= kFewRows ? kFewRows : T::kRows;
    CK_LOOP
    for (int step = work.first; step < work.first + work.steps; ++step, at.advance()) {
      auto& stage = shared.stages[at.stage];
      const Barrier full = shared.ring.full(at.stage);
      const auto load = [&](const void* to, const TensorMap& map, const Array& array, int2 place) {
        const int batch = array.strides[1] ? spot.batch : 0;
        P::kBatched ? load_box(shared_address(to), map, int4{place.x, place.y, batch, 0}, full)
                    : load_box(shared_address(to), map, place.x, place.y, full);
      };
      const auto start = [&](int run) {
        return first + run * int(P::kGated ? product.n : T::kRun);
      };
      const int depth = step * T::kDepth;
      shared.ring.await_empty(at);
      if (!elected()) continue;
      if constexpr (What == Loaded::weights) {
        full.arrive_expecting(sizeof(stage.weight));
        CK_UNROLL
        for (int run = 0; run < T::kRuns; ++run) {
          load(stage.weight + run * T::kRun * T::kDepth / 2, p.weight_map, p.weight,
               {depth / 2, start(run)});
        }
      } else if constexpr (What == Loaded::x) {
        if (step == work.first) shared.spots[at.stage] = spot;
        full.arrive_expecting(2 * T::kDepth * height);
        CK_UNROLL
        for (int i = 0; i < 2 * T::kTeams; ++i)
          load(stage.x[i], height == T::kRows ? p.x_map : p.x_rest_map, p.x,
               {depth + 64 * i, spot.top});
      } else {
        constexpr int kSize = sizeof(typename T::Scale);  // a float is two of its map's elements
        const int group = quotient(depth, product.group);
        full.arrive_expecting(T::kGroups * T::kColumns * (kSize + P::kZeros));
        CK_UNROLL
        for (int run = 0; run < T::kRuns; ++run) {
          load(shared.scales[at.stage] + run, p.gate_map, p.weight_scale,
               {start(run) * most(kSize / 2, 1), group});
          if (P::kZeros)
            load(shared.zeros[at.stage] + run, p.residual_map, p.weight_zero, {start(run), group});
        }
      }
    }
  });
}

template <class T>
CK_INLINE void finish_packed(const Linear& p, Spot spot, int warp,
                             float (&acc)[T::kSlabs][T::kRows / 2]) {
  using P = typename T::P;
  const u32 lane = hidden(threadIdx.x) % 32;  // or what follows from it is held through all tiles
  const int g = lane / 4, t = lane % 4, first = spot.column * T::kResults;
  if constexpr (T::kPairs) {
    // Neighbouring columns are in lanes 4 apart, which each take one of their two rows.
    CK_UNROLL
    for (int i = 0; i < T::kRows / 2; i += 2) {
      float* const two = acc[0] + i;
      const float taken = __shfl_xor_sync(kAllLanes, g % 2 ? two[0] : two[1], 4);
      two[0] = g % 2 ? taken : two[0], two[1] = g % 2 ? two[1] : taken;
    }
    finish_tile<P, T::kColumns, T::kRows / 8, 2, T::kFlat>(
        p, spot.top, spot.bottom, first, nullptr, [&](int r) { return 8 * r + 2 * t + g % 2; },
        [&](int c) { return T::column(warp, 0, c, g & 6); },
        [&](int r, int c, int i) { return acc[0][4 * r + 2 * c + i]; }, spot.batch);
  } else {
    finish_tile<P, T::kColumns, T::kRows / 4, T::kSlabs, T::kFlat>(
        p, spot.top, spot.bottom, first, nullptr, [&](int r) { return r / 2 * 8 + 2 * t + r % 2; },
        [&](int c) { return T::column(warp, c, 0, g); },
        [&](int r, int c, int i) { return acc[c][r / 2 * 4 + 2 * i + r % 2]; }, spot.batch);
  }
}

// The second team hands its accumulators to the first, which adds them.
template <class T>
CK_INLINE void join_teams(typename T::Storage& shared, Cursor<1>& turn, int team, float* acc) {
  team ? shared.handed.await_empty(turn) : shared.handed.await_full(turn);
  CK_UNROLL
  for (int i = 0; i < T::kSlabs * T::kRows / 2; i += 4) {
    float4& four = shared.sums[64 * i + threadIdx.x % 256];
    if (team) {
      four = {acc[i], acc[i + 1], acc[i + 2], acc[i + 3]};
    } else {
      acc[i] += four.x, acc[i + 1] += four.y, acc[i + 2] += four.z, acc[i + 3] += four.w;
    }
  }
  (team ? shared.handed.full(0) : shared.handed.empty(0)).arrive();
  turn.advance();
}

template <class T>
CK_INLINE void multiply_packed(const Linear& p, typename T::Storage& shared, int team, int warp) {
  using P = typename T::P;
  using X = typename P::XElement;
  // So many chunks of 32 are dequantised while as many are multiplied. With one, ptxas serialises
  // the MMAs.
  constexpr int kChunks = 2, kGroups = most(T::kGroups / T::kTeams, 1);
  // The largest tiles have no registers for that, so there the two warpgroups take turns.
  constexpr bool kOverlaps = T::kRows * T::kSlabs <= 256;
  const int lane = threadIdx.x % 32, first_group = team * T::kGroups / T::kTeams;
  Cursor<T::kStages> at;
  Cursor<1> turn;
  // The lane's places within a pipeline stage, hidden so that they are not worked out in each step.
  u32 lines[2];
  CK_UNROLL
  for (int lower = 0; lower < 2; ++lower) {
    const u32 column = T::column(warp, 0, lower, lane % 8);
    lines[lower] = hidden(swizzled<T::kDepth / 2>(column, 4 * team + lane / 8));
  }
  const u32 place = hidden(first_group * T::kRun + T::column(warp, 0, 0, lane / 4));
  if (!kOverlaps && warp >= 4) arrive_at_numbered(1, 256);
  T::for_each(p, [&](const Work& work, auto) {
    float acc[T::kSlabs][T::kRows / 2];
    int previous = 0;
    shared.ring.await_full(at);
    const Spot spot = shared.spots[at.stage];
    CK_LOOP
    for (int step = 0; step < work.steps; ++step, at.advance()) {
      const auto& stage = shared.stages[at.stage];
      const u32 x = shared_address(stage.x[2 * team]);
      shared.ring.await_full(at);
      u32 codes[T::kSlabs][2][4];
      GroupScale<P> scales[T::kSlabs][2][kGroups];
      CK_UNROLL
      for (int i = 0; i < 2 * T::kSlabs; ++i) {
        const int slab = i / 2, lower = i % 2;
        load_matrices(codes[slab][lower],
                      shared_address(stage.weight) + lines[lower] + slab * 64 * T::kDepth);
        CK_UNROLL
        for (int j = 0; j < kGroups; ++j) {
          const auto own = [&](const auto* runs) {
            return (runs[T::kPairs ? lower : slab].at + place)[j * T::kRun + !T::kPairs * lower];
          };
          scales[slab][lower][j].scale = own(shared.scales[at.stage]);
          if (P::kZeros) scales[slab][lower][j].zero = own(shared.zeros[at.stage]);
        }
      }
      CK_UNROLL
      for (int first = 0; first < 4; first += kChunks) {
        u32 weights[kChunks * T::kSlabs * 8];
        CK_UNROLL
        for (int i = 0; i < kChunks * T::kSlabs * 8; ++i) {
          const int chunk = first + i / 8 / T::kSlabs, slab = i / 8 % T::kSlabs;
          const Dequantizer<P> own(scales[slab][i % 2][chunk * kGroups / 4]);
          weights[i] = own.pair(codes[slab][i % 2][chunk], i % 8 / 2);
        }
        pin(weights);
        if (!kOverlaps) await_numbered(1 + warp / 4, 256);
        begin_products();
        CK_UNROLL
        for (int i = 0; i < kChunks * 2 * T::kSlabs; ++i) {
          const int slab = i % T::kSlabs, own = i / T::kSlabs, depth = 2 * first + own;  // in 16s
          wgmma_held<X, true>(acc[slab], weights + (own / 2 * T::kSlabs + slab) * 8 + own % 2 * 4,
                              SharedMatrix(x) + (depth / 4 * T::kRows * 128 + depth % 4 * 32),
                              step > 0 || depth > 0);
        }
        commit_products();
        if (!kOverlaps) arrive_at_numbered(2 - warp / 4, 256);
        await_products<kOverlaps>();
        if (kOverlaps && first == 0 && step > 0) arrive_as_warp(shared.ring.empty(previous));
      }
      if (!kOverlaps) arrive_as_warp(shared.ring.empty(at.stage));
      previous = at.stage;
    }
    await_products<0>();
    CK_UNROLL
    for (int slab = 0; slab < T::kSlabs; ++slab) pin(acc[slab]);
    if (kOverlaps) arrive_as_warp(shared.ring.empty(previous));
    if constexpr (T::kTeams > 1) join_teams<T>(shared, turn, team, &acc[0][0]);
    if (team) return;
    if (work.is_part) sum_parts<8, T::kSlabs * T::kRows / 2>(p, work, warp, &acc[0][0]);
    if (work.finishes) finish_packed<T>(p, spot, warp, acc);
  });
}

}  // namespace ck::linear

namespace ck::kernels {

template <class T, int SharedBytes>
__global__ __launch_bounds__(128 + 256 * T::kTeams,
                             1) void linear_packed(const __grid_constant__ Linear p) {
  using namespace linear;
  static_assert(sizeof(typename T::Storage) <= SharedBytes);
  auto& shared = dynamic_shared<typename T::Storage>();
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / 32, 0);  // so that it is known as uniform

  if (threadIdx.x == 0) {
    shared.ring.init(3, 8 * T::kTeams);
    shared.handed.init(256, 256);
    publish_barriers();
  } else if (threadIdx.x == 32) {
    prefetch_map(p.weight_map), prefetch_map(p.x_map), prefetch_map(p.x_rest_map);
    prefetch_map(p.gate_map), prefetch_map(p.residual_map);
  }
  __syncthreads();

  if (warp < 4) {
    lower_registers<40>();
    if (!p.lookahead.settled || warp == 1) await_earlier_kernels();
    if (warp == 0) load_packed<T, Loaded::weights>(p, shared);
    if (warp == 1) load_packed<T, Loaded::x>(p, shared);
    if (warp == 2) load_packed<T, Loaded::scales>(p, shared);
  } else {
    raise_registers<(T::kTeams > 1 ? 104 : 232)>();
    await_earlier_kernels();
    clear_outside<typename T::P>(p, threadIdx.x - 128, 256 * T::kTeams);
    multiply_packed<T>(p, shared, T::kTeams > 1 ? (warp - 4) / 8 : 0, (warp - 4) % 8);
  }
}

}  // namespace ck::kernels
