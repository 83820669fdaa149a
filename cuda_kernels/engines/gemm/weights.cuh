// Operands whose scales change along k: 4-bit weights, and 8-bit ones in blocks or groups.
//
// A row's 4-bit codes come in chunks of 16 bytes, for 32 columns. Columns 2j and 2j + 1 are nibbles
// j / 4 and j / 4 + 4 of word j % 4. So one mask takes out a pair, and word t has the pairs that
// lane t gives to two MMAs. With a scale of uint8, which is a power of two, the codes are E2M1
// floats; otherwise they are integers less a zero point.
#pragma once

#include "gemm/problem.cuh"

namespace ck::linear {

constexpr int kBlockDepth = 128;  // of k, for each scale of an fp8 operand

// Which of a row's nibbles, counted from its lowest, holds a column.
CK_INLINE i64 nibble_of(i64 column) {
  const int pair = column % 32 / 2;
  return (column & -32) + pair % 4 * 8 + pair / 4 + column % 2 * 4;
}

CK_INLINE float e2m1_value(u32 code) {
  return __uint_as_float((code & 8) << 28 | (code & 7) << 22) * 0x1p126f;
}

template <class S>
CK_INLINE float scale_value(S scale) {
  if constexpr (kSame<S, u8>) {
    return __uint_as_float(scale == 255 ? 0x7fc00000 : scale ? u32{scale} << 23 : 0x400000);
  } else {
    return widen(scale);
  }
}

// Of two 16-bit floats at once, with one rounding.
template <class T>
CK_INLINE u32 fma_pair(u32 a, u32 b, u32 c = 0x80008000) {
  if constexpr (kSame<T, bf16>) {
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  } else {
    asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  }
  return a;
}

// The scale and the zero point of one group of one weight row, as they are stored.
template <class P>
struct GroupScale {
  typename P::WeightScale::Element scale{};
  u8 zero = 8;

  // Where those of a row's first group are.
  struct Row {
    const char *scale, *zero;
  };

  static CK_INLINE Row row(const Linear& p, i64 batch, i64 weight_row) {
    const auto in = [&](const Array& array) {
      return array.data + batch_offset<P>(p.product, array, batch) +
             (weight_row >> p.product.block_bits) * array.strides[0];
    };
    return {in(p.weight_scale), in(p.weight_zero)};
  }

  // The arrays' steps must fit in a `Step`.
  template <class Step = i64>
  static CK_INLINE GroupScale load(const Linear& p, Row own, i64 group) {
    return {P::WeightScale::read(own.scale + group * Step(p.weight_scale.step)),
            P::kZeros ? u8(own.zero[group * Step(p.weight_zero.step)]) : u8{8}};
  }

  static CK_INLINE GroupScale load(const Linear& p, i64 batch, i64 weight_row, i64 group) {
    return load(p, row(p, batch, weight_row), group);
  }
};

// Turns one group's codes into T. Each value is the product in float32, rounded once to T.
template <class P, class T = typename P::XElement>
class Dequantizer {
  using S = typename P::WeightScale::Element;
  using W = typename P::WeightElement;
  static constexpr bool kFloats = kSame<S, u8>;

 public:
  CK_INLINE explicit Dequantizer(GroupScale<P> group)
      : stored_(group.scale), scale_(scale_value(group.scale)), zero_(group.zero) {}

  // Not yet rounded to T. `code` is a nibble, or an 8-bit weight.
  CK_INLINE float value(W code) const {
    if constexpr (!P::kNibbles) return __fmul_rn(widen(code), scale_);
    const int nibble = same_bits<u8>(code) & 15;
    return __fmul_rn(kFloats ? e2m1_value(nibble) : nibble - int(zero_), scale_);
  }

  // Nibbles `i` and `i + 4`, for a T of 16 bits (from sm_80).
  CK_INLINE u32 pair(u32 word, int i) const {
    const u32 high = __byte_perm(__float_as_uint(scale_), 0, 0x3232);
    if constexpr (kFloats) {
      // Multiplying copies a code to bfloat16's sign and to the low end of its exponent.
      const u32 codes = word >> i / 2 * 8 & 0x000f000f << i % 2 * 4;
      const u32 values = fma_pair<bf16>(codes * (0x1040 >> i % 2 * 4) & 0x81c081c0, 0x7e807e80);
      // The scale in each half, with fewer instructions. Its infinity must be NaN.
      const u32 power = max(stored_ * 0x00800080u, 0x00400040u);
      return kSame<T, bf16> ? fma_pair<bf16>(values, fma_pair<bf16>(power, 0, power))
                            : times_scale<bf16>(values);
    } else {
      // A code is the low end of a float whose last place is 1.
      constexpr u32 kCarrier = kSame<T, bf16> ? 0x43004300 : 0x64006400;
      u32 carried;
      asm("lop3.b32 %0, %1, 0x000f000f, %2, 0xea;"
          : "=r"(carried)
          : "r"(word >> 4 * i), "r"(kCarrier));
      const u32 values = fma_pair<T>(carried, kSame<T, bf16> ? 0x3f803f80 : 0x3c003c00,
                                     (kCarrier | 0x80008000) + zero_ * 0x10001);
      if constexpr (kSame<S, T>) {
        return fma_pair<T>(values, kSame<T, bf16> ? high : narrow_pair<T>(scale_, scale_));
      } else if constexpr (kSame<S, f16>) {
        // The scale is the sum of two bfloat16, and the smaller one's product is exact.
        const float rest = scale_ - __uint_as_float(high << 16);
        return fma_pair<T>(values, high,
                           fma_pair<T>(values, __byte_perm(__float_as_uint(rest), 0, 0x3232)));
      } else {
        return times_scale<T>(values);
      }
    }
  }

  // Four 8-bit weights.
  CK_INLINE uint2 four(u32 word) const {
    const uint2 halves = widen_four<f16, W>(word);
    return {times_scale<f16>(halves.x), times_scale<f16>(halves.y)};
  }

 private:
  template <class From>
  CK_INLINE u32 times_scale(u32 two) const {
    return narrow_pair<T>(widen(From{u16(two)}) * scale_, widen(From{u16(two >> 16)}) * scale_);
  }

  S stored_;
  float scale_;
  u32 zero_;
};

// Weights of a row from `first` on, a multiple of `Count`. Those past the last are zeros.
template <class P, class T, int Count = 8>
CK_INLINE void dequantize_run(float* values, const Linear& p, i64 batch, i64 weight_row,
                              i64 first) {
  using Weight = typename P::Weight;
  const int count = min(p.product.k - first, i64{Count});
  CK_UNROLL
  for (int i = 0; i < Count; ++i) values[i] = 0.0f;
  if (count <= 0) return;
  const Dequantizer<P, T> dequantizer(
      GroupScale<P>::load(p, batch, weight_row, quotient(first, p.product.group)));
  const char* const row = p.weight.data + batch_offset<P>(p.product, p.weight, batch) +
                          weight_row * p.weight.strides[0];
  if constexpr (P::kNibbles) {
    const auto chunk = load_run<16>(Weight{p.weight}, row, first / 32 * 16, 16);
    CK_UNROLL
    for (int i = 0; i < Count; ++i) {
      const int place = nibble_of(first % 32 + i), word = place / 8;
      const u32 bits = either(word < 2, either(word % 2, chunk.words[1], chunk.words[0]),
                              either(word % 2, chunk.words[3], chunk.words[2]));
      values[i] = dequantizer.value(bits >> place % 8 * 4);
    }
  } else {
    const auto run = load_run<Count>(Weight{p.weight}, row, first, count);
    CK_UNROLL
    for (int i = 0; i < Count; ++i)
      values[i] = i < count ? dequantizer.value(run.element(i)) : 0.0f;
  }
}

// The factors of one block's sums, for fp8. Each is 1 if the epilogue applies that operand's scale.
template <class P>
struct BlockScales {
  static CK_INLINE const char* row(const Linear& p, i64 row) {
    return p.x_scale.data + (P::kXScalesAlongK ? row_offset(p.product.leading, p.x_scale, row) : 0);
  }

  static CK_INLINE float of_x(const Linear& p, const char* row, i64 block) {
    if constexpr (P::kXScalesAlongK) return widen(P::XScale::read(row + block * p.x_scale.step));
    return 1.0f;
  }

  static CK_INLINE float of_weight(const Linear& p, i64 batch, i64 weight_row, i64 block) {
    if constexpr (P::kWeightScalesAlongK)
      return widen(GroupScale<P>::load(p, batch, weight_row, block).scale);
    return 1.0f;
  }
};

}  // namespace ck::linear
