// Copy an operand of any layout into aligned K-major rows, which the tensor cores' loaders can
// read. The operand is the parameter's `x`, and the copy its `y`. With several `Terms`, see
// terms.cuh.
#include "gemm/terms.cuh"

namespace ck::kernels {

template <class From, int Terms>
__global__ __launch_bounds__(256) void linear_repack(const __grid_constant__ Linear p) {
  using namespace linear;
  using T = typename From::Element;
  using Bits = Either<sizeof(T) == 1, u8, Either<sizeof(T) == 2, u16, u32>>;
  constexpr int kSize = kTermColumns, kEach = kSize / 4;  // a thread's elements of the square tile
  __shared__ u32 tile[kSize][kSize + 1];
  __shared__ i64 offsets[kSize];

  const Product& product = p.product;
  const u32 columns = product.column_tiles;
  const i64 top = i64{blockIdx.x / columns} * kSize;
  const int first = blockIdx.x % columns * kSize, count = min(product.k - first, i64{kSize});
  if (threadIdx.x < kSize)
    offsets[threadIdx.x] = row_offset(product.leading, p.x, top + threadIdx.x);
  __syncthreads();
  await_earlier_kernels();

  // Neighbouring lanes go whichever way the elements are nearer.
  const int near = threadIdx.x % kSize, far = threadIdx.x / kSize;
  const i64 step = From{p.x}.step();
  const char* const start = p.x.data + first * step;
  u32 held[kEach] = {};
  if (!From::kContiguous && llabs(p.x.strides[0]) < llabs(step)) {
    const char* const from = start + offsets[near] + far * step;
    CK_UNROLL
    for (int i = 0; i < kEach; ++i) {
      if (far + 4 * i < count) held[i] = same_bits<Bits>(From::read(from + 4 * i * step));
    }
    CK_UNROLL
    for (int i = 0; i < kEach; ++i) tile[near][far + 4 * i] = held[i];
  } else {
    CK_UNROLL
    for (int i = 0; i < kEach; ++i) {
      const char* const from = start + near * step + offsets[far + 4 * i];
      if (near < count) held[i] = same_bits<Bits>(From::read(from));
    }
    CK_UNROLL
    for (int i = 0; i < kEach; ++i) tile[far + 4 * i][near] = held[i];
  }
  __syncthreads();

  using To = Either<Terms == 1, T, bf16>;
  constexpr int kLength = 16 / sizeof(To), kChunks = kSize / kLength;
  CK_UNROLL
  for (int item = threadIdx.x; item < kSize * kChunks; item += 256) {
    const int row = item / kChunks, column = item % kChunks * kLength;
    if (top + row >= product.m) break;
    char* const to =
        p.y.data + (top + row) * p.y.strides[0] + (i64{first} * Terms + column) * sizeof(To);
    const auto element = [&](int i) {
      return same_bits<T>(static_cast<Bits>(tile[row][column + i]));
    };
    if constexpr (Terms == 1) {
      Pack<T, kLength> chunk{};
      CK_UNROLL
      for (int i = 0; i < kLength; ++i) chunk.insert(i, element(i));
      chunk.store(to);
    } else {
      float rests[kLength];
      CK_UNROLL
      for (int i = 0; i < kLength; ++i) rests[i] = widen(element(i));
      CK_UNROLL
      for (int term = 0; term < Terms; ++term) {
        float values[kLength];
        CK_UNROLL
        for (int i = 0; i < kLength; ++i) values[i] = take_term(rests[i], term + 1 == Terms);
        Pack<To, kLength>::of([&](int i) {
          return values[i];
        }).store(to + term * kSize * sizeof(To));
      }
    }
  }
}

}  // namespace ck::kernels
