// The row engine. A kernel hands `for_each_row` a body that loads tiles, passes them through
// stages, and stores; the Shape decides how threads share a row.
//
// A body loads everything before it stores anything, since a result may overwrite an input. It may
// run several times, and every thread of a team must reach the same reductions.
#pragma once

#include "ck/reduce.cuh"
#include "ck/row/segment.cuh"
#include "ck/row/sweeps.cuh"

namespace ck {

template <class S, Team = S::kTeam>
struct Reducer;

template <class S>
struct Reducer<S, Team::kBlock> : BlockReducer {};

template <class S>
struct Reducer<S, Team::kCluster> : ClusterReducer<S::kThreads, S::kBandLanes> {};

template <class S>
struct Reducer<S, Team::kLanes> {};

template <class S>
struct Reducer<S, Team::kLoop> : Sweeps<S> {};

template <class S>
class Row : public Segment<S> {
 public:
  using Segment<S>::Segment;
  Reducer<S> reducer;

  // Combine each thread's `state` over the row.
  template <class Op>
  CK_INLINE typename Op::State reduce(Op op, typename Op::State state) {
    if constexpr (S::kWidth) {
      return state;
    } else if constexpr (S::kTeam == Team::kLanes) {
      return reduce_lanes(op, state, S::kBandLanes ? S::kBandLanes : this->rows.lanes);
    } else if constexpr (S::kTeam == Team::kLoop) {
      return reducer.reduce(this->rows, op, state);
    } else {
      return reducer.reduce(op, state);
    }
  }

  // The sum over the row of `f(element)`, for a tile padded with a zero of `f`.
  template <class F, class Values>
  CK_INLINE float sum(F f, const Values& tile) {
    return reduce(Sum{}, this->fold(0.0f, [&](float sum, float x) { return sum + f(x); }, tile));
  }

  // Whether to take a rare branch that reduces, given a condition that is the same across the row.
  // Rows that reduce together have to take it together.
  CK_INLINE bool any(bool condition) const {
    if constexpr (S::kTeam == Team::kLoop) {
      if (!reducer.has_totals()) return false;
    }
    if constexpr (S::kTeam == Team::kLanes) {
      condition = __any_sync(kAllLanes, condition);
    } else if constexpr (S::kBandLanes) {
      condition = __syncthreads_or(condition);
    }
    return __builtin_expect(condition, false);
  }

  template <class To, class Values>
  CK_INLINE void store(const To& to, const Values& tile) const {
    if (storing()) Segment<S>::store(to, tile);
  }

  template <i64 Group, class To, class Values>
  CK_INLINE void store_groups(const To& to, const Values& tile) const {
    if (storing() && this->exists()) Segment<S>::template store_groups<Group>(to, tile);
  }

  // False while a sweep only feeds a reduction.
  CK_INLINE bool storing() const {
    if constexpr (S::kTeam == Team::kLoop) return reducer.storing();
    return true;
  }
};

// For rows so short that finding one would cost more than its arithmetic. They have one leading
// axis.
template <class S, class Body>
CK_INLINE void for_each_tiny_row(const Rows& rows, Body body) {
  const int lane = threadIdx.x % 32;
  u64 own = (u64{blockIdx.y} * gridDim.x + blockIdx.x) * rows.run * kJoinedThreads + threadIdx.x;
  const i64 most = rows.run * kJoinedThreads - (threadIdx.x - lane);
  int left = max(min(rows.count - i64(own - lane), most), 0ll);  // from the warp's first row on
  await_earlier_kernels();
  CK_LOOP
  for (bool first = true; left > 0; left -= kJoinedThreads, own += kJoinedThreads, first = false) {
    const int height = min(left, 32), down = min(lane, height - 1);
    Row<S> row(rows, own - (lane - down), 0, 1, {lane, height});
    row.take_whole(first && threadIdx.x == 0);
    body(row);
  }
}

// With few rows, the `early` arrays are asked into the L2 cache while the kernel ahead is ending.
// That is safe whatever it writes, since all writes pass through that cache.
template <class S, class Anchor, class Body, class... Early>
CK_INLINE void for_each_row(const Rows& rows, const Anchor& anchor, Body body,
                            const Early&... early) {
  if constexpr (S::kWidth) return for_each_tiny_row<S>(rows, body);
  constexpr bool kByLanes = S::kTeam == Team::kLanes && !S::kBandLanes;
  const int lanes = S::kBandLanes ? S::kBandLanes : kByLanes ? rows.lanes : 32;
  const int shift = 31 - __clz(lanes);
  u64 team = u64{blockIdx.y} * gridDim.x + blockIdx.x;
  if (kByLanes) team = (team * blockDim.x + threadIdx.x) >> shift;
  // Idle lanes stay for the shuffles of the others.
  bool idle = team >= rows.teams;
  if (idle && !kByLanes) return;

  Band band{};
  if constexpr (kByLanes) {
    const int down = threadIdx.x % 32 >> shift;
    const i64 left = rows.teams - (team - down);
    band = {down, int(min(left, i64{32 >> shift}))};
  }
  if (idle) team = 0;

  // `index` counts rows, or bands of them.
  u64 index = team, segment = 0;
  if constexpr (S::kTeam == Team::kLoop) {
    if (rows.helpers.value > 1) index = quotient(team, rows.helpers);
  } else if (S::kTeam == Team::kLanes && S::kBandLanes && rows.down_first) {
    const u64 across = quotient(team, rows.bands), outer = quotient(across, rows.segments);
    segment = across - outer * rows.segments.value;
    index = team + (outer - across) * rows.bands.value;
  } else if (S::kTeam != Team::kBlock && rows.segments.value > 1) {
    index = quotient(team, rows.segments);
    segment = team - index * rows.segments.value;
  }
  u64 own = index;
  if constexpr (S::kBandLanes) {
    constexpr int kHeight = S::kThreads / S::kBandLanes;
    const u64 outer = rows.bands.value > 1 ? quotient(index, rows.bands) : index;
    const i64 top = (index - outer * rows.bands.value) * kHeight;
    band = {int(threadIdx.x / S::kBandLanes), int(min(rows.inner - top, i64{kHeight}))};
    idle = band.down >= band.height;
    if (idle) band.down = 0;
    own = outer * rows.inner + top + band.down;
  }
  Row<S> row(rows, own, kByLanes || S::kBandLanes ? threadIdx.x & (lanes - 1) : threadIdx.x, lanes,
             band);

  if constexpr (S::kTeam != Team::kLoop) {
    row.seek(segment, anchor, idle);
    if constexpr (S::kFew) (row.prefetch_part(early, 0), ...);
    await_earlier_kernels();
    body(row);
  } else {
    await_earlier_kernels();
    row.reducer.run(rows, index, own, idle, [&](u64 segment, bool empty) {
      row.seek(segment, anchor, empty);
      body(row);
    });
  }
}

}  // namespace ck

// Declares a kernel of the row engine, whose first template parameter is its Shape `S`.
#define CK_ROW_KERNEL(name, Params) \
  __global__ void __maxnreg__(S::kRegisters) name(const __grid_constant__ Params p)
