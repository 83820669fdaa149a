// Rows too long to stay on chip. The body sweeps over one once for each reduction, and once to
// store. In a sweep, the reductions before the open one answer with their totals, and those after
// it do nothing.
//
// Several blocks share a row by drawing tickets. A sweep has one for each run of segments, which
// leaves its part in a workspace, and then one to total those parts in a fixed order. A block waits
// only for earlier tickets, which running blocks hold, so they need not all fit on the GPU at once.
#pragma once

#include "ck/reduce.cuh"
#include "ck/row/tile.cuh"
#include "ck/rows.h"

namespace ck {

// Combines a series in two levels, so that rounding errors do not pile up.
struct Cascade {
  float2 recent, earlier;

  // Add the `index`-th state, and return the total so far.
  template <class Op, class State>
  CK_INLINE State add(Op op, State state, u32 index) {
    if (index % 16) state = op.combine(from_pair<State>(recent), state);
    recent = as_pair(state);
    if (index >= 16) state = op.combine(from_pair<State>(earlier), state);
    if (index % 16 == 15) earlier = as_pair(state);
    return state;
  }
};

template <class S>
class Sweeps {
 public:
  // Whether each reduction that this run of the body has reached gave its total.
  CK_INLINE bool has_totals() const { return reached_ <= sweep_; }
  CK_INLINE bool storing() const { return has_totals() && !totalling_; }
  CK_INLINE u64 row() const { return row_; }
  CK_INLINE u64 segment() const { return first_ + step_; }

  // Call `visit(segment, empty)` for this block's share. `index` names what the blocks share, which
  // is `row` or its band.
  template <class Visit>
  CK_INLINE void run(const Rows& rows, u64 index, u64 row, bool idle, Visit visit) {
    counters_ = reinterpret_cast<Counters*>(rows.counters) + index, row_ = row, idle_ = idle;
    const u32 tickets = rows.runs + 1;
    for (u32 known = 0, ticket; (ticket = draw(tickets, known)) != kNone;) {
      sweep_ = ticket / tickets, run_ = ticket - sweep_ * tickets, totalling_ = run_ == rows.runs;
      // Every other sweep goes backwards, and so starts with what is still in the L2 cache.
      if (sweep_ % 2) run_ = rows.runs - 1 - run_;
      first_ = totalling_ ? 0 : u64{run_} * rows.run;
      length_ = totalling_ ? 1 : min(rows.segments.value - first_, u64(rows.run));
      for (step_ = 0; step_ < length_; ++step_) {
        reached_ = 0;
        visit(segment(), idle || totalling_);
      }
      if (has_totals()) known = kStored | sweep_;
      if (has_totals() && !totalling_) continue;
      __syncthreads();
      if (threadIdx.x != 0) continue;
      __threadfence();
      totalling_ ? atomicExch(&counters_->totals, has_totals() ? known : sweep_ + 1)
                 : atomicAdd(&counters_->parts, 1);
    }
    if (threadIdx.x != 0) return;
    __threadfence();
    if (atomicInc(&counters_->left, rows.helpers.value - 1) == rows.helpers.value - 1)
      counters_->tickets = counters_->parts = counters_->totals = 0;
  }

  template <class Op>
  CK_INLINE typename Op::State reduce(const Rows& rows, Op op, typename Op::State state) {
    using State = typename Op::State;
    float2* const parts = reinterpret_cast<float2*>(rows.parts) + row_ * rows.runs;
    float2* const total =
        reinterpret_cast<float2*>(rows.parts) + (rows.runs + reached_) * rows.count + row_;
    if (reached_++ < sweep_) return from_pair<State>(*total);
    if (reached_ - 1 > sweep_) return op.identity();

    const int threads = S::kBandLanes ? S::kBandLanes : blockDim.x, own = threadIdx.x % threads;
    if (totalling_) {
      if (threadIdx.x == 0) await(counters_->parts, (sweep_ + 1) * rows.runs);
      __syncthreads();
      // All lanes take every turn: ptxas does not reconverge them between this loop and the
      // shuffles.
      CK_LOOP
      for (int i = 0, at = 0; i == 0 || at < rows.runs; ++i, at += 4 * threads) {
        const auto part = [&](int j) {
          const int which = at + j * threads + own;
          return which < rows.runs ? from_pair<State>(__ldcg(parts + which)) : op.identity();
        };
        const State four = op.combine(op.combine(part(0), part(1)), op.combine(part(2), part(3)));
        state = cascade_.add(op, four, i);
      }
    } else {
      state = cascade_.add(op, state, step_);
      if (step_ + 1 < length_) return op.identity();
    }
    state = S::kBandLanes ? reduce_lanes(op, state, S::kBandLanes) : block_.reduce(op, state);
    if (own == 0 && !idle_) *(totalling_ ? total : parts + run_) = as_pair(state);
    return op.identity();
  }

 private:
  static constexpr u32 kStored = 1u << 31, kNone = ~0u;

  // The last block to leave clears them. `totals` counts those that are ready, and gains kStored
  // once no more are needed.
  struct Counters {
    u32 tickets, parts, totals, left;
  };

  static CK_INLINE u32 await(const u32& counter, u32 least) {
    u32 seen;
    do {
      asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(seen) : "l"(&counter) : "memory");
    } while (seen < least);
    return seen;
  }

  // Take the next ticket once the totals that it needs are ready, or kNone if the row is done.
  CK_INLINE u32 draw(u32 tickets, u32& known) const {
    __shared__ u32 drawn;
    __syncthreads();
    if (threadIdx.x == 0) {
      const u32 ticket = atomicAdd(&counters_->tickets, 1), sweep = ticket / tickets;
      if (known < sweep) known = await(counters_->totals, sweep);
      drawn = sweep <= (known & ~kStored) ? ticket : kNone;
    }
    __syncthreads();
    return drawn;
  }

  BlockReducer block_;
  Cascade cascade_;
  Counters* counters_;
  u64 row_, first_;
  u32 sweep_, run_, step_, length_;
  u32 reached_;  // reductions, by this run of the body
  bool totalling_, idle_;
};

}  // namespace ck
