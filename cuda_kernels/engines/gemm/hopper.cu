// Tiles on wgmma, fed by TMA (sm_90a). Blocks are persistent; hopper_tile.cuh gives the roles.
#include "gemm/hopper_loads.cuh"
#include "gemm/hopper_results.cuh"

namespace ck::linear {

template <class T>
CK_INLINE void multiply(const typename T::Params& p, typename T::Storage& shared, int warp) {
  using P = typename T::P;
  // The tensor cores keep about 14 bits of a sum of fp8 products, so each pipeline stage's sum is
  // moved to float32 registers. They also truncate, which would show in the terms of float32.
  constexpr bool kPromotes =
      (kFloat8<typename P::XElement> && !P::kFast) || kProducts<P> > 1 || P::kScalesBlocks;
  constexpr bool kMayIdle = P::kGroupsRows && !T::kAlternate;
  const int group = warp / 4, steps = T::steps(p.product);
  const int down = T::kAlternate ? 0 : group * T::kSlabs * 64;
  const int own_row = down + warp % 4 * 16;
  ResultWriter<T> writer(p, shared, warp, own_row);
  Cursor<T::kStages> at;
  Cursor<T::kTurns> turn{T::kAlternate ? group : 0};
  if (T::kAlternate && group) at.skip(steps);
  await_earlier_kernels();

  const auto start_products = [&](auto& acc, int slab, bool add) {
    const auto& stage = shared.stages[at.stage];
    const SharedMatrix x(shared_address(stage.x) + down * 128);
    const SharedMatrix weight(shared_address(stage.weight), T::kNMajor * T::kPanelBytes);
    CK_UNROLL
    for (int i = 0; i < 4; ++i) {
      const SharedMatrix a = x + (slab * T::kPanelBytes + i * (T::kMMajor ? 16 * 128 : 32));
      const SharedMatrix b = weight + i * (T::kNMajor ? 16 * 128 : 32);
      if constexpr (T::kMMajor || T::kNMajor) {
        wgmma_16_bits<typename P::XElement, T::kMMajor, T::kNMajor>(acc, a, b, add || i);
      } else {
        wgmma<typename P::XElement, MultipliedWeight<P>>(acc, a, b, add || i);
      }
    }
  };

  T::for_each(p, turn.stage, T::kTurns, [&](const Work& work, auto find_corner) {
    typename ResultWriter<T>::Accumulators acc;
    if constexpr (kPromotes) {
      CK_UNROLL
      for (int i = 0; i < T::kSlabs * T::kColumns / 2; ++i) acc[i % T::kSlabs][i / T::kSlabs] = 0;
    }
    if constexpr (T::kAlternate) shared.turns.full(group).wait(turn.lap ^ !group);
    int previous = 0;
    typename T::Corner corner;
    // Or the compiler derives it from k again at each step, while no wgmma is in flight.
    const int count = kPromotes ? __shfl_sync(kAllLanes, work.steps, 0) : work.steps;
    float of_rows[T::kSlabs][2], of_runs[T::kRuns];
    const auto read_factors = [&](bool next) {
      const auto& factors = shared.factors(at.stage, next);
      CK_UNROLL
      for (int i = 0; i < 2 * T::kSlabs; ++i)
        of_rows[i / 2][i % 2] =
            factors.rows[own_row + i / 2 * 64 + i % 2 * 8 + threadIdx.x % 32 / 4];
      CK_UNROLL
      for (int run = 0; run < T::kRuns; ++run) of_runs[run] = factors.runs[run];
    };
    if constexpr (P::kScalesBlocks) shared.operands.await_full(at), read_factors(false);
    int step = 0;
    bool idle = false;  // its rows are past the group's last
    CK_LOOP
    for (; step < count && !idle; ++step, at.advance()) {
      shared.operands.await_full(at);
      if constexpr (P::kUpcasts) shared.prepared.await_full(at);
      if constexpr (kPromotes) {
        const TermPair<P> pair(work.first + step);
        CK_UNROLL
        for (int slab = 0; slab < T::kSlabs; ++slab) {
          float part[T::kColumns / 2];
          begin_products();
          start_products(part, slab, false);
          commit_products();
          await_products<0>();
          pin(part);
          if (!P::kScalesBlocks && slab == T::kSlabs - 1) shared.release(at.stage);
          CK_UNROLL
          for (int i = 0; i < T::kColumns / 2; ++i) {
            if constexpr (P::kScalesBlocks) {
              const float factor =
                  of_rows[slab][i / 2 % 2] * of_runs[2 * i * T::kRuns / T::kColumns];
              acc[slab][i] = fmaf(part[i], factor, acc[slab][i]);
            } else {
              pair.add(acc[slab][i], part[i]);
            }
          }
          pin(acc[slab]);
        }
        if constexpr (P::kScalesBlocks) {
          read_factors(true);
          __syncwarp();
          shared.release(at.stage);
        }
      } else {
        begin_products();
        CK_UNROLL
        for (int slab = 0; slab < T::kSlabs; ++slab) start_products(acc[slab], slab, step > 0);
        commit_products();
        await_products<1>();
        if (step > 0) shared.release(previous);
        previous = at.stage;
      }
      if (step == 0) {
        corner = find_corner();  // while the tensor cores are busy
        if (kMayIdle) idle = __any_sync(kAllLanes, corner.top + down >= corner.bottom);
      }
      if (T::kHeld && step == min(work.steps - 1, 5)) writer.send_held();
    }
    if (kMayIdle && idle) {  // it leaves the tensor cores to the others, and only passes stages on
      await_products<0>();
      writer.send_held();
      CK_LOOP
      for (; step < count; ++step, at.advance()) {
        if (!kPromotes) shared.release(previous);
        shared.operands.await_full(at);
        if constexpr (P::kUpcasts) shared.prepared.await_full(at);
        __syncwarp();
        if (kPromotes) shared.release(at.stage);
        previous = at.stage;
      }
    }
    if constexpr (T::kAlternate) {
      arrive_as_warp(shared.turns.full(!group));
      at.skip(steps);
    }
    writer.prepare(corner);
    if (T::kHelped && work.finishes) shared.terms_ring.await_full(turn);
    if constexpr (!kPromotes) {
      await_products<0>();
      CK_UNROLL
      for (int slab = 0; slab < T::kSlabs; ++slab) pin(acc[slab]);
      shared.release(previous);
    }
    if (P::kGroupsDepth && work.is_empty) {
      CK_UNROLL
      for (int i = 0; i < T::kSlabs * T::kColumns / 2; ++i) acc[i % T::kSlabs][i / T::kSlabs] = 0;
    }
    if (work.is_part && corner.top + own_row < p.product.m) {
      constexpr int kWarps = T::kCluster * T::kWarps, kCount = T::kSlabs * T::kColumns / 2;
      sum_parts<kWarps, kCount>(p, work, T::rank() * T::kWarps + warp % T::kWarps, &acc[0][0]);
    }
    if (!work.finishes) return;
    if constexpr (FunctionOf<P>::kResults) {
      writer.write(acc, shared.terms[turn.stage], at);
    } else {
      static_assert(T::kSlabs == 1);
      P::Fused::fold(p, acc[0], corner.top + own_row, corner.first);
    }
    if constexpr (T::kHelped) shared.terms_ring.empty(turn.stage).arrive();
    turn.lap ^= 1;
  });
  writer.close();
}

}  // namespace ck::linear

namespace ck::kernels {

template <class T, int SharedBytes>
__global__ __launch_bounds__(T::kThreads,
                             1) void linear_hopper(const __grid_constant__ typename T::Params p) {
  using namespace linear;
  static_assert(sizeof(typename T::Storage) <= SharedBytes);
  auto& shared = dynamic_shared<typename T::Storage>();
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / 32, 0);  // so that it is known as uniform

  if (threadIdx.x == 0) {
    prefetch_map(p.x_map), prefetch_map(p.weight_map);
    prefetch_map(p.x_rest_map), prefetch_map(p.weight_rest_map);
    constexpr bool kBoxesResults = T::kBuffers && !T::kLooseResults;
    if (kBoxesResults && T::kResults >= 64) prefetch_map(p.y_map);
    if (kBoxesResults && T::kResults % 64) prefetch_map(p.y_rest_map);
    shared.operands.init(1 + 32 * T::P::kScalesBlocks * T::kHelperWarps, T::kReaders * T::kCluster);
    if (T::P::kUpcasts) shared.prepared.init(T::kHelperWarps, 1);
    shared.terms_ring.init(32 * T::kHelperWarps, 32 * T::kWarps);
    if (T::kAlternate) shared.turns.init(T::kWarps, 1);
    publish_barriers();
  }
  __syncthreads();
  if constexpr (T::kCluster > 1) arrive_in_cluster(), await_cluster();

  if (warp <= T::kHelperWarps) {
    lower_registers<40>();
    if (warp > 0) {
      help<T>(p, shared, threadIdx.x - 32);
    } else if (T::P::kGroupsRows || elected()) {
      load_operands<T>(p, shared);
    }
  } else {
    raise_registers<T::kRows == 192 ? 152 : T::P::kUpcasts ? 216 : 232>();
    multiply<T>(p, shared, warp - 1 - T::kHelperWarps);
  }
}

}  // namespace ck::kernels
