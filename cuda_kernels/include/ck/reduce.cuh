// Reductions that leave the total in every thread of some lanes, a block or a cluster.
//
// A reduction is an object with a `State` of one or two floats, `identity()` and `combine(a, b)`.
// `combine` must be commutative to the bit, so that all threads get the same total.
#pragma once

#include "ck/barrier.cuh"

namespace ck {

struct Sum {
  using State = float;
  static CK_INLINE float identity() { return 0.0f; }
  static CK_INLINE float combine(float a, float b) { return a + b; }
};

struct SumOfPairs {
  using State = float2;
  static CK_INLINE float2 identity() { return {0.0f, 0.0f}; }
  static CK_INLINE float2 combine(float2 a, float2 b) { return {a.x + b.x, a.y + b.y}; }
};

// Of numbers that are not negative. A NaN wins.
struct Largest {
  using State = float;
  static CK_INLINE float identity() { return 0.0f; }
  static CK_INLINE float combine(float a, float b) {
#if CK_ARCH >= 800
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
#else
    return __uint_as_float(max(__float_as_uint(a), __float_as_uint(b)));
#endif
  }
};

CK_INLINE float2 as_pair(float state) { return {state, 0.0f}; }
CK_INLINE float2 as_pair(float2 state) { return state; }

template <class State>
CK_INLINE State from_pair(float2 pair) {
  if constexpr (kSame<State, float>) {
    return pair.x;
  } else {
    return pair;
  }
}

CK_INLINE float exchange(float state, int distance) {
  return __shfl_xor_sync(kAllLanes, state, distance);
}
CK_INLINE float2 exchange(float2 state, int distance) {
  return {exchange(state.x, distance), exchange(state.y, distance)};
}

// Over each run of `lanes` lanes, a power of two. The whole warp must call it.
template <class Op>
CK_INLINE typename Op::State reduce_lanes(Op op, typename Op::State state, int lanes = 32) {
  CK_UNROLL
  for (int distance = 1; distance < 32; distance *= 2) {
    if (distance < lanes) state = op.combine(state, exchange(state, distance));
  }
  return state;
}

// The sum over this lane and those before it. The whole warp must call it.
template <class T>
CK_INLINE T running_sum(T own) {
  CK_UNROLL
  for (int distance = 1; distance < 32; distance *= 2) {
    const T before = __shfl_up_sync(kAllLanes, own, distance);
    if (threadIdx.x % 32 >= distance) own += before;
  }
  return own;
}

// Rounds alternate between two buffers, so each needs one barrier.
class BlockReducer {
 public:
  template <class Op>
  CK_INLINE typename Op::State reduce(Op op, typename Op::State state) {
    using State = typename Op::State;
    __shared__ State parts[2][32];
    State* mine = parts[round_++ & 1];
    const int lane = threadIdx.x % 32;
    state = reduce_lanes(op, state);
    if (lane == 0) mine[threadIdx.x / 32] = state;
    __syncthreads();
    return reduce_lanes(op, lane < blockDim.x / 32 ? mine[lane] : op.identity());
  }

 private:
  int round_ = 0;
};

// Each warp sends its part to every block, whose barrier counts the bytes that arrive. That is
// quicker than a cluster-wide barrier, and lets a block leave as soon as it has the total.
// A cluster has at most 16 blocks, and must reduce at least once. Given `Lanes`, each run of that
// many threads has a reduction of its own, with the same threads of the other blocks.
template <int Threads, int Lanes = 0>
class ClusterReducer {
 public:
  CK_INLINE ClusterReducer() {
    if (threadIdx.x < 2) {
      barrier(threadIdx.x).init(1);
      publish_barriers();
    }
    __syncwarp();
    arrive_in_cluster();
  }

  template <class Op>
  CK_INLINE typename Op::State reduce(Op op, typename Op::State state) {
    using State = typename Op::State;
    const int lane = threadIdx.x % kLanes, own = threadIdx.x / kLanes, runs = blockDim.x / kLanes;
    const int blocks = __clusterSizeInBlocks(), count = blocks * runs;
    const Barrier arrived = barrier(round_ & 1);
    float2* parts = storage().parts[round_ & 1];
    const float2 part = as_pair(reduce_lanes(op, state, kLanes));

    if (round_ == 0) await_cluster();
    if (threadIdx.x == 0) arrived.arrive_expecting(count * 8);
    CK_UNROLL
    for (int i = 0; i < 16; i += kLanes) {
      const int to = i + lane, rank = __clusterRelativeBlockRank();
      if (to >= blocks) continue;
      const u32 slot = shared_address(parts + (Lanes ? own * blocks + rank : rank * runs + own));
      asm volatile(
          "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v2.f32 [%0], {%1, %2}, [%3];"
          :
          : "r"(in_block(slot, to)), "f"(part.x), "f"(part.y), "r"(in_block(arrived.address, to))
          : "memory");
    }
    arrived.wait(round_ >> 1 & 1);
    ++round_;

    state = op.identity();
    if constexpr (Lanes) {
      CK_UNROLL
      for (int i = 0; i < 16; i += Lanes) {
        if (i + lane < blocks)
          state = op.combine(state, from_pair<State>(parts[own * blocks + i + lane]));
      }
      return reduce_lanes(op, state, Lanes);
    }
    CK_LOOP
    for (int i = lane; i < count; i += 128) {  // four at a time, since few rows wait on this
      const auto at = [&](int j) { return j < count ? from_pair<State>(parts[j]) : op.identity(); };
      const State four =
          op.combine(op.combine(at(i), at(i + 32)), op.combine(at(i + 64), at(i + 96)));
      state = i == lane ? four : op.combine(state, four);
    }
    return reduce_lanes(op, state);
  }

 private:
  static constexpr int kLanes = Lanes ? Lanes : 32;

  struct Storage {
    u64 barriers[2];
    float2 parts[2][16 * Threads / kLanes];
  };

  static CK_INLINE Storage& storage() {
    __shared__ Storage one;
    return one;
  }

  static CK_INLINE Barrier barrier(int which) {
    return {shared_address(storage().barriers + which)};
  }

  int round_ = 0;
};

}  // namespace ck
