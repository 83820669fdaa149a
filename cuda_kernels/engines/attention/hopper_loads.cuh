// The warps of the Hopper kernel that bring everything in.
#pragma once

#include "attention/hopper_tile.cuh"

namespace ck::attention {

// Keys go one step ahead of values, as they are used.
template <class H>
CK_INLINE void load_operands(const typename H::P::Params& p, typename H::Storage& shared) {
  const Arguments a = arguments_of(p);
  Cursor<1> q_at;
  Cursor<H::kStages> k_at, v_at;
  const auto load = [&](auto& panels, const TensorMap& map, const auto& ring, auto& at, int3 from) {
    ring.await_empty(at);
    if (elected()) {
      ring.full(at.stage).arrive_expecting(sizeof(panels));
      CK_UNROLL
      for (int i = 0; i < H::kPanels; ++i) {
        load_box(shared_address(panels[i]), map, int4{i * H::kPanelColumns, from.x, from.y, from.z},
                 ring.full(at.stage));
      }
    }
    at.advance();
  };
  H::for_each(a, [&](const typename H::Work& work) {
    if (!work.steps) return;
    const Sequence& sequence = work.tile.sequence;
    // Packed keys are named by their sequence's end and their distance back from that, so that the
    // next sequence's lie outside the map and load as zeros. plan.py makes the maps to suit.
    constexpr bool kPacked = kPresent<typename H::P::QueryStart>;
    const int first = work.first_key + kPacked * (a.sizes.keys - sequence.keys);
    const int outer = kPacked ? sequence.first_key + sequence.keys : sequence.index;
    const auto keys = [&](int step) { return int3{first + step * H::kKeys, work.kv_head, outer}; };
    load(shared.k[k_at.stage], p.k_map, shared.k_ring, k_at, keys(0));
    load(shared.q, p.q_map, shared.q_ring, q_at,
         int3{sequence.first_query + work.tile.top, work.head, kPacked ? 0 : sequence.index});
    CK_LOOP
    for (int step = 0; step < work.steps; ++step) {
      if (step + 1 < work.steps)
        load(shared.k[k_at.stage], p.k_map, shared.k_ring, k_at, keys(step + 1));
      load(shared.v[v_at.stage], p.v_map, shared.v_ring, v_at, keys(step));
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
        CK_UNROLL
        for (int i = 0; i < 4; ++i) {
          u32 w[4];
          load_transposed(w, from + swizzled<128>(lane, chunk) + i * 32 * 128);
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
