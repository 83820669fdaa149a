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
    const TensorMap& map = T::kBoxedGate && box % T::kBoxed == 0 ? p.gate_map : p.residual_map;
    load_box(shared.box(at.stage, box), map, first + box / T::kBoxed * 64, top, full);
    if ((box + 1) % T::kBoxesInStage == 0 || box + 1 == T::kBoxes) at.advance();
  }
}

// One thread keeps the ring of operands full.
template <class T>
CK_INLINE void load_operands(const Linear& p, typename T::Storage& shared) {
  using P = typename T::P;
  constexpr int kHalf = T::kColumns / 2, kXPart = T::kRows / T::kAcross;
  constexpr int kWeightBytes = P::kUpcasts ? 64 : 128;  // of a row
  const int rank = T::rank(), steps = T::steps(p.product);
  const int to_second_half = P::kGated ? p.product.n : kHalf;
  Cursor<T::kStages> at;
  T::for_each(p.product, 0, 1, [&](u32 tile) {
    const auto corner = T::corner(p.product, tile);
    const int top = corner.top, first = corner.first;
    if (tile == blockIdx.x / T::kCluster) await_earlier_kernels();
    CK_LOOP
    for (int step = 0; step < steps; ++step, at.advance()) {
      const Barrier full = shared.operands.full(at.stage);
      const u32 x = shared_address(shared.stages[at.stage].x);
      const u32 weight = shared_address(P::kUpcasts ? shared.narrow_weights(at.stage)
                                                    : shared.stages[at.stage].weight);
      const int depth = step * T::kDepth;
      shared.operands.await_empty(at);
      full.arrive_expecting(p.product.x_box * 128 + T::kColumns * kWeightBytes);
      if constexpr (T::kAcross > 1) {
        load_box_for(3, x + rank * kXPart * 128, p.x_map, depth, top + rank * kXPart, full);
      } else {
        load_box(x, p.x_map, depth, top, full);
      }
      if constexpr (T::kDown > 1) {
        load_box_for(3, weight + rank * kHalf * kWeightBytes, p.weight_map, depth,
                     first + rank * to_second_half, full);
      } else {
        const auto load = [&](auto... policy) {
          const u32 second = weight + kHalf * kWeightBytes;
          load_box(weight, p.weight_map, depth, first, full, policy...);
          load_box(second, p.weight_map, depth, first + to_second_half, full, policy...);
        };
        T::kAlternate&& p.product.row_tiles == 1 ? load(ReadOnce{}) : load();
      }
    }
    if constexpr (T::kBoxed) load_tails<T>(p, shared, at, top, first);
  });
  // The block must outlive the other one's arrivals at its barriers.
  CK_LOOP
  for (int i = 0; i < (T::kCluster > 1 ? T::kStages : 0); ++i, at.advance())
    shared.operands.await_empty(at);
}

template <class T>
CK_INLINE void upcast_weights(typename T::Storage& shared, int stage, int helper) {
  using P = typename T::P;
  const u32 wide = shared_address(shared.stages[stage].weight);
  _Pragma("unroll 2") for (int i = helper; i < T::kColumns * 4; i += 32 * T::kHelperWarps) {
    u32 words[4], halves[4];
    load_chunk<16>(words, shared.narrow_weights(stage) + 16 * i);
    CK_UNROLL
    for (int half = 0; half < 2; ++half) {
      widen_eight<typename P::XElement, typename P::WeightElement>(halves, words + 2 * half);
      store_shared(wide + swizzled<128>(i / 4, i % 4 * 2 + half), halves);
    }
  }
  publish_shared();
}

// A helper's rows of the tile, whose squares it sums as they pass through the ring.
template <class T>
struct Squares {
  static constexpr int kHelpers = 32 * T::kHelperWarps, kCount = (T::kRows - 1) / kHelpers + 1;
  using X = typename T::P::XElement;

  float acc[kCount] = {};

  CK_INLINE void add(const char* x, int helper) {
    CK_UNROLL
    for (int i = 0; i < kCount; ++i) {
      if (helper + i * kHelpers >= T::kRows) continue;
      _Pragma("unroll 2") for (int chunk = 0; chunk < 8; ++chunk) {
        Pack<X, 16 / sizeof(X)> values;
        values.load(x + swizzled<128>(helper + i * kHelpers, chunk));
        acc[i] += sum_of_squares(values);
      }
    }
  }
};

template <class T>
CK_INLINE void load_terms(const Linear& p, typename T::Terms& terms, typename T::Corner corner,
                          const Squares<T>& squares, int helper) {
  const Epilogue<typename T::P> epilogue{p};
  for (int column = helper; column < T::kColumns; column += 32 * T::kHelperWarps) {
    const ColumnTerms one = epilogue.column_terms(T::weight_row(p.product, corner.first, column));
    const int slot = column / 16 * 16 + column % 8 / 2 * 4 + column / 8 % 2 * 2 + column % 2;
    reinterpret_cast<float*>(terms.scales)[slot] = one.scale;
    reinterpret_cast<float*>(terms.biases)[slot] = one.bias;
  }
  CK_LOOP
  for (int row = helper; row < T::kRows; row += 32 * T::kHelperWarps)
    terms.row_scales[row] = epilogue.row_scale(corner.top + row);
  CK_UNROLL
  for (int i = 0; i < T::P::kNormalizes * squares.kCount; ++i) {
    const int row = helper + i * squares.kHelpers;
    if (row < T::kRows) terms.row_scales[row] *= inverse_rms(p, squares.acc[i]);
  }
}

// Bring a tile's part of the gate or the residual into the L2 cache while the tile is multiplied.
template <class T, class O>
CK_INLINE void prefetch_tail(const Product& product, const Array& array, typename T::Corner corner,
                             int helper) {
  if (O::kAccess != Access::kPacked || !array.strides[0]) return;
  constexpr int kSize = sizeof(typename O::Element);
  const int bytes = min(int(product.n) - corner.first, T::kResults) * kSize;
  // Blocks take turns early in the tile's time: all at once would hold up the operands.
  const u32 nanoseconds = min(T::steps(product), 64) * (T::kRows * T::kColumns / 50);
  __nanosleep(nanoseconds / 64 * (1 + blockIdx.x % 16));
  CK_LOOP
  for (int row = helper; row < T::kRows; row += 32 * T::kHelperWarps) {
    const char* start = array.data + row_offset(product.leading, array, corner.top + row);
    CK_LOOP
    for (int at = 0; at < bytes; at += 128) prefetch_line(start + i64{corner.first} * kSize + at);
  }
}

// The first weights can be on their way while the kernel ahead is still running.
template <class T>
CK_INLINE void prefetch_weights(const Linear& p, int helper) {
  const int lines = p.product.ahead / 128;
  if (!lines) return;
  const int first = T::corner(p.product, blockIdx.x / T::kCluster).first;
  CK_LOOP
  for (int i = helper; i < T::kColumns * lines; i += 32 * T::kHelperWarps) {
    const i64 row = T::weight_row(p.product, first, i / lines);
    prefetch_line(p.weight.data + row * p.weight.strides[0] + i % lines * 128);
  }
}

// `helper` numbers the threads of the helping warps.
template <class T>
CK_INLINE void help(const Linear& p, typename T::Storage& shared, int helper) {
  using P = typename T::P;
  Cursor<T::kStages> at;
  Cursor<T::kTurns> turn;
  prefetch_weights<T>(p, helper);
  await_earlier_kernels();
  T::for_each(p.product, 0, 1, [&](u32 tile) {
    const int steps = P::kUpcasts || P::kNormalizes ? T::steps(p.product) : 0;
    Squares<T> squares;
    CK_LOOP
    for (int step = 0; step < steps; ++step, at.advance()) {
      shared.operands.await_full(at);
      if constexpr (P::kUpcasts) {
        upcast_weights<T>(shared, at.stage, helper);
        arrive_as_warp(shared.upcast.full(at.stage));
      }
      if constexpr (P::kNormalizes) {
        squares.add(shared.stages[at.stage].x, helper);
        publish_shared();
        __syncwarp();
        shared.release(at.stage);
      }
    }
    if constexpr (T::kHelped) {
      const auto corner = T::corner(p.product, tile);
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
        prefetch_tail<T, typename P::Gate>(p.product, p.gate, corner, helper);
        prefetch_tail<T, typename P::Residual>(p.product, p.residual, corner, helper);
      }
    }
  });
}

}  // namespace ck::linear
