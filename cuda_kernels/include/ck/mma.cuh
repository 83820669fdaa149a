// Matrix multiply-accumulates of one warp on the tensor cores (mma.sync, from sm_80).
//
// An MMA is A (16 rows) times the transpose of B (8 rows), each 32 bytes deep. With g = lane / 4
// and t = lane % 4, a lane holds
//   of A    word t of rows g and g + 8, then word t + 4 of the same
//   of B    words t and t + 4 of row g
//   of accumulators columns 2t and 2t + 1 of row g, then of row g + 8
// Any order of the depth will do, if A and B agree on it.
#pragma once

#include "ck/pack.cuh"

namespace ck {

template <class T>
constexpr bool kFloat8 = kSame<T, e4m3> || kSame<T, e5m2>;

// What products of T are summed in.
template <class T>
using SumOf = decltype(widen(T{}) * widen(T{}));

// Four 8-bit numbers as four 16-bit floats, exactly.
template <class To, class From>
CK_INLINE uint2 widen_four(u32 word) {
  if constexpr (kSame<From, i8>) {
    // With 128 added, a byte is the low end of a float from which a constant is then taken.
    const u32 bytes = word ^ 0x80808080;
    if constexpr (kSame<To, f16>) {
      uint2 wide{__byte_perm(bytes, 0x64, 0x4140), __byte_perm(bytes, 0x64, 0x4342)};
      asm("sub.f16x2 %0, %0, %1;" : "+r"(wide.x) : "r"(0x64806480));
      asm("sub.f16x2 %0, %0, %1;" : "+r"(wide.y) : "r"(0x64806480));
      return wide;
    } else {
      const auto one = [=](int i) {
        const float sum = __uint_as_float(__byte_perm(bytes, 0x4b000000, 0x7440 + i));
        return __float_as_uint(sum - 8388736.0f);
      };
      return {__byte_perm(one(0), one(1), 0x7632), __byte_perm(one(2), one(3), 0x7632)};
    }
  } else if constexpr (kSame<To, bf16>) {
    const auto pair = [](u32 halves) {
      return narrow_pair<bf16>(widen(f16{u16(halves)}), widen(f16{u16(halves >> 16)}));
    };
    const uint2 halves = widen_four<f16, From>(word);
    return {pair(halves.x), pair(halves.y)};
  } else if constexpr (kSame<From, e5m2>) {
    return {__byte_perm(word, 0, 0x1404), __byte_perm(word, 0, 0x3424)};
  } else {
    const auto pair = [](u16 bytes) {
      u32 halves;
#if CK_ARCH >= 890
      asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(bytes));
#else
      // Moved to f16's places, the bits mean 1/256 of the number. Only NaN's seven carry when 1 is
      // added to them, and that carry completes f16's NaN.
      const u32 high = __byte_perm(bytes, 0, 0x1404), size = high >> 1 & 0x3f803f80;
      halves = (high & 0x80008000) | size | ((size + 0x00800080) & 0x40004000);
      asm("mul.f16x2 %0, %0, %1;" : "+r"(halves) : "r"(0x5c005c00));
#endif
      return halves;
    };
    return {pair(word), pair(word >> 16)};
  }
}

// Eight 8-bit numbers, from two words into four.
template <class To, class From>
CK_INLINE void widen_eight(u32* wide, const u32* words) {
  const uint2 low = widen_four<To, From>(words[0]), high = widen_four<To, From>(words[1]);
  wide[0] = low.x, wide[1] = low.y, wide[2] = high.x, wide[3] = high.y;
}

CK_INLINE u32 tf32_bits(u32 bits) {
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(__uint_as_float(bits)));
  return bits;
}

#define CK_MMA(shape, types, kind)                                       \
  asm("mma.sync.aligned." shape ".row.col." types                        \
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : kind(acc[0]), kind(acc[1]), kind(acc[2]), kind(acc[3])           \
      : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1))

// Add an MMA to `acc`. float means TF32. The 8-bit floats go through f16, since their own
// instruction keeps fewer bits of the sum; `Fast` takes that instruction where there is one.
template <class A, class B, bool Fast = false>
CK_INLINE void mma(SumOf<A>* acc, u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {
  static_assert(kSame<A, B> || (kFloat8<A> && kFloat8<B>));
  if constexpr (kSame<A, bf16>) {
    CK_MMA("m16n8k16", "f32.bf16.bf16.f32", "+f");
  } else if constexpr (kSame<A, f16>) {
    CK_MMA("m16n8k16", "f32.f16.f16.f32", "+f");
  } else if constexpr (kSame<A, i8>) {
    CK_MMA("m16n8k32", "s32.s8.s8.s32", "+r");
  } else if constexpr (kSame<A, float>) {
    a0 = tf32_bits(a0), a1 = tf32_bits(a1), a2 = tf32_bits(a2), a3 = tf32_bits(a3);
    b0 = tf32_bits(b0), b1 = tf32_bits(b1);
    CK_MMA("m16n8k8", "f32.tf32.tf32.f32", "+f");
  } else if constexpr (Fast && CK_ARCH >= 890 && kSame<A, e4m3> && kSame<B, e4m3>) {
    CK_MMA("m16n8k32", "f32.e4m3.e4m3.f32", "+f");
  } else {
    const auto half = [&](u32 upper, u32 lower, u32 other) {
      const uint2 u = widen_four<f16, A>(upper), l = widen_four<f16, A>(lower);
      const uint2 o = widen_four<f16, B>(other);
      mma<f16, f16>(acc, u.x, l.x, u.y, l.y, o.x, o.y);
    };
    half(a0, a1, b0);
    half(a2, a3, b1);
  }
}

#undef CK_MMA

}  // namespace ck
