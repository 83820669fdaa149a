#include "ck/operand.cuh"
#include "ck/reduce.cuh"
#include "experts/contract.h"

namespace ck::kernels {

// A block takes an expert, and reads all ids twice: to count those that sort before its own, and to
// place its own. So no block waits for another. The last one takes the ids out of range.
template <int Threads, class Ids, class Offsets, class Tokens, class Choices, class Places>
__global__ __launch_bounds__(Threads) void sort_by_expert(const __grid_constant__ SortByExpert p) {
  __shared__ int2 counts[32];
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, warps = blockDim.x / 32;
  const int count = p.leading.count, experts = gridDim.x - 1, own = blockIdx.x;
  const int share = (count + blockDim.x - 1) / blockDim.x * 32;
  const int begin = min(warp * share, count), end = min(begin + share, count);
  // Call `visit(choice, id, expert)` with the whole warp. Past the end, the expert is after all.
  const auto for_each_choice = [&](auto visit) {
    CK_LOOP
    for (int first = begin + lane; first - lane < end; first += 128) {
      i64 ids[4];
      CK_UNROLL
      for (int i = 0; i < 4; ++i)
        ids[i] = Ids::read(p.ids.data + row_offset(p.leading, p.ids, first + 32 * i));
      CK_UNROLL
      for (int i = 0; i < 4; ++i) {
        const int choice = first + 32 * i;
        visit(choice, ids[i], choice < end ? int(min(u64(ids[i]), u64(experts))) : experts + 1);
      }
    }
  };
  await_earlier_kernels();

  int before = 0, same = 0;
  for_each_choice([&](int, i64, int expert) { before += expert < own, same += expert == own; });
  before = running_sum(before), same = running_sum(same);
  if (lane == 31) counts[warp] = {before, same};
  __syncthreads();
  const int2 of_warp = lane < warps ? counts[lane] : int2{};
  const int start = __shfl_sync(kAllLanes, running_sum(of_warp.x), 31);
  int next = start + __shfl_sync(kAllLanes, running_sum(of_warp.y) - of_warp.y, warp);
  if (threadIdx.x == 0) Offsets::write(p.offsets.data + own * p.offsets.step, start);
  if (!__shfl_sync(kAllLanes, same, 31)) return;

  for_each_choice([&](int choice, i64 id, int expert) {
    const u32 owners = __ballot_sync(kAllLanes, expert == own);
    const int row = next + __popc(owners & (1u << lane) - 1);
    next += __popc(owners);
    if (expert != own) return;
    const bool used = own < experts;
    Tokens::write(p.tokens.data + row * p.tokens.step, used ? choice / p.k : -1);
    Choices::write(p.choices.data + row * p.choices.step, used ? choice : -1);
    Places::write(p.places.data + row_offset(p.leading, p.places, choice), used       ? row
                                                                           : id == -1 ? -1
                                                                                      : -2);
  });
}

// A thread takes a vector of a result's row.
template <int Threads, class Table, class Ids, class Weights, class Y>
__global__ __launch_bounds__(Threads) void embedding_bag(const __grid_constant__ EmbeddingBag p) {
  constexpr int kLength = 16 / sizeof(typename Table::Element), kAtOnce = 8;
  const u64 item = u64{blockIdx.x} * Threads + threadIdx.x;
  const i64 row = p.vectors.value > 1 ? quotient(item, p.vectors) : item;
  const i64 first = (item - row * p.vectors.value) * kLength, k = p.ids.columns;
  const int count = min(p.y.columns - first, i64{kLength});
  const i64 of_ids = row_offset(p.leading, p.ids, row),
            of_weights = row_offset(p.leading, p.weights, row);
  await_earlier_kernels();
  if (row >= p.leading.count) return;

  float sums[kLength] = {};
  CK_LOOP
  for (i64 done = 0; done < k; done += kAtOnce) {
    i64 ids[kAtOnce];
    float weights[kAtOnce];
    CK_UNROLL
    for (int j = 0; j < kAtOnce; ++j) {
      const i64 at = min(done + j, k - 1);
      ids[j] = Ids::read(p.ids.data + of_ids + at * p.ids.step);
      weights[j] = read_value<Weights>(p.weights, of_weights + at * p.weights.step, 1.0f);
    }
    Pack<typename Table::Element, kLength> runs[kAtOnce];
    CK_UNROLL
    for (int j = 0; j < kAtOnce; ++j) {
      const bool skipped = done + j >= k || ids[j] == -1,
                 valid = !skipped && u64(ids[j]) < p.table.rows;
      const char* const from = p.table.data + (valid ? ids[j] * p.table.strides[0] : 0);
      runs[j] = load_run<kLength>(Table{p.table}, from, first, valid ? count : 0);
      weights[j] = valid ? weights[j] : skipped ? 0.0f : not_a_number();
    }
    CK_UNROLL
    for (int i = 0; i < kAtOnce * kLength; ++i)
      sums[i % kLength] =
          fmaf(weights[i / kLength], runs[i / kLength][i % kLength], sums[i % kLength]);
  }
  store_run<kLength>(Y{p.y}, p.y.data + row_offset(p.leading, p.y, row), first, count,
                     [&](int i) { return sums[i]; });
}

}  // namespace ck::kernels
