// The row engine. A kernel hands `for_each_row` a body that loads tiles, passes them through
// stages, and stores; the Shape decides how threads share a row.
//
// A body loads everything before it stores anything, since a result may overwrite an input. It may
// run several times, and every thread of a team must reach the same reductions.
#pragma once

#include "ck/reduce.cuh"
#include "ck/row/segment.cuh"

namespace ck {

template <class S, Team = S::kTeam>
struct Reducer;

template <class S>
struct Reducer<S, Team::kBlock> : BlockReducer {};

template <class S>
struct Reducer<S, Team::kCluster> : ClusterReducer<S::kThreads> {};

template <class S>
struct Reducer<S, Team::kLanes> {};

// A row too long to stay on chip is swept once for each reduction. In a sweep, the reductions
// before the open one answer with their totals, and those after it do nothing.
template <class S>
struct Reducer<S, Team::kLoop> {
  static constexpr int kMostReductions = 64, kRun = 8;

  BlockReducer block;
  int finished = 0;   // reductions that have their total
  int reached = 0;    // by this run of the body
  u64 segment, last;  // this one, and the row's last
  float2 recent;      // the open reduction over this thread's latest few segments

  CK_INLINE bool storing() const { return reached <= finished; }

  template <class Op>
  CK_INLINE typename Op::State reduce(Op op, typename Op::State state) {
    using State = typename Op::State;
    __shared__ float2 totals[kMostReductions];
    const int index = reached++;
    if (index < finished) return from_pair<State>(totals[index]);
    if (index > finished) return op.identity();

    if (segment % kRun != 0) state = op.combine(from_pair<State>(recent), state);
    recent = as_pair(state);
    if (segment % kRun != kRun - 1 && segment != last) return op.identity();

    // Runs are combined pairwise, as a binary counter carries, so rounding errors do not pile up.
    __shared__ float2 levels[64];
    state = block.reduce(op, state);
    if (threadIdx.x == 0) {
      int level = 0;
      for (u64 run = segment / kRun; segment == last ? run : run & 1; run >>= 1, ++level) {
        if (run & 1) state = op.combine(from_pair<State>(levels[level]), state);
      }
      (segment == last ? totals[index] : levels[level]) = as_pair(state);
    }
    if (segment == last) __syncthreads();
    return op.identity();
  }
};

template <class S>
class Row : public Segment<S> {
 public:
  using Segment<S>::Segment;
  Reducer<S> reducer;

  // Combine each thread's `state` over the row.
  template <class Op>
  CK_INLINE typename Op::State reduce(Op op, typename Op::State state) {
    if constexpr (S::kTeam == Team::kLanes) {
      return reduce_lanes(op, state, this->rows.lanes);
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
  // Rows that share a warp have to take it together.
  CK_INLINE bool any(bool condition) const {
    if constexpr (S::kTeam == Team::kLanes) condition = __any_sync(kAllLanes, condition);
    return __builtin_expect(condition && storing(), false);
  }

  template <class To, class Values>
  CK_INLINE void store(const To& to, const Values& tile) const {
    if (storing()) Segment<S>::store(to, tile);
  }

  template <i64 Group, class To, class Values>
  CK_INLINE void store_groups(const To& to, const Values& tile) const {
    if (storing()) Segment<S>::template store_groups<Group>(to, tile);
  }

  // False while a sweep only feeds a reduction.
  CK_INLINE bool storing() const {
    if constexpr (S::kTeam == Team::kLoop) return reducer.storing();
    return true;
  }
};

// With few rows, the `early` arrays are asked into the L2 cache while the kernel ahead is ending.
// That is safe whatever it writes, since all writes pass through that cache.
template <class S, class Anchor, class Body, class... Early>
CK_INLINE void for_each_row(const Rows& rows, const Anchor& anchor, Body body,
                            const Early&... early) {
  constexpr bool kByLanes = S::kTeam == Team::kLanes;
  const int lanes = kByLanes ? rows.lanes : 32;
  u64 team = u64{blockIdx.y} * gridDim.x + blockIdx.x;
  if (kByLanes) team = (team * blockDim.x + threadIdx.x) >> (31 - __clz(lanes));
  // Idle lanes stay for the shuffles of the others.
  const bool idle = team >= rows.teams;
  if (idle && !kByLanes) return;
  if (idle) team = 0;

  u64 index = team, segment = 0;
  if ((kByLanes || S::kTeam == Team::kCluster) && rows.segments.value > 1) {
    index = quotient(team, rows.segments);
    segment = team - index * rows.segments.value;
  }
  Row<S> row(rows, index, kByLanes ? threadIdx.x & (lanes - 1) : threadIdx.x, lanes);

  if constexpr (S::kTeam != Team::kLoop) {
    row.seek(segment, anchor, idle);
    if constexpr (S::kFew) (row.prefetch_part(early, 0), ...);
    await_earlier_kernels();
    body(row);
  } else {
    auto& sweep = row.reducer;
    sweep.last = rows.segments.value - 1;
    await_earlier_kernels();
    for (;; ++sweep.finished) {
      for (sweep.segment = 0; sweep.segment <= sweep.last; ++sweep.segment) {
        sweep.reached = 0;
        row.seek(sweep.segment, anchor);
        body(row);
      }
      if (sweep.storing()) break;
    }
  }
}

}  // namespace ck

// Declares a kernel of the row engine, whose first template parameter is its Shape `S`.
#define CK_ROW_KERNEL(name, Params) \
  __global__ void __maxnreg__(S::kRegisters) name(const __grid_constant__ Params p)
