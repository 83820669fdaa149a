// Asynchronous MMAs of a warpgroup, four neighbouring warps (wgmma, sm_90a).
//
// An MMA is A (64 rows) times the transpose of B (N rows), each 32 bytes deep. Warp `w` holds
// rows 16w to 16w + 15 of the accumulators: for each 8 columns, four numbers laid out as in
// mma.cuh.
#pragma once

#include "ck/mma.cuh"

namespace ck {

// Rows of 128 swizzled bytes in shared memory, starting at a multiple of 1024.
struct SharedMatrix {
  u32 low;  // of the descriptor; the high word is the same for all

  CK_INLINE explicit SharedMatrix(u32 address) : low(address >> 4 & 0x3fff) {}

  // For an operand that lies transposed, with a row for each step of the depth. Its columns past
  // the first 128 bytes are in further panels of such rows.
  CK_INLINE SharedMatrix(u32 address, int panel_bytes)
      : low((address >> 4 & 0x3fff) | panel_bytes << 12) {}

  // Further on by whole groups of 8 rows, and by steps of 32 bytes along the rows.
  CK_INLINE SharedMatrix operator+(int bytes) const {
    SharedMatrix moved = *this;
    moved.low += bytes >> 4;
    return moved;
  }

  CK_INLINE u64 descriptor() const { return u64{1} << 62 | u64{1024 >> 4} << 32 | low; }
};

// Call before the first MMA, and again whenever other instructions have used its registers.
CK_INLINE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

// Make a group of the MMAs since the last one.
CK_INLINE void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Wait for all but the latest `Pending` groups.
template <int Pending>
CK_INLINE void await_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

// Keep the compiler from moving uses of the accumulators across this point, since it cannot know
// that a wait changes them.
template <class T, int Count>
CK_INLINE void pin(T (&acc)[Count]) {
  CK_UNROLL
  for (int i = 0; i < Count; ++i) {
    if constexpr (kSame<T, float>) {
      asm volatile("" : "+f"(acc[i])::"memory");
    } else {
      asm volatile("" : "+r"(acc[i])::"memory");
    }
  }
}

// Warpgroups that only copy give registers up to those that multiply.
template <int Registers>
CK_INLINE void lower_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Registers));
}
template <int Registers>
CK_INLINE void raise_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Registers));
}

// The instruction names each register, so each N and each type has a text of its own.
// clang-format off
#define CK_PLACES_8 "%0,%1,%2,%3,%4,%5,%6,%7"
#define CK_PLACES_16 CK_PLACES_8 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define CK_PLACES_24 CK_PLACES_16 ",%16,%17,%18,%19,%20,%21,%22,%23"
#define CK_PLACES_32 CK_PLACES_24 ",%24,%25,%26,%27,%28,%29,%30,%31"
#define CK_PLACES_40 CK_PLACES_32 ",%32,%33,%34,%35,%36,%37,%38,%39"
#define CK_PLACES_48 CK_PLACES_40 ",%40,%41,%42,%43,%44,%45,%46,%47"
#define CK_PLACES_56 CK_PLACES_48 ",%48,%49,%50,%51,%52,%53,%54,%55"
#define CK_PLACES_64 CK_PLACES_56 ",%56,%57,%58,%59,%60,%61,%62,%63"
#define CK_PLACES_72 CK_PLACES_64 ",%64,%65,%66,%67,%68,%69,%70,%71"
#define CK_PLACES_80 CK_PLACES_72 ",%72,%73,%74,%75,%76,%77,%78,%79"
#define CK_PLACES_88 CK_PLACES_80 ",%80,%81,%82,%83,%84,%85,%86,%87"
#define CK_PLACES_96 CK_PLACES_88 ",%88,%89,%90,%91,%92,%93,%94,%95"
#define CK_PLACES_104 CK_PLACES_96 ",%96,%97,%98,%99,%100,%101,%102,%103"
#define CK_PLACES_112 CK_PLACES_104 ",%104,%105,%106,%107,%108,%109,%110,%111"
#define CK_PLACES_120 CK_PLACES_112 ",%112,%113,%114,%115,%116,%117,%118,%119"
#define CK_PLACES_128 CK_PLACES_120 ",%120,%121,%122,%123,%124,%125,%126,%127"

#define CK_EIGHT(kind, i) kind(acc[i]), kind(acc[i + 1]), kind(acc[i + 2]), kind(acc[i + 3]), \
  kind(acc[i + 4]), kind(acc[i + 5]), kind(acc[i + 6]), kind(acc[i + 7])
#define CK_ACC_8(kind) CK_EIGHT(kind, 0)
#define CK_ACC_16(kind) CK_ACC_8(kind), CK_EIGHT(kind, 8)
#define CK_ACC_24(kind) CK_ACC_16(kind), CK_EIGHT(kind, 16)
#define CK_ACC_32(kind) CK_ACC_24(kind), CK_EIGHT(kind, 24)
#define CK_ACC_40(kind) CK_ACC_32(kind), CK_EIGHT(kind, 32)
#define CK_ACC_48(kind) CK_ACC_40(kind), CK_EIGHT(kind, 40)
#define CK_ACC_56(kind) CK_ACC_48(kind), CK_EIGHT(kind, 48)
#define CK_ACC_64(kind) CK_ACC_56(kind), CK_EIGHT(kind, 56)
#define CK_ACC_72(kind) CK_ACC_64(kind), CK_EIGHT(kind, 64)
#define CK_ACC_80(kind) CK_ACC_72(kind), CK_EIGHT(kind, 72)
#define CK_ACC_88(kind) CK_ACC_80(kind), CK_EIGHT(kind, 80)
#define CK_ACC_96(kind) CK_ACC_88(kind), CK_EIGHT(kind, 88)
#define CK_ACC_104(kind) CK_ACC_96(kind), CK_EIGHT(kind, 96)
#define CK_ACC_112(kind) CK_ACC_104(kind), CK_EIGHT(kind, 104)
#define CK_ACC_120(kind) CK_ACC_112(kind), CK_EIGHT(kind, 112)
#define CK_ACC_128(kind) CK_ACC_120(kind), CK_EIGHT(kind, 120)

#define CK_WGMMA(types, kind, rest, n, count, a_place, b_place, add_place)                    \
  asm volatile("{ .reg .pred add; setp.ne.b32 add, %" #add_place ", 0;"                       \
               "wgmma.mma_async.sync.aligned.m64n" #n types " {" CK_PLACES_##count "},"       \
               "%" #a_place ", %" #b_place ", add" rest "; }"                                 \
               : CK_ACC_##count(kind)                                                        \
               : "l"(a.descriptor()), "l"(b.descriptor()), "r"(int{add}))

#define CK_WGMMA_HELD(types, rest, n, count, a0, a1, a2, a3, b_place, add_place)              \
  asm volatile("{ .reg .pred add; setp.ne.b32 add, %" #add_place ", 0;"                       \
               "wgmma.mma_async.sync.aligned.m64n" #n types " {" CK_PLACES_##count "},"       \
               "{%" #a0 ", %" #a1 ", %" #a2 ", %" #a3 "}, %" #b_place ", add" rest "; }"      \
               : CK_ACC_##count("+f")                                                        \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b.descriptor()), "r"(int{add}))

#define CK_ANY_HELD_WIDTH(...)                                           \
  if constexpr (Count == 8) CK_WGMMA_HELD(__VA_ARGS__, 16, 8, 8, 9, 10, 11, 12, 13); \
  else if constexpr (Count == 16) CK_WGMMA_HELD(__VA_ARGS__, 32, 16, 16, 17, 18, 19, 20, 21); \
  else if constexpr (Count == 32) CK_WGMMA_HELD(__VA_ARGS__, 64, 32, 32, 33, 34, 35, 36, 37); \
  else if constexpr (Count == 40) CK_WGMMA_HELD(__VA_ARGS__, 80, 40, 40, 41, 42, 43, 44, 45); \
  else if constexpr (Count == 48) CK_WGMMA_HELD(__VA_ARGS__, 96, 48, 48, 49, 50, 51, 52, 53); \
  else if constexpr (Count == 64) CK_WGMMA_HELD(__VA_ARGS__, 128, 64, 64, 65, 66, 67, 68, 69); \
  else if constexpr (Count == 72) CK_WGMMA_HELD(__VA_ARGS__, 144, 72, 72, 73, 74, 75, 76, 77); \
  else if constexpr (Count == 80) CK_WGMMA_HELD(__VA_ARGS__, 160, 80, 80, 81, 82, 83, 84, 85); \
  else if constexpr (Count == 96) CK_WGMMA_HELD(__VA_ARGS__, 192, 96, 96, 97, 98, 99, 100, 101); \
  else if constexpr (Count == 128) CK_WGMMA_HELD(__VA_ARGS__, 256, 128, 128, 129, 130, 131, 132, 133); \
  else static_assert(Count < 0, "list this width here")

#define CK_ANY_WIDTH(...)                                                \
  if constexpr (Count == 16) CK_WGMMA(__VA_ARGS__, 32, 16, 16, 17, 18); \
  else if constexpr (Count == 32) CK_WGMMA(__VA_ARGS__, 64, 32, 32, 33, 34); \
  else if constexpr (Count == 48) CK_WGMMA(__VA_ARGS__, 96, 48, 48, 49, 50); \
  else if constexpr (Count == 56) CK_WGMMA(__VA_ARGS__, 112, 56, 56, 57, 58); \
  else if constexpr (Count == 64) CK_WGMMA(__VA_ARGS__, 128, 64, 64, 65, 66); \
  else if constexpr (Count == 72) CK_WGMMA(__VA_ARGS__, 144, 72, 72, 73, 74); \
  else if constexpr (Count == 80) CK_WGMMA(__VA_ARGS__, 160, 80, 80, 81, 82); \
  else if constexpr (Count == 88) CK_WGMMA(__VA_ARGS__, 176, 88, 88, 89, 90); \
  else if constexpr (Count == 96) CK_WGMMA(__VA_ARGS__, 192, 96, 96, 97, 98); \
  else if constexpr (Count == 128) CK_WGMMA(__VA_ARGS__, 256, 128, 128, 129, 130); \
  else static_assert(Count < 0, "list this width here")

#define CK_ANY_MAJOR(types)                                                      \
  if constexpr (MMajor && NMajor) { CK_ANY_WIDTH(types, "+f", ", 1, 1, 1, 1"); } \
  else if constexpr (MMajor) { CK_ANY_WIDTH(types, "+f", ", 1, 1, 1, 0"); }      \
  else if constexpr (NMajor) { CK_ANY_WIDTH(types, "+f", ", 1, 1, 0, 1"); }      \
  else { CK_ANY_WIDTH(types, "+f", ", 1, 1, 0, 0"); }
// clang-format on

// As `wgmma` below, for 16 bits. Either operand may lie transposed, which is M- or N-major.
template <class T, bool MMajor, bool NMajor, int Count>
CK_INLINE void wgmma_16_bits(float (&acc)[Count], SharedMatrix a, SharedMatrix b, bool add) {
  if constexpr (kSame<T, bf16>) {
    CK_ANY_MAJOR("k16.f32.bf16.bf16")
  } else {
    static_assert(kSame<T, f16>);
    CK_ANY_MAJOR("k16.f32.f16.f16")
  }
}

// Start an MMA of 2 · Count columns, which replaces `acc` or is added to them. float means
// TF32.
template <class A, class B, int Count>
CK_INLINE void wgmma(SumOf<A> (&acc)[Count], SharedMatrix a, SharedMatrix b, bool add) {
  static_assert(kSame<A, B> || (kFloat8<A> && kFloat8<B>));
  if constexpr (sizeof(A) == 2) {
    wgmma_16_bits<A, false, false>(acc, a, b, add);
  } else if constexpr (kSame<A, float>) {
    CK_ANY_WIDTH("k8.f32.tf32.tf32", "+f", ", 1, 1");
  } else if constexpr (kSame<A, i8>) {
    CK_ANY_WIDTH("k32.s32.s8.s8", "+r", "");
  } else if constexpr (kSame<A, e4m3> && kSame<B, e4m3>) {
    CK_ANY_WIDTH("k32.f32.e4m3.e4m3", "+f", ", 1, 1");
  } else if constexpr (kSame<A, e4m3>) {
    CK_ANY_WIDTH("k32.f32.e4m3.e5m2", "+f", ", 1, 1");
  } else if constexpr (kSame<B, e4m3>) {
    CK_ANY_WIDTH("k32.f32.e5m2.e4m3", "+f", ", 1, 1");
  } else {
    CK_ANY_WIDTH("k32.f32.e5m2.e5m2", "+f", ", 1, 1");
  }
}

// The same with A in four registers, laid out as in mma.cuh, which must not change until the
// MMA has been waited for. A 16-bit B lies transposed unless it is `KMajor`; the hardware cannot do
// that for 8 bits.
template <class T, bool KMajor = false, int Count>
CK_INLINE void wgmma_held(float (&acc)[Count], const u32* a, SharedMatrix b, bool add) {
  if constexpr (KMajor && kSame<T, bf16>) {
    CK_ANY_HELD_WIDTH("k16.f32.bf16.bf16", ", 1, 1, 0");
  } else if constexpr (KMajor && kSame<T, f16>) {
    CK_ANY_HELD_WIDTH("k16.f32.f16.f16", ", 1, 1, 0");
  } else if constexpr (kSame<T, bf16>) {
    CK_ANY_HELD_WIDTH("k16.f32.bf16.bf16", ", 1, 1, 1");
  } else if constexpr (kSame<T, f16>) {
    CK_ANY_HELD_WIDTH("k16.f32.f16.f16", ", 1, 1, 1");
  } else {
    static_assert(kSame<T, e4m3>);
    CK_ANY_HELD_WIDTH("k32.f32.e4m3.e4m3", ", 1, 1");
  }
}

}  // namespace ck
