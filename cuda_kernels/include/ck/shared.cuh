// Tiles in shared memory: their layout, and moving them to and from the tensor cores' registers.
#pragma once

#include "ck/cache.cuh"

namespace ck {

// The kernel's dynamic shared memory. In a kernel that declares no other, it is aligned for any
// swizzle.
template <class Storage>
CK_INLINE Storage& dynamic_shared() {
  extern __shared__ __align__(1024) char aligned_bytes[];
  return *reinterpret_cast<Storage*>(aligned_bytes);
}

// Where a 16-byte chunk lies in a tile with rows of 32, 64 or 128 bytes. Chunks are permuted as TMA
// and wgmma expect, so that the same chunk of eight rows takes all the banks.
template <int RowBytes>
CK_INLINE u32 swizzled(u32 row, u32 chunk) {
  return row * RowBytes + (chunk ^ row * RowBytes / 128 % (RowBytes / 16)) * 16;
}

CK_INLINE void store_shared(u32 to, const u32* words) {
  asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(to), "r"(words[0]), "r"(words[1]),
               "r"(words[2]), "r"(words[3])
               : "memory");
}

// Four matrices of 8 rows by 16 bytes. Lane `l` names row `l % 8` of matrix `l / 8`, and holds
// word `l % 4` of row `l / 4` of each.
CK_INLINE void load_matrices(u32* words, u32 row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(row)
               : "memory");
}

// The same, each transposed as a matrix of 16-bit elements.
CK_INLINE void load_transposed(u32* words, u32 row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(row)
               : "memory");
}

// From sm_90.
CK_INLINE void store_matrices(u32 row, const u32* words) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row),
               "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
               : "memory");
}

// Start to copy `bytes` from an aligned address, and fill the chunk up with zeros (from sm_80).
CK_INLINE void copy_chunk(u32 to, const char* from, int bytes) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
               "r"(bytes)
               : "memory");
}

// The same for 4 bytes.
CK_INLINE void copy_word(u32 to, const char* from, int bytes) {
  asm volatile("cp.async.ca.shared.global.L2::128B [%0], [%1], 4, %2;" ::"r"(to), "l"(from),
               "r"(bytes)
               : "memory");
}

// Before 13.4, NVRTC may compile a cp.async that has a cache policy into an LDGSTS whose descriptor
// register nothing writes. It does where the shared address has a term that is known as uniform, so
// pass one from `hidden`. Only the compilers on which that has run take the policy.
constexpr int kCompiler = 100 * __CUDACC_VER_MAJOR__ + __CUDACC_VER_MINOR__;
constexpr bool kCopiesTakePolicies =
    kCompiler >= 1304 || (__CUDA_ARCH__ == 900 && kCompiler <= 1300);

// The same number, of which the compiler then knows nothing. The whole warp must call this.
CK_INLINE u32 hidden(u32 value) { return __shfl_sync(kAllLanes, value, threadIdx.x % 32); }

// As `copy_chunk`, for a chunk that is whole, or else all zeros. This takes fewer instructions.
// `Once` means that it will not be read again soon.
template <bool Once>
CK_INLINE void copy_whole_chunk(u32 to, const char* from, u32 exists) {
  if constexpr (Once && kCopiesTakePolicies) {
    asm volatile(
        "{ .reg .pred absent; setp.eq.b32 absent, %2, 0;"
        "  cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, absent, %3; }" ::"r"(
            to),
        "l"(from), "r"(exists), "l"(ReadOnce{}.bits)
        : "memory");
  } else {
    asm volatile(
        "{ .reg .pred absent; setp.eq.b32 absent, %2, 0;"
        "  cp.async.cg.shared.global.L2::128B [%0], [%1], 16, absent; }" ::"r"(to),
        "l"(from), "r"(exists)
        : "memory");
  }
}

// Make a group of this thread's copies since the last one.
CK_INLINE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Wait for all but the latest `Pending` groups.
template <int Pending>
CK_INLINE void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}

}  // namespace ck
