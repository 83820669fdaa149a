// A pass of backward.cuh on wgmma, fed by TMA (sm_90a). One warp draws the tiles and loads, and
// each further warpgroup holds 64 rows.
#include "attention/backward_start.cuh"
#include "ck/shared.cuh"
#include "ck/tma.cuh"
#include "ck/wgmma.cuh"

namespace ck::attention {

// With `Turns`, one warpgroup at a time starts its GEMMs, while the others weigh their scores.
template <class Gradients, bool HoldsKeys, int Dim, int Groups, int Step, int Stages, bool Turns>
struct BackwardTile {
  using G = Gradients;
  using T = typename G::Q::Element;
  using OwnWalk = Walk<G, HoldsKeys, 64 * Groups, Step>;
  static constexpr bool kHoldsKeys = HoldsKeys, kTurns = Turns;
  static constexpr int kDim = Dim, kGroups = Groups, kStep = Step, kStages = Stages;
  static constexpr int kRows = 64 * Groups, kThreads = 128 * (Groups + 1), kPanels = Dim / 64;
  static constexpr int kFewRegisters = Groups == 3 ? 32 : G::kPacked || G::kListed ? 40 : 24;
  static constexpr int kManyRegisters = Groups == 3 ? 160 : (504 - kFewRegisters) / 2;

  struct Storage {
    char held[2][kPanels][kRows * 128];
    char streamed[Stages][2][kPanels][Step * 128];
    float statistics[Stages][2][Step];
    Ring<1> held_ring;
    Ring<Stages> ring;
    Ring<2> work_ring;
    Held works[2];  // one with no rows is the last
  };
};

// Rows past a sequence's end must load as zeros; hopper_loads.cuh says how packed ones do.
template <class H, bool OfKeys, int Bytes>
CK_INLINE void load_pair(const typename H::G::Params& p, char (&tiles)[2][H::kPanels][Bytes],
                         const Sequence& sequence, int row, int head, Barrier full) {
  const int length = OfKeys ? sequence.keys : sequence.queries;
  const int shift = H::G::kPacked * ((OfKeys ? p.sizes.keys : p.sizes.queries) - length);
  const int outer = H::G::kPacked ? (OfKeys ? sequence.first_key : sequence.first_query) + length
                                  : sequence.index;
  CK_UNROLL
  for (int i = 0; i < H::kPanels; ++i) {
    const int4 at{64 * i, row + shift, head, outer};
    load_box(shared_address(tiles[0][i]), OfKeys ? p.k_map : p.q_map, at, full);
    load_box(shared_address(tiles[1][i]), OfKeys ? p.v_map : p.dy_map, at, full);
  }
}

template <class H>
CK_INLINE void load_passes(const typename H::G::Params& p, typename H::Storage& shared) {
  using G = typename H::G;
  Cursor<1> held_at;
  Cursor<2> work_at;
  Cursor<H::kStages> at;
  CK_LOOP
  for (bool last = false; !last;) {
    u32 item = 0;
    if (threadIdx.x == 0) item = atomicAdd(reinterpret_cast<u32*>(p.tickets) + H::kHoldsKeys, 1);
    item = __shfl_sync(kAllLanes, item, 0);
    last = item >= p.passes.lists * p.passes.tiles;
    const Held held = last ? Held{} : find_held<G, H::kHoldsKeys, H::kRows>(p, item);
    if (!last && held.count <= 0) continue;
    shared.work_ring.await_empty(work_at);
    if (threadIdx.x == 0) shared.works[work_at.stage] = held;
    arrive_as_warp(shared.work_ring.full(work_at.stage));
    work_at.advance();

    typename H::OwnWalk walk(p.sizes, held);
    CK_LOOP
    for (bool first = true; walk.more(); walk.advance(), at.advance(), first = false) {
      shared.ring.await_empty(at);
      if (elected()) {
        const Barrier full = shared.ring.full(at.stage);
        full.arrive_expecting(sizeof(shared.streamed[0]) +
                              H::kHoldsKeys * sizeof(shared.statistics[0]));
        const int head = H::kHoldsKeys ? walk.head : divided(walk.head, p.sizes.by_group);
        load_pair<H, !H::kHoldsKeys>(p, shared.streamed[at.stage], held.sequence, walk.at, head,
                                     full);
        CK_UNROLL
        for (int plane = 0; plane < 2 * H::kHoldsKeys; ++plane) {
          load_bytes(shared_address(shared.statistics[at.stage][plane]),
                     statistics_of<G>(p, held.sequence, head, plane) + walk.at, 4 * H::kStep, full);
        }
      }
      if (!first) continue;
      shared.held_ring.await_empty(held_at);
      held_at.advance();
      if (elected()) {
        shared.held_ring.full(0).arrive_expecting(sizeof(shared.held));
        load_pair<H, H::kHoldsKeys>(p, shared.held, held.sequence, held.top, held.head,
                                    shared.held_ring.full(0));
      }
    }
  }
}

// A warpgroup's passes over its held tiles.
template <class H, bool Plain>
class Differentiator {
  using G = typename H::G;
  using T = typename H::T;
  using OwnWeigher = Weigher<G, T, H::kHoldsKeys, H::kStep>;
  using Sums = float[H::kDim / 2];
  using Scores = float[H::kStep / 2];
  using Rounded = u32[H::kStep / 4];

 public:
  CK_INLINE Differentiator(const typename G::Params& p, const typename H::Storage& shared, int warp)
      : p_(p), shared_(shared), warp_(warp), group_(warp / 4) {}

  CK_INLINE void run() {
    if (group_ == H::kGroups - 1) pass_turn();
    CK_LOOP
    for (Cursor<2> work_at;;) {
      shared_.work_ring.await_full(work_at);
      const Held& held = shared_.works[work_at.stage];
      if (held.count <= 0) break;
      OwnWeigher weigher(p_, held, 16 * warp_);
      typename H::OwnWalk walk(p_.sizes, held);
      Sums first = {}, second = {};
      if (walk.more()) pass(walk, weigher, first, second);
      using First = Either<H::kHoldsKeys, typename G::Dk, typename G::Dq>;
      weigher.template store<First>(H::kHoldsKeys ? p_.dk : p_.dq, first, true);
      if (H::kHoldsKeys) weigher.template store<typename G::Dv>(p_.dv, second, false);
      release(shared_.work_ring, work_at);
    }
    if (group_ == 0) take_turn();
  }

 private:
  // The next step's scores are started behind this one's sums. Only then are there registers for
  // the gradients of its weights.
  CK_INLINE void pass(typename H::OwnWalk& walk, OwnWeigher& weigher, Sums& first, Sums& second) {
    Rounded weights, rounded_slopes;
    const auto start_sums = [&] {
      pin(first), pin(rounded_slopes);
      if (H::kHoldsKeys) pin(second), pin(weights);
      begin_products();
      if (H::kHoldsKeys) add_product(second, weights, 1);
      add_product(first, rounded_slopes, 0);
      commit_products();
    };
    const auto end_sums = [&] {
      pin(first), pin(rounded_slopes);
      if (H::kHoldsKeys) pin(second), pin(weights);
      if (!H::kHoldsKeys) return release(shared_.ring, at_);
      shared_.ring.empty(at_.stage).arrive();  // each thread has read the stage's statistics
      at_.advance();
    };
    const auto weigh = [&](Scores& scores, Scores& slopes) {
      weigher.begin(walk, shared_.statistics[at_.stage][0]);
      walk.advance();
      await_products<1>();
      pin(scores);
      weigher.template weigh<Plain>(scores);
      if (Plain) {  // a wait that is over, but keeps the next one from moving ahead of that work
        pin(scores);
        shared_.ring.await_full(at_);
      }
      await_products<0>();
      pin(slopes);
      if (!walk.more()) release(shared_.held_ring, held_at_);
      weigher.template finish<Plain>(scores, slopes);
      CK_UNROLL
      for (int i = 0; i < H::kStep / 4; ++i) {
        weights[i] = narrow_pair<T>(scores[2 * i], scores[2 * i + 1]);
        rounded_slopes[i] = narrow_pair<T>(slopes[2 * i], slopes[2 * i + 1]);
      }
    };
    shared_.ring.await_full(at_);
    shared_.held_ring.await_full(held_at_);
    {
      Scores scores, slopes;
      take_turn();
      start_dots(scores, at_.stage, 0);
      start_dots(slopes, at_.stage, 1);
      pass_turn();
      weigh(scores, slopes);
    }
    CK_LOOP
    while (walk.more()) {
      Scores scores, slopes;
      Cursor<H::kStages> next = at_;
      next.advance();
      shared_.ring.await_full(next);
      take_turn();
      start_sums();
      start_dots(scores, next.stage, 0);
      await_products<1>();
      end_sums();
      start_dots(slopes, at_.stage, 1);
      pass_turn();
      weigh(scores, slopes);
    }
    start_sums();
    await_products<0>();
    end_sums();
  }

  CK_INLINE void start_dots(Scores& dots, int stage, int which) const {
    const SharedMatrix held(shared_address(shared_.held[which]) + group_ * 64 * 128);
    const SharedMatrix streamed(shared_address(shared_.streamed[stage][which]));
    begin_products();
    CK_UNROLL
    for (int i = 0; i < H::kDim / 16; ++i) {
      wgmma<T, T>(dots, held + (i / 4 * H::kRows * 128 + i % 4 * 32),
                  streamed + (i / 4 * H::kStep * 128 + i % 4 * 32), i > 0);
    }
    commit_products();
  }

  CK_INLINE void add_product(Sums& sums, const Rounded& factors, int which) const {
    const SharedMatrix streamed(shared_address(shared_.streamed[at_.stage][which]), H::kStep * 128);
    CK_UNROLL
    for (int i = 0; i < H::kStep / 16; ++i)
      wgmma_held<T>(sums, factors + 4 * i, streamed + i * 16 * 128, true);
  }

  template <int Stages>
  static CK_INLINE void release(const Ring<Stages>& ring, Cursor<Stages>& at) {
    arrive_as_warp(ring.empty(at.stage));
    at.advance();
  }

  CK_INLINE void take_turn() const {
    if (H::kTurns) await_numbered(1 + group_, 256);
  }
  CK_INLINE void pass_turn() const {
    if (H::kTurns) arrive_at_numbered(group_ + 1 < H::kGroups ? group_ + 2 : 1, 256);
  }

  const typename G::Params& p_;
  const typename H::Storage& shared_;
  const int warp_, group_;
  Cursor<1> held_at_;
  Cursor<H::kStages> at_;
};

}  // namespace ck::attention

namespace ck::kernels {

template <class H, int SharedBytes>
__global__ __launch_bounds__(H::kThreads,
                             1) void attention_backward_hopper(const __grid_constant__
                                                               typename H::G::Params p) {
  using namespace attention;
  static_assert(sizeof(typename H::Storage) <= SharedBytes);
  auto& shared = dynamic_shared<typename H::Storage>();
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / 32, 0);  // so that it is known as uniform

  if (threadIdx.x == 0) {
    prefetch_map(p.q_map), prefetch_map(p.k_map), prefetch_map(p.v_map), prefetch_map(p.dy_map);
    shared.held_ring.init(1, 4 * H::kGroups);
    shared.ring.init(1, (H::kHoldsKeys ? 128 : 4) * H::kGroups);
    shared.work_ring.init(1, 4 * H::kGroups);
    publish_barriers();
  }
  __syncthreads();
  // The pass that holds queries starts only once the other has got past this wait, and needs
  // nothing of it. So it waits at its end instead, and meanwhile has the SMs that fall idle.
  if (H::kHoldsKeys) await_earlier_kernels();
  if (warp < 4) {
    lower_registers<H::kFewRegisters>();
    if (warp > 0) return;
    load_passes<H>(p, shared);
    if (!H::kHoldsKeys) await_earlier_kernels();
  } else {
    raise_registers<H::kManyRegisters>();
    if (is_plain<typename H::G>(arguments_of(p))) {
      Differentiator<H, true>(p, shared, warp - 4).run();
    } else {
      Differentiator<H, false>(p, shared, warp - 4).run();
    }
  }
}

}  // namespace ck::kernels
