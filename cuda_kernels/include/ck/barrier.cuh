// Barriers in shared memory that count threads and bytes (sm_90), and rings of buffers on them.
#pragma once

#include "ck/arch.cuh"

namespace ck {

// The same address in the shared memory of another block of the cluster.
CK_INLINE u32 in_block(u32 address, int rank) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  return address;
}

// A phase ends when all arrivals and all expected bytes are in, and the next one then starts.
struct Barrier {
  u32 address;

  CK_INLINE void init(int arrivals) const {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(address), "r"(arrivals) : "memory");
  }

  CK_INLINE void arrive() const {
    asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(address) : "memory");
  }

  CK_INLINE void arrive_in(int rank) const {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(in_block(address, rank))
                 : "memory");
  }

  // Once this thread's cp.async so far have landed, and after all else that it has done.
  CK_INLINE void arrive_after_copies() const {
    asm volatile("cp.async.mbarrier.arrive.shared.b64 [%0];" ::"r"(address) : "memory");
    arrive();
  }

  CK_INLINE void arrive_expecting(int bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(address), "r"(bytes)
                 : "memory");
  }

  // Wait for the end of the phase of this parity. A new barrier counts as having ended an odd one.
  CK_INLINE void wait(int parity) const {
    asm volatile(
        "{ .reg .pred ended; again: mbarrier.try_wait.parity.shared.b64 ended, [%0], %1;"
        "  @!ended bra again; }" ::"r"(address),
        "r"(parity)
        : "memory");
  }
};

// Call between `init` and the barrier that tells other threads or blocks of it.
CK_INLINE void publish_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

CK_INLINE void arrive_in_cluster() {
  asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory");
}
CK_INLINE void await_cluster() { asm volatile("barrier.cluster.wait.aligned;" ::: "memory"); }

// The block's numbered barriers, besides that of __syncthreads, which is 0. `threads` counts those
// that wait and those that only arrive.
CK_INLINE void await_numbered(int number, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(number), "r"(threads) : "memory");
}
CK_INLINE void arrive_at_numbered(int number, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(number), "r"(threads) : "memory");
}

// A place in a ring of buffers. Each side keeps its own.
template <int Stages>
struct Cursor {
  int stage = 0, lap = 0;  // the parity of the laps made

  CK_INLINE void advance() {
    if (++stage == Stages) stage = 0, lap ^= 1;
  }

  CK_INLINE void skip(u32 count) {
    lap ^= (stage + count) / Stages & 1;
    stage = (stage + count) % Stages;
  }
};

// The barriers of a ring, to be placed in shared memory. Producers fill a pipeline stage once it is
// empty, and consumers empty it once it is full.
template <int Stages>
struct Ring {
  u64 fulls[Stages], empties[Stages];

  CK_INLINE Barrier full(int stage) const { return {shared_address(fulls + stage)}; }
  CK_INLINE Barrier empty(int stage) const { return {shared_address(empties + stage)}; }

  CK_INLINE void init(int producers, int consumers) const {
    CK_UNROLL
    for (int stage = 0; stage < Stages; ++stage) {
      full(stage).init(producers);
      empty(stage).init(consumers);
    }
  }

  CK_INLINE void await_full(Cursor<Stages> at) const { full(at.stage).wait(at.lap); }
  CK_INLINE void await_empty(Cursor<Stages> at) const { empty(at.stage).wait(at.lap ^ 1); }
};

// Arrive once for the warp, after what all its lanes have done.
CK_INLINE void arrive_as_warp(Barrier barrier) {
  __syncwarp();
  if (threadIdx.x % 32 == 0) barrier.arrive();
}

}  // namespace ck
