// What every kernel starts from: the architecture, and the start of a grid.
#pragma once

// The build helper sets this lower than the real one to run an older GPU's code on a newer GPU.
#ifndef CK_ARCH
#define CK_ARCH __CUDA_ARCH__
#endif

#define CK_INLINE __device__ __forceinline__
#define CK_UNROLL _Pragma("unroll")
#define CK_LOOP _Pragma("unroll 1")

namespace ck {

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i8 = signed char;
using i16 = short;
using i32 = int;
using i64 = long long;

constexpr u32 kAllLanes = 0xffffffffu;

template <class A, class B>
constexpr bool kSame = false;
template <class A>
constexpr bool kSame<A, A> = true;

template <bool First, class A, class B>
struct Chosen {
  using Type = A;
};
template <class A, class B>
struct Chosen<false, A, B> {
  using Type = B;
};
template <bool First, class A, class B>
using Either = typename Chosen<First, A, B>::Type;

constexpr int least(int a, int b) { return a < b ? a : b; }
constexpr int most(int a, int b) { return a < b ? b : a; }

CK_INLINE float infinity() { return __int_as_float(0x7f800000); }
CK_INLINE float not_a_number() { return __int_as_float(0x7fffffff); }

// Call before the first load or store of global memory. With programmatic dependent launch (PDL) a
// kernel may start while the one ahead is ending, which hides most of the gap between two launches.
CK_INLINE void await_earlier_kernels() {
#if CK_ARCH >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

CK_INLINE u32 shared_address(const void* pointer) {
  return static_cast<u32>(__cvta_generic_to_shared(pointer));
}

}  // namespace ck
