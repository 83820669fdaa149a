// The recurrence as it is written, a token at a time in float32: for decoding, where moving the
// state is all the cost. A warp holds all rows of a few of its columns in registers.
#include "recurrence/problem.cuh"

namespace ck::kernels {

// `Across` lanes have four columns each, and the others share out the `Dim` rows.
template <class P, int Dim, int Across>
__global__ __launch_bounds__(128) void linear_attention_steps(const
                                                              __grid_constant__ LinearAttention p) {
  using namespace recurrence;
  constexpr int kRows = Dim * Across / 32;
  const Scan& sizes = p.sizes;
  const int lane = threadIdx.x % 32;
  const Slice slice(sizes, blockIdx.x * 4 + threadIdx.x / 32, 4 * Across);
  await_earlier_kernels();
  if (slice.piece >= sizes.pieces) return;
  const auto piece = P::Own::template numbered<1>(sizes, p.query_start, slice.piece);
  if (!piece.real) return clear_piece<P>(p, piece, slice, 4 * Across, lane, 32);
  const int top = lane / Across * kRows, rows = sizes.k_dim - top;
  const int column = slice.first + lane % Across * 4, columns = sizes.v_dim - column;
  const auto over_rows = [](float (&sums)[4]) {
    CK_UNROLL
    for (int apart = Across; apart < 32; apart *= 2) {
      CK_UNROLL
      for (float& sum : sums) sum += __shfl_xor_sync(kAllLanes, sum, apart);
    }
  };

  float state[kRows][4] = {};
  if constexpr (kPresent<typename P::State>) {
    CK_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const char* const row = at(p.state, top + r, slice.head, piece.sequence);
      const auto run = load_run<4>(typename P::State{p.state}, row, column, r < rows ? columns : 0);
      CK_UNROLL
      for (int c = 0; c < 4; ++c) state[r][c] = run[c];
    }
  }
  const int shared_head = u32(slice.head) / sizes.group;
  const float scale = scale_of(p);
  CK_LOOP
  for (int token = piece.first; token < piece.first + piece.count; ++token) {
    const auto row = [&](const Array& array, int head) {
      return at(array, token, head, piece.sequence);
    };
    const auto q = load_run<kRows>(typename P::Q{p.q}, row(p.q, shared_head), top, rows);
    const auto k = load_run<kRows>(typename P::K{p.k}, row(p.k, shared_head), top, rows);
    const auto v = load_run<4>(typename P::V{p.v}, row(p.v, slice.head), column, columns);
    const float decay = expf(widen(P::Decay::read(row(p.log_decay, slice.head))));
    float u[4] = {}, y[4] = {};
    CK_UNROLL
    for (int i = 0; i < 4 * kRows; ++i) {
      state[i / 4][i % 4] *= decay;
      if (P::kDelta) u[i % 4] = fmaf(state[i / 4][i % 4], widen(k.element(i / 4)), u[i % 4]);
    }
    if constexpr (P::kDelta) {
      const float beta = widen(P::Beta::read(row(p.beta, slice.head)));
      over_rows(u);
      CK_UNROLL
      for (int c = 0; c < 4; ++c) u[c] = beta * (v[c] - u[c]);
    }
    CK_UNROLL
    for (int i = 0; i < 4 * kRows; ++i) {
      float& own = state[i / 4][i % 4];
      own = fmaf(widen(k.element(i / 4)), P::kDelta ? u[i % 4] : widen(v.element(i % 4)), own);
      y[i % 4] = fmaf(own, widen(q.element(i / 4)), y[i % 4]);
    }
    over_rows(y);
    if (top == 0)
      store_run<4>(typename P::Y{p.y}, row(p.y, slice.head), column, columns,
                   [&](int c) { return scale * y[c]; });
  }
  CK_UNROLL
  for (int r = 0; r < kRows; ++r) {
    store_run<4>(typename P::NewState{p.new_state},
                 at(p.new_state, top + r, slice.head, piece.sequence), column,
                 r < rows ? columns : 0, [&](int c) { return state[r][c]; });
  }
}

}  // namespace ck::kernels
