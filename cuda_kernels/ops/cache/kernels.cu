// A power of two of blocks take a token, and a warp some of its queries, keys or values. A thread
// takes two runs of one head, which are partners if they are rotated. With few tokens the cost is
// that of loads which wait for each other, so no load of a head waits for the token's slot or
// position.
#include "cache/contract.h"
#include "ck/lookahead.cuh"
#include "ck/operand.cuh"

namespace ck {

CK_INLINE char* head_of(const Array& array, int head, i64 token, i64 page = 0) {
  return array.data + head * array.strides[0] + token * array.strides[1] + page * array.strides[2];
}

// Copy the part of a head that `unit` numbers, turning its first `pairs` pairs by `angles`. A null
// `target` takes nothing.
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
  const int kept = target ? dim : 0;
  store_run<Run>(to, target, first, kept - first, [&](int i) { return values[i]; });
  store_run<Run>(to, target, second, kept - second, [&](int i) { return values[Run + i]; });
}

// Call `visit(head, unit)` for this thread's units of an array. `taken` threads have had others.
template <int Threads, int Run, class Visit>
CK_INLINE void for_each_unit(const Array& array, u32& taken, Visit visit) {
  const u32 units = (u32(array.columns) + 2 * Run - 1) / (2 * Run), count = array.rows * units;
  const u32 threads = gridDim.y * Threads, own = blockIdx.y * Threads + threadIdx.x;
  CK_LOOP
  for (u32 item = (own - taken) & (threads - 1); item < count; item += threads)
    visit(item / units, item % units);
  taken += (count + 31) / 32 * 32;
}

template <int Threads, class K, class V, class KCache, class VCache, class KScale, class VScale,
          int Run, bool Interleaved, class Params, class Angles>
CK_INLINE void append_token(const Params& p, i64 token, u64 slot, u32 taken, int pairs,
                            Angles angles, float spoiled = 1.0f) {
  const auto place = [&](const Array& cache, int head) {
    const Divisor& size = p.sizes.page_size;
    const i64 page = size.value == 1 ? slot : quotient(slot, size);
    return slot < p.sizes.slots ? head_of(cache, head, slot - page * size.value, page) : nullptr;
  };
  for_each_unit<Threads, Run>(p.k, taken, [&](int head, int unit) {
    const float scale = read_value<KScale>(p.k_scale, head * p.k_scale.strides[0], 1.0f);
    move_runs<Run, Interleaved>(K{p.k}, head_of(p.k, head, token), KCache{p.k_cache},
                                place(p.k_cache, head), unit, pairs, scale * spoiled, angles);
  });
  for_each_unit<Threads, Run>(p.v, taken, [&](int head, int unit) {
    const float scale = read_value<VScale>(p.v_scale, head * p.v_scale.strides[0], 1.0f);
    move_runs<Run, true>(V{p.v}, head_of(p.v, head, token), VCache{p.v_cache},
                         place(p.v_cache, head), unit, 0, scale, [](int, float2*) {});
  });
}

}  // namespace ck

namespace ck::kernels {

template <int Threads, class K, class V, class KCache, class VCache, class Slots, class KScale,
          class VScale>
__global__ __launch_bounds__(Threads) void append_kv(const __grid_constant__ AppendKv p) {
  await_earlier_kernels();
  CK_LOOP
  for (i64 token = blockIdx.x; token < p.sizes.tokens; token += gridDim.x) {
    const i64 slot = Slots::read(p.slots.data + token * p.slots.step);
    append_token<Threads, K, V, KCache, VCache, KScale, VScale, 8, true>(p, token, slot, 0, 0,
                                                                         [](int, float2*) {});
  }
}

// `Run` divides the number of pairs.
template <int Threads, class Q, class K, class V, class Cos, class Sin, class Positions,
          class KCache, class VCache, class Slots, class KScale, class VScale, class Y, int Run,
          bool Interleaved>
__global__ __launch_bounds__(Threads) void rope_append_kv(const __grid_constant__ RopeAppendKv p) {
  const int pairs = p.cos.columns;
  const bool early = await_early_operands(p.lookahead);
  CK_LOOP
  for (i64 token = blockIdx.x; token < p.sizes.tokens; token += gridDim.x) {
    const u64 place = i64{Positions::read(p.positions.data + token * p.positions.step)};
    const i64 slot = Slots::read(p.slots.data + token * p.slots.step);
    const bool valid = place < p.cos.rows;
    if (early && token == blockIdx.x) {
      const Array& table = threadIdx.x % 2 ? p.sin : p.cos;
      if (valid && threadIdx.x / 2 * 32 < pairs)
        prefetch_line(table.data + place * table.strides[0] + threadIdx.x / 2 * 32 * table.step);
      await_earlier_kernels();
    }
    const auto angles = [&](int pair, float2* by) {
      const int count = valid ? Run : 0;
      const auto cos =
          load_run<Run>(Cos{p.cos}, p.cos.data + place * p.cos.strides[0], pair, count);
      const auto sin =
          load_run<Run>(Sin{p.sin}, p.sin.data + place * p.sin.strides[0], pair, count);
      CK_UNROLL
      for (int i = 0; i < Run; ++i) by[i] = {cos[i], sin[i]};
    };
    const float spoiled = valid ? 1.0f : not_a_number();
    u32 taken = 0;
    for_each_unit<Threads, Run>(p.q, taken, [&](int head, int unit) {
      move_runs<Run, Interleaved>(Q{p.q}, head_of(p.q, head, token), Y{p.y},
                                  head_of(p.y, head, token), unit, pairs, spoiled, angles);
    });
    append_token<Threads, K, V, KCache, VCache, KScale, VScale, Run, Interleaved>(
        p, token, slot, taken, pairs, angles, spoiled);
  }
}

}  // namespace ck::kernels
