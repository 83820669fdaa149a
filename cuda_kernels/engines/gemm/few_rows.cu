// Few rows, where reading the weights is all the cost. They go from memory straight to registers.
//
// A block takes a few rows of the weight, and its warps share out k. The weights are the 16-row
// side of each MMA and the rows of x the 8-row side. The warps' accumulators are added in a fixed
// order.
#include "ck/cache.cuh"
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

  CK_INLINE void load(const char* row, int chunk, bool wanted) {
    const char* const from = row + Values::kBytes * i64{chunk};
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
template <class P, int Tiles, int Groups, bool Ragged>
class WarpAccumulators {
  using X = typename P::XElement;
  using W = typename P::WeightElement;
  static constexpr int kLength = P::kNibbles ? 32 : 16 / sizeof(W);
  static constexpr bool kOnCores =
      CK_ARCH >= 800 && (sizeof(W) < 4 || (P::kFast && sizeof(X) == 4));
  // Without tensor cores a lane multiplies its chunk of every row of x, not only of row g.
  static constexpr int kXRows = kOnCores ? Groups : 8 * Groups;
  using WeightChunk = Chunk<typename P::Weight, 16 / sizeof(W), true>;
  using XChunk = Chunk<typename P::X, kLength, false>;
  using Weights = typename WeightChunk::Values;
  using Xs = typename XChunk::Values;
  static constexpr bool kScaled = P::kDequantizes || P::kScalesBlocks;
  static_assert(!kScaled || (kOnCores && !Ragged));

 public:
  template <class WeightRow>
  CK_INLINE WarpAccumulators(const Linear& p, u32 batch, i64 top, i64 bottom, WeightRow weight_row)
      : p_(p), batch_(batch), rows_(bottom - top) {
    const int g = threadIdx.x % 32 / 4;
    const char* x = p.x.data + batch_offset<P>(p.product, p.x, batch);
    const char* weight = p.weight.data + batch_offset<P>(p.product, p.weight, batch);
    CK_UNROLL
    for (int i = 0; i < 2 * Tiles; ++i) {
      weight_rows_[i] = weight_row(8 * i + g);
      weights_[i] = weight + weight_row(8 * i + g) * p.weight.strides[0];
    }
    CK_UNROLL
    for (int i = 0; i < 2 * Groups; ++i)
      x_scales_[i] = BlockScales<P>::row(p, top + i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2);
    CK_UNROLL
    for (int i = 0; i < Groups; ++i) {
      const i64 row = top + 8 * i + g;
      xs_[i] = row < bottom ? x + row_offset(p.product.leading, p.x, row) : nullptr;
    }
  }

  CK_INLINE void prefetch(int chunk) const {
    CK_UNROLL
    for (int i = 0; i < 2 * Tiles; ++i) prefetch_line(weights_[i] + 16 * i64{chunk});
  }

  // Sum `Steps` steps from the lane's chunk `first` on, then as many each `stride` chunks further,
  // up to `count`. A step is loaded again as soon as it has been used, so all are always on their
  // way. `meanwhile` runs while the first are.
  template <int Steps, class Meanwhile>
  CK_INLINE void add(int first, int stride, int count, Meanwhile meanwhile) {
    Step steps[Steps];
    CK_UNROLL
    for (int i = 0; i < Steps; ++i) load(steps[i], first + 4 * i, count - Ragged);
    meanwhile();
    CK_LOOP
    for (int chunk = first; chunk - int(threadIdx.x % 4) < count; chunk += stride) {
      CK_UNROLL
      for (int i = 0; i < Steps; ++i) {
        add_step([&](int row) { return steps[i].weights[row].values(weights_[row]); },
                 [&](int row) { return steps[i].xs[row].values(xs_[row]); }, steps[i].scales);
        load(steps[i], chunk + stride + 4 * i, count - Ragged);
      }
    }
  }

  // Sum what `add` leaves out of ragged rows: the first chunk, the last whole one, and the rest.
  CK_INLINE void add_ends(int k) {
    const int t = threadIdx.x % 4, chunk = t ? k / kLength - 2 + t : 0;
    const int count = t && chunk <= 0 ? 0 : k - chunk * kLength;
    add_step([&](int row) { return WeightChunk::gather(weights_[row], chunk, count); },
             [&](int row) { return XChunk::gather(xs_[row], chunk, xs_[row] ? count : 0); }, {});
  }

  // Call `take(row of x, row of the weight, sum)` once in the warp for each sum. A row's sum of
  // squares comes as if from one more row of the weight.
  template <class Take>
  CK_INLINE void hand_over(Take take) const {
    const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    CK_UNROLL
    for (int i = 0; i < Tiles * kXRows * kEach; ++i) {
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

  CK_INLINE void load(Step& step, int chunk, int count) const {
    const bool wanted = chunk < count && (!Ragged || chunk > 0);
    CK_UNROLL
    for (int row = 0; row < 2 * Tiles; ++row) step.weights[row].load(weights_[row], chunk, wanted);
    CK_UNROLL
    for (int row = 0; row < Groups; ++row) step.xs[row].load(xs_[row], chunk, xs_[row] && wanted);
    if constexpr (kScaled) {
      // A chunk past the last multiplies zeros, so it takes the last one's scales.
      const u32 group = quotient(u32(min(chunk, count - 1) * kLength), p_.product.group);
      CK_UNROLL
      for (int row = 0; row < 2 * Tiles * P::kWeightScalesAlongK; ++row)
        step.scales.weights[row] = GroupScale<P>::load(p_, batch_, weight_rows_[row], group);
      CK_UNROLL
      for (int row = 0; row < 2 * Groups; ++row)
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
        mma<X, X>(acc, u.x, l.x, u.y, l.y, x.words[2 * i], x.words[2 * i + 1]);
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
  const u32 batch_;
  int weight_rows_[2 * Tiles];
  const char *weights_[2 * Tiles], *x_scales_[2 * Groups];
  const char* xs_[Groups];  // null past the last row
  int rows_;                // of x, from the tile's first on
  typename P::Sum acc_[Tiles][kXRows][kEach] = {};
  float squares_[Groups][kEach] = {};
};

}  // namespace ck::linear

namespace ck::kernels {

template <class P, int Rows, int Columns, int Warps, int Steps, bool Ragged = false>
__global__ __launch_bounds__(32 * Warps, Rows == 8 && Steps <= 4 && !CK_SPILLED
                                             ? 2
                                             : 1) void linear_few_rows(const __grid_constant__
                                                                       typename P::Params p) {
  using namespace linear;
  using Sum = typename P::Sum;
  using Tile = TileColumns<P, Columns>;
  constexpr int kPairs = Tile::kResults / 2;
  auto& parts = dynamic_shared<Sum[Warps][Rows][partial_row_bytes(Columns) / sizeof(Sum)]>();

  const Product& product = p.product;
  const u32 row_tiles = product.row_tiles, in_matrix = row_tiles * product.column_tiles;
  u32 batch = P::kBatched ? blockIdx.x / in_matrix : 0;
  const u32 tile = blockIdx.x - batch * in_matrix;
  i64 top = i64{tile % row_tiles} * Rows, bottom = product.m;
  if constexpr (P::kGroupsRows) {
    await_earlier_kernels();
    const RowTile rows = find_rows<P, Rows>(p, tile % row_tiles);
    clear_outside<P>(p, threadIdx.x, 32 * Warps);
    if (rows.top == rows.bottom) return;
    batch = rows.group, top = rows.top, bottom = rows.bottom;
  }
  const i64 first = i64{tile / row_tiles} * Tile::kResults;
  const auto weight_row = [&](int column) { return Tile::weight_row(product, first, column); };
  WarpAccumulators<P, Columns / 16, Rows / 8, Ragged> acc(p, batch, top, bottom, weight_row);
  const int warp = threadIdx.x / 32,
            chunks = product.k * sizeof(typename P::WeightElement) / (16 << P::kNibbles);

  // The first weights can be on their way while the kernel ahead is still running.
  const int ahead = min(chunks, product.ahead / 16);
  CK_LOOP
  for (int chunk = 32 * warp + threadIdx.x % 4 * 8; chunk < ahead; chunk += 32 * Warps)
    acc.prefetch(chunk);

  // A thread ends by finishing pairs of results. What its first pair needs is loaded early.
  const Epilogue<P> epilogue{p};
  const int count = epilogue.columns_from(first);
  struct Terms {
    typename Epilogue<P>::RowWords row;
    typename Epilogue<P>::RowStarts starts;
    typename Epilogue<P>::ColumnWords columns[2][2];
    typename Epilogue<P>::Tail tail;
  } terms;
  const int items = min(bottom - top, i64{Rows}) * kPairs;
  const auto load_terms = [&](int item) {
    const int column = item % kPairs * 2;
    terms.row = epilogue.of_row(top + item / kPairs, batch);
    terms.starts = epilogue.row_starts(top + item / kPairs, batch);
    terms.tail = epilogue.tail(terms.starts, first, column, count);
    CK_UNROLL
    for (int i = 0; i < (P::kGated ? 4 : 2); ++i) {
      const i64 row = weight_row(column + i / 2 * Tile::kResults + i % 2);
      terms.columns[i / 2][i % 2] = epilogue.of_column(row, batch);
    }
  };

  await_earlier_kernels();
  if (Ragged && warp == Warps - 1) acc.add_ends(product.k);
  acc.template add<Steps>(4 * Steps * warp + threadIdx.x % 4, 4 * Steps * Warps, chunks, [&] {
    if (threadIdx.x < items) load_terms(threadIdx.x);
  });
  acc.hand_over([&](int row, int column, Sum sum) { parts[warp][row][column] = sum; });
  __syncthreads();

  CK_LOOP
  for (int item = threadIdx.x; item < items; item += 32 * Warps) {
    if (item != threadIdx.x) load_terms(item);
    const int row = item / kPairs, column = item % kPairs * 2;
    const auto over_warps = [&](int at) {
      Sum sum = 0;
      CK_UNROLL
      for (int w = 0; w < Warps; ++w) sum += parts[w][row][at];
      return sum;
    };
    if constexpr (P::kNormalizes) terms.row.at[0] *= inverse_rms(p, over_warps(Columns));
    const auto two = epilogue.finish(
        [&](int half, int i) { return over_warps(half * Tile::kResults + column + i); },
        [&](int half, int i) { return terms.columns[half][i]; }, terms.row, terms.tail,
        terms.starts, first + column);
    epilogue.store(terms.starts, first, column, count, two);
  }
}

}  // namespace ck::kernels
