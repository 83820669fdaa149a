// A pass of backward.cuh in the regimes `mma` and `general`; tiled.cu says what T is.
#include "attention/backward_start.cuh"
#include "attention/products.cuh"

namespace ck::attention {

// Start to load two tiles, one after the other: of keys and values, or of queries and dy.
template <class G, class T, int Dim, int Rows, int Threads, bool OfKeys>
CK_INLINE void start_pair(const typename G::Params& p, char* to, int sequence, int token, int head,
                          int count) {
  const auto start = [&](auto operand, char* tile) {
    const Array& array = operand.array;
    Loader<decltype(operand), T, Dim, Rows, Threads>::template start_even<true>(
        tile, array, p.sizes.dim, array.data + offset_of(array, token, head, sequence), count);
  };
  if constexpr (OfKeys) {
    start(typename G::K{p.k}, to), start(typename G::V{p.v}, to + Rows * kPitch<T, Dim>);
  } else {
    start(typename G::Q{p.q}, to), start(typename G::Dy{p.dy}, to + Rows * kPitch<T, Dim>);
  }
}

CK_INLINE void start_word(float* to, const float* from) {
  if constexpr (CK_ARCH >= 800) {
    copy_word(shared_address(to), reinterpret_cast<const char*>(from), 4);
  } else {
    *to = *from;
  }
}

}  // namespace ck::attention

namespace ck::kernels {

// `Warps` hold 16 rows each. Any others only help to load.
template <class G, attention::Pass Which, class T, int Dim, int Warps, int Step, int Stages>
__global__ __launch_bounds__(32 * most(Warps, 2),
                             1) void attention_backward_tiled(const __grid_constant__
                                                              typename G::Params p) {
  using namespace attention;
  constexpr bool kHoldsKeys = Which != Pass::kQueries;
  constexpr bool kSlopes = Which != Pass::kValues;
  constexpr bool kValues = Which == Pass::kValues || Which == Pass::kKeysAndValues;
  constexpr int kRows = 16 * Warps, kThreads = 32 * most(Warps, 2), kRow = kPitch<T, Dim>;
  constexpr int kStageBytes = backward_stage_bytes(Step, Dim, sizeof(T));
  using OwnWalk = Walk<G, kHoldsKeys, kRows, Step>;
  char* const held_tiles = &dynamic_shared<char>();
  const auto stage_at = [&](int stage) {
    return held_tiles + 2 * kRows * kRow + stage * kStageBytes;
  };

  await_earlier_kernels();
  const Held held = find_held<G, kHoldsKeys, kRows>(p, blockIdx.x);
  const Sequence& sequence = held.sequence;
  if (held.count <= 0) return;
  const auto stream = [&](const OwnWalk& walk, int stage) {
    start_pair<G, T, Dim, Step, kThreads, !kHoldsKeys>(
        p, stage_at(stage), sequence.index,
        (kHoldsKeys ? sequence.first_query : sequence.first_key) + walk.at,
        kHoldsKeys ? walk.head : divided(walk.head, p.sizes.by_group),
        (kHoldsKeys ? sequence.queries : sequence.keys) - walk.at);
    static_assert(2 * Step <= kThreads);
    if (kHoldsKeys && threadIdx.x < 2 * Step) {
      const float* const from = statistics_of<G>(p, sequence, walk.head, threadIdx.x / Step);
      start_word(reinterpret_cast<float*>(stage_at(stage) + 2 * Step * kRow) + threadIdx.x,
                 from + walk.at + threadIdx.x % Step);
    }
    commit_rows();
  };

  const int down = threadIdx.x / 32 * 16;
  const bool works = down < min(held.count, kRows);
  Weigher<G, T, kHoldsKeys, Step> weigher(p, held, down);
  float first_sums[1][Dim / 2] = {}, second_sums[1][Dim / 2] = {};
  OwnWalk walk(p.sizes, held);
  if (walk.more()) {
    start_pair<G, T, Dim, kRows, kThreads, kHoldsKeys>(p, held_tiles, sequence.index, held.first,
                                                       held.head, held.count);
    stream(walk, 0);
    await_rows<0>();
    __syncthreads();
    using Own = Either<G::kTf32, Tf32Products<Dim, 1, Step>, Products<T, Dim, 1, Step, Dim <= 64>>;
    const Own first(held_tiles + down * kRow), second(held_tiles + (kRows + down) * kRow);
    CK_LOOP
    for (int stage = 0;; stage ^= Stages - 1) {
      const char* const tiles = stage_at(stage);
      weigher.begin(walk, reinterpret_cast<const float*>(tiles + 2 * Step * kRow));
      walk.advance();
      if (Stages > 1 && walk.more()) stream(walk, stage ^ 1);
      if (works) {
        float scores[1][Step / 2] = {}, slopes[1][Step / 2] = {};
        first.score(scores, tiles);
        if (kSlopes) second.score(slopes, tiles + Step * kRow);
        if (is_plain<G>(arguments_of(p))) {
          weigher.template weigh<true>(scores[0]);
          weigher.template finish<true>(scores[0], slopes[0]);
        } else {
          weigher.template finish<false>(scores[0], slopes[0]);
        }
        if (kValues) second.add_values(second_sums, scores, tiles + Step * kRow);
        if (kSlopes) first.add_values(first_sums, slopes, tiles);
      }
      if (!walk.more()) break;
      if (Stages == 1) __syncthreads(), stream(walk, 0);
      await_rows<0>();
      __syncthreads();
    }
  }
  if (!works) return;
  using First = Either<kHoldsKeys, typename G::Dk, typename G::Dq>;
  if (kSlopes) weigher.template store<First>(kHoldsKeys ? p.dk : p.dq, first_sums[0], true);
  if (kValues) weigher.template store<typename G::Dv>(p.dv, second_sums[0], false);
}

}  // namespace ck::kernels
