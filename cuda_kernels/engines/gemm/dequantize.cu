// Copies for weights with scales along k: their values, and x in the order of their columns.
#include "gemm/weights.cuh"

namespace ck::kernels {

// Write the weight's values to `y`, where the rows of all its matrices make `leading`. A thread has
// eight columns. If they are `Ordered`, each goes to the column that `weight_order` names.
template <class P, bool Ordered>
__global__ __launch_bounds__(256) void linear_dequantize(const __grid_constant__ Linear p) {
  using namespace linear;
  using Y = typename P::Y;
  const Product& product = p.product;
  const u64 item = u64{blockIdx.x} * 256 + threadIdx.x;
  const u32 runs = product.column_tiles;
  const i64 row = item >> 32 ? item / runs : u32(item) / runs, first = 8 * (item - row * runs);
  await_earlier_kernels();
  if (row >= product.m) return;
  const i64 batch = P::kBatched ? row / product.n : 0, within = row - batch * product.n;
  char* const to = p.y.data + batch_offset<P>(product, p.y, batch) + within * p.y.strides[0];
  constexpr bool kAligned = P::Weight::kAccess == Access::kPacked && Y::kAccess == Access::kPacked;
  if constexpr (P::kNibbles && kAligned && !Ordered && CK_ARCH >= 800 &&
                sizeof(typename Y::Element) == 2) {
    u32 words[4];
    load_chunk<16>(words, p.weight.data + batch_offset<P>(product, p.weight, batch) +
                              within * p.weight.strides[0] + first / 32 * 16);
    const Dequantizer<P> own(GroupScale<P>::load(p, batch, within, quotient(first, product.group)));
    CK_UNROLL
    for (u32& word : words) word = own.pair(word >> first % 32 / 2, 0);
    return store_chunk<16>(to + 2 * first, words);
  }
  float values[8];
  dequantize_run<P, typename Y::Element>(values, p, batch, within, first);
  const int count = min(product.k - first, i64{8});
  if constexpr (Ordered) {
    CK_UNROLL
    for (int i = 0; i < 8; ++i) {
      if (i >= count) continue;
      const u32 column =
          load_element<u32, false>(p.weight_order.data + (first + i) * p.weight_order.step);
      if (column < product.k)
        Y::write(to + column * p.y.step, narrow<typename Y::Element>(values[i]));
    }
  } else {
    store_run<8>(Y{p.y}, to, first, count, [&](int i) { return values[i]; });
  }
}

// Write the columns of x that `weight_order` names to `y`. One out of range is NaN.
template <class X, class Order>
__global__ __launch_bounds__(256) void linear_reorder(const __grid_constant__ Linear p) {
  using T = typename X::Element;
  const Product& product = p.product;
  const u32 parts = product.column_tiles;
  const i64 row = blockIdx.x / parts, first = (blockIdx.x % parts * 256 + threadIdx.x) * 8;
  await_earlier_kernels();
  if (first >= product.k) return;
  const char* const from = p.x.data + row_offset(product.leading, p.x, row);
  const auto columns = load_run<8>(Order{p.weight_order}, p.weight_order.data, first, 8);
  Pack<T, 8> chunk{};
  CK_UNROLL
  for (int i = 0; i < 8; ++i) {
    const u32 column = columns.element(i);
    chunk.insert(
        i, column < product.k ? X::read(from + column * p.x.step) : narrow<T>(not_a_number()));
  }
  chunk.store(p.y.data + row * p.y.strides[0] + first * sizeof(T));
}

}  // namespace ck::kernels
