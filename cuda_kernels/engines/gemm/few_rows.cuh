// A warp's sums for a few rows of x, with weights that go from memory straight to registers. They
// are the 16-row side of each MMA, and the rows of x the 8-row side.
#pragma once

#include "ck/lookahead.cuh"
#include "ck/shared.cuh"
#include "gemm/epilogue.cuh"
#include "gemm/sizes.h"

namespace ck::linear {

// A lane's `Length` elements of a row, on their way. If the row may start anywhere, they come in a
// window, which stays within the row for all chunks but those at its ends.
template <class O, int Length, bool Once>
class Chunk {
 public:
  using Values = Pack<typename O::Element, Length>;

  CK_INLINE void load(const char* row, i64 chunk, bool wanted) {
    const char* const from = row + Values::kBytes * chunk;
    if constexpr (Once && !kLoose) {
      stream_chunk(held_.words, from, wanted);
    } else {
      held_ = {};
      if (wanted) held_.load(from - shift(row));
    }
  }

  CK_INLINE Values values(const char* row) const {
    if constexpr (kLoose) {
      return held_.pack(shift(row));
    } else {
      return held_;
    }
  }

  static CK_INLINE Values gather(const char* row, int chunk, int count) {
    Values made{};
    const char* const from = row + Values::kBytes * i64{chunk};
    CK_UNROLL
    for (int i = 0; i < Length; ++i) {
      if (i < count) made.insert(i, O::read(from + i * Values::kSize));
    }
    return made;
  }

 private:
  static constexpr bool kLoose = O::kAccess == Access::kLoose;
  static CK_INLINE int shift(const char* row) {
    return kLoose ? reinterpret_cast<u64>(row) % Values::kChunk : 0;
  }

  Either<kLoose, Window<typename O::Element, Length>, Values> held_;
};

// A warp's accumulators for `Tiles` times 16 weight rows and `Groups` times 8 rows of x. Each lane
// takes a chunk of 16 bytes from weight rows g and g + 8, so that four lanes make a step of 64
// bytes. `Ragged` rows do not both start and end at such chunks.
//
// A chunk of 4-bit weights meets 64 bytes of x. With up to two rows, those can be `Spread` over
// four of an MMA's rows, so that a lane loads a quarter. Each quarter then has its own
// accumulators.
template <class P, int Tiles, int Groups, bool Ragged, bool Spread = false>
class WarpAccumulators {
  using X = typename P::XElement;
  using W = typename P::WeightElement;
  static constexpr int kLength = P::kNibbles ? 32 : 16 / sizeof(W);
  static constexpr bool kOnCores =
      CK_ARCH >= 800 && (sizeof(W) < 4 || (P::kFast && sizeof(X) == 4));
  // Without tensor cores a lane multiplies its chunk of every row of x, not only of row g.
  static constexpr int kXRows = kOnCores ? Groups : 8 * Groups, kQuarters = Spread ? 4 : 1;
  using WeightChunk = Chunk<typename P::Weight, 16 / sizeof(W), true>;
  using XChunk = Chunk<typename P::X, kLength / kQuarters, false>;
  using Weights = typename WeightChunk::Values;
  using Xs = typename XChunk::Values;
  static constexpr bool kScaled = P::kDequantizes || P::kScalesBlocks;
  static_assert(!kScaled || (kOnCores && !Ragged));
  static_assert(!Spread || (P::kNibbles && Groups == 1 && !P::kNormalizes));

 public:
  // `x` is where its matrix starts, and `first` the lane's first chunk.
  template <class WeightRow>
  CK_INLINE WarpAccumulators(const Linear& p, const char* x, u32 batch, i64 top, i64 bottom,
                             int first, WeightRow weight_row)
      : p_(p), first_(first), rows_(bottom - top) {
    const int g = threadIdx.x % 32 / 4;
    const char* weight = p.weight.data + batch_offset<P>(p.product, p.weight, batch) + 16 * first;
    CK_UNROLL
    for (int i = 0; i < 2 * Tiles; ++i) {
      weights_[i] = weight + weight_row(8 * i + g) * p.weight.strides[0];
      weight_scales_[i] = GroupScale<P>::row(p, batch, weight_row(8 * i + g));
      asm volatile("" : "+l"(weights_[i]));  // or it is worked out after the wait for PDL
      __builtin_assume(__isGlobal(weights_[i]));
    }
    x += Xs::kBytes * (kQuarters * first + g % kQuarters);
    CK_UNROLL
    for (int i = 0; i < 2 * Groups; ++i)
      x_scales_[i] = BlockScales<P>::row(p, top + i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2);
    CK_UNROLL
    for (int i = 0; i < Groups; ++i) {
      const i64 row = top + 8 * i + g / kQuarters;
      xs_[i] = row < bottom ? x + row_offset(p.product.leading, p.x, row) : nullptr;
    }
  }

  CK_INLINE void prefetch(int chunk) const {
    CK_UNROLL
    for (int i = 0; i < 2 * Tiles; ++i) prefetch_line(weights_[i] + 16 * i64{chunk - first_});
  }

  // Sum `Steps` steps from the lane's first chunk on, then as many each `stride` chunks further,
  // up to `count`. A step is loaded again as soon as it has been used, so all are always on their
  // way. `meanwhile` runs while the first are. If the weights are `early`, `await_x` runs between
  // their first loads and those of x.
  template <int Steps, class Meanwhile, class AwaitX = void (*)()>
  CK_INLINE void add(int stride, int count, Meanwhile meanwhile, bool early = false,
                     AwaitX await_x = {}) {
    Step steps[Steps];
    if (__builtin_expect(early, false)) {
      CK_UNROLL
      for (int i = 0; i < Steps; ++i) load<true, false>(steps[i], 0, 4 * i, count - Ragged);
      await_x();
      CK_UNROLL
      for (int i = 0; i < Steps; ++i) load<false, true>(steps[i], 0, 4 * i, count - Ragged);
    } else {
      CK_UNROLL
      for (int i = 0; i < Steps; ++i) load(steps[i], 0, 4 * i, count - Ragged);
    }
    meanwhile();
    CK_LOOP
    for (int done = 0; done + (first_ & -4) < count; done += stride) {
      CK_UNROLL
      for (int i = 0; i < Steps; ++i) {
        add_step([&](int row) { return steps[i].weights[row].values(weights_[row]); },
                 [&](int row) { return steps[i].xs[row].values(xs_[row]); }, steps[i].scales);
        load(steps[i], done + stride, 4 * i, count - Ragged);
      }
    }
  }

  // Sum what `add` leaves out of ragged rows: the first chunk, the last whole one, and the rest.
  CK_INLINE void add_ends(int k) {
    const int t = threadIdx.x % 4, chunk = t ? k / kLength - 2 + t : 0;
    const int count = t && chunk <= 0 ? 0 : k - chunk * kLength;
    const int own = chunk - first_;
    add_step([&](int row) { return WeightChunk::gather(weights_[row], own, count); },
             [&](int row) { return XChunk::gather(xs_[row], own, xs_[row] ? count : 0); }, {});
  }

  // Call `take(row of x, row of the weight, sum)` once in the warp for each sum. A row's sum of
  // squares comes as if from one more row of the weight.
  template <class Take>
  CK_INLINE void hand_over(Take take) const {
    const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    CK_UNROLL
    for (int i = 0; i < Spread * 2 * Tiles; ++i) {
      const auto* const own = acc_[i / 2][0] + i % 2 * 2;
      const float low = own[0] + own[5], high = own[8] + own[13];
      float sum = t % 2 ? high : low;
      sum += __shfl_xor_sync(kAllLanes, sum, 1);
      if (t % 2 == 0) take(t / 2, 8 * i + g, sum);
    }
    CK_UNROLL
    for (int i = 0; i < !Spread * Tiles * kXRows * kEach; ++i) {
      const int tile = i / kEach / kXRows, row = i / kEach % kXRows, j = i % kEach;
      auto sum = acc_[tile][row][j];
      if constexpr (kOnCores) {
        take(8 * row + 2 * t + j % 2, 16 * tile + j / 2 * 8 + g, sum);
      } else {
        sum += __shfl_xor_sync(kAllLanes, sum, 1);
        sum += __shfl_xor_sync(kAllLanes, sum, 2);
        if (t == 0) take(row, 16 * tile + j * 8 + g, sum);
      }
    }
    CK_UNROLL
    for (int row = 0; row < P::kNormalizes * Groups; ++row) {
      if constexpr (kOnCores) {
        if (t == g / 2) take(8 * row + g, 16 * Tiles, g % 2 ? squares_[row][1] : squares_[row][0]);
      } else {
        const float sum = reduce_lanes(ck::Sum{}, squares_[row][0], 4);
        if (t == 0) take(8 * row + g, 16 * Tiles, sum);
      }
    }
  }

 private:
  static constexpr int kEach = kOnCores ? 4 : 2;

  // Those along k. The lane's sums are for two rows of each group of x.
  struct Scales {
    GroupScale<P> weights[2 * Tiles];
    float xs[2 * Groups];
  };

  struct Step {
    WeightChunk weights[2 * Tiles];
    XChunk xs[Groups];
    Scales scales;
  };

  // The chunk is `done + more` after the lane's first, and `more` a constant.
  template <bool OfWeights = true, bool OfX = true>
  CK_INLINE void load(Step& step, int done, int more, int count) const {
    const int chunk = first_ + done + more;
    const i64 own = i64{done} + more;
    const bool wanted = chunk < count && (!Ragged || chunk > 0);
    CK_UNROLL
    for (int row = 0; row < 2 * Tiles * OfWeights; ++row)
      step.weights[row].load(weights_[row], own, wanted);
    CK_UNROLL
    for (int row = 0; row < Groups * OfX; ++row)
      step.xs[row].load(xs_[row], kQuarters * own, xs_[row] && wanted);
    if constexpr (kScaled) {
      // A chunk past the last multiplies zeros, so it takes the last one's scales.
      const int group = quotient(u32(min(chunk, count - 1) * kLength), p_.product.group);
      CK_UNROLL
      for (int row = 0; row < 2 * Tiles * P::kWeightScalesAlongK * OfWeights; ++row)
        step.scales.weights[row] =
            GroupScale<P>::template load<int>(p_, weight_scales_[row], group);
      CK_UNROLL
      for (int row = 0; row < 2 * Groups * OfX; ++row)
        step.scales.xs[row] = BlockScales<P>::of_x(p_, x_scales_[row], group);
    }
  }

  template <class WeightsOf, class XsOf>
  CK_INLINE void add_step(WeightsOf weights_of, XsOf xs_of, const Scales& scales) {
    Weights weights[2 * Tiles];
    CK_UNROLL
    for (int row = 0; row < 2 * Tiles; ++row) weights[row] = weights_of(row);
    CK_UNROLL
    for (int group = 0; group < Groups; ++group) {
      const Xs own = xs_of(group);
      CK_UNROLL
      for (int i = 0; i < kXRows / Groups; ++i) {
        const int row = group * kXRows / Groups + i;
        // Rows go in fours, so that their shuffles are on their way together.
        if (!kOnCores && row && (row < 4 ? 1 : row & -4) >= rows_) continue;
        Xs x = own;
        CK_UNROLL
        for (int word = 0; word < !kOnCores * Xs::kWords; ++word)
          x.words[word] = __shfl_sync(kAllLanes, own.words[word], 4 * i + threadIdx.x % 4);
        CK_UNROLL
        for (int tile = 0; tile < Tiles; ++tile) {
          if constexpr (kScaled) {
            multiply_scaled(acc_[tile][row], weights + 2 * tile, x, scales.weights + 2 * tile,
                            scales.xs + 2 * row);
          } else {
            multiply(acc_[tile][row], weights[2 * tile], weights[2 * tile + 1], x);
          }
        }
      }
      if constexpr (P::kNormalizes) square(squares_[group], own);
    }
  }

  static CK_INLINE void multiply(typename P::Sum* acc, const Weights& upper, const Weights& lower,
                                 const Xs& x) {
    if constexpr (!kOnCores) {
      CK_UNROLL
      for (int i = 0; i < kLength; ++i) {
        acc[0] += widen(upper.element(i)) * widen(x.element(i));
        acc[1] += widen(lower.element(i)) * widen(x.element(i));
      }
    } else if constexpr (P::kUpcasts) {
      CK_UNROLL
      for (int i = 0; i < 4; ++i) {
        const uint2 u = widen_four<X, W>(upper.words[i]), l = widen_four<X, W>(lower.words[i]);
        mma<X, X>(acc, u.x, l.x, u.y, l.y, x.words[2 * i], x.words[2 * i + 1]);
      }
    } else {
      CK_UNROLL
      for (int i = 0; i < 4; i += 2) {
        mma<W, X>(acc, upper.words[i], lower.words[i], upper.words[i + 1], lower.words[i + 1],
                  x.words[i], x.words[i + 1]);
      }
    }
  }

  // Each of the pointers is to two: for the upper and lower weight row, or the lane's rows of x.
  static CK_INLINE void multiply_scaled(float* acc, const Weights* weights, const Xs& x,
                                        const GroupScale<P>* of_weights, const float* of_xs) {
    if constexpr (P::kScalesBlocks) {
      float block[4] = {};
      multiply(block, weights[0], weights[1], x);
      CK_UNROLL
      for (int i = 0; i < 4; ++i) {
        const float scale = P::kWeightScalesAlongK ? widen(of_weights[i / 2].scale) : 1.0f;
        acc[i] += block[i] * (of_xs[i % 2] * scale);
      }
    } else {
      const auto four = [&](int row, int i) -> uint2 {
        const Dequantizer<P> own(of_weights[row]);
        const u32* const words = weights[row].words;
        if constexpr (P::kNibbles) {
          return {own.pair(words[i % 2 * 2], i / 2), own.pair(words[i % 2 * 2 + 1], i / 2)};
        } else {
          return own.four(words[i]);
        }
      };
      CK_UNROLL
      for (int i = 0; i < kLength / 4; ++i) {
        const uint2 u = four(0, i), l = four(1, i);
        const u32* const words = x.words + 2 * i % Xs::kWords;
        mma<X, X>(acc + Spread * (i / 2 * 4), u.x, l.x, u.y, l.y, words[0], words[1]);
      }
    }
  }

  // On tensor cores, the sums of squares are the diagonal of x times its transpose.
  static CK_INLINE void square(float* acc, const Xs& x) {
    if constexpr (kOnCores) {
      CK_UNROLL
      for (int i = 0; i < Xs::kWords; i += 2)
        mma<X, X>(acc, x.words[i], 0, x.words[i + 1], 0, x.words[i], x.words[i + 1]);
    } else {
      acc[0] += sum_of_squares(x);
    }
  }

  const Linear& p_;
  const int first_;
  typename GroupScale<P>::Row weight_scales_[2 * Tiles];
  const char* x_scales_[2 * Groups];
  const char* weights_[2 * Tiles];  // at the first chunk, as are the next
  const char* xs_[Groups];          // null past the last row
  int rows_;                        // of x, from the tile's first on
  typename P::Sum acc_[Tiles][kXRows][kQuarters * kEach] = {};
  float squares_[Groups][kEach] = {};
};

}  // namespace ck::linear
