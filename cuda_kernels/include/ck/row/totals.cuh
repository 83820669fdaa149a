// Reductions across rows. A block takes many rows in turn and keeps its totals in registers. It
// leaves them in a workspace as one part, and a second launch joins the parts in a fixed order.
#pragma once

#include "ck/row/pipeline.cuh"
#include "ck/row/windows.cuh"

namespace ck {

// Call `body(row)` for this block's rows, and then `end(row, part)`. With `ByColumn`, a thread has
// the same columns in all of them. If they are also `Grouped`, each row of the grid has
// `rows.inner` rows, with totals of their own. The body reads the `streams` with `load_stream`.
//
// Blocks that sweep rows move from one segment to another, so there each row is a part, and `end`
// follows every run of the body. Its last argument says whether that run counts.
template <class S, class Pipe, bool ByColumn, bool Grouped, class Anchor, class Body, class End,
          class... Streams>
CK_INLINE void for_many_rows(const Rows& rows, const Anchor& anchor, Body body, End end,
                             const Streams&... streams) {
  const u64 segments = rows.segments.value;
  if constexpr (S::kTeam == Team::kLoop) {
    for_each_row<S>(rows, anchor, [&](auto& row) {
      body(row);
      end(row, row.reducer.row(), row.storing());
    });
  } else {
    constexpr bool kByLanes = S::kTeam == Team::kLanes;
    const int lanes = kByLanes ? rows.lanes : 32, shift = 31 - __clz(lanes);
    const u32 teams = kByLanes ? blockDim.x >> shift : 1,
              team = kByLanes ? threadIdx.x >> shift : 0;
    const auto cut = [&](u64 index) {
      return segments > 1 ? quotient(index, rows.segments) : index;
    };
    const u64 part = cut(blockIdx.x), step = (ByColumn ? cut(gridDim.x) : gridDim.x) * teams;
    const u64 start = Grouped ? blockIdx.y * rows.inner : 0;
    const u64 count = Grouped ? start + rows.inner : ByColumn ? rows.count : rows.teams;
    const u64 segment = blockIdx.x - part * segments;
    const u64 begin = start + (ByColumn ? part : blockIdx.x) * teams;
    const int thread = kByLanes ? threadIdx.x & (lanes - 1) : threadIdx.x;
    const auto go = [&](Segment<S>& place, u64 first) {
      const bool idle = first + team >= count;
      const u64 index = idle ? first : first + team;
      place.move_to(ByColumn ? index : cut(index));
      place.seek(ByColumn ? segment : index - cut(index) * segments, anchor, idle);
    };
    PipelinedRow<S, Pipe, Streams...> row(rows, 0, thread, lanes);
    const auto fetch = [&](int ahead, u64 first) {
      if constexpr (Pipe::kStages > 0) {
        if (first += ahead* step; first < count) {
          Segment<S> next(rows, 0, thread, lanes);
          go(next, first);
          row.fetch(ahead, next, streams...);
        }
        commit_copies();
      }
    };
    await_earlier_kernels();
    CK_UNROLL
    for (int ahead = 0; ahead < Pipe::kStages - 1; ++ahead) fetch(ahead, begin);
    CK_LOOP
    for (u64 first = begin; first < count; first += step, row.advance()) {
      fetch(Pipe::kStages - 1, first);
      go(row, first);
      if constexpr (Pipe::kStages > 0) await_copies<Pipe::kStages - 1>();
      body(row);
    }
    row.seek(segment, anchor);
    end(row, part + (Grouped ? blockIdx.y * cut(gridDim.x) : 0), true);
  }
}

// A workspace of T, with a row for each part.
template <class T>
CK_INLINE T* part_row(char* parts, u64 part, i64 width) {
  return reinterpret_cast<T*>(parts) + part * width;
}

// Add a row's `element(slot, i)` to the totals of its columns.
template <class R, class Op, class T, class Element>
CK_INLINE void add_columns(const R& row, Op op, Tile<typename R::Shape, T>& totals,
                           Element element) {
  CK_UNROLL
  for (int slot = 0; slot < R::P; ++slot) {
    if (!row.span(slot).any()) continue;
    CK_UNROLL
    for (int i = 0; i < R::V; ++i) totals.values[slot][i] = op.f(totals(slot, i), element(slot, i));
  }
}

// Write the block's totals of its columns, and start them anew. A part has whole vectors.
template <class R, class Op, class T>
CK_INLINE void leave_columns(const R& row, Op op, Tile<typename R::Shape, T>& totals, char* parts,
                             u64 part, bool wanted) {
  using S = typename R::Shape;
  using Value = typename Op::Value;
  Value* const to = part_row<Value>(parts, part, (row.rows.width + 7) / 8 * 8);
  CK_UNROLL
  for (int slot = 0; slot < R::P; ++slot) {
    typename Op::State states[R::V];
    CK_UNROLL
    for (int i = 0; i < R::V; ++i) states[i] = op.state(totals(slot, i));
    if constexpr (S::kTeam == Team::kLanes) {  // the block's teams have the same columns
      __shared__ typename Op::State passed[R::V][128];
      const int lanes = row.rows.lanes;
      CK_UNROLL
      for (int apart = 16; apart > 0; apart /= 2) {
        CK_UNROLL
        for (int i = 0; i < R::V; ++i) {
          if (apart >= lanes) states[i] = op.combine(states[i], exchange(states[i], apart));
        }
      }
      __syncthreads();
      CK_UNROLL
      for (int i = 0; i < R::V; ++i) passed[i][threadIdx.x] = states[i];
      __syncthreads();
      wanted &= threadIdx.x < lanes;
      CK_UNROLL
      for (int i = 0; i < 3 * R::V; ++i) {
        const auto other = passed[i % R::V][32 * (1 + i / R::V) + threadIdx.x % 32];
        states[i % R::V] = op.combine(states[i % R::V], other);
      }
    }
    const auto span = row.span(slot);
    const auto value = [&](int i) { return Value(op.value(states[i])); };
    Value* const place = to + row.column(slot);
    if (wanted && span.any() && !S::kPaired) {
      Pack<Value, R::V>::of(value).store(reinterpret_cast<char*>(place));
    }
    CK_UNROLL
    for (int i = 0; i < S::kPaired * R::V; ++i) {
      if (wanted && span.has(i)) place[i] = value(i);
    }
  }
  totals = filled<S>(T(op.neutral));
}

// The same for one total of all columns. The whole block must call this.
template <class R, class Op, class T>
CK_INLINE void leave_total(const R& row, Op op, T& total, char* parts, u64 part, bool wanted) {
  constexpr bool kSweeps = R::Shape::kTeam == Team::kLoop;
  if (wanted) {
    __syncthreads();
    const auto state = BlockReducer{}.reduce(op, op.state(total));
    if constexpr (kSweeps) part = part * row.rows.segments.value + row.reducer.segment();
    if constexpr (!kSweeps) part = u64{blockIdx.y} * gridDim.x + blockIdx.x;
    if (threadIdx.x == 0) *part_row<typename Op::Value>(parts, part, 1) = op.value(state);
    __syncthreads();
  }
  total = op.neutral;
}

// The second launch: a block has a power of two of one group's columns, and its other threads share
// the parts.
constexpr int kJoiningThreads = 512;

// The parts of one `column`, or with a `width` of 1, of the only one. A thread's first few are on
// their way from the start, beside those of the function's other totals.
template <class Op>
struct Parts {
  using State = typename Op::State;
  using Value = typename Op::Value;
  static constexpr int kAtOnce = 72 / sizeof(State);

  Op op;
  int columns, sharers;  // in the block, and of each column
  i64 left, step;        // parts from this thread's next one on, and values between its own
  const Value* next;
  State early[kAtOnce];

  CK_INLINE Parts(Op op, char* parts, i64 count, i64 width, i64 column, int columns)
      : op(op), columns(columns), sharers(kJoiningThreads >> (31 - __clz(columns))) {
    const int first = threadIdx.x >> (31 - __clz(columns));
    left = count - first, step = sharers * width;
    next = part_row<Value>(parts, blockIdx.y * count + first, width) + column;
    load(early);
  }

  CK_INLINE void load(State (&states)[kAtOnce]) {
    const int few = min(left, i64{kAtOnce * kJoiningThreads});
    CK_UNROLL
    for (int i = 0; i < kAtOnce; ++i, next += step)
      states[i] = i * sharers < few ? same_bits<State>(*next) : op.identity();
    left -= kAtOnce * sharers;
  }

  CK_INLINE State joined(const State (&states)[kAtOnce]) const {
    State state = states[0];
    CK_UNROLL
    for (int i = 1; i < kAtOnce; ++i) state = op.combine(state, states[i]);
    return state;
  }
};

// Every thread gets the total.
template <class Op>
CK_INLINE auto join_parts(Parts<Op> own) {
  using State = typename Op::State;
  __shared__ State passed[kJoiningThreads];
  const Op op = own.op;
  State state = own.joined(own.early);
  CK_LOOP
  while (own.left > 0) {
    own.load(own.early);
    state = op.combine(state, own.joined(own.early));
  }
  CK_UNROLL
  for (int apart = 16; apart > 0; apart /= 2) {
    if (apart >= own.columns) state = op.combine(state, exchange(state, apart));
  }
  __syncthreads();
  passed[threadIdx.x] = state;
  __syncthreads();
  const int pitch = max(own.columns, 32), first = threadIdx.x & (own.columns - 1);
  state = passed[first];
  CK_UNROLL
  for (int i = 1; i < kJoiningThreads / 32; ++i) {
    if (i * pitch < kJoiningThreads) state = op.combine(state, passed[first + i * pitch]);
  }
  return op.value(state);
}

}  // namespace ck
