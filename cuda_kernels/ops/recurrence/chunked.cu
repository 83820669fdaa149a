// The recurrence a chunk of 64 tokens at a time, on mma.sync.
//
// Within a chunk, let G[i] be the sum of `log_decay` up to token i, D[i][j] = exp(G[i] - G[j]) for
// j <= i, and S the state before it. Then, with * taking element by element,
//   U = (I + diag(beta) · below the diagonal(K·Kᵀ * D))⁻¹ · diag(beta) · (V - diag(exp G) · K·S)
//   Y = diag(exp G) · Q·S + (Q·Kᵀ * D) · U
//   S = exp(G[last]) · S + Kᵀ · diag(exp(G[last] - G)) · U
// and without beta, U = V. A first launch makes what does not depend on S, for all chunks at once.
// The second goes through a sequence's chunks in order.
#include "attention/products.cuh"
#include "ck/reduce.cuh"
#include "recurrence/inverse.cuh"
#include "recurrence/problem.cuh"

namespace ck::recurrence {

constexpr int kChunk = 64;
constexpr float kLeastLogDecay = -200.0f;  // it clears the state, and differences stay finite

// A lower triangle is kept as its ten squares of 16, each as the lanes give it to two MMAs.
using Triangle = uint4[10][32];

template <bool Delta>
struct Prepared {
  float kept[kChunk], left[kChunk];  // exp(G), and exp(G[last] - G)
  Triangle triangles[1 + Delta];     // Q·Kᵀ * D, and what multiplies the bracket in U
};

template <class O, class T, int Dim, int Threads>
using Loader = attention::Loader<O, T, Dim, kChunk, Threads>;

// A warp's 16 rows. `pair(r, column)` gives two neighbours in the lane's upper or lower row.
template <class T, class Pair>
CK_INLINE void store_triangle(Triangle& to, int warp, Pair pair) {
  CK_UNROLL
  for (int square = 0; square < 4; ++square) {
    if (square > warp) continue;
    const auto word = [&](int r, int half) {
      const float2 two = pair(r, 16 * square + 8 * half);
      return narrow_pair<T>(two.x, two.y);
    };
    to[warp * (warp + 1) / 2 + square][threadIdx.x % 32] = {word(0, 0), word(0, 1), word(1, 0),
                                                            word(1, 1)};
  }
}

// Add `a · triangleᵀ`, where `a` has 16 rows and a column for each token.
template <class T>
CK_INLINE void add_triangle(float (&acc)[kChunk / 2], const u32 (&a)[kChunk / 4],
                            const Triangle& triangle) {
  CK_UNROLL
  for (int i = 0; i < 16; ++i) {
    const int square = i / 4, below = i % 4;
    if (square > below) continue;
    const uint4 b = triangle[below * (below + 1) / 2 + square][threadIdx.x % 32];
    const u32* const own = a + 4 * square;
    mma<T, T>(acc + 8 * below, own[0], own[1], own[2], own[3], b.x, b.y);
    mma<T, T>(acc + 8 * below + 4, own[0], own[1], own[2], own[3], b.z, b.w);
  }
}

template <class P, int Dim>
struct alignas(16) PrepareStorage {
  struct Tiles {
    char q[kChunk * attention::kPitch<typename P::T, Dim>], k[sizeof(q)];
  };
  union {
    Tiles tiles;
    Square square;
  };
  float2 sums[kChunk];  // G, as a float and what remains of it
  float betas[kChunk];
};

template <class P, int Dim, int Warps>
struct alignas(16) ScanStage {
  char q[kChunk * attention::kPitch<typename P::T, Dim>], k[sizeof(q)];
  char v[kChunk * attention::kPitch<typename P::T, 16 * Warps>];
  Prepared<P::kDelta> prepared;
};

// From a warp to its partner, as the lanes hold them.
template <int Dim>
struct Handed {
  uint4 states[2][Dim / 16][32], u[4][32];
};

template <bool Value>
struct Flag {
  static constexpr bool kValue = Value;
};

}  // namespace ck::recurrence

namespace ck::kernels {

// A block takes one head of one chunk.
template <class P, int Dim, int SharedBytes>
__global__ __launch_bounds__(128) void linear_attention_prepare(
    const __grid_constant__ LinearAttention p) {
  using namespace recurrence;
  using T = typename P::T;
  static_assert(sizeof(PrepareStorage<P, Dim>) <= SharedBytes);
  auto& shared = dynamic_shared<PrepareStorage<P, Dim>>();
  const Scan& sizes = p.sizes;
  const int run = blockIdx.x / sizes.heads, head = blockIdx.x % sizes.heads;
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / 32, 0), lane = threadIdx.x % 32;
  await_earlier_kernels();
  const auto piece = P::Own::template of_run<kChunk>(sizes, p.query_start, run);
  const int begin = (run - piece.first_run) * kChunk, count = piece.count - begin;
  if (!piece.real || begin < 0 || count <= 0) return;
  const auto row = [&](const Array& array, int token, int own_head) {
    return at(array, piece.first + begin + token, own_head, piece.sequence);
  };
  const int shared_head = u32(head) / sizes.group;
  Loader<typename P::Q, T, Dim, 128>::template start_even<true>(shared.tiles.q, p.q, sizes.k_dim,
                                                                row(p.q, 0, shared_head), count);
  Loader<typename P::K, T, Dim, 128>::template start_even<true>(shared.tiles.k, p.k, sizes.k_dim,
                                                                row(p.k, 0, shared_head), count);
  commit_copies();

  auto& prepared = reinterpret_cast<Prepared<P::kDelta>*>(p.chunks)[blockIdx.x];
  if (warp == 0) {  // in float64, so that a large decay does not swallow the small ones after it
    double own[2];
    CK_UNROLL
    for (int i = 0; i < 2; ++i) {
      const int token = 2 * lane + i;
      const float decay =
          token < count ? widen(P::Decay::read(row(p.log_decay, token, head))) : 0.0f;
      own[i] = decay < kLeastLogDecay ? kLeastLogDecay : decay;
      if (P::kDelta)
        shared.betas[token] = token < count ? widen(P::Beta::read(row(p.beta, token, head))) : 0.0f;
    }
    const double through = running_sum(own[0] + own[1]), last = __shfl_sync(kAllLanes, through, 31);
    CK_UNROLL
    for (int i = 0; i < 2; ++i) {
      const double sum = i ? through : through - own[1];
      shared.sums[2 * lane + i] = {float(sum), float(sum - float(sum))};
      prepared.kept[2 * lane + i] = expf(sum), prepared.left[2 * lane + i] = expf(last - sum);
    }
  }
  await_copies<0>();
  __syncthreads();

  // The warp's rows of Q·Kᵀ and K·Kᵀ, as far as the diagonal.
  constexpr int kRow = attention::kPitch<T, Dim>;
  float products[1 + P::kDelta][kChunk / 2] = {};
  _Pragma("unroll 2") for (int at = 0; at < 2 * Dim; at += 32) {
    const u32 q = shared_address(shared.tiles.q) + at, k = shared_address(shared.tiles.k) + at;
    u32 a[1 + P::kDelta][4], b[4];
    CK_UNROLL
    for (int i = 0; i <= P::kDelta; ++i)
      load_matrices(a[i], (i ? k : q) + (16 * warp + lane % 16) * kRow + lane / 16 * 16);
    CK_UNROLL
    for (int key = 0; key < kChunk; key += 16) {
      if (key > 16 * warp) continue;
      load_matrices(b, k + (key + lane / 16 * 8 + lane % 8) * kRow + lane / 8 % 2 * 16);
      CK_UNROLL
      for (int i = 0; i < 2 + 2 * P::kDelta; ++i) {
        const u32 *own = a[i / 2], *other = b + i % 2 * 2;
        mma<T, T>(products[i / 2] + key / 2 + i % 2 * 4, own[0], own[1], own[2], own[3], other[0],
                  other[1]);
      }
    }
  }

  const int top = 16 * warp + lane / 4, left = lane % 4 * 2;
  // Of the products with the keys, times D: two neighbours, or zeros from `diagonal` on.
  const auto decayed = [&](const float* products, int r, int column, int diagonal) {
    const float2 own = shared.sums[top + 8 * r];
    const auto one = [&](int i) {
      const float2 other = shared.sums[column + left + i];
      const float decay = quick_exp2(((own.x - other.x) + (own.y - other.y)) * kLog2E);
      return column + left + i < top + 8 * r + diagonal ? products[column / 2 + 2 * r + i] * decay
                                                        : 0.0f;
    };
    return float2{one(0), one(1)};
  };
  store_triangle<T>(prepared.triangles[0], warp,
                    [&](int r, int column) { return decayed(products[0], r, column, 1); });

  if constexpr (P::kDelta) {
    __syncthreads();  // the square takes the tiles' place
    CK_UNROLL
    for (int i = 0; i < kChunk / 4; ++i) {
      if (i / 4 > warp) continue;
      const float2 two = decayed(products[1], i % 2, i / 2 * 8, 0);
      const int own = top + 8 * (i % 2);
      reinterpret_cast<float2&>(shared.square[own][i / 2 * 8 + left]) = {shared.betas[own] * two.x,
                                                                         shared.betas[own] * two.y};
    }
    float inverse[kChunk / 2];
    invert(inverse, shared.square, warp);
    store_triangle<T>(prepared.triangles[1], warp, [&](int r, int column) {
      const float *own = inverse + column / 2 + 2 * r, *betas = shared.betas + column + left;
      return float2{own[0] * betas[0], own[1] * betas[1]};
    });
  }
}

// A warp holds 16 columns of a state, transposed, so that it is always the left side of an MMA and
// stays in registers. Warps share only the loading. Where they are too few to fill the GPU, each is
// `Paired` with another, which loads and makes Y, so that the next state comes sooner.
template <class P, int Dim, int Warps, int Stages, bool Paired, int SharedBytes>
__global__ __launch_bounds__(32 * Warps << Paired) void linear_attention_scan(
    const __grid_constant__ LinearAttention p) {
  using namespace recurrence;
  using T = typename P::T;
  using Stage = ScanStage<P, Dim, Warps>;
  constexpr int kThreads = 32 * Warps, kRow = attention::kPitch<T, Dim>,
                kValueRow = attention::kPitch<T, 16 * Warps>;
  static_assert(Stages * sizeof(Stage) + Paired * Warps * sizeof(Handed<Dim>) <= SharedBytes);
  static_assert(!Paired || Stages > 1);
  Stage* const stages = &dynamic_shared<Stage>();
  const Scan& sizes = p.sizes;
  const Slice slice(sizes, blockIdx.x, 16 * Warps);
  const int warp = threadIdx.x / 32 % Warps, lane = threadIdx.x % 32, g = lane / 4, t = lane % 4;
  await_earlier_kernels();
  const auto piece = P::Own::template numbered<kChunk>(sizes, p.query_start, slice.piece);
  if (!piece.real)
    return clear_piece<P>(p, piece, slice, 16 * Warps, threadIdx.x, kThreads << Paired);
  const int chunks = (piece.count + kChunk - 1) / kChunk,
            shared_head = u32(slice.head) / sizes.group;
  const auto row = [&](const Array& array, int token, int head) {
    return at(array, piece.first + token, head, piece.sequence);
  };
  const auto load = [&](int chunk) {
    if (chunk >= chunks) return;
    Stage& stage = stages[chunk % Stages];
    const int first = chunk * kChunk, count = piece.count - first;
    Loader<typename P::K, T, Dim, kThreads>::template start_even<true>(
        stage.k, p.k, sizes.k_dim, row(p.k, first, shared_head), count);
    Loader<typename P::Q, T, Dim, kThreads>::template start_even<true>(
        stage.q, p.q, sizes.k_dim, row(p.q, first, shared_head), count);
    Loader<typename P::V, T, 16 * Warps, kThreads>::template start_even<true>(
        stage.v, p.v, sizes.v_dim - slice.first,
        row(p.v, first, slice.head) + slice.first * p.v.step, count);
    const char* const from = p.chunks + (i64{piece.first_run + chunk} * sizes.heads + slice.head) *
                                            sizeof(stage.prepared);
    CK_UNROLL
    for (int i = 0; i < sizeof(stage.prepared); i += 16 * kThreads) {
      const int own = i + 16 * threadIdx.x;
      if (own < sizeof(stage.prepared))
        copy_chunk(shared_address(&stage.prepared) + own, from + own, 16);
    }
    commit_copies();
  };
  // Call `visit(i, address)` for each of the lane's elements that the array has.
  const auto for_each_element = [&](const Array& array, auto visit) {
    const int column = slice.first + 16 * warp + g;
    char* const start = at(array, 2 * t, slice.head, piece.sequence) + column * array.step;
    CK_UNROLL
    for (int i = 0; i < Dim / 2; ++i) {
      const int down = i / 4 * 8 + i % 2, across = i / 2 % 2 * 8;
      if (2 * t + down < sizes.k_dim && column + across < sizes.v_dim)
        visit(i, start + down * array.strides[0] + across * array.step);
    }
  };

  // A warp `carries` the state on, `answers` with the results, or does both.
  const auto run = [&](auto carries, auto answers) {
    constexpr bool kCarries = carries.kValue, kAnswers = answers.kValue;
    auto& handed = reinterpret_cast<Handed<Dim>*>(stages + Stages)[warp];
    const auto synchronize = [] { await_numbered(0, kThreads << Paired); };
    if (kAnswers && Stages > 1) load(0);
    float state[1][Dim / 2] = {};
    if constexpr (kCarries && kPresent<typename P::State>)
      for_each_element(p.state, [&](int i, char* from) { state[0][i] = P::State::read(from); });
    const auto round_state = [&](u32* a, int depth) {
      CK_UNROLL
      for (int i = 0; i < 4; ++i)
        a[i] = narrow_pair<T>(state[0][depth / 2 + 2 * i], state[0][depth / 2 + 2 * i + 1]);
    };
    const float scale = scale_of(p);
    CK_LOOP
    for (int chunk = 0; chunk < chunks; ++chunk) {
      CK_UNROLL
      for (int depth = 0; depth < !kAnswers * Dim; depth += 16) {
        u32 a[4];
        round_state(a, depth);
        store_shared(shared_address(handed.states[chunk % 2][depth / 16] + lane), a);
      }
      if (Stages == 1) synchronize(), load(chunk);
      if (kAnswers) await_copies<0>();
      synchronize();
      if (kAnswers && Stages > 1) load(chunk + 1);
      Stage& stage = stages[chunk % Stages];
      const auto& prepared = stage.prepared;
      const auto of_token = [&](const float* factors, int i) {
        return factors[i / 4 * 8 + 2 * t + i % 2];
      };

      float u[1][kChunk / 2] = {}, y[kChunk / 2] = {};
      const u32 line = (lane / 16 * 8 + lane % 8) * kRow + lane / 8 % 2 * 16;
      CK_UNROLL
      for (int depth = 0; depth < Dim; depth += 16) {
        u32 a[4];
        if constexpr (kCarries) {
          round_state(a, depth);
        } else {
          load_chunk<16>(a, reinterpret_cast<char*>(handed.states[chunk % 2][depth / 16] + lane));
        }
        const auto add = [&](float* acc, const char* tile) {
          CK_UNROLL
          for (int token = 0; token < kChunk; token += 16) {
            u32 b[4];
            load_matrices(b, shared_address(tile) + line + token * kRow + 2 * depth);
            mma<T, T>(acc + token / 2, a[0], a[1], a[2], a[3], b[0], b[1]);
            mma<T, T>(acc + token / 2 + 4, a[0], a[1], a[2], a[3], b[2], b[3]);
          }
        };
        if (kCarries && P::kDelta) add(u[0], stage.k);
        if (kAnswers) add(y, stage.q);
      }

      char* const values = stage.v + 32 * warp;
      Pack<T, kChunk / 2> rounded;
      if constexpr (kCarries) {
        CK_UNROLL
        for (int token = 0; token < kChunk; token += 16) {
          load_transposed(rounded.words + token / 4,
                          shared_address(values) + (token + lane / 16 * 8 + lane % 8) * kValueRow +
                              lane / 8 % 2 * 16);
        }
        if constexpr (P::kDelta) {
          rounded = rounded.of([&](int i) {
            return widen(rounded.element(i)) - of_token(prepared.kept, i) * u[0][i];
          });
          CK_UNROLL
          for (float& each : u[0]) each = 0.0f;
          add_triangle<T>(u[0], rounded.words, prepared.triangles[1]);
          rounded = rounded.of([&](int i) { return u[0][i]; });
        }
        if constexpr (!kAnswers) {
          CK_UNROLL
          for (int i = 0; i < 4; ++i)
            store_shared(shared_address(handed.u[i] + lane), rounded.words + 4 * i);
          arrive_at_numbered(1 + warp, 64);
        }
        CK_UNROLL
        for (int i = 0; i < kChunk / 2; ++i)
          u[0][i] = (P::kDelta ? u[0][i] : widen(rounded.element(i))) * of_token(prepared.left, i);
        CK_UNROLL
        for (float& each : state[0]) each *= prepared.kept[kChunk - 1];
        attention::Products<T, Dim, 1, kChunk, false>::add_values(state, u, stage.k);
      }
      if constexpr (kAnswers) {
        CK_UNROLL
        for (int i = 0; i < kChunk / 2; ++i) y[i] *= of_token(prepared.kept, i);
        if constexpr (!kCarries) {
          await_numbered(1 + warp, 64);
          CK_UNROLL
          for (int i = 0; i < 4; ++i)
            load_chunk<16>(rounded.words + 4 * i, reinterpret_cast<char*>(handed.u[i] + lane));
        }
        add_triangle<T>(y, rounded.words, prepared.triangles[0]);

        // The results are turned back, and leave through the place of the warp's values.
        __syncwarp();
        CK_UNROLL
        for (int i = 0; i < kChunk / 4; ++i) {
          u32 word = narrow_pair<T>(scale * y[2 * i], scale * y[2 * i + 1]);
          asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(word));
          *reinterpret_cast<u32*>(values + (i / 2 * 8 + g) * kValueRow + i % 2 * 16 + 4 * t) = word;
        }
        __syncwarp();
        CK_UNROLL
        for (int token = lane / 2; token < kChunk; token += 16) {
          const int column = slice.first + 16 * warp + lane % 2 * 8, own = chunk * kChunk + token;
          Pack<T, 8> run;
          run.load(values + token * kValueRow + lane % 2 * 16);
          store_run<8>(typename P::Y{p.y}, row(p.y, own, slice.head), column,
                       own < piece.count ? sizes.v_dim - column : 0,
                       [&](int i) { return widen(run.element(i)); });
        }
      }
    }
    if constexpr (kCarries)
      for_each_element(p.new_state, [&](int i, char* to) { P::NewState::write(to, state[0][i]); });
  };
  if constexpr (Paired) {
    threadIdx.x < kThreads ? run(Flag<false>{}, Flag<true>{}) : run(Flag<true>{}, Flag<false>{});
  } else {
    run(Flag<true>{}, Flag<true>{});
  }
}

}  // namespace ck::kernels
