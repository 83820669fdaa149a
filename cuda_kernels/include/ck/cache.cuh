// Advice to the caches.
#pragma once

#include "ck/pack.cuh"

namespace ck {

// Ask for a line ahead of its use. This is safe before `await_earlier_kernels`.
CK_INLINE void prefetch_line(const char* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// A policy under which the L2 cache drops what a load brings before anything else (from sm_80).
struct ReadOnce {
  u64 bits;

  CK_INLINE ReadOnce() { asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(bits)); }
};

// Load 16 bytes that will not be read again soon, or zeros unless `wanted`. A branch around the
// load could make the compiler wait for it before it starts the next.
CK_INLINE void stream_chunk(u32* words, const char* from, bool wanted) {
  words[0] = words[1] = words[2] = words[3] = 0;
#if CK_ARCH >= 800
  asm volatile(
      "{ .reg .pred wanted; setp.ne.b32 wanted, %6, 0; @wanted "
      "ld.global.L1::no_allocate.L2::cache_hint.L2::128B.v4.b32 {%0, %1, %2, %3}, [%4], %5; }"
      : "+r"(words[0]), "+r"(words[1]), "+r"(words[2]), "+r"(words[3])
      : "l"(from), "l"(ReadOnce{}.bits), "r"(+wanted));
#else
  if (wanted) load_chunk<16>(words, from);
#endif
}

}  // namespace ck
