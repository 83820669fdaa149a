// A thread takes a few channels of a run of tokens, and keeps its window in registers.
#include "activation/functions.cuh"
#include "recurrence/runs.cuh"

namespace ck::kernels {

// `Taps` is `Width` rounded up to a power of two. A run is longer than any state, so only a
// sequence's first reads that, and the same thread may write over it.
template <int Threads, class X, class Weight, class Bias, class State, class Starts, class Y,
          class NewState, int Width, int Taps, int Length, int Run, bool Silu>
__global__ __launch_bounds__(Threads) void causal_conv1d(const __grid_constant__ CausalConv1d p) {
  using namespace recurrence;
  using Values = RunOf<typename X::Element, Length>;
  constexpr int kPast = Width - 1, kAtOnce = 8;
  static_assert(kPast < Run && Run % kAtOnce == 0);
  const Scan& sizes = p.sizes;
  const u32 parts = (sizes.v_dim + Threads * Length - 1) / (Threads * Length),
            run = blockIdx.x / parts;
  const int channel = (blockIdx.x % parts * Threads + threadIdx.x) * Length,
            count = sizes.v_dim - channel;
  await_earlier_kernels();
  if (count <= 0) return;
  const auto piece = Piece<Starts>::template of_run<Run>(sizes, p.query_start, run);
  const int begin = (run - piece.first_run) * Run, end = min(begin + Run, piece.count);
  if (begin < 0 || (begin && begin >= end)) return;
  // The sequence's tokens follow those of its state.
  const auto load = [&](int token) -> Values {
    if (token >= 0)
      return load_run<Length>(X{p.x}, at(p.x, piece.first + token, 0, piece.sequence), channel,
                              count);
    if constexpr (kPresent<State>) {
      if (piece.real)
        return load_run<Length>(State{p.state}, at(p.state, kPast + token, 0, piece.sequence),
                                channel, count);
    }
    return {};
  };

  float weights[Length][Width], biases[Length];
  CK_UNROLL
  for (int i = 0; i < Length; ++i) {
    const i64 own = channel + min(i, count - 1);
    const auto taps =
        load_run<Taps>(Weight{p.weight}, p.weight.data + own * p.weight.strides[0], 0, Width);
    CK_UNROLL
    for (int j = 0; j < Width; ++j) weights[i][j] = widen(taps.element(j));
    biases[i] = read_value<Bias>(p.bias, own * p.bias.step, 0.0f);
  }
  Values window[kPast + kAtOnce];
  CK_UNROLL
  for (int j = 0; j < kPast; ++j) window[j] = load(begin - kPast + j);
  if (begin == 0 && piece.real) {
    Values last[most(kPast, 1)];
    CK_UNROLL
    for (int j = 0; j < kPast; ++j) last[j] = load(piece.count - kPast + j);
    CK_UNROLL
    for (int j = 0; j < kPast; ++j) {
      store_run<Length>(NewState{p.new_state}, at(p.new_state, j, 0, piece.sequence), channel,
                        count, [&](int i) { return widen(last[j].element(i)); });
    }
  }

  CK_LOOP
  for (int first = begin; first < end; first += kAtOnce) {
    CK_UNROLL
    for (int t = 0; t < kAtOnce; ++t) {
      __builtin_assume(first + t >= 0);
      if (first + t < end) window[kPast + t] = load(first + t);
    }
    CK_UNROLL
    for (int t = 0; t < kAtOnce; ++t) {
      if (first + t >= end) break;
      store_run<Length>(Y{p.y}, at(p.y, piece.first + first + t, 0, piece.sequence), channel, count,
                        [&](int i) {
                          float sum = biases[i];
                          CK_UNROLL
                          for (int j = 0; j < Width; ++j)
                            sum = fmaf(weights[i][j], widen(window[t + j].element(i)), sum);
                          return !piece.real ? 0.0f : Silu ? times_sigmoid(sum, sum) : sum;
                        });
    }
    CK_UNROLL
    for (int j = 0; j < kPast; ++j) window[j] = window[kAtOnce + j];
  }
}

}  // namespace ck::kernels
