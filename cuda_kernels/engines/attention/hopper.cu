// Attention on wgmma, fed by TMA (sm_90a). hopper_tile.cuh gives the roles.
//
// Warpgroups take turns to start their GEMMs, so that one has the tensor cores while the others
// are in their softmax.
#include "attention/hopper_loads.cuh"
#include "attention/results.cuh"

namespace ck::attention {

// A warpgroup's passes over the keys of its tiles.
template <class H>
class Attender {
  using T = typename H::T;
  using OwnSoftmax = Softmax<typename H::P, T, H::kKeys>;
  using OwnSteps = Steps<typename H::P, H::kKeys>;
  using Accumulators = float[H::kValueDim / 2];
  using Scores = float[H::kKeys / 2];
  static constexpr int kDepth = 32 / sizeof(T), kPanelBytes = H::kKeys * 128;
  using Weights = u32[H::kKeys / kDepth * 4];

 public:
  CK_INLINE Attender(const Heads& sizes, const typename H::Storage& shared, int group)
      : sizes_(sizes), shared_(shared), group_(group) {
    if (group == H::kGroups - 1) pass_turn();
  }

  CK_INLINE void close() const {
    if (group_ == 0) take_turn();
  }

  CK_INLINE void pass(OwnSoftmax& softmax, Accumulators& acc, OwnSteps steps) {
    shared_.q_ring.await_full(q_at_);
    if constexpr (H::kEightBits) {
      pass_in_8_bits(softmax, acc, steps.first, steps.count);
    } else {
      pass_in_16_bits(softmax, acc, steps.first, steps.count);
    }
  }

 private:
  static constexpr int kStride =
      H::P::kListed ? 1 : H::kKeys;  // from a step's `first` to the next's

  // Return the step's first key.
  CK_INLINE int look_ahead(OwnSoftmax& softmax, int first) const {
    const int key = OwnSteps{first}.key(sizes_, 0);
    softmax.look_ahead(key, OwnSteps{first}.hides(sizes_, 0));
    return key;
  }

  // One step's scores and the last step's values are started together.
  CK_INLINE void pass_in_16_bits(OwnSoftmax& softmax, Accumulators& acc, int first, int steps) {
    Scores scores;
    Weights weights;
    const auto start_values = [&] {
      shared_.v_ring.await_full(v_at_);
      start_product(acc, weights,
                    SharedMatrix(shared_address(shared_.v[v_at_.stage]), kPanelBytes));
    };
    const auto end_values = [&] {
      await_products<0>();
      pin(acc), pin(weights);
      release(shared_.v_ring, v_at_);
    };
    shared_.k_ring.await_full(k_at_);
    start_scores(scores);
    int key = look_ahead(softmax, first);
    await_products<0>();
    const bool alone = steps == 1;  // then the next queries can be on their way during the softmax
    if (alone) release(shared_.q_ring, q_at_);
    weigh(softmax, scores, key);
    round(weights, scores);
    CK_LOOP
    while (--steps) {
      first += kStride;
      shared_.k_ring.await_full(k_at_);
      take_turn();
      start_scores(scores);
      start_values();
      pass_turn();
      key = look_ahead(softmax, first);
      await_products<1>();
      const float2 factors = weigh(softmax, scores, key);
      end_values();
      round(weights, scores);
      multiply_rows(acc, factors);
    }
    if (!alone) release(shared_.q_ring, q_at_);
    start_values();
    end_values();
  }

  // The tensor cores keep about 14 bits of a sum of 8-bit products, so each step's sum is made
  // apart and then added. It takes the registers that the scores had, 128 columns at a time.
  CK_INLINE void pass_in_8_bits(OwnSoftmax& softmax, Accumulators& acc, int at, int steps) {
    CK_LOOP
    for (; steps--; at += kStride) {
      Scores scores;
      Weights weights;
      shared_.k_ring.await_full(k_at_);
      take_turn();
      start_scores(scores);
      const int key = look_ahead(softmax, at);
      await_products<0>();
      pass_turn();
      if (!steps) release(shared_.q_ring, q_at_);
      const float2 factors = weigh(softmax, scores, key);
      round(weights, scores);
      const SharedMatrix values(shared_address(shared_.v[H::kStages + v_at_.stage]));
      shared_.transposed_ring.await_full(v_at_);
      constexpr int kPart = least(H::kValueDim, 128) / 2;
      CK_UNROLL
      for (int first = 0; first < H::kValueDim / 2; first += kPart) {
        float part[kPart];
        start_product(part, weights, values + 2 * first * 128);
        await_products<0>();
        pin(part), pin(weights);
        if (first + kPart == H::kValueDim / 2) release(shared_.transposed_ring, v_at_);
        CK_UNROLL
        for (int i = 0; i < kPart; ++i)
          acc[first + i] = fmaf(acc[first + i], i / 2 % 2 ? factors.y : factors.x, part[i]);
        if (H::kValueDim > 128) pin(acc);
      }
    }
  }

  CK_INLINE void start_scores(Scores& scores) const {
    const SharedMatrix q(shared_address(shared_.q) + group_ * 64 * 128);
    const SharedMatrix k(shared_address(shared_.k[k_at_.stage]));
    begin_products();
    CK_UNROLL
    for (int i = 0; i < H::kDim / kDepth; ++i) {
      wgmma<T, T>(scores, q + (i / 4 * H::kRows * 128 + i % 4 * 32),
                  k + (i / 4 * kPanelBytes + i % 4 * 32), i > 0);
    }
    commit_products();
  }

  // Of weights and values. With 16 bits it is added to `acc`.
  template <int Count>
  static CK_INLINE void start_product(float (&acc)[Count], Weights& weights, SharedMatrix values) {
    if (!H::kEightBits) pin(acc);
    pin(weights);
    begin_products();
    CK_UNROLL
    for (int i = 0; i < H::kKeys / kDepth; ++i) {
      wgmma_held<T>(acc, weights + 4 * i, values + i * (H::kEightBits ? 32 : 16 * 128),
                    !H::kEightBits || i > 0);
    }
    commit_products();
  }

  CK_INLINE float2 weigh(OwnSoftmax& softmax, Scores& scores, int key) {
    pin(scores);
    release(shared_.k_ring, k_at_);
    return softmax.weigh(scores, key);
  }

  static CK_INLINE void round(Weights& weights, const Scores& scores) {
    CK_UNROLL
    for (int i = 0; i < H::kKeys / kDepth * 4; ++i) {
      const float* s = scores + (H::kEightBits ? i / 2 * 8 + i % 2 * 2 : 2 * i);
      weights[i] = narrow_pair<T>(s[0], s[1]);
      if constexpr (H::kEightBits) weights[i] |= narrow_pair<T>(s[4], s[5]) << 16;
    }
  }

  template <int Stages>
  static CK_INLINE void release(const Ring<Stages>& ring, Cursor<Stages>& at) {
    if (threadIdx.x % 32 == 0) ring.empty(at.stage).arrive();
    at.advance();
  }

  CK_INLINE void take_turn() const { await_numbered(1 + group_, 256); }
  CK_INLINE void pass_turn() const {
    arrive_at_numbered(group_ + 1 < H::kGroups ? group_ + 2 : 1, 256);
  }

  const Heads& sizes_;
  const typename H::Storage& shared_;
  const int group_;
  Cursor<1> q_at_;
  Cursor<H::kStages> k_at_, v_at_;
};

template <class H>
CK_INLINE void attend(const typename H::P::Params& p, typename H::Storage& shared, int warp) {
  const Arguments a = arguments_of(p);
  Attender<H> attender(a.sizes, shared, warp / 4);
  for_each_tile<H>(p, shared, false, [&](const Work& work) {
    const Sequence& sequence = work.tile.sequence;
    const auto row_at = [&](int below) {
      const u32 row = 16 * warp + threadIdx.x % 32 / 4 + below, down = row / H::pack(a.sizes);
      const int query = work.tile.top + (H::kPacks ? min(int(down), a.sizes.span - 1) : down);
      return Row{min(max(query, 0), sequence.queries - 1),
                 int(work.head + row - down * H::pack(a.sizes)),
                 u32(query) < sequence.queries && (!H::kPacks || down < a.sizes.span)};
    };
    const Row rows[2] = {row_at(0), row_at(8)};
    Softmax<typename H::P, typename H::T, H::kKeys> softmax(a, sequence, rows, work.kv_head);
    float acc[H::kValueDim / 2] = {};
    if (work.steps) attender.pass(softmax, acc, H::steps_of(work));
    store_rows<typename H::P>(a, sequence, rows, work.kv_head, softmax, acc, work.part);
  });
  attender.close();
}

}  // namespace ck::attention

namespace ck::kernels {

template <class H, int SharedBytes>
__global__ __launch_bounds__(H::kThreads, 1) void attention_hopper(const __grid_constant__
                                                                   typename H::P::Params p) {
  using namespace attention;
  static_assert(sizeof(typename H::Storage) <= SharedBytes);
  auto& shared = dynamic_shared<typename H::Storage>();
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / 32, 0);  // so that it is known as uniform

  if (threadIdx.x == 0) {
    prefetch_map(p.q_map);
    if (!H::kGathers) prefetch_map(p.k_map), prefetch_map(p.v_map);
    shared.q_ring.init(1, 4 * H::kGroups);
    constexpr int kLoaders = H::P::kPaged ? 2 : 1;
    shared.k_ring.init(kLoaders, 4 * H::kGroups);
    shared.v_ring.init(kLoaders, H::kEightBits ? 3 : 4 * H::kGroups);
    shared.transposed_ring.init(3, 4 * H::kGroups);
    if (H::kDraws)
      shared.work_ring.init(1, 4 * H::kGroups + (H::P::kPaged || H::kEightBits ? 4 : 1));
    publish_barriers();
  }
  if (H::pack(p.sizes) * H::span(p.sizes) < H::kRows) {  // TMA leaves the last rows as they are
    const u32 zeros[4] = {};
    CK_LOOP
    for (int at = 16 * threadIdx.x; at < sizeof(shared.q); at += 16 * H::kThreads)
      store_shared(shared_address(shared.q) + at, zeros);
    publish_shared();
  }
  __syncthreads();
  await_earlier_kernels();
  prefetch_lookups<typename H::P>(arguments_of(p));

  if (warp < 4) {
    lower_registers<H::kFewRegisters>();
    if constexpr (H::P::kPaged) {
      load_paged_operands<H>(p, shared, warp);
    } else if (warp == 0) {
      load_even_operands<H>(p, shared);
    } else if constexpr (H::kEightBits) {
      transpose_values<H>(p, shared, warp - 1);
    }
  } else {
    raise_registers<H::kManyRegisters>();
    attend<H>(p, shared, warp - 4);
  }
}

}  // namespace ck::kernels
