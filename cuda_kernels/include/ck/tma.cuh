// Copies of whole tiles between global and shared memory by TMA, the Tensor Memory Accelerator
// (sm_90).
//
// One thread starts each copy. Coordinates count elements, innermost axis first. What lies outside
// the array loads as zero and is not stored.
#pragma once

#include "ck/barrier.cuh"
#include "ck/cache.cuh"
#include "ck/contract.h"

namespace ck {

// True in one lane of a whole warp, the same each time. Unlike a test of the lane's number, it
// tells the compiler that one thread is running.
CK_INLINE bool elected() {
  u32 chosen;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p; }"
               : "=r"(chosen));
  return chosen;
}

CK_INLINE void prefetch_map(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// The box's bytes count towards `landed`.
CK_INLINE void load_box(u32 to, const TensorMap& map, int column, int row, Barrier landed) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3}], [%4];" ::"r"(to),
      "l"(&map), "r"(column), "r"(row), "r"(landed.address)
      : "memory");
}

// The same for an array of four axes.
CK_INLINE void load_box(u32 to, const TensorMap& map, int4 at, Barrier landed) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3, %4, %5}], [%6];" ::"r"(to),
      "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(landed.address)
      : "memory");
}

// And of five.
CK_INLINE void load_box(u32 to, const TensorMap& map, int column, int4 at, Barrier landed) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3, %4, %5, %6}], [%7];" ::"r"(to),
      "l"(&map), "r"(column), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(landed.address)
      : "memory");
}

// Only for a box that no other block reads: any policy slows those that several do.
CK_INLINE void load_box(u32 to, const TensorMap& map, int column, int row, Barrier landed,
                        ReadOnce policy) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(to),
      "l"(&map), "r"(column), "r"(row), "r"(landed.address), "l"(policy.bits)
      : "memory");
}

// The same, to that address and barrier in each block of the cluster whose bit is set.
CK_INLINE void load_box_for(u16 blocks, u32 to, const TensorMap& map, int column, int row,
                            Barrier landed) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(to),
      "l"(&map), "r"(column), "r"(row), "r"(landed.address), "h"(blocks)
      : "memory");
}

CK_INLINE void load_box_for(u16 blocks, u32 to, const TensorMap& map, int4 at, Barrier landed) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster [%0], [%1, {%2, %3, %4, %5}], [%6], %7;" ::"r"(to),
      "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(landed.address), "h"(blocks)
      : "memory");
}

// Contiguous bytes, which need no map. Their number and both addresses are multiples of 16.
CK_INLINE void load_bytes(u32 to, const void* from, int bytes, Barrier landed) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
      :
      : "r"(to), "l"(from), "r"(bytes), "r"(landed.address)
      : "memory");
}

// Along the innermost axis a store is cut off only at a multiple of 16 bytes.
CK_INLINE void store_box(const TensorMap& map, int column, int row, u32 from) {
  asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3];"
               :
               : "l"(&map), "r"(column), "r"(row), "r"(from)
               : "memory");
}

CK_INLINE void store_box(const TensorMap& map, int4 at, u32 from) {
  asm volatile("cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%0, {%1, %2, %3, %4}], [%5];"
               :
               : "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(from)
               : "memory");
}

// Make a group of this thread's stores since the last one.
CK_INLINE void commit_stores() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Wait until all but the latest `Pending` groups have read their shared memory.
template <int Pending>
CK_INLINE void await_stores() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(Pending) : "memory");
}

// Each thread that has written shared memory calls this before TMA or wgmma reads it.
CK_INLINE void publish_shared() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

}  // namespace ck
