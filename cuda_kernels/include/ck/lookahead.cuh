// Keeping memory busy between the kernels of a graph, under PDL.
#pragma once

#include "ck/barrier.cuh"
#include "ck/cache.cuh"
#include "ck/lookahead.h"

namespace ck {

// Make the `early` operands safe for this thread to load. If that returns true, it must call
// `await_earlier_kernels` before it touches any other memory.
CK_INLINE bool await_early_operands(const Lookahead& ahead) {
  if (CK_ARCH < 900 || !ahead.settled) return await_earlier_kernels(), false;
  if (ahead.stale) asm volatile("fence.acq_rel.gpu;" ::: "memory");
  return true;
}

// As `await_earlier_kernels`, for a whole block of two warps or more, which prefetches its strips
// meanwhile. They are paced, since a backlog would hold up the loads of the kernel ahead.
CK_INLINE void prefetch_while_waiting(const Lookahead& ahead) {
#if CK_ARCH >= 900
  if (blockIdx.x < ahead.blocks) {
    __shared__ u64 word;
    const Barrier ended{shared_address(&word)};
    const auto waiting = [=] {
      u32 over;
      asm volatile(
          "{ .reg .pred p; mbarrier.test_wait.parity.shared.b64 p, [%1], 0; selp.b32 %0, 1, 0, p; }"
          : "=r"(over)
          : "r"(ended.address)
          : "memory");
      return !over;
    };
    if (threadIdx.x == 0) ended.init(1);
    __syncthreads();
    if (threadIdx.x == 0) await_earlier_kernels(), ended.arrive();
    CK_LOOP
    for (int each = 0; each < 2 && threadIdx.x == 32; ++each) {
      const Strips strips = ahead.strips[each];
      u32 due = clock();
      CK_LOOP
      for (int i = blockIdx.x; i < strips.count && waiting();) {
        if (int(u32(clock()) - due) < 0) continue;
        const i64 first = strips.first + i64{i} * strips.pitch;
        asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(first), "r"(strips.bytes));
        i += ahead.blocks, due += strips.cycles;
      }
    }
    __syncwarp();
  }
#endif
  await_earlier_kernels();
}

}  // namespace ck
