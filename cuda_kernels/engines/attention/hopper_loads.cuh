// The warps of the Hopper kernel that bring everything in.
#pragma once

#include "attention/hopper_pages.cuh"
#include "attention/hopper_scheduler.cuh"

namespace ck::attention {

template <class H>
CK_INLINE void load_queries(const typename H::P::Params& p, typename H::Storage& shared,
                            Cursor<1>& at, const Work& work) {
  shared.q_ring.await_empty(at);
  at.advance();
  if (!elected()) return;
  const Sequence& sequence = work.tile.sequence;
  const int outer = H::P::kPacked ? 0 : sequence.index;
  const Barrier full = shared.q_ring.full(0);
  full.arrive_expecting(H::kPanels * H::pack(p.sizes) * H::span(p.sizes) * 128);
  CK_UNROLL
  for (int i = 0; i < H::kPanels; ++i) {
    load_box(shared_address(shared.q[i]), p.q_map,
             int4{i * H::kPanelColumns, work.head, sequence.first_query + work.tile.top, outer},
             full);
  }
}

// For one warp. Keys go one step ahead of values, as they are used.
template <class H>
CK_INLINE void load_even_operands(const typename H::P::Params& p, typename H::Storage& shared) {
  Cursor<1> q_at;
  Cursor<H::kStages> k_at, v_at;
  for_each_tile<H>(p, shared, true, [&](const Work& work) {
    if (!work.steps) return;
    // Keys past the sequence's end must load as zeros. So packed ones are named by that end and
    // their distance back from it, and the next sequence's lie outside the map; see planner.py.
    const Sequence& sequence = work.tile.sequence;
    const int shift = H::P::kPacked * (p.sizes.keys - sequence.keys);
    const int outer = H::P::kPacked ? sequence.first_key + sequence.keys : sequence.index;
    const auto load = [&](const auto& tiles, const auto& ring, auto& at, const TensorMap& map,
                          int step) {
      const int key = H::steps_of(work).key(p.sizes, step) + shift;
      constexpr int kPanels = sizeof(tiles[0]) / sizeof(tiles[0][0]);
      ring.await_empty(at);
      if (elected()) {
        ring.full(at.stage).arrive_expecting(kPanels * H::kKeys * 128);
        CK_UNROLL
        for (int i = 0; i < kPanels; ++i) {
          load_box(shared_address(tiles[at.stage][i]), map,
                   int4{i * H::kPanelColumns, key, work.kv_head, outer}, ring.full(at.stage));
        }
      }
      at.advance();
    };
    load(shared.k, shared.k_ring, k_at, p.k_map, 0);
    load_queries<H>(p, shared, q_at, work);
    CK_LOOP
    for (int step = 0; step < work.steps; ++step) {
      if (step + 1 < work.steps) load(shared.k, shared.k_ring, k_at, p.k_map, step + 1);
      load(shared.v, shared.v_ring, v_at, p.v_map, step);
    }
  });
}

// For four warps. The second loads the queries, since the first draws the tiles.
template <class H>
CK_INLINE void load_paged_operands(const typename H::P::Params& p, typename H::Storage& shared,
                                   int warp) {
  Cursor<1> q_at;
  PageRing<H> own(shared, warp);
  for_each_tile<H>(p, shared, warp == 0, [&](const Work& work) {
    if (!work.steps) return;
    const auto queries = [&] {
      if (warp == 1) load_queries<H>(p, shared, q_at, work);
    };
    if constexpr (H::kGathers) {
      gather_pages<H>(p, own, work, queries);
    } else {
      load_pages<H>(p, own, work, queries);
    }
  });
}

// wgmma needs 8-bit values with a row for each column. Within each 16 keys, word `t` of such a row
// gets keys 2t, 2t + 1, 2t + 8 and 2t + 9, since those are the weights that lane `t` holds.
template <class H>
CK_INLINE void transpose_values(const typename H::P::Params& p, typename H::Storage& shared,
                                int helper) {
  const int lane = threadIdx.x % 32;
  // A lane's word has two columns of two keys. Its two stores take them in an order that spreads
  // the eight rows of each store over all banks.
  const u32 first = lane < 16 ? 0x6420 : 0x7531, second = first ^ 0x1111;
  const int column = lane % 8 * 2 + (lane % 8 / 4 ^ lane / 8 % 2);
  Cursor<H::kStages> at;
  for_each_tile<H>(p, shared, false, [&](const Work& work) {
    CK_LOOP
    for (int step = 0; step < work.steps; ++step, at.advance()) {
      const u32 from = shared_address(shared.v[at.stage]);
      const u32 to = shared_address(shared.v[H::kStages + at.stage]);
      shared.v_ring.await_full(at);
      shared.transposed_ring.await_empty(at);
      CK_LOOP
      for (int chunk = helper; chunk < H::kValueDim / 16; chunk += 3) {
        const u32 panel = from + (H::kValuePanels > 1 ? chunk / 8 * H::kKeys * 128 : 0);
        CK_UNROLL
        for (int i = 0; i < 4; ++i) {
          u32 w[4];
          load_transposed(w, panel + swizzled<128>(lane, H::kValuePanels > 1 ? chunk % 8 : chunk) +
                                 i * 32 * 128);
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
