// A counter-based generator: Philox4x32-10, of Salmon, Moraes, Dror and Shaw (2011).
#pragma once

#include "ck/arch.cuh"

namespace ck {

// A number from 0 up to 1 that depends only on these three.
CK_INLINE double uniform(u64 seed, u64 call, u64 row) {
  u32 a = call, b = call >> 32, c = row, d = row >> 32, low = seed, high = seed >> 32;
  CK_UNROLL
  for (int round = 0; round < 10; ++round) {
    const u64 first = u64{0xD2511F53} * a, second = u64{0xCD9E8D57} * c;
    a = second >> 32 ^ b ^ low, b = second, c = first >> 32 ^ d ^ high, d = first;
    low += 0x9E3779B9, high += 0xBB67AE85;
  }
  return ((u64{b} << 32 | a) >> 11) * 0x1p-53;
}

struct GeneratorState {
  u64 seed, calls, readers;
};

// One thread of each block reads the state, and the last of them counts the call.
CK_INLINE GeneratorState read_and_advance(GeneratorState* state) {
  const volatile GeneratorState* shared = state;
  const GeneratorState read{shared->seed, shared->calls};
  if (gridDim.x > 1) {
    __threadfence();
    if (atomicAdd(&state->readers, 1) + 1 < gridDim.x) return read;
  }
  state->calls = read.calls + 1, state->readers = 0;
  return read;
}

}  // namespace ck
