// Attention on wgmma, fed by TMA (sm_90a). hopper_tile.cuh gives the roles.
//
// The softmax is hidden twice over. A warpgroup starts one step's scores and the last step's values
// together, and works on the scores while the values are multiplied. And the warpgroups take turns
// to start their products, so that one has the tensor cores while another is in its softmax.
#include "attention/hopper_loads.cuh"
#include "attention/results.cuh"

namespace ck::attention {

template <class H>
CK_INLINE void attend(const Arguments& a, typename H::Storage& shared, int warp) {
  using T = typename H::T;
  constexpr int kDepth = 32 / sizeof(T), kPanelBytes = H::kKeys * 128;
  const int group = warp / 4, lane = threadIdx.x % 32;
  const auto& v_ring = H::kEightBits ? shared.transposed_ring : shared.v_ring;
  Cursor<1> q_at;
  Cursor<H::kStages> k_at, v_at;
  const auto release = [&](const auto& ring, auto& at) {
    if (lane == 0) ring.empty(at.stage).arrive();
    at.advance();
  };
  const auto take_turn = [&] { if (H::kOptions & 1) await_numbered(1 + group, 256); };
  const auto pass_turn = [&] { if (H::kOptions & 1) arrive_at_numbered(group + 1 < H::kGroups ? group + 2 : 1, 256); };
  if (group == H::kGroups - 1) pass_turn();

  H::for_each(a, [&](const typename H::Work& work) {
    const Sequence& sequence = work.tile.sequence;
    const auto row_at = [&](int below) {
      const int query = work.tile.top + 16 * warp + lane / 4 + below;
      return Row{min(query, sequence.queries - 1), work.head, query < sequence.queries};
    };
    const Row rows[2] = {row_at(0), row_at(8)};
    Softmax<typename H::P, T, H::kKeys, H::kOptions / 32> softmax(a, sequence, rows, work.kv_head);
    // The tensor cores keep about 14 bits of a sum of 8-bit products, so there each step's sum is
    // made in `latest` and then added to `sums`.
    float sums[H::kDim / 2] = {}, latest[H::kDim / 2], scores[H::kKeys / 2];
    auto& made = H::kEightBits ? latest : sums;
    u32 weights[H::kKeys / kDepth * 4];
    float2 factors;

    const auto start_scores = [&] {
      const SharedMatrix q(shared_address(shared.q) + group * 64 * 128);
      const SharedMatrix k(shared_address(shared.k[k_at.stage]));
      begin_products();
      CK_UNROLL
      for (int i = 0; i < H::kDim / kDepth; ++i) {
        wgmma<T, T>(scores, q + (i / 4 * H::kRows * 128 + i % 4 * 32),
                    k + (i / 4 * kPanelBytes + i % 4 * 32), i > 0);
      }
      commit_products();
    };
    const auto start_values = [&] {
      const u32 address = shared_address(shared.v[H::kEightBits * H::kStages + v_at.stage]);
      const SharedMatrix v = H::kEightBits ? SharedMatrix(address) : SharedMatrix(address, kPanelBytes);
      v_ring.await_full(v_at);
      pin(made), pin(weights);
      begin_products();
      CK_UNROLL
      for (int i = 0; i < H::kKeys / kDepth; ++i) {
        wgmma_held<T>(made, weights + 4 * i, v + i * (H::kEightBits ? 32 : 16 * 128),
                      !H::kEightBits || i > 0);
      }
      commit_products();
    };
    const auto weigh = [&](int step) {
      pin(scores);
      release(shared.k_ring, k_at);
      if (step == work.steps - 1) release(shared.q_ring, q_at);
      const float2 next = softmax.weigh(scores, work.first_key + step * H::kKeys);
      pin(scores);
      return next;
    };
    const auto end_values = [&] {
      await_products<0>();
      pin(made), pin(weights);
      release(v_ring, v_at);
      CK_UNROLL
      for (int i = 0; i < H::kEightBits * H::kDim / 2; ++i)
        sums[i] = fmaf(sums[i], i / 2 % 2 ? factors.y : factors.x, latest[i]);
    };
    const auto round_weights = [&] {
      CK_UNROLL
      for (int i = 0; i < H::kKeys / kDepth * 4; ++i) {
        const float* s = scores + (H::kEightBits ? i / 2 * 8 + i % 2 * 2 : 2 * i);
        weights[i] = narrow_pair<T>(s[0], s[1]);
        if constexpr (H::kEightBits) weights[i] |= narrow_pair<T>(s[4], s[5]) << 16;
      }
    };

    if (work.steps) {
      softmax.look_ahead(work.first_key);
      shared.k_ring.await_full(k_at);
      shared.q_ring.await_full(q_at);
      start_scores();
      await_products<0>();
      factors = weigh(0);
      round_weights();
      CK_LOOP
      for (int step = 1; step < work.steps; ++step) {
        softmax.look_ahead(work.first_key + step * H::kKeys);
        if (!(H::kOptions & 16) || step == 1) shared.k_ring.await_full(k_at);
        take_turn();
        start_scores();
        if (!H::kEightBits && H::kOptions & 4) multiply_rows(sums, factors);
        start_values();
        if (!(H::kOptions & 8)) pass_turn();
        await_products<1>();
        if (H::kOptions & 8) pass_turn();
        const float2 next = weigh(step);
        if (H::kOptions & 16 && step + 1 < work.steps) shared.k_ring.await_full(k_at);
        end_values();
        factors = next;
        round_weights();
        if (!H::kEightBits && !(H::kOptions & 4)) {
          if (!(H::kOptions & 2) || __any_sync(kAllLanes, factors.x != 1.0f || factors.y != 1.0f))
            multiply_rows(sums, factors);
        }
      }
      if (!H::kEightBits && H::kOptions & 4) multiply_rows(sums, factors);
      start_values();
      end_values();
    }
    store_rows<typename H::P>(a, sequence, rows, work.kv_head, softmax, sums);
  });
  if (group == 0) take_turn();
}

}  // namespace ck::attention

namespace ck::kernels {

template <class H, int SharedBytes>
__global__ __launch_bounds__(H::kThreads, 1) void attention_hopper(
    const __grid_constant__ typename H::P::Params p) {
  using namespace attention;
  static_assert(sizeof(typename H::Storage) <= SharedBytes);
  auto& shared = dynamic_shared<typename H::Storage>();
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / 32, 0);  // so that it is known as uniform

  if (threadIdx.x == 0) {
    prefetch_map(p.q_map), prefetch_map(p.k_map), prefetch_map(p.v_map);
    shared.q_ring.init(1, 4 * H::kGroups);
    shared.k_ring.init(1, 4 * H::kGroups);
    shared.v_ring.init(1, H::kEightBits ? 3 : 4 * H::kGroups);
    shared.transposed_ring.init(3, 4 * H::kGroups);
    publish_barriers();
  }
  __syncthreads();
  await_earlier_kernels();

  if (warp < 4) {
    lower_registers<H::kGroups == 3 ? 32 : H::kEightBits ? 40 : 24>();
    if (warp == 0) {
      load_operands<H>(p, shared);
    } else if constexpr (H::kEightBits) {
      transpose_values<H>(arguments_of(p), shared, warp - 1);
    }
  } else {
    raise_registers<H::kGroups == 3 ? 160 : H::kEightBits ? 232 : 240>();
    attend<H>(arguments_of(p), shared, warp - 4);
  }
}

}  // namespace ck::kernels
