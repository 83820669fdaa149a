// The warps of the Hopper kernel that bring everything in.
#pragma once

#include "gemm/hopper_tile.cuh"

namespace ck::linear {

template <class T>
CK_INLINE void load_tails(const Linear& p, typename T::Storage& shared, Cursor<T::kStages>& at,
                          int top, int first) {
  CK_UNROLL
  for (int box = 0; box < T::kBoxes; ++box) {
    const Barrier full = shared.operands.full(at.stage);
    if (box % T::kBoxesInStage == 0) {
      shared.operands.await_empty(at);
      full.arrive_expecting(least(T::kBoxesInStage, T::kBoxes - box) * T::kRows * 128);
    }
    constexpr int kBoxed = most(T::kBoxed, 1);
    const TensorMap& map = T::kBoxedGate && box % kBoxed == 0 ? p.gate_map : p.residual_map;
    load_box(shared.box(at.stage, box), map, first + box / kBoxed * 64, top, full);
    if ((box + 1) % T::kBoxesInStage == 0 || box + 1 == T::kBoxes) at.advance();
  }
}

// An operand's part of a tile, which comes in `Boxes` boxes of `Box` rows, with `Line` bytes of k
// each. Under `Shared`, each block of the cluster loads half of them for both.
//
// TMA fills in a row outside the array many times slower than it loads one. So a K-major array's
// last rows have a tensor map with a smaller box, and what lies beyond is left as it was. In
// a grouped GEMM the last rows of x may be any number, and that box has `kFewRows`.
template <class T, int Boxes, int Box, int Line, bool Transposed, bool Shared, bool Grouped = false>
class Boxed {
 public:
  // The second half of the boxes starts `half` rows after the first, and each has `counts` rows.
  CK_INLINE Boxed(const TensorMap& map, const TensorMap& rest, int2 batch, int first, int half,
                  int2 counts)
      : map_(map), rest_(rest), batch_(batch), first_(first), half_(half), counts_(counts) {}

  CK_INLINE int bytes() const {
    int rows = 0;
    CK_UNROLL
    for (int box = 0; box < Boxes; ++box) rows += Transposed && height(box) ? Box : height(box);
    return rows * Line;
  }

  template <class... Policy>
  CK_INLINE void load(u32 tile, int depth, Barrier full, Policy... policy) const {
    constexpr int kOwn = Boxes >> Shared;
    CK_UNROLL
    for (int i = 0; i < kOwn; ++i) {
      const int box = (Shared ? T::rank() * kOwn : 0) + i;
      const int row = first_ + within(box) + (box >= kFirst ? half_ : 0);
      const int inner = Transposed ? row : depth, outer = Transposed ? depth : row;
      const u32 to = tile + box * Box * Line;
      const TensorMap& map = Transposed || height(box) == Box ? map_ : rest_;
      if (!height(box)) continue;
      if constexpr (T::P::kBatched && Shared) {
        load_box_for(3, to, map, int4{inner, outer, batch_.x, batch_.y}, full);
      } else if constexpr (T::P::kBatched) {
        load_box(to, map, int4{inner, outer, batch_.x, batch_.y}, full);
      } else if constexpr (Shared) {
        load_box_for(3, to, map, inner, outer, full);
      } else {
        load_box(to, map, inner, outer, full, policy...);
      }
    }
  }

  static constexpr int kFirst = (Boxes + 1) / 2, kFirstRows = kFirst * Box;  // in the first half

 private:
  static CK_INLINE int within(int box) { return (box >= kFirst ? box - kFirst : box) * Box; }
  CK_INLINE int height(int box) const {
    const int rows = min(max((box >= kFirst ? counts_.y : counts_.x) - within(box), 0), Box);
    return !Grouped || !rows ? rows : rows <= kFewRows ? kFewRows : Box;
  }

  const TensorMap &map_, &rest_;
  int2 batch_;
  int first_, half_;
  int2 counts_;
};

// What lies past a group of k must load as zeros. So it is named by its end, and by each row's
// distance back from that; see launches.py. The map's origin lies before the array, where TMA
// faults on a box that has no element inside. So an empty group loads the first rows.
template <class T>
CK_INLINE int2 operand_place(const Linear& p, const Array& array, int batch) {
  if constexpr (T::P::kGroupsDepth) {
    const int2 rows = group_rows<typename T::P>(p, batch);
    return {rows.y ? rows.x + rows.y : int(p.product.k), 0};
  }
  return T::batch_place(p.product, array, batch);
}

template <class T>
CK_INLINE auto x_boxes(const Linear& p, typename T::Corner corner) {
  constexpr int kBox = T::kMMajor ? 64 : T::kRows / T::kAcross;
  using Own = Boxed<T, T::kRows / kBox, kBox, 128, T::kMMajor, (T::kAcross > 1), T::P::kGroupsRows>;
  const int count = corner.bottom - corner.top;
  return Own(p.x_map, p.x_rest_map, operand_place<T>(p, p.x, corner.batch), corner.top,
             Own::kFirstRows, {count, count - Own::kFirstRows});
}

template <class T>
CK_INLINE auto weight_boxes(const Linear& p, typename T::Corner corner) {
  constexpr bool kGated = T::P::kGated;
  constexpr int kBox = T::kNMajor ? 64 : T::kColumns / 2, kBoxes = T::kColumns / kBox;
  static_assert(kBoxes * kBox == T::kColumns && (kBoxes % 2 == 0 || (!kGated && T::kDown == 1)));
  using Own = Boxed<T, kBoxes, kBox, T::P::kUpcasts ? 64 : 128, T::kNMajor, (T::kDown > 1)>;
  const int n = p.product.n, count = n - corner.first;
  return Own(p.weight_map, p.weight_rest_map, operand_place<T>(p, p.weight, corner.batch),
             corner.first, kGated ? n : Own::kFirstRows,
             {count, count - !kGated * Own::kFirstRows});
}

// One thread keeps the ring of operands full. In a grouped GEMM its warp helps it find the tiles.
template <class T>
CK_INLINE void load_operands(const Linear& p, typename T::Storage& shared) {
  using P = typename T::P;
  const Product& product = p.product;
  Cursor<T::kStages> at;
  if (P::kGroupsRows || P::kGroupsDepth) await_earlier_kernels();
  const bool loads = !P::kGroupsRows || elected();
  const auto load_tile = [&](const Work& work, auto corner) {
    int shift = 0;
    if (P::kGroupsDepth && !work.is_empty) shift = product.k - group_rows<P>(p, corner.batch).y;
    const auto of_x = x_boxes<T>(p, corner);
    const auto of_weight = weight_boxes<T>(p, corner);
    const int bytes = of_x.bytes() + of_weight.bytes();
    const auto load_x = [&](int step, int stage) {
      of_x.load(shared_address(shared.stages[stage].x),
                TermPair<P>(step).x_step() * T::kDepth + shift, shared.operands.full(stage));
    };
    const auto load_weight = [&](int step, int stage) {
      const u32 to =
          shared_address(P::kUpcasts ? shared.narrow_weights(stage) : shared.stages[stage].weight);
      const auto load = [&](auto... policy) {
        of_weight.load(to, TermPair<P>(step).weight_step() * T::kDepth + shift,
                       shared.operands.full(stage), policy...);
      };
      T::kDown == 1 && kProducts<P> == 1 && product.once ? load(ReadOnce{}) : load();
    };
    int step = work.first;
    if (work.item == blockIdx.x / T::kCluster) {
      const int early = T::kEarly && p.lookahead.settled ? min(work.steps, T::kEarly) : 0;
      CK_LOOP
      for (int i = 0; i < early; ++i) {
        shared.operands.full(i).arrive_expecting(bytes);
        load_weight(step + i, i);
      }
      await_earlier_kernels();
      CK_LOOP
      for (int i = 0; i < early; ++i, at.advance()) load_x(step++, i);
    }
    CK_LOOP
    for (; step < work.first + work.steps; ++step, at.advance()) {
      shared.operands.await_empty(at);
      shared.operands.full(at.stage).arrive_expecting(bytes);
      load_x(step, at.stage), load_weight(step, at.stage);
    }
    if (T::kBoxed && work.finishes) load_tails<T>(p, shared, at, corner.top, corner.first);
  };
  T::for_each(p, 0, 1, [&](const Work& work, auto find_corner) {
    const auto corner = find_corner();
    if (loads) load_tile(work, corner);
    if (P::kGroupsRows) __syncwarp();  // or the others would run on to the next tile
  });
  // The block must outlive the other one's arrivals at its barriers.
  CK_LOOP
  for (int i = 0; i < (T::kCluster > 1 && loads ? T::kStages : 0); ++i, at.advance())
    shared.operands.await_empty(at);
}

// `scale_of(column)` gives a `GroupScale`, if the weights have those.
template <class T, class ScaleOf>
CK_INLINE void upcast_weights(typename T::Storage& shared, int stage, int helper,
                              ScaleOf scale_of) {
  using P = typename T::P;
  const u32 wide = shared_address(shared.stages[stage].weight);
  _Pragma("unroll 2") for (int i = helper; i < T::kColumns * 4; i += 32 * T::kHelperWarps) {
    u32 words[4], halves[4];
    load_chunk<16>(words, shared.narrow_weights(stage) + 16 * i);
    CK_UNROLL
    for (int half = 0; half < 2; ++half) {
      if constexpr (P::kDequantizes) {
        const Dequantizer<P> own(scale_of(i / 4));
        const uint2 low = own.four(words[2 * half]), high = own.four(words[2 * half + 1]);
        halves[0] = low.x, halves[1] = low.y, halves[2] = high.x, halves[3] = high.y;
      } else {
        widen_eight<typename P::XElement, typename P::WeightElement>(halves, words + 2 * half);
      }
      store_shared(wide + swizzled<128>(i / 4, i % 4 * 2 + half), halves);
    }
  }
  publish_shared();
}

template <class T>
CK_INLINE void load_scales(const Linear& p, typename T::Storage& shared, Cursor<T::kStages>& at,
                           const Work& work, typename T::Corner corner, int helper) {
  using P = typename T::P;
  constexpr int kHelpers = 32 * T::kHelperWarps, kCount = (T::kRows - 1) / kHelpers + 1;
  const char* rows[kCount];
  CK_UNROLL
  for (int i = 0; i < kCount; ++i)
    rows[i] = BlockScales<P>::row(p, corner.top + helper + i * kHelpers);
  const int column = helper % T::kRuns * (T::kColumns / T::kRuns);
  const auto run =
      GroupScale<P>::row(p, corner.batch, T::weight_row(p.product, corner.first, column));
  const auto bring = [&](int step, bool next) {
    float own[kCount], of_run = 1.0f;
    if constexpr (P::kWeightScalesAlongK) of_run = widen(GroupScale<P>::load(p, run, step).scale);
    CK_UNROLL
    for (int i = 0; i < kCount; ++i) own[i] = BlockScales<P>::of_x(p, rows[i], step);
    shared.operands.await_empty(at);
    auto& factors = shared.factors(at.stage, next);
    if (helper < T::kRuns) factors.runs[helper] = of_run;
    CK_UNROLL
    for (int i = 0; i < kCount; ++i) {
      if (helper + i * kHelpers < T::kRows) factors.rows[helper + i * kHelpers] = own[i];
    }
  };
  bring(work.first, false);
  CK_LOOP
  for (int step = 1; step <= work.steps; ++step, at.advance()) {
    bring(work.first + min(step, work.steps - 1), true);
    shared.operands.full(at.stage).arrive();
  }
}

// A helper's rows of the tile, whose squares it sums as they pass through the ring. The ring moves
// no faster than this, so a short tile has several lanes for each row. mma.sync would take fewer
// instructions, but waits behind wgmma and is slower.
template <class T>
struct Squares {
  static constexpr int kLanes = T::P::kNormalizes ? most(256 / T::kRows, 1) : 1;
  static constexpr int kPass = 32 * T::kHelperWarps / kLanes, kCount = (T::kRows - 1) / kPass + 1;
  using X = typename T::P::XElement;

  float acc[kCount] = {};

  static CK_INLINE int row(int helper, int i) { return helper / kLanes + i * kPass; }

  CK_INLINE void add(const char* x, int helper, int rows) {
    constexpr int kTogether = least(8 / kLanes, 4);
    CK_UNROLL
    for (int i = 0; i < kCount; ++i) {
      if (row(helper, i) >= rows) continue;
      CK_LOOP
      for (int first = 0; first < 8 / kLanes; first += kTogether) {
        Pack<X, 16 / sizeof(X)> values[kTogether];
        CK_UNROLL
        for (int j = 0; j < kTogether; ++j) {
          const int chunk = helper % kLanes * kTogether + first + j;
          values[j].load(x + swizzled<128>(row(helper, i), chunk));
        }
        CK_UNROLL
        for (const auto& each : values) acc[i] += sum_of_squares(each);
      }
    }
  }
};

template <class T>
CK_INLINE void load_terms(const typename T::Params& p, typename T::Terms& terms,
                          typename T::Corner corner, const Squares<T>& squares, int helper) {
  const Epilogue<typename T::P> epilogue{p};
  for (int column = helper; column < T::kColumns; column += 32 * T::kHelperWarps) {
    const auto words =
        epilogue.of_column(T::weight_row(p.product, corner.first, column), corner.batch);
    const int slot = column / 16 * 16 + column % 8 / 2 * 4 + column / 8 % 2 * 2 + column % 2;
    CK_UNROLL
    for (int i = 0; i < T::kColumnWords; ++i)
      reinterpret_cast<float*>(terms.columns[i])[slot] = words.at[i];
  }
  const auto load_row = [&](int row) {
    const auto words = epilogue.of_row(corner.top + row, corner.batch);
    CK_UNROLL
    for (int i = 0; i < T::kRowWords; ++i) terms.rows[i][row] = words.at[i];
  };
  if constexpr (T::P::kNormalizes) {
    CK_UNROLL
    for (int i = 0; i < squares.kCount; ++i) {
      const float sum = reduce_lanes(Sum{}, squares.acc[i], squares.kLanes);
      const int row = squares.row(helper, i);
      if (row >= T::kRows || helper % squares.kLanes) continue;
      load_row(row);
      terms.rows[0][row] *= inverse_rms(p, sum);
    }
  } else {
    CK_LOOP
    for (int row = helper; row < T::kRows; row += 32 * T::kHelperWarps) load_row(row);
  }
}

// Bring a tile's part of the gate or the residual into the L2 cache while the tile is multiplied.
template <class T, class O>
CK_INLINE void prefetch_tail(const Product& product, const Array& array, typename T::Corner corner,
                             int steps, int helper) {
  if (O::kAccess != Access::kPacked || !array.strides[0]) return;
  constexpr int kSize = sizeof(typename O::Element);
  const int bytes = min(int(product.n) - corner.first, T::kResults) * kSize;
  // Blocks take turns early in the tile's time: all at once would hold up the operands.
  const u32 nanoseconds = min(steps, 64) * (T::kRows * T::kColumns / 50);
  __nanosleep(nanoseconds / 64 * (1 + blockIdx.x % 16));
  CK_LOOP
  for (int row = helper; row < T::kRows; row += 32 * T::kHelperWarps) {
    const char* start = array.data + row_offset(product.leading, array, corner.top + row) +
                        batch_offset<typename T::P>(product, array, corner.batch);
    CK_LOOP
    for (int at = 0; at < bytes; at += 128) prefetch_line(start + i64{corner.first} * kSize + at);
  }
}

// The first weights can be on their way while the kernel ahead is still running.
template <class T>
CK_INLINE void prefetch_weights(const Linear& p, int helper) {
  const int lines = p.product.ahead / 128;
  if (T::P::kGroupsRows || !lines || (T::kEarly && p.lookahead.settled)) return;
  const Work work = T::work(p.product, blockIdx.x / T::kCluster);
  const Place place = place_of<typename T::P>(p.product, work.tile, p.product.row_tiles);
  const int first = T::corner({0, 0, place.column}).first;
  const char* start = p.weight.data + i64{work.first} * (T::P::kUpcasts ? 64 : 128);
  CK_LOOP
  for (int i = helper; i < T::kColumns * lines; i += 32 * T::kHelperWarps) {
    const i64 row = T::weight_row(p.product, first, i / lines);
    prefetch_line(start + row * p.weight.strides[0] + i % lines * 128);
  }
}

// `helper` numbers the threads of the helping warps.
template <class T>
CK_INLINE void help(const typename T::Params& p, typename T::Storage& shared, int helper) {
  using P = typename T::P;
  Cursor<T::kStages> at;
  Cursor<T::kTurns> turn;
  prefetch_weights<T>(p, helper);
  await_earlier_kernels();
  clear_outside<P>(p, helper, 32 * T::kHelperWarps);
  T::for_each(p, 0, 1, [&](const Work& work, auto find_corner) {
    typename T::Corner corner;
    if (P::kDequantizes || P::kScalesBlocks) corner = find_corner();
    if constexpr (P::kScalesBlocks) load_scales<T>(p, shared, at, work, corner, helper);
    const int steps = P::kUpcasts || P::kNormalizes ? work.steps : 0;
    Squares<T> squares;
    CK_LOOP
    for (int step = 0; step < steps; ++step, at.advance()) {
      shared.operands.await_full(at);
      if constexpr (P::kUpcasts) {
        upcast_weights<T>(shared, at.stage, helper, [&](auto column) {
          const i64 weight_row = T::weight_row(p.product, corner.first, column);
          return GroupScale<P>::load(p, corner.batch, weight_row,
                                     (work.first + step) * T::kDepth / kBlockDepth);
        });
        arrive_as_warp(shared.prepared.full(at.stage));
      }
      if constexpr (P::kNormalizes) {
        squares.add(shared.stages[at.stage].x, helper, min(int(p.product.m), T::kRows));
        pin(squares.acc);  // so that the loads have ended, before TMA writes there again
        __syncwarp();
        shared.release(at.stage);
      }
    }
    if (T::kHelped && work.finishes) {
      if (!P::kDequantizes && !P::kScalesBlocks) corner = find_corner();
      shared.terms_ring.await_empty(turn);
      if constexpr (T::kHasTerms)
        load_terms<T>(p, shared.terms[turn.stage], corner, squares, helper);
      shared.terms_ring.full(turn.stage).arrive();
      turn.advance();
      if constexpr (P::kNormalizes) {  // the tile is done, and only its boxes remain in the ring
        CK_LOOP
        for (int box = 0; box < T::kBoxes; box += T::kBoxesInStage, at.advance()) {
          shared.operands.await_full(at);
          __syncwarp();
          shared.release(at.stage);
        }
      } else {
        prefetch_tail<T, typename P::Gate>(p.product, p.gate, corner, work.steps, helper);
        prefetch_tail<T, typename P::Residual>(p.product, p.residual, corner, work.steps, helper);
      }
    }
  });
}

}  // namespace ck::linear
