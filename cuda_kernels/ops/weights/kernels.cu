// Making a QuantizedWeight's arrays. gemm/weights.cuh gives their order.
#include "ck/reduce.cuh"
#include "gemm/weights.cuh"
#include "weights/contract.h"

namespace ck {

enum class Format { gptq, awq, compressed_tensors, mxfp4 };

// Where an element of one matrix is. An array has `Axes` axes for each matrix.
template <int Axes = 2>
CK_INLINE char* element_at(const Packing& sizes, const Array& array, i64 matrix, i64 row,
                           i64 column) {
  i64 offset = row * array.strides[Axes - 2] + column * (Axes == 2 ? array.step : array.strides[0]);
  for_each_axis(sizes.matrices, matrix,
                [&](int axis, i64 index) { offset += index * array.strides[axis + Axes - 1]; });
  return array.data + offset;
}

// Store the `word`-th word of a row, given `code(column)`.
template <class Code>
CK_INLINE void store_word(const Packing& sizes, const Array& packed, i64 matrix, int row, int word,
                          Code code) {
  u32 bits = 0;
  CK_UNROLL
  for (int i = 0; i < 8; ++i) {
    const int column = word / 4 * 32 + i / 2 * 8 + word % 4 * 2 + i % 2;
    bits |= u32(code(column)) << linear::nibble_of(column) % 8 * 4;
  }
  CK_UNROLL
  for (int i = 0; i < 4; ++i) *element_at(sizes, packed, matrix, row, 4 * word + i) = bits >> 8 * i;
}

CK_INLINE int e2m1_code(float x) {
  const float size = fabsf(x);
  return (size > 0.25f) + (size >= 0.75f) + (size > 1.25f) + (size >= 1.75f) + (size > 2.5f) +
         (size >= 3.5f) + (size > 5.0f) + 8 * (x < 0.0f);
}

}  // namespace ck

namespace ck::kernels {

// A warp takes a group.
template <int Threads, class Weight, class Packed, class Scale, class Zero, bool Symmetric>
__global__ __launch_bounds__(Threads) void quantize_weight(const
                                                           __grid_constant__ QuantizeWeight p) {
  using S = typename Scale::Element;
  const Packing& sizes = p.sizes;
  const i64 item = (i64{blockIdx.x} * Threads + threadIdx.x) / 32, line = item / sizes.groups;
  const i64 matrix = line / sizes.n;
  const int group = item % sizes.groups, row = line % sizes.n, length = sizes.k / sizes.groups;
  await_earlier_kernels();
  if (matrix >= sizes.matrices.count) return;
  const char* const start = element_at(sizes, p.weight, matrix, row, 0);
  const auto value = [&](int column) {
    return widen(Weight::read(start + column * p.weight.step));
  };

  float above = 0.0f, below = 0.0f;  // how far the group reaches from zero
  CK_LOOP
  for (int column = group * length + threadIdx.x % 32; column < (group + 1) * length;
       column += 32) {
    const float x = value(column);
    above = Largest::combine(above, x < 0.0f ? 0.0f : fabsf(x)),
    below = fmaxf(below, x < 0.0f ? -x : 0.0f);
  }
  above = reduce_lanes(Largest{}, above), below = reduce_lanes(Largest{}, below);
  const float largest = Largest::combine(above, below);
  const bool finite = largest < infinity();
  S stored;
  if constexpr (kSame<S, u8>) {  // the least power of two under which nothing saturates
    stored = finite ? max((__float_as_uint(largest / 6.0f) + 0x7fffff) >> 23, 1u) : 255;
  } else {
    const float step = Symmetric ? largest / 7.0f : __fadd_rn(above / 15.0f, below / 15.0f);
    stored = narrow<S>(finite ? step : not_a_number());
  }
  const float scale = linear::scale_value(stored);
  const auto steps = [&](float x) { return scale > 0.0f ? x / scale : 0.0f; };
  const int zero = Symmetric || kSame<S, u8> ? 8 : min(__float2int_rn(steps(below)), 15);
  if (threadIdx.x % 32 == 0) {
    Scale::write(element_at(sizes, p.scale, matrix, group, row), stored);
    *element_at(sizes, p.zero, matrix, group, row) = zero;
  }
  CK_LOOP
  for (int word = group * length / 8 + threadIdx.x % 32; word < (group + 1) * length / 8;
       word += 32) {
    store_word(sizes, p.packed, matrix, row, word, [&](int column) {
      const float x = steps(value(column));
      return kSame<S, u8> ? e2m1_code(x) : int(fminf(fmaxf(rintf(x) + zero, 0.0f), 15.0f));
    });
  }
}

// A thread takes a word. The first ones of each row also take a group's scale and zero point.
template <int Threads, class Codes, class Scales, class Zeros, class Order, class Packed,
          class Scale, class Zero, Format From>
__global__ __launch_bounds__(Threads) void pack_weight(const __grid_constant__ PackWeight p) {
  const Packing& sizes = p.sizes;
  const i64 item = i64{blockIdx.x} * Threads + threadIdx.x, line = item / (sizes.k / 8);
  const i64 matrix = line / sizes.n;
  const int word = item % (sizes.k / 8), row = line % sizes.n;
  await_earlier_kernels();
  if (matrix >= sizes.matrices.count) return;
  const auto nibble = [&](const Array& array, int down, int across, int place) {
    return load_element<u32, false>(element_at(sizes, array, matrix, down, across)) >> 4 * place &
           15;
  };
  const int in_word = From == Format::awq ? row % 8 / 2 + row % 2 * 4 : row % 8;

  store_word(sizes, p.packed, matrix, row, word, [&](u32 column) -> u32 {
    if constexpr (kPresent<Order>) column = Order::read(p.order.data + column * p.order.step);
    if (column >= sizes.k) return 0;
    if constexpr (From == Format::mxfp4) {
      const char* const chunk = element_at<3>(sizes, p.codes, matrix, row, column / 32);
      return chunk[column % 32 / 2 * p.codes.step] >> column % 2 * 4 & 15;
    }
    return From == Format::gptq  ? nibble(p.codes, column / 8, row, column % 8)
           : From == Format::awq ? nibble(p.codes, column, row / 8, in_word)
                                 : nibble(p.codes, row, column / 8, column % 8);
  });
  if (word >= sizes.groups) return;
  constexpr bool kByRows = From == Format::compressed_tensors || From == Format::mxfp4;
  const char* const scale =
      element_at(sizes, p.scales, matrix, kByRows ? row : word, kByRows ? word : row);
  Scale::write(element_at(sizes, p.scale, matrix, word, row), Scales::read(scale));
  u32 zero = 8;
  if constexpr (kPresent<Zeros>) {
    zero = nibble(p.zeros, kByRows ? row / 8 : word, kByRows ? word : row / 8, in_word);
    zero = (zero + (From == Format::gptq)) & 15;
  }
  *element_at(sizes, p.zero, matrix, word, row) = zero;
}

}  // namespace ck::kernels
