// Tiles on mma.sync, from sm_80: a ring in shared memory that all threads fill and then multiply.
#include "ck/shared.cuh"
#include "gemm/epilogue.cuh"
#include "gemm/sizes.h"

namespace ck::linear {

// Fills `Rows` rows of 128 bytes with elements of type T, a chunk of 16 bytes at a time.
template <class O, class T, int Rows, int Threads>
class Filler {
 public:
  template <class OffsetOf>
  CK_INLINE Filler(const Array& array, OffsetOf offset_of) : operand_{array} {
    // Neighbouring lanes go whichever way the elements are nearer.
    across_ = !kPacked && llabs(array.strides[0]) < llabs(array.step);
    CK_UNROLL
    for (int i = 0; i < kChunks; ++i) offsets_[i] = offset_of(row(i)) / kUnit;
  }

  // Take the elements from `start` on, of the `k` in a row.
  CK_INLINE void fill(u32 tile, int start, int k) const {
    Pack<Stored, kLength> packs[kChunks];
    CK_UNROLL
    for (int i = 0; i < kChunks; ++i) {
      const int first = start + chunk(i) * kLength, count = min(max(k - first, 0), kLength);
      const char* from = operand_.array.data + (count ? first : 0) * operand_.step();
      if constexpr (kPacked) {
        // Were the unit a constant here, whole addresses would be kept in registers.
        const int unit = operand_.array.step * (kUnit / sizeof(Stored));
        asm volatile("mad.wide.s32 %0, %1, %2, %0;" : "+l"(from) : "r"(offsets_[i]), "r"(unit));
      } else {
        from += offsets_[i];
      }
      if constexpr (kCopied) {
        const u32 to = tile + swizzled<128>(row(0), chunk(0)) + i * Threads * 16;
        copy_chunk(to, from, count * sizeof(T));
      } else if (kPacked && count == kLength) {
        packs[i].load(from);
      } else {
        packs[i] = {};
        CK_UNROLL
        for (int j = 0; j < kLength; ++j) {
          if (j < count) packs[i].insert(j, O::read(from + j * operand_.step()));
        }
      }
    }
    CK_UNROLL
    for (int i = 0; i < (kCopied ? 0 : kChunks); ++i) {
      u32 wide[4];
      if constexpr (!kSame<T, Stored>) widen_eight<T, Stored>(wide, packs[i].words);
      store_shared(tile + swizzled<128>(row(i), chunk(i)),
                   kSame<T, Stored> ? packs[i].words : wide);
    }
  }

 private:
  using Stored = typename O::Element;
  static constexpr bool kPacked = O::kAccess == Access::kPacked;
  static constexpr bool kCopied = kPacked && kSame<T, Stored>;
  static constexpr int kChunks = Rows * 8 / Threads, kLength = 16 / sizeof(T);
  // The plan sees to it that packed rows lie within 2^31 of these units.
  static constexpr int kUnit = kPacked ? 16 : 1;

  CK_INLINE int item(int i) const { return threadIdx.x + i * Threads; }
  CK_INLINE int row(int i) const {
    return across_ ? item(i) % Rows : threadIdx.x / 8 + i * (Threads / 8);
  }
  CK_INLINE int chunk(int i) const { return across_ ? item(i) / Rows : threadIdx.x % 8; }

  O operand_;
  bool across_;
  Either<kPacked, int, i64> offsets_[kChunks];
};

}  // namespace ck::linear

namespace ck::kernels {

template <class P, int Rows, int Columns, int WarpsDown, int WarpsAcross, int Stages,
          bool Splits = false>
__global__ __launch_bounds__(32 * WarpsDown *
                             WarpsAcross) void linear_mma(const __grid_constant__ Linear p) {
  using namespace linear;
  using A = typename P::XElement;
  using B = MultipliedWeight<P>;
  using Tile = TileColumns<P, Columns>;
  constexpr int kThreads = 32 * WarpsDown * WarpsAcross, kDepth = 128 / sizeof(A);
  constexpr int kDown = Rows / WarpsDown / 16, kAcross = Columns / WarpsAcross / 16;  // 16 by 16
  constexpr int kStageBytes = stage_bytes(Rows, Columns);
  static_assert(kAcross % 2 == 0);

  const Product& product = p.product;
  const Work work = work_of<Splits>(product, blockIdx.x, (int(product.k) - 1) / kDepth + 1);
  const Place place = place_of<P>(product, work.tile);
  const i64 x_offset = batch_offset<P>(product, p.x, place.batch);
  const i64 weight_offset = batch_offset<P>(product, p.weight, place.batch);
  const int top = place.row * Rows, first = place.column * Tile::kResults;
  const Filler<typename P::X, A, Rows, kThreads> x(
      p.x, [&](int row) { return x_offset + row_offset(product.leading, p.x, top + row); });
  const Filler<typename P::Weight, B, Columns, kThreads> weight(p.weight, [&](int column) {
    return weight_offset + Tile::weight_row(product, first, column) * p.weight.strides[0];
  });
  const u32 ring = shared_address(&dynamic_shared<char>());
  const int begin = work.first * kDepth;
  const int k = work.finishes ? int(product.k) : begin + work.steps * kDepth;
  const auto fill = [&](int stage, int start) {
    x.fill(ring + stage * kStageBytes, start, k);
    weight.fill(ring + stage * kStageBytes + Rows * 128, start, k);
    commit_copies();
  };

  // A warp has columns in both halves of the tile.
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const int down = warp / WarpsAcross * kDown * 16, across = warp % WarpsAcross * kAcross * 8;
  const auto spread = [](int c) {
    return c / (kAcross / 2) * (Columns / 2) + c % (kAcross / 2) * 16;
  };
  u32 a[2][kDown][4], b[2][kAcross][4];
  const auto read = [&](int stage, int step) {
    const u32 tile = ring + stage * kStageBytes;
    const u32 xs = tile + swizzled<128>(down + lane % 16, 2 * step + lane / 16);
    const u32 weights =
        tile + swizzled<128>(Rows + across + lane / 16 * 8 + lane % 8, 2 * step + lane / 8 % 2);
    CK_UNROLL
    for (int r = 0; r < kDown; ++r) load_matrices(a[step % 2][r], xs + r * 16 * 128);
    CK_UNROLL
    for (int c = 0; c < kAcross; ++c) load_matrices(b[step % 2][c], weights + spread(c) * 128);
  };

  await_earlier_kernels();
  CK_LOOP
  for (int stage = 0; stage < Stages - 1; ++stage) fill(stage, begin + stage * kDepth);
  const float* norms = measure_rows<P, Rows>(p, top);
  await_copies<Stages - 2>();
  __syncthreads();
  read(0, 0);

  typename P::Sum acc[kDown][2 * kAcross][4] = {};
  int stage = 0, spare = Stages - 1;
  CK_LOOP
  for (int start = begin; start < k; start += kDepth) {
    CK_UNROLL
    for (int step = 0; step < 4; ++step) {
      if (step == 3) {  // every warp has read this pipeline stage, and the next one has come
        await_copies<Stages - 2>();
        __syncthreads();
        spare = stage, stage = stage + 1 < Stages ? stage + 1 : 0;
      }
      read(stage, (step + 1) % 4);
      if (step == 0) fill(spare, start + (Stages - 1) * kDepth);
      CK_UNROLL
      for (int i = 0; i < kDown * 2 * kAcross; ++i) {
        const int r = i % kDown, c = i / kDown;
        const u32 *left = a[step % 2][r], *right = b[step % 2][c / 2] + c % 2 * 2;
        mma<A, B, P::kFast>(acc[r][c], left[0], left[1], left[2], left[3], right[0], right[1]);
      }
    }
  }
  await_copies<0>();
  if (work.is_part && top + down < product.m)
    sum_parts<kThreads / 32, kDown * kAcross * 8>(p, work, warp, &acc[0][0][0]);
  if (!work.finishes) return;

  finish_tile<P, Columns, 2 * kDown, 2 * kAcross>(
      p, top, first, norms, [&](int r) { return down + r * 8 + lane / 4; },
      [&](int c) { return across + spread(c / 2) + c % 2 * 8 + lane % 4 * 2; },
      [&](int r, int c, int i) { return acc[r / 2][c][r % 2 * 2 + i]; }, place.batch);
}

}  // namespace ck::kernels
