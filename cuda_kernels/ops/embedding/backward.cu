// Sums of rows by their ids, in a fixed order. A stable radix sort orders the pairs of an id and
// its place, a byte in each pass. Then each row of the table adds up its run of them.
#include "ck/operand.cuh"
#include "ck/reduce.cuh"
#include "embedding/contract.h"

namespace ck {

constexpr int kDigits = 256, kSortingWarps = 4;

template <class T>
CK_INLINE T* workspace_of(char* start) {
  __builtin_assume(__isGlobal(start));
  return reinterpret_cast<T*>(start);
}

// The first pass makes the pairs. An id out of range becomes the number of rows, and so comes last.
template <class Ids>
CK_INLINE uint2 pair_at(const EmbeddingBackward& p, u32 place) {
  if (p.sizes.shift) return workspace_of<uint2>(p.unsorted)[place];
  const u64 id = i64{Ids::read(p.ids.data + row_offset(p.leading, p.ids, place))};
  return {u32(min(id, u64(p.sizes.rows))), place};
}

// Add to `sums` the rows of `dy` at the sorted places from `first` to before `end`.
template <class Dy, int Vector, class Sum>
CK_INLINE void add_rows(const EmbeddingBackward& p, Sum (&sums)[Vector], i64 column, u32 first,
                        u32 end) {
  constexpr int kAtOnce = 4;
  const uint2* const pairs = workspace_of<uint2>(p.sorted);
  CK_LOOP
  for (u32 at = first; at < end; at += kAtOnce) {
    RunOf<typename Dy::Element, Vector> runs[kAtOnce] = {};
    CK_UNROLL
    for (int i = 0; i < kAtOnce; ++i) {
      if (at + i >= end) continue;
      const char* const row = p.dy.data + row_offset(p.leading, p.dy, pairs[at + i].y);
      runs[i] = load_run<Vector>(Dy{p.dy}, row, column, Vector);
    }
    CK_UNROLL
    for (int i = 0; i < kAtOnce * Vector; ++i) sums[i % Vector] += runs[i / Vector][i % Vector];
  }
}

// Give each thread one vector of one of `count` rows at a time.
template <int Vector, class Body>
CK_INLINE void for_each_vector(const Scatter& sizes, u64 count, Body body) {
  await_earlier_kernels();
  CK_LOOP
  for (u64 index = u64{blockIdx.x} * blockDim.x + threadIdx.x; index < count * sizes.vectors.value;
       index += u64{gridDim.x} * blockDim.x) {
    const u64 row = sizes.vectors.value > 1 ? quotient(index, sizes.vectors) : index;
    body(u32(row), i64(index - row * sizes.vectors.value) * Vector);
  }
}

namespace kernels {

// `counts` has a row for each digit, with a number for each warp and then their total.
template <class Ids>
__global__ __launch_bounds__(32 * kSortingWarps) void count_digits(
    const __grid_constant__ EmbeddingBackward p) {
  __shared__ u32 all[kSortingWarps][kDigits];
  u32* const counts = all[threadIdx.x / 32];
  const u32 lane = threadIdx.x % 32, warp = blockIdx.x * kSortingWarps + threadIdx.x / 32;
  for (int digit = lane; digit < kDigits; digit += 32) counts[digit] = 0;
  __syncwarp();
  await_earlier_kernels();
  const u32 end = min((warp + 1) * p.sizes.span, p.sizes.count);
  for (u32 place = warp * p.sizes.span + lane; place < end; place += 32)
    atomicAdd(counts + (pair_at<Ids>(p, place).x >> p.sizes.shift) % kDigits, 1);
  __syncwarp();
  for (int digit = lane; digit < kDigits; digit += 32)
    workspace_of<u32>(p.counts)[digit * (p.sizes.warps + 1) + warp] = counts[digit];
}

// A warp turns one digit's counts into those of the warps before each.
template <class Ids>
__global__ __launch_bounds__(32 *
                             kSortingWarps) void add_counts(const
                                                            __grid_constant__ EmbeddingBackward p) {
  const u32 digit = blockIdx.x * kSortingWarps + threadIdx.x / 32, warps = p.sizes.warps;
  u32* const counts = workspace_of<u32>(p.counts) + digit * (warps + 1);
  await_earlier_kernels();
  u32 before = 0;
  CK_LOOP
  for (u32 first = 0; first <= warps; first += 32) {
    const u32 warp = first + threadIdx.x % 32, own = warp < warps ? counts[warp] : 0;
    const u32 through = before + running_sum(own);
    if (warp <= warps) counts[warp] = through - own;
    before = __shfl_sync(kAllLanes, through, 31);
  }
}

template <class Ids>
__global__ __launch_bounds__(32 * kSortingWarps) void place_pairs(
    const __grid_constant__ EmbeddingBackward p) {
  __shared__ u32 all[kSortingWarps][kDigits];
  u32* const next = all[threadIdx.x / 32];
  const u32 lane = threadIdx.x % 32, warp = blockIdx.x * kSortingWarps + threadIdx.x / 32;
  await_earlier_kernels();
  u32 before = 0;
  CK_UNROLL
  for (int first = 0; first < kDigits; first += 32) {
    const u32* const counts = workspace_of<u32>(p.counts) + (first + lane) * (p.sizes.warps + 1);
    const u32 total = counts[p.sizes.warps], through = before + running_sum(total);
    next[first + lane] = through - total + counts[warp];
    before = __shfl_sync(kAllLanes, through, 31);
  }
  const u32 end = min((warp + 1) * p.sizes.span, p.sizes.count);
  CK_LOOP
  for (u32 first = warp * p.sizes.span; first < end; first += 32) {
    const bool exists = first + lane < end;
    const uint2 pair = pair_at<Ids>(p, min(first + lane, end - 1));
    const u32 digit = (pair.x >> p.sizes.shift) % kDigits;
    const u32 alike = __match_any_sync(kAllLanes, exists ? digit : kDigits);
    __syncwarp();
    const u32 place = next[digit] + __popc(alike & (1u << lane) - 1);
    __syncwarp();
    if (exists) workspace_of<uint2>(p.sorted)[place] = pair;
    if (exists && alike >> lane == 1) next[digit] = place + 1;
  }
}

// Where each row's run starts, and then where the last one ends.
template <class Ids>
__global__ __launch_bounds__(256) void find_starts(const __grid_constant__ EmbeddingBackward p) {
  const u32 row = blockIdx.x * blockDim.x + threadIdx.x;
  await_earlier_kernels();
  if (row > p.sizes.rows) return;
  u32 low = 0;
  CK_LOOP
  for (u32 high = p.sizes.count; low < high;) {
    const u32 middle = (low + high) / 2;
    const bool later = workspace_of<uint2>(p.sorted)[middle].x < row;
    low = later ? middle + 1 : low, high = later ? high : middle;
  }
  workspace_of<u32>(p.starts)[row] = low;
}

// So that no thread adds a long run alone, each whole chunk of one is summed first.
template <class Dy, class Sum, int Vector>
__global__ __launch_bounds__(256) void add_chunks(const __grid_constant__ EmbeddingBackward p) {
  const int bits = p.sizes.chunk_bits;
  for_each_vector<Vector>(p.sizes, p.sizes.count >> bits, [&](u32 chunk, i64 column) {
    const uint2* const pairs = workspace_of<uint2>(p.sorted);
    const u32 first = chunk << bits, end = first + (1 << bits), id = pairs[first].x;
    if (id != pairs[end - 1].x || id == p.sizes.rows) return;
    Sum sums[Vector] = {};
    add_rows<Dy>(p, sums, column, first, end);
    CK_UNROLL
    for (int i = 0; i < Vector; ++i)
      workspace_of<Sum>(p.partials)[chunk * p.sizes.width + column + i] = sums[i];
  });
}

template <class Dy, class Sum, int Vector, class Table>
__global__ __launch_bounds__(256) void add_runs(const __grid_constant__ EmbeddingBackward p) {
  const int bits = p.sizes.chunk_bits;
  for_each_vector<Vector>(p.sizes, p.sizes.rows, [&](u32 row, i64 column) {
    const u32 first = workspace_of<u32>(p.starts)[row], end = workspace_of<u32>(p.starts)[row + 1];
    const u32 first_chunk = first + (1 << bits) - 1 >> bits, end_chunk = end >> bits;
    const bool chunked = first_chunk < end_chunk;
    Sum sums[Vector] = {};
    add_rows<Dy>(p, sums, column, first, chunked ? first_chunk << bits : end);
    if (chunked) {
      _Pragma("unroll 4") for (u32 chunk = first_chunk; chunk < end_chunk; ++chunk) {
        CK_UNROLL
        for (int i = 0; i < Vector; ++i)
          sums[i] += workspace_of<Sum>(p.partials)[chunk * p.sizes.width + column + i];
      }
      add_rows<Dy>(p, sums, column, end_chunk << bits, end);
    }
    store_run<Vector>(Table{p.dtable}, p.dtable.data + row * p.dtable.strides[0], column, Vector,
                      [&](int i) { return sums[i]; });
  });
}

}  // namespace kernels
}  // namespace ck
