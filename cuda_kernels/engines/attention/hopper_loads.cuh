// The warps of the Hopper kernel that bring everything in.
#pragma once

#include "attention/hopper_tile.cuh"
#include "attention/loader.cuh"

namespace ck::attention {

// Where a step's keys are in the tensor maps. Those past the sequence's end must load as zeros.
template <class H>
class EvenKeys {
 public:
  CK_INLINE EvenKeys(const Arguments& a, const typename H::Work& work, int step) {
    // Packed keys are named by their sequence's end and their distance back from that, so that the
    // next sequence's lie outside the map. planner.py makes the maps to suit.
    constexpr bool kPacked = kPresent<typename H::P::QueryStart>;
    const Sequence& sequence = work.tile.sequence;
    const int first = work.first_key + kPacked * (a.sizes.keys - sequence.keys);
    at_ = {first + step * H::kKeys, work.kv_head,
           kPacked ? sequence.first_key + sequence.keys : sequence.index};
  }

  CK_INLINE void load(const Arguments&, u32 to, const TensorMap& map, Barrier full, bool) const {
    if (!elected()) return;
    full.arrive_expecting(H::kPanels * H::kKeys * 128);
    CK_UNROLL
    for (int i = 0; i < H::kPanels; ++i)
      load_box(to + i * H::kKeys * 128, map, int4{i * H::kPanelColumns, at_.x, at_.y, at_.z}, full);
  }

 private:
  int3 at_;
};

// The same in a paged cache. A step's keys come in boxes that lie within a page, which the lanes of
// all four loading warps share out. A page's slots are named like packed keys, so that unused ones,
// which may hold NaN, lie outside the map.
template <class H>
class PagedKeys {
 public:
  CK_INLINE PagedKeys(const Arguments& a, const typename H::Work& work, int step)
      : key_(work.first_key + step * H::kKeys + first(a, threadIdx.x % 32)),
        slot_(a, work.tile.sequence, key_,
              first(a, threadIdx.x % 32) < H::kKeys && step < work.steps ? work.tile.sequence.keys
                                                                         : 0),
        used_(min(work.tile.sequence.keys - key_ + slot_.offset, int(a.sizes.page_size.value))),
        kv_head_(work.kv_head) {}

  CK_INLINE void load(const Arguments& a, u32 to, const TensorMap& map, Barrier full,
                      bool of_keys) const {
    const int lane = threadIdx.x % 32, box = a.sizes.box;
    const bool valid = slot_.exists && static_cast<u64>(i64{slot_.page}) < a.sizes.pages;
    // The map's origin lies before the cache, where TMA faults on a box that has no element inside.
    // So the warp fills those itself: values with zeros, and the keys of a bad page with NaN.
    const bool filled = !valid && (of_keys ? slot_.exists : first(a, lane) < H::kKeys);
    if (u32 lanes = __ballot_sync(kAllLanes, filled)) {
      const u32 word = of_keys ? ~0u : 0, words[4] = {word, word, word, word};
      CK_LOOP
      for (; lanes; lanes &= lanes - 1) {
        const u32 start = to + first(a, __ffs(lanes) - 1) * 128;
        CK_LOOP
        for (int at = 16 * lane; at < box * 128; at += 512) {
          CK_UNROLL
          for (int i = 0; i < H::kPanels; ++i) store_shared(start + i * H::kKeys * 128 + at, words);
        }
      }
      publish_shared();
    }
    const int loaded = __popc(__ballot_sync(kAllLanes, valid));
    __syncwarp();
    if (lane == 0) full.arrive_expecting(loaded * H::kPanels * box * 128);
    if (valid) {
      const int4 at{slot_.offset + int(a.sizes.page_size.value) - used_, used_, kv_head_,
                    int(slot_.page)};
      CK_UNROLL
      for (int i = 0; i < H::kPanels; ++i)
        load_box(to + (i * H::kKeys + first(a, lane)) * 128, map, i * H::kPanelColumns, at, full);
    }
    __syncwarp();
  }

 private:
  // Of a lane's box, within the step.
  static CK_INLINE int first(const Arguments& a, int lane) {
    return (4 * lane + threadIdx.x / 32) * a.sizes.box;
  }

  int key_;
  Slot<typename H::P> slot_;
  int used_, kv_head_;
};

// Keys go one step ahead of values, as they are used, and pages are looked up one more ahead.
template <class H>
CK_INLINE void load_operands(const typename H::P::Params& p, typename H::Storage& shared) {
  using Keys = Either<H::P::kPaged, PagedKeys<H>, EvenKeys<H>>;
  const Arguments a = arguments_of(p);
  Cursor<1> q_at;
  Cursor<H::kStages> k_at, v_at;
  const auto load_keys = [&](const Keys& keys) {
    shared.k_ring.await_empty(k_at);
    keys.load(a, shared_address(shared.k[k_at.stage]), p.k_map, shared.k_ring.full(k_at.stage),
              true);
    k_at.advance();
  };
  H::for_each(a, [&](const typename H::Work& work) {
    if (!work.steps) return;
    Keys now(a, work, 0), next(a, work, 1);
    load_keys(now);
    const bool loads_queries = !H::P::kPaged || threadIdx.x < 32;
    if (loads_queries) shared.q_ring.await_empty(q_at);
    if (loads_queries && elected()) {
      const Sequence& sequence = work.tile.sequence;
      const int outer = kPresent<typename H::P::QueryStart> ? 0 : sequence.index;
      const Barrier full = shared.q_ring.full(0);
      full.arrive_expecting(H::kPanels * H::pack(a.sizes) * H::span(a.sizes) * 128);
      CK_UNROLL
      for (int i = 0; i < H::kPanels; ++i) {
        load_box(shared_address(shared.q[i]), p.q_map,
                 int4{i * H::kPanelColumns, work.head, sequence.first_query + work.tile.top, outer},
                 full);
      }
    }
    q_at.advance();
    CK_LOOP
    for (int step = 0; step < work.steps; ++step, v_at.advance()) {
      const Keys later(a, work, step + 2);
      if (step + 1 < work.steps) load_keys(next);
      shared.v_ring.await_empty(v_at);
      now.load(a, shared_address(shared.v[v_at.stage]), p.v_map, shared.v_ring.full(v_at.stage),
               false);
      now = next, next = later;
    }
  });
}

// wgmma needs 8-bit values with a row for each column. Within each 16 keys, word `t` of such a row
// gets keys 2t, 2t + 1, 2t + 8 and 2t + 9, since those are the weights that lane `t` holds.
template <class H>
CK_INLINE void transpose_values(const Arguments& a, typename H::Storage& shared, int helper) {
  const int lane = threadIdx.x % 32;
  // A lane's word has two columns of two keys. Its two stores take them in an order that spreads
  // the eight rows of each store over all banks.
  const u32 first = lane < 16 ? 0x6420 : 0x7531, second = first ^ 0x1111;
  const int column = lane % 8 * 2 + (lane % 8 / 4 ^ lane / 8 % 2);
  Cursor<H::kStages> at;
  H::for_each(a, [&](const typename H::Work& work) {
    CK_LOOP
    for (int step = 0; step < work.steps; ++step, at.advance()) {
      const u32 from = shared_address(shared.v[at.stage]);
      const u32 to = shared_address(shared.v[H::kStages + at.stage]);
      shared.v_ring.await_full(at);
      shared.transposed_ring.await_empty(at);
      CK_LOOP
      for (int chunk = helper; chunk < H::kDim / 16; chunk += 3) {
        const u32 panel = from + (H::kPanels > 1 ? chunk / 8 * H::kKeys * 128 : 0);
        CK_UNROLL
        for (int i = 0; i < 4; ++i) {
          u32 w[4];
          load_transposed(
              w, panel + swizzled<128>(lane, H::kPanels > 1 ? chunk % 8 : chunk) + i * 32 * 128);
          const u32 turned[4] = {__byte_perm(w[0], w[1], first), __byte_perm(w[0], w[1], second),
                                 __byte_perm(w[2], w[3], first), __byte_perm(w[2], w[3], second)};
          store_matrices(to + swizzled<128>(column, 2 * i + lane / 16) + chunk * 16 * 128, turned);
        }
      }
      publish_shared();
      arrive_as_warp(shared.transposed_ring.full(at.stage));
      arrive_as_warp(shared.v_ring.empty(at.stage));
    }
  });
}

}  // namespace ck::attention
