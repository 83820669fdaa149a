// The second launch of split-KV: a warp joins the parts of a row, in their order.
#include "attention/results.cuh"
#include "ck/reduce.cuh"

namespace ck::kernels {

// `Chunks` is the runs of four channels that a lane may have.
template <class Params, class Y, class Lse, int Chunks,
          class Sinks = Operand<float, Access::kAbsent>>
__global__ __launch_bounds__(128) void attention_merge(const __grid_constant__ Params p) {
  using namespace attention;
  constexpr int kRounds = 4;  // of 32 parts
  const Arguments a = arguments_of(p);
  const Heads& sizes = a.sizes;
  const int lane = threadIdx.x % 32, padded = part_floats(sizes.v_dim) - 4;
  const u32 row = blockIdx.x * 4 + threadIdx.x / 32, token = row / sizes.heads;
  const u32 sequence = sizes.sequence_tokens ? token / sizes.sequence_tokens : 0;
  const auto start = [&](const Array& array) {
    return array.data + offset_of(array, token - sequence * sizes.sequence_tokens,
                                  row - token * sizes.heads, sequence);
  };
  await_earlier_kernels();
  if (row >= sizes.rows) return;

  float2 own[kRounds];  // row max and sum
  float row_max = -infinity();
  CK_UNROLL
  for (int i = 0; i < kRounds; ++i) {
    own[i] = {-infinity(), 0.0f};
    if (32 * i + lane < sizes.splits)
      own[i] = *reinterpret_cast<float2*>(part_row(a, 32 * i + lane, row) + padded);
    row_max = fmaxf(row_max, own[i].x);
  }
  CK_UNROLL
  for (int apart = 1; apart < 32; apart *= 2)
    row_max = fmaxf(row_max, __shfl_xor_sync(kAllLanes, row_max, apart));

  float sum = 0.0f, values[Chunks][4] = {};
  CK_UNROLL
  for (int i = 0; i < kRounds; ++i) {
    const float share = own[i].x == -infinity() ? 0.0f : quick_exp2((own[i].x - row_max) * kLog2E);
    sum += own[i].y * share;
    CK_LOOP
    for (int first = 32 * i; first < min(sizes.splits, 32 * i + 32); first += 8) {
      float4 loaded[8][Chunks] = {};
      CK_UNROLL
      for (int j = 0; j < 8 * Chunks; ++j) {
        const int part = first + j / Chunks, column = 4 * (32 * (j % Chunks) + lane);
        if (part < sizes.splits && column < padded)
          loaded[j / Chunks][j % Chunks] =
              *reinterpret_cast<float4*>(part_row(a, part, row) + column);
      }
      CK_UNROLL
      for (int j = 0; j < 8 * Chunks; ++j) {
        const float weight = __shfl_sync(kAllLanes, share, first + j / Chunks);
        const float4 one = loaded[j / Chunks][j % Chunks];
        float* const to = values[j % Chunks];
        to[0] += weight * one.x, to[1] += weight * one.y, to[2] += weight * one.z,
            to[3] += weight * one.w;
      }
    }
  }
  sum = reduce_lanes(Sum{}, sum, 32);
  float factor = 1.0f;
  if constexpr (kPresent<Sinks>)
    factor = add_sink<Sinks>(p.sinks, row - token * sizes.heads, row_max, sum, 1.0f);

  if (a.lse.data && lane == 0)
    Lse::write(start(a.lse), sum == 0.0f ? -infinity() : row_max + logf(sum));
  const float inverse = factor * quick_inverse(sum);
  CK_UNROLL
  for (int chunk = 0; chunk < Chunks; ++chunk) {
    const int column = 4 * (32 * chunk + lane);
    store_run<4>(Y{a.y}, start(a.y), column, sizes.v_dim - column,
                 [&](int i) { return sum == 0.0f ? 0.0f : values[chunk][i] * inverse; });
  }
}

}  // namespace ck::kernels
