// Any GEMM on any GPU, without tensor cores.
#include "gemm/epilogue.cuh"

namespace ck::linear {

constexpr int kGeneralThreads = 256;  // 16 by 16, each with a square of the tile

// A thread's share of one operand's tile, on its way to shared memory.
template <class O, class Sum, int Size, int Depth>
class Fetcher {
 public:
  template <class OffsetOf>
  CK_INLINE Fetcher(const Array& array, OffsetOf offset_of) : operand_{array} {
    // Neighbouring lanes go whichever way the elements are nearer.
    const bool across = !O::kContiguous && llabs(array.strides[0]) < llabs(array.step);
    row_ = across ? threadIdx.x % Size : threadIdx.x / (Depth / kCount);
    depth_ = kCount * (across ? threadIdx.x / Size : threadIdx.x % (Depth / kCount));
    next_ = array.data + offset_of(row_) + depth_ * operand_.step();
  }

  CK_INLINE int row() const { return row_; }
  CK_INLINE int depth() const { return depth_; }

  // `left` counts the elements of a row from this tile on.
  CK_INLINE void fetch(i64 left) {
    if (O::kAccess == Access::kPacked && depth_ + kCount <= left) {
      values_.load(next_);
    } else {
      values_ = {};
      CK_UNROLL
      for (int i = 0; i < kCount; ++i) {
        if (depth_ + i < left) values_.insert(i, O::read(next_ + i * operand_.step()));
      }
    }
    next_ += Depth * operand_.step();
  }

  CK_INLINE void put(Sum (&tile)[Depth][Size + 4], Sum factor = 1) const {
    CK_UNROLL
    for (int i = 0; i < kCount; ++i) tile[depth_ + i][row_] = values_[i] * factor;
  }

 private:
  static constexpr int kCount = Size * Depth / kGeneralThreads;

  O operand_;
  const char* next_;
  int row_, depth_;
  Pack<typename O::Element, kCount> values_;
};

}  // namespace ck::linear

namespace ck::kernels {

template <class P, int Size, bool Splits = false>
__global__ __launch_bounds__(linear::kGeneralThreads,
                             CK_SPILLED ? 1 : 2) void linear_general(const __grid_constant__
                                                                     typename P::Params p) {
  using namespace linear;
  using Sum = typename P::Sum;
  using Columns = TileColumns<P, Size>;
  constexpr int kDepth = 1024 / Size, kEach = Size / 16, kRun = kEach / 2;
  constexpr int kCount = Size * kDepth / kGeneralThreads;
  struct alignas(4 * kRun) Run {
    Sum values[kRun];
  };
  __shared__ __align__(16) Sum xs[2][kDepth][Size + 4], weights[2][kDepth][Size + 4];

  // A thread has a run of rows in each half of the tile, and likewise of columns.
  const int down = (threadIdx.x / 64 * 4 + threadIdx.x % 32 / 8) * kRun;
  const int across = (threadIdx.x / 32 % 2 * 8 + threadIdx.x % 8) * kRun;
  const auto spread = [](int i) { return i / kRun * (Size / 2) + i % kRun; };
  const Product& product = p.product;
  await_earlier_kernels();
  clear_outside<P>(p, threadIdx.x, kGeneralThreads);

  CK_LOOP
  for (i64 item = blockIdx.x; item < product.whole + product.shared * product.splits;
       item += gridDim.x) {
    // Only here may counts pass 32 bits, and then nothing is split.
    Work work{0, 0, 0, 0, false, true};
    i64 tile = item, begin = 0, length = product.k;
    if (Splits && item >= product.whole) {
      work = work_of<Splits>(product, item, (product.k - 1) / kDepth + 1);
      tile = work.tile, begin = work.first * kDepth;
      length = min(product.k - begin, i64{work.steps} * kDepth);
    }
    const i64 in_matrix = product.row_tiles * product.column_tiles;
    i64 batch = P::kBatched ? tile / in_matrix : 0;
    tile -= batch * in_matrix;
    i64 top = tile / product.column_tiles * Size, bottom = product.m;
    if constexpr (P::kGroupsRows) {
      const RowTile rows = find_rows<P, Size>(p, tile / product.column_tiles);
      if (rows.top == rows.bottom) return;
      batch = rows.group, top = rows.top, bottom = rows.bottom;
    } else if constexpr (P::kGroupsDepth) {
      const int2 rows = group_rows<P>(p, batch);
      begin = rows.x, length = rows.y;
    }
    const i64 first = tile % product.column_tiles * Columns::kResults;
    const float* norms = measure_rows<P, Size>(p, top);
    const auto start_of = [&](const Array& array) {
      return batch_offset<P>(product, array, batch) + begin * array.step;
    };
    Fetcher<typename P::X, Sum, Size, kDepth> x(
        p.x, [&](int row) { return start_of(p.x) + row_offset(product.leading, p.x, top + row); });
    Fetcher<typename P::Weight, Sum, Size, kDepth> weight(p.weight, [&](int column) {
      return start_of(p.weight) + Columns::weight_row(product, first, column) * p.weight.strides[0];
    });

    // Scales along k go into the operands here. A thread's elements share them.
    const i64 weight_row = Columns::weight_row(product, first, weight.row());
    const char* const x_scales = BlockScales<P>::row(p, top + x.row());
    float values[kCount];
    Sum x_factor = 1, weight_factor = 1;
    const auto fetch = [&](i64 left) {
      const i64 at = begin + length - left;
      x.fetch(left);
      if constexpr (P::kDequantizes) {
        dequantize_run<P, typename P::XElement, kCount>(values, p, batch, weight_row,
                                                        at + weight.depth());
      } else {
        weight.fetch(left);
      }
      if constexpr (P::kScalesBlocks) {
        if (left <= 0) return;
        x_factor = BlockScales<P>::of_x(p, x_scales, at / kBlockDepth);
        weight_factor = BlockScales<P>::of_weight(p, batch, weight_row, at / kBlockDepth);
      }
    };

    Sum acc[kEach][kEach] = {};
    fetch(length);
    int side = 0;
    CK_LOOP
    for (i64 left = length; left > 0; left -= kDepth, side ^= 1) {
      x.put(xs[side], x_factor);
      if constexpr (P::kDequantizes) {
        CK_UNROLL
        for (int i = 0; i < kCount; ++i)
          weights[side][weight.depth() + i][weight.row()] =
              widen(narrow<typename P::XElement>(values[i]));
      } else {
        weight.put(weights[side], weight_factor);
      }
      __syncthreads();
      fetch(left - kDepth);
      CK_UNROLL
      for (int depth = 0; depth < kDepth; ++depth) {
        Run a[2], b[2];
        CK_UNROLL
        for (int half = 0; half < 2; ++half) {
          a[half] = reinterpret_cast<const Run&>(xs[side][depth][half * Size / 2 + down]);
          b[half] = reinterpret_cast<const Run&>(weights[side][depth][half * Size / 2 + across]);
        }
        CK_UNROLL
        for (int i = 0; i < kEach * kEach; ++i) {
          const int r = i / kEach, c = i % kEach;
          acc[r][c] += a[r / kRun].values[r % kRun] * b[c / kRun].values[c % kRun];
        }
      }
    }
    __syncthreads();
    if (work.is_part)
      sum_parts<kGeneralThreads / 32, kEach * kEach>(p, work, threadIdx.x / 32, &acc[0][0]);
    if (!work.finishes) return;
    finish_tile<P, Size, kEach, kEach / 2>(
        p, top, bottom, first, norms, [&](int r) { return down + spread(r); },
        [&](int c) { return across + spread(2 * c); },
        [&](int r, int c, int i) { return acc[r][2 * c + i]; }, batch);
  }
}

}  // namespace ck::kernels
