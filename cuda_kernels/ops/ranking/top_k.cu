// A wide row is read once. A block keeps the entries that beat its k-th best so far, and whenever
// they fill its list, sorts them and keeps k. Blocks may share a row, and a second launch then does
// the same with what each has found.
#include "ck/operand.cuh"
#include "ranking/best.cuh"
#include "ranking/contract.h"

namespace ck {

// An entry is a key, and below that its index inverted. So no two are equal, and none is 0.
template <int Threads, int Capacity>
class Candidates {
 public:
  CK_INLINE Candidates(int k) : k_(k) {
    if (threadIdx.x == 0) count() = 0;
    __syncthreads();
  }

  static CK_INLINE u64* list() {
    __shared__ u64 entries[Capacity];
    return entries;
  }

  // No number below this can get in.
  CK_INLINE float least() const { return bar_ ? float_of(bar_ >> 32) : -infinity(); }

  // Offer `entry(i)` for each bit `i` of `pending`. The whole block must call this.
  template <int Count, class Entry>
  CK_INLINE void offer(u32 pending, Entry entry) {
    CK_LOOP
    while (true) {
      if (pending) {
        CK_UNROLL
        for (int i = 0; i < Count; ++i) {
          if (!(pending >> i & 1)) continue;
          const u64 own = entry(i);
          const int place = own > bar_ ? atomicAdd(&count(), 1) : -1;
          if (u32(place) < Capacity) list()[place] = own;
          if (place < Capacity) pending ^= 1u << i;
        }
      }
      if (!__syncthreads_or(pending)) return;
      settle();
    }
  }

  // Sort them, best first, by a bitonic network. Zeros follow them up to k.
  CK_INLINE void settle() {
    const int held = min(count(), Capacity), size = 1 << (32 - __clz(max(max(held, k_), 2) - 1));
    for (int i = held + threadIdx.x; i < size; i += Threads) list()[i] = 0;
    __syncthreads();
    if (threadIdx.x == 0) count() = min(held, k_);
    CK_LOOP
    for (int run = 2; run <= size; run *= 2) {
      CK_LOOP
      for (int apart = run / 2; apart; apart /= 2) {
        CK_LOOP
        for (int pair = threadIdx.x; pair < size / 2; pair += Threads) {
          const int low = 2 * pair - (pair & apart - 1);
          const u64 a = list()[low], b = list()[low + apart];
          if ((a < b) == !(low & run)) list()[low] = b, list()[low + apart] = a;
        }
        __syncthreads();
      }
    }
    bar_ = list()[k_ - 1];
    __syncthreads();
  }

 private:
  static CK_INLINE int& count() {
    __shared__ int held;
    return held;
  }

  const int k_;
  u64 bar_ = 0;
};

template <class X, class Values, class Indices>
CK_INLINE void store_ranked(const TopK& p, i64 row, int rank, int index) {
  const auto at = [&](const Array& array, i64 column) {
    return array.data + row_offset(p.leading, array, row) + column * array.step;
  };
  Values::write(at(p.values, rank), X::read(at(p.x, index)));
  Indices::write(at(p.indices, rank), index);
}

}  // namespace ck

namespace ck::kernels {

template <int Threads, class X, class Values, class Indices, int Capacity, bool Merges>
__global__ __launch_bounds__(Threads) void top_k(const __grid_constant__ TopK p) {
  constexpr int kLength = 16 / sizeof(typename X::Element), kRuns = 4;
  const int k = p.values.columns, parts = Merges ? 1 : p.parts;
  const i64 row = blockIdx.x / parts;
  Candidates<Threads, Capacity> best(k);
  u64* const found = reinterpret_cast<u64*>(p.found) + i64{blockIdx.x} * k * (Merges ? p.parts : 1);
  await_earlier_kernels();

  if constexpr (Merges) {
    CK_LOOP
    for (int first = 0; first < p.parts * k; first += kRuns * Threads) {
      u64 entries[kRuns];
      CK_UNROLL
      for (int i = 0; i < kRuns; ++i) {
        const int at = first + i * Threads + threadIdx.x;
        entries[i] = at < p.parts * k ? found[at] : 0;
      }
      best.template offer<kRuns>((1 << kRuns) - 1, [&](int i) { return entries[i]; });
    }
  } else {
    const char* const start = p.x.data + row_offset(p.leading, p.x, row);
    const int begin = blockIdx.x % parts * p.span, end = min(i64{begin} + p.span, p.x.columns);
    CK_LOOP
    for (int first = begin; first < end; first += kRuns * kLength * Threads) {
      const auto index = [&](int i) {
        return first + (i / kLength * Threads + int(threadIdx.x)) * kLength + i % kLength;
      };
      Pack<typename X::Element, kLength> runs[kRuns];
      CK_UNROLL
      for (int i = 0; i < kRuns; ++i)
        runs[i] = load_run<kLength>(X{p.x}, start, index(i * kLength), end - index(i * kLength));
      const auto value = [&](int i) { return runs[i / kLength][i % kLength]; };
      const float least = best.least();
      u32 pending = 0;
      CK_UNROLL
      for (int i = 0; i < kRuns * kLength; ++i) pending |= u32{!(value(i) < least)} << i;
      best.template offer<kRuns * kLength>(pending, [&](int i) {
        return index(i) < end ? u64{key_of(value(i))} << 32 | ~u32(index(i)) : 0;
      });
    }
  }
  best.settle();
  CK_LOOP
  for (int rank = threadIdx.x; rank < k; rank += Threads) {
    if (parts > 1) {
      found[rank] = best.list()[rank];
    } else {
      store_ranked<X, Values, Indices>(p, row, rank, ~u32(best.list()[rank]));
    }
  }
}

// A warp takes a row.
template <int Threads, class X, class Values, class Indices, int Each>
__global__ __launch_bounds__(Threads) void top_k_narrow(const __grid_constant__ TopK p) {
  const i64 row = (i64{blockIdx.x} * Threads + threadIdx.x) / 32;
  const char* const start = p.x.data + row_offset(p.leading, p.x, row);
  await_earlier_kernels();
  if (row >= p.leading.count) return;
  Ranking<Each> ranking;
  CK_UNROLL
  for (int i = 0; i < Each; ++i) {
    const int index = ranking.index(i);
    ranking.keys[i] = index < p.x.columns ? key_of(widen(X::read(start + index * p.x.step))) : 0;
  }
  const int rank = threadIdx.x % 32, index = ranking.take_each(p.values.columns);
  if (rank < p.values.columns) store_ranked<X, Values, Indices>(p, row, rank, index);
}

// A block clears a part of a row, and then writes the gradients that fall within it.
template <int Threads, class X, class Indices, class DValues, class DX>
__global__ __launch_bounds__(Threads) void top_k_backward(const __grid_constant__ TopKBackward p) {
  const i64 row = blockIdx.x / p.parts, begin = i64{blockIdx.x % p.parts} * p.span;
  const i64 end = min(begin + p.span, p.dx.columns);
  const auto start = [&](const Array& array) {
    return array.data + row_offset(p.leading, array, row);
  };
  char* const to = start(p.dx);
  await_earlier_kernels();
  CK_LOOP
  for (i64 first = begin + 8 * threadIdx.x; first < end; first += 8 * Threads)
    store_run<8>(DX{p.dx}, to, first, end - first, [](int) { return 0.0f; });
  __syncthreads();
  CK_LOOP
  for (i64 rank = threadIdx.x; rank < p.indices.columns; rank += Threads) {
    const int index = Indices::read(start(p.indices) + rank * p.indices.step);
    if (index >= begin && index < end)
      DX::write(to + index * p.dx.step, DValues::read(start(p.dvalues) + rank * p.dvalues.step));
  }
}

}  // namespace ck::kernels
