// NumPy's functions of numbers, for fused code. Floats are within a few last places of the result,
// over the whole range, in fewer instructions than CUDA's own where those would outlast the memory.
#pragma once

#include "ck/pack.cuh"

namespace ck::math {

template <class T>
constexpr bool kReal = kSame<T, float> || kSame<T, double>;
template <class T>
constexpr bool kSigned = T(-1) < T(0);
// Integers wrap, so their arithmetic is done in this.
template <class T>
using Bits = Either<sizeof(T) == 8, u64, u32>;

// A number argument, whose bits stand in place of an address.
template <class T>
CK_INLINE T number(u64 bits) {
  return static_cast<T>(__longlong_as_double(bits));
}

template <class T, bool Aligned>
CK_INLINE auto element_at(i64 address) {
  const char* const from = reinterpret_cast<const char*>(address);
  __builtin_assume(__isGlobal(from));
  return widen(load_element<T, Aligned>(from));
}

// A value as floats: itself, or else its bits, in two parts if it has 64.
template <int Part, class T>
CK_INLINE float word(T value) {
  if constexpr (kSame<T, float>) return value;
  if constexpr (sizeof(T) == 8) return __uint_as_float(same_bits<u64>(value) >> 32 * Part);
  return __int_as_float(value);
}

template <class T>
CK_INLINE T from_words(float low, float high = 0.0f) {
  if constexpr (kSame<T, float>) return low;
  if constexpr (sizeof(T) == 8) return same_bits<T>(float2{low, high});
  return static_cast<T>(__float_as_int(low));
}

// One of the two elements that were loaded as an integer of twice their size.
template <class T, int Which, class Pair>
CK_INLINE auto of_pair(Pair pair) {
  using Half = Either<sizeof(T) == 4, u32, Either<sizeof(T) == 2, u16, u8>>;
  return widen(same_bits<T>(static_cast<Half>(pair >> 8 * sizeof(T) * Which)));
}

// Exact where the quotient is a float, and otherwise nearly always the nearest one. Half of it
// depends on `b` alone, and so is done once for a row that shares its divisor.
CK_INLINE float divide(float a, float b) {
  const float scale = fabsf(b) > 0x1p100f ? 0x1p-50f : fabsf(b) < 0x1p-100f ? 0x1p50f : 1.0f;
  a = __fmul_rn(a, scale), b = __fmul_rn(b, scale);
  const float inverse = quick_inverse(b), rough = __fmul_rn(a, inverse);
  const float rest = fmaf(-rough, b, a);
  return (fabsf(rough) < infinity()) & (fabsf(rest) > 0.0f) ? fmaf(rest, inverse, rough) : rough;
}
CK_INLINE double divide(double a, double b) { return a / b; }

// One Newton step, as in CUDA's own, but with no branch to keep elements apart.
CK_INLINE float sqrt(float x) {
  const bool tiny = x < 0x1p-100f;
  const float y = tiny ? x * 0x1p50f : x;
  float inverse;
  asm("rsqrt.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(y));
  const float rough = __fmul_rn(y, inverse),
              root = fmaf(fmaf(-rough, rough, y), 0.5f * inverse, rough);
  return x + fabsf(x) == x ? x : tiny ? root * 0x1p-25f : root;  // zero and infinity stay
}
CK_INLINE double sqrt(double x) { return ::sqrt(x); }

template <class T>
CK_INLINE T remainder(T a, T b) {
  if constexpr (kReal<T>) {
    const T rest = fmod(a, b);
    return rest == 0 ? copysign(T(0), b) : (rest < 0) != (b < 0) && b != 0 ? rest + b : rest;
  } else {
    if (b > 0 && (b & b - 1) == 0) return a & b - 1;
    if (b == 0 || (kSigned<T> && b == T(-1))) return 0;
    const T rest = a % b;
    return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
  }
}

template <class T>
CK_INLINE T floor_divide(T a, T b) {
  if constexpr (kReal<T>) {
    const T rest = fmod(a, b), whole = rint((a - rest) / b) - (rest != 0 && (rest < 0) != (b < 0));
    return b == 0 ? a / b : whole == 0 ? copysign(T(0), a / b) : whole;
  } else {
    if (b > 0 && (b & b - 1) == 0) return a >> __popcll(b - 1);
    if (b == 0 || (kSigned<T> && b == T(-1))) return b == 0 ? 0 : -Bits<T>(a);
    return a / b - (a % b != 0 && (a < 0) != (b < 0));
  }
}

// A NaN wins.
template <class T>
CK_INLINE T maximum(T a, T b) {
#if CK_ARCH >= 800
  if constexpr (kSame<T, float>) {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
  }
#endif
  if constexpr (kReal<T>) return a != a || b != b ? T(not_a_number()) : fmax(a, b);
  return a > b ? a : b;
}

template <class T>
CK_INLINE T minimum(T a, T b) {
#if CK_ARCH >= 800
  if constexpr (kSame<T, float>) {
    asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
  }
#endif
  if constexpr (kReal<T>) return a != a || b != b ? T(not_a_number()) : fmin(a, b);
  return a < b ? a : b;
}

template <class T>
CK_INLINE T sign(T x) {
  return x > 0 ? T(1) : x < 0 ? T(-1) : x == 0 ? T(0) : x;
}

template <class T>
CK_INLINE T left_shift(T a, T b) {
  return u64(b) < 8 * sizeof(T) ? Bits<T>(a) << b : 0;
}

template <class T>
CK_INLINE T right_shift(T a, T b) {
  return u64(b) < 8 * sizeof(T) ? a >> b : -(a < 0);
}

// A negative power loses its fraction.
template <class T>
CK_INLINE T whole_power(T base, T exponent) {
  if (exponent < 0 && base != 1 && base != T(-1)) return 0;
  Bits<T> result = 1, factor = base;
  CK_LOOP
  for (Bits<T> left = exponent < 0 ? exponent & 1 : exponent; left; left >>= 1, factor *= factor)
    result *= left & 1 ? factor : 1;
  return result;
}

// The hardware's logarithm has an absolute error, which shows near 1. There, log(1 + t) is this
// fit for t within 1/4, whose relative error is 2.7e-7.
CK_INLINE float log_near_one(float t) {
  constexpr float kFit[] = {-0.179109388f, 0.199584513f,  -0.249702555f,
                            0.333336616f,  -0.500001043f, 1.0f};
  float sum = 0.155860359f;
  CK_UNROLL
  for (int i = 0; i < 6; ++i) sum = fmaf(sum, t, kFit[i]);
  return sum * t;
}

constexpr float kLn2 = 0.693147181f;

CK_INLINE float log(float x) {
  const float near = log_near_one(x - 1.0f), far = __log2f(x) * kLn2;
  return fabsf(x - 1.0f) < 0.25f ? near : far;
}
CK_INLINE float log2(float x) {
  const float near = log_near_one(x - 1.0f) * kLog2E, far = __log2f(x);
  return fabsf(x - 1.0f) < 0.25f ? near : far;
}
CK_INLINE float log1p(float x) {
  float far;
  asm("lg2.approx.ftz.f32 %0, %1;" : "=f"(far) : "f"(1.0f + x));
  const float near = log_near_one(x);
  return fabsf(x) < 0.25f ? near : far * kLn2;
}
CK_INLINE double log(double x) { return ::log(x); }
CK_INLINE double log2(double x) { return ::log2(x); }
CK_INLINE double log1p(double x) { return ::log1p(x); }

template <class T>
CK_INLINE T logaddexp(T a, T b) {
  const T apart = a == b ? T(0) : -fabs(a - b);  // equal infinities too
  return maximum(a, b) + math::log1p(exp(apart));
}

template <class T>
CK_INLINE T sigmoid(T x) {
  const T small = exp(-fabs(x)), above = x < 0 ? small : T(1);
  if constexpr (kSame<T, float>) return above * quick_inverse(1.0f + small);
  return above / (1 + small);
}

// Its relative error is 2e-7 for each power of two that the result is from 1.
CK_INLINE float quick_power(float x, float y) {
  const float size = y == 0.0f || fabsf(x) == 1.0f ? 1.0f : exp2f(y * log2(fabsf(x)));
  const bool whole = rintf(y) == y, odd = whole && rintf(0.5f * y) != 0.5f * y;
  return !whole && x < 0.0f && x > -infinity() ? not_a_number() : odd ? copysignf(size, x) : size;
}

// The bits of 1 / π, after a word of zeros.
__device__ const u32 kInversePi[] = {0,          0x517cc1b7, 0x27220a94, 0xfe13abe8,
                                     0xfa9a6ee0, 0x6db14acc, 0x9e21c820, 0xff28b1d5};

// x / π modulo 2 in units of 2^-63, for x beyond 2^16 (Payne and Hanek). CUDA's own keeps a table
// on the stack, which would look like a spill.
inline __device__ __noinline__ u64 half_turns(float x) {
  const u32 bits = __float_as_uint(x), first = (bits >> 23 & 255) - 119;
  const u64 whole = bits & 0x7fffff | 0x800000;
  const auto word = [&](int i) {
    return u64{__funnelshift_l(kInversePi[first / 32 + i + 1], kInversePi[first / 32 + i], first)};
  };
  const u64 size = (whole * word(0) << 32) + whole * word(1) + (whole * word(2) >> 32);
  return x < 0.0f ? -size : size;
}

// Whole half turns are taken off with π / 2 in three parts, and a fit gives the sine of the rest.
template <bool Cosine>
CK_INLINE float wave(float x) {
  float halves = __fadd_rn(fmaf(x, 0.318309886f, Cosine ? 0.5f : 0.0f), 0x1.8p23f);
  const float quarters = fmaf(halves - 0x1.8p23f, 2.0f, Cosine ? -1.0f : 0.0f);
  float rest = fmaf(quarters, -0x1.921fb6p+0f, x);
  rest = fmaf(quarters, 0x1.ee59dap-50f, fmaf(quarters, 0x1.777a5cp-25f, rest));
  if (__builtin_expect(fabsf(x) > 65536.0f, false)) {
    const u64 turns = half_turns(x) + (u64{Cosine} << 62);
    halves = __uint_as_float(turns + (u64{1} << 62) >> 63);
    rest = fmaf(static_cast<float>(static_cast<i64>(turns << 1)), 0x1.921fb6p-63f, x - x);
  }
  constexpr float kFit[] = {2.75338787e-06f, -0.000198410513f, 0.00833333262f, -0.166666667f, 1.0f};
  float sum = -2.40221742e-08f;
  CK_UNROLL
  for (int i = 0; i < 5; ++i) sum = fmaf(sum, rest * rest, kFit[i]);
  return __uint_as_float(__float_as_uint(sum * rest) ^ __float_as_uint(halves) << 31);
}
template <bool Cosine>
CK_INLINE double wave(double x) {
  return Cosine ? cos(x) : sin(x);
}

// A reduction of T by `F`, in the form that reduce.cuh takes: its state is only T's bits.
template <class T, class F>
struct Reduction {
  using Value = Either<(sizeof(T) < 4), int, T>;
  using State = Either<sizeof(T) == 8, float2, float>;

  Value neutral;
  F f;

  CK_INLINE State identity() const { return same_bits<State>(neutral); }
  CK_INLINE State combine(State a, State b) const { return state(f(value(a), value(b))); }
  static CK_INLINE State state(T value) { return same_bits<State>(Value(value)); }
  static CK_INLINE T value(State state) { return T(same_bits<Value>(state)); }
};

template <class T, class F>
CK_INLINE Reduction<T, F> reduction(T neutral, F f) {
  return {neutral, f};
}

}  // namespace ck::math
