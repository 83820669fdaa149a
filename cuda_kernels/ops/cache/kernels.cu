// A block takes a token. A thread takes two runs of one head, which are partners if they are
// rotated.
#include "cache/contract.h"
#include "ck/operand.cuh"

namespace ck {

CK_INLINE char* head_of(const Array& array, int head, i64 token, i64 page = 0) {
  return array.data + head * array.strides[0] + token * array.strides[1] + page * array.strides[2];
}

// Copy the part of a head that `unit` numbers, turning its first `pairs` pairs by `angles`.
template <int Run, bool Interleaved, class From, class To, class Angles>
CK_INLINE void move_runs(const From& from, const char* source, const To& to, char* target, int unit,
                         int pairs, float divisor, Angles angles) {
  const int dim = from.array.columns;
  const bool turned = unit * Run < pairs, apart = turned && !Interleaved;
  const int first = apart ? unit * Run : 2 * unit * Run, second = first + (apart ? pairs : Run);
  const auto a = load_run<Run>(from, source, first, dim - first);
  const auto b = load_run<Run>(from, source, second, dim - second);
  float values[2 * Run];
  CK_UNROLL
  for (int i = 0; i < Run; ++i) values[i] = a[i], values[Run + i] = b[i];
  if (turned) {
    float2 by[Run];
    angles(unit * Run, by);
    CK_UNROLL
    for (int i = 0; i < Run; ++i) {
      float &x = values[Interleaved ? 2 * i : i], &y = values[Interleaved ? 2 * i + 1 : Run + i];
      const float2 was{x, y};
      x = fmaf(was.x, by[i].x, -was.y * by[i].y), y = fmaf(was.y, by[i].x, was.x * by[i].y);
    }
  }
  if (divisor != 1.0f) {
    CK_UNROLL
    for (float& value : values) value /= divisor;
  }
  store_run<Run>(to, target, first, dim - first, [&](int i) { return values[i]; });
  store_run<Run>(to, target, second, dim - second, [&](int i) { return values[Run + i]; });
}

template <int Threads, class K, class V, class KCache, class VCache, class Slots, class KScale,
          class VScale, int Run, bool Interleaved, class Params, class Angles>
CK_INLINE void append_token(const Params& p, i64 token, int skipped, int pairs, Angles angles,
                            float spoiled = 1.0f) {
  const i64 slot = Slots::read(p.slots.data + token * p.slots.step);
  if (slot < 0 || slot >= p.sizes.slots) return;
  const i64 page = slot / p.sizes.page_size, offset = slot - page * p.sizes.page_size;
  const int units = (p.k.columns + 2 * Run - 1) / (2 * Run), count = p.k.rows * units;
  // `skipped` threads have had other work, so the rest go first.
  CK_LOOP
  for (int item = (threadIdx.x + Threads - skipped % Threads) % Threads; item < 2 * count;
       item += Threads) {
    const int head = item % count / units, unit = item % units;
    if (item < count) {
      const float scale = read_value<KScale>(p.k_scale, head * p.k_scale.strides[0], 1.0f);
      move_runs<Run, Interleaved>(K{p.k}, head_of(p.k, head, token), KCache{p.k_cache},
                                  head_of(p.k_cache, head, offset, page), unit, pairs,
                                  scale * spoiled, angles);
    } else {
      const float scale = read_value<VScale>(p.v_scale, head * p.v_scale.strides[0], 1.0f);
      move_runs<Run, true>(V{p.v}, head_of(p.v, head, token), VCache{p.v_cache},
                           head_of(p.v_cache, head, offset, page), unit, 0, scale,
                           [](int, float2*) {});
    }
  }
}

}  // namespace ck

namespace ck::kernels {

template <int Threads, class K, class V, class KCache, class VCache, class Slots, class KScale,
          class VScale>
__global__ __launch_bounds__(Threads) void append_kv(const __grid_constant__ AppendKv p) {
  await_earlier_kernels();
  CK_LOOP
  for (i64 token = blockIdx.x; token < p.sizes.tokens; token += gridDim.x) {
    append_token<Threads, K, V, KCache, VCache, Slots, KScale, VScale, 8, true>(
        p, token, 0, 0, [](int, float2*) {});
  }
}

// `Run` divides the number of pairs.
template <int Threads, class Q, class K, class V, class Cos, class Sin, class Positions,
          class KCache, class VCache, class Slots, class KScale, class VScale, class Y, int Run,
          bool Interleaved>
__global__ __launch_bounds__(Threads) void rope_append_kv(const __grid_constant__ RopeAppendKv p) {
  const int pairs = p.cos.columns, units = (p.q.columns + 2 * Run - 1) / (2 * Run);
  await_earlier_kernels();
  CK_LOOP
  for (i64 token = blockIdx.x; token < p.sizes.tokens; token += gridDim.x) {
    const u64 place = i64{Positions::read(p.positions.data + token * p.positions.step)};
    const bool valid = place < p.cos.rows;
    const auto angles = [&](int pair, float2* by) {
      const auto cos = load_run<Run>(Cos{p.cos}, p.cos.data + place * p.cos.strides[0], pair, Run);
      const auto sin = load_run<Run>(Sin{p.sin}, p.sin.data + place * p.sin.strides[0], pair, Run);
      CK_UNROLL
      for (int i = 0; i < Run; ++i) by[i] = {cos[i], sin[i]};
    };
    const float spoiled = valid ? 1.0f : not_a_number();
    CK_LOOP
    for (int item = threadIdx.x; item < p.q.rows * units; item += Threads) {
      const int head = item / units;
      move_runs<Run, Interleaved>(Q{p.q}, head_of(p.q, head, token), Y{p.y},
                                  head_of(p.y, head, token), item % units, pairs * valid, spoiled,
                                  angles);
    }
    append_token<Threads, K, V, KCache, VCache, Slots, KScale, VScale, Run, Interleaved>(
        p, token, p.q.rows * units, pairs * valid, angles, spoiled);
  }
}

}  // namespace ck::kernels
