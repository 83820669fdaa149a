// A warp takes the best of a narrow row, one after another.
#pragma once

#include "ck/pack.cuh"
#include "sample/select.cuh"

namespace ck {

CK_INLINE u32 warp_max(u32 value) {
#if CK_ARCH >= 800
  return __reduce_max_sync(kAllLanes, value);
#else
  CK_UNROLL
  for (int apart = 1; apart < 32; apart *= 2)
    value = max(value, __shfl_xor_sync(kAllLanes, value, apart));
  return value;
#endif
}

// The keys of `key_of`, with 0 for an entry that is absent or taken.
template <int Each>
struct Ranking {
  u32 keys[Each];

  static CK_INLINE int index(int i) { return 32 * i + threadIdx.x % 32; }

  // Return the best key, and the first index that has it.
  CK_INLINE uint2 take() {
    u32 best = 0, first = 0;
    CK_UNROLL
    for (int i = 0; i < Each; ++i) best = max(best, keys[i]);
    best = warp_max(best);
    CK_UNROLL
    for (int i = Each - 1; i >= 0; --i) first = keys[i] == best ? ~index(i) : first;
    first = ~warp_max(first);
    CK_UNROLL
    for (int i = 0; i < Each; ++i) keys[i] = either(index(i) == first, 0, keys[i]);
    return {best, first};
  }

  // Lane `j` gets the index of the `j`-th best, for up to 32.
  CK_INLINE int take_each(int count) {
    int own = 0;
    CK_LOOP
    for (int j = 0; j < count; ++j) {
      const int found = take().y;
      if (j == threadIdx.x % 32) own = found;
    }
    return own;
  }
};

}  // namespace ck
