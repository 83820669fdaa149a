// The small float types, conversions between all element types, and quick arithmetic.
//
// These stand in for cuda_fp16.h and its kin, which NVRTC's wheel does not ship.
#pragma once

#include "ck/arch.cuh"

namespace ck {

struct f16 {
  u16 bits;
};
struct bf16 {
  u16 bits;
};
struct e4m3 {
  u8 bits;
};
struct e5m2 {
  u8 bits;
};
struct boolean {
  u8 bits;
};

template <class T>
constexpr bool kSmallFloat = kSame<T, f16> || kSame<T, bf16> || kSame<T, e4m3> || kSame<T, e5m2>;

// Upcasting is exact. It gives the type that an element is computed in.
template <class T>
CK_INLINE T widen(T x) {
  return x;
}
CK_INLINE u8 widen(boolean x) { return x.bits != 0; }
CK_INLINE float widen(bf16 x) { return __uint_as_float(u32{x.bits} << 16); }
CK_INLINE float widen(f16 x) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
  return wide;
}
CK_INLINE float widen(e5m2 x) { return widen(f16{static_cast<u16>(x.bits << 8)}); }
CK_INLINE float widen(e4m3 x) {
#if CK_ARCH >= 890
  u32 halves;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(u16{x.bits}));
  return widen(f16{static_cast<u16>(halves)});
#else
  const u32 size = x.bits & 0x7f;
  const f16 scaled{static_cast<u16>((x.bits & 0x80) << 8 | size << 7)};
  return size == 0x7f ? not_a_number() : 256.0f * widen(scaled);
#endif
}

// 2^x to two last places, flushed to zero below the normal range.
CK_INLINE float quick_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// 1 / x to one last place, for x and the result in the normal range.
CK_INLINE float quick_inverse(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// One instruction. PTX promises 2^-11 of the result; the tests hold an H100 to much less.
CK_INLINE float quick_tanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

constexpr float kLog2E = 1.44269504f;

// Round to nearest even and saturate, for GPUs without the instruction.
template <int Mantissa, int Bias>
CK_INLINE u32 float8_bits(float x, float largest) {
  constexpr int kDropped = 23 - Mantissa;
  const float size = fminf(fabsf(x), largest);
  const u32 bits = __float_as_uint(size);
  const u32 rounded = (bits + (1u << (kDropped - 1)) - 1 + (bits >> kDropped & 1)) >> kDropped;
  // Adding a number whose last place is the smallest subnormal leaves the answer in the low bits.
  const float carrier = __uint_as_float((127 + 1 - Bias + kDropped) << 23);
  const u32 subnormal = __float_as_uint(__fadd_rn(size, carrier)) & 0xff;
  const u32 code = bits < (128u - Bias) << 23 ? subnormal : rounded - ((127 - Bias) << Mantissa);
  return x != x ? 0x7f : code | (__float_as_uint(x) >> 24 & 0x80);
}

CK_INLINE u32 bf16_bits(float x) {
  const u32 bits = __float_as_uint(x);
  return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

// The bits of two small floats side by side, `low` first.
template <class T>
CK_INLINE u32 narrow_pair(float low, float high) {
  u32 pair;
  u16 half;
  if constexpr (kSame<T, f16> && CK_ARCH >= 800) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else if constexpr (kSame<T, f16>) {
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half) : "f"(high));
    pair = u32{half} << 16;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half) : "f"(low));
    pair |= half;
  } else if constexpr (kSame<T, bf16> && CK_ARCH >= 800) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else if constexpr (kSame<T, bf16>) {
    pair = bf16_bits(high) << 16 | bf16_bits(low);
  } else if constexpr (kSame<T, e4m3> && CK_ARCH >= 890) {
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(half) : "f"(high), "f"(low));
    pair = half;
  } else if constexpr (kSame<T, e4m3>) {
    pair = float8_bits<3, 7>(high, 448.0f) << 8 | float8_bits<3, 7>(low, 448.0f);
  } else if constexpr (CK_ARCH >= 890) {
    asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(half) : "f"(high), "f"(low));
    pair = half;
  } else {
    pair = float8_bits<2, 15>(high, 57344.0f) << 8 | float8_bits<2, 15>(low, 57344.0f);
  }
  return pair;
}

// Convert an upcast number to the element type T, as `cast` documents.
template <class T, class From>
CK_INLINE T narrow(From x) {
  constexpr bool kFromFloat = kSame<From, float> || kSame<From, double>;
  if constexpr (kSame<T, boolean>) {
    return T{x != 0};
  } else if constexpr (kSmallFloat<T>) {
    return T{static_cast<decltype(T::bits)>(narrow_pair<T>(static_cast<float>(x), 0.0f))};
  } else if constexpr (kSame<T, float> || kSame<T, double> || !kFromFloat) {
    return static_cast<T>(x);
  } else if constexpr (sizeof(T) >= 4) {
    return x != x ? T{0} : static_cast<T>(x);  // the hardware saturates
  } else {
    constexpr int kLeast = static_cast<T>(-1) < T{1} ? -(1 << (8 * sizeof(T) - 1)) : 0;
    constexpr int kMost = kLeast + (1 << 8 * sizeof(T)) - 1;
    return static_cast<T>(min(max(narrow<int>(x), kLeast), kMost));
  }
}

}  // namespace ck
