// How a paged cache reaches the Hopper kernel. Two warps bring the keys and two the values, each
// half of every step. Their instructions compete with the softmax, so they must be few.
#pragma once

#include "attention/hopper_tile.cuh"
#include "attention/loader.cuh"

namespace ck::attention {

// One warp's side of the ring of keys or of values.
template <class H>
struct PageRing {
  const bool of_keys;
  const int half;
  const Ring<H::kStages>& ring;
  const u32 tiles;
  Cursor<H::kStages> at;

  CK_INLINE PageRing(typename H::Storage& shared, int warp)
      : of_keys(warp < 2),
        half(warp % 2),
        ring(of_keys ? shared.k_ring : shared.v_ring),
        tiles(of_keys ? shared_address(shared.k) : shared_address(shared.v)) {}

  CK_INLINE int panels() const { return of_keys ? H::kPanels : H::kValuePanels; }
  CK_INLINE u32 tile(int stage) const { return tiles + stage * panels() * H::kKeys * 128; }
};

// Of the keys that a tile may need.
template <class H>
CK_INLINE int end_of(const Work& work) {
  const int keys = work.tile.sequence.keys;
  return H::P::kListed ? keys : min(work.first + work.steps * H::kKeys, keys);
}

// A step's first key, which is not before that end if the tile has no such step.
template <class H>
CK_INLINE int key_or_end(const Arguments& a, const Work& work, int step) {
  if (H::P::kListed && step >= work.steps) return end_of<H>(work);
  return H::steps_of(work).key(a.sizes, step);
}

// By TMA, in boxes that lie within a page. A page's slots are named like packed keys, so that
// unused ones, which may hold NaN, lie outside the map. `after_first` runs once the first step is
// on its way.
template <class H, class AfterFirst>
CK_INLINE void load_pages(const PagedAttention& p, PageRing<H>& own, const Work& work,
                          AfterFirst after_first) {
  constexpr int kHalf = H::kKeys / 2, kUnused = -2, kBad = -1;
  const Arguments a = arguments_of(p);
  const Sequence& sequence = work.tile.sequence;
  const int lane = threadIdx.x % 32, box = a.sizes.box, size = a.sizes.page_size.value;
  const TensorMap& map = own.of_keys ? p.k_map : p.v_map;
  const auto steps = H::steps_of(work);
  const int end = end_of<H>(work);
  // Lanes look up four steps at once, with eight lanes for each, and as many steps ahead.
  const bool has_box = lane % 8 * box < kHalf;
  const auto key_at = [&](int step) {
    return key_or_end<H>(a, work, step + lane / 8) + own.half * kHalf + lane % 8 * box;
  };
  const auto look_up = [&](int step) {
    return Slot<typename H::P>(a, sequence, key_at(step), has_box ? end : 0);
  };
  auto slot = look_up(0);
  int pages, offsets;
  u32 odd;  // the lanes whose pages are not good and full
  CK_LOOP
  for (int step = 0; step < work.steps; ++step, own.at.advance()) {
    if (step % 4 == 0) {
      const bool valid = static_cast<u64>(i64{slot.page}) < a.sizes.pages;
      pages = !slot.exists ? kUnused : valid ? int(slot.page) : kBad, offsets = slot.offset;
      const bool partial = sequence.keys - key_at(step) + offsets < size;
      odd = __ballot_sync(kAllLanes, has_box && (pages < 0 || partial));
      if (step + 4 < work.steps) slot = look_up(step + 4);
    }
    const Barrier full = own.ring.full(own.at.stage);
    const u32 tile = own.tile(own.at.stage) + own.half * kHalf * 128;
    const auto for_each_box = [&](auto visit) {
      CK_LOOP
      for (int row = 0, from = step % 4 * 8; row < kHalf; row += box, ++from)
        visit(row, __shfl_sync(kAllLanes, pages, from), __shfl_sync(kAllLanes, offsets, from));
    };
    const auto load = [&](int row, int page, int offset, int used) {
      if (!elected()) return;
      CK_UNROLL
      for (int i = 0; i < H::kPanels; ++i) {
        if (i >= own.panels()) break;
        load_box(tile + (i * H::kKeys + row) * 128, map, i * H::kPanelColumns,
                 int4{offset + size - used, used, work.kv_head, page}, full);
      }
    };
    int bytes = own.panels() * 128 * kHalf;
    own.ring.await_empty(own.at);
    if ((odd >> step % 4 * 8 & 255) == 0) {
      for_each_box([&](int row, int page, int offset) { load(row, page, offset, size); });
    } else {
      const int left = sequence.keys - (steps.key(a.sizes, step) + own.half * kHalf);
      for_each_box([&](int row, int page, int offset) {
        if (page >= 0) return load(row, page, offset, min(left - row + offset, size));
        // The map's origin lies before the cache, where TMA faults on a box that has no element
        // inside. So the warp fills those: values with zeros, and a bad page's keys with NaN.
        bytes -= own.panels() * 128 * box;
        const u32 word = own.of_keys ? ~0u : 0, words[4] = {word, word, word, word};
        const int rows = page == kBad || !own.of_keys ? box : 0;
        CK_LOOP
        for (int at = row * 128; at < (row + rows) * 128; at += 512) {
          CK_UNROLL
          for (int i = 0; i < H::kPanels; ++i) {
            if (i < own.panels()) store_shared(tile + i * H::kKeys * 128 + at + 16 * lane, words);
          }
        }
      });
      publish_shared();
    }
    __syncwarp();
    if (lane == 0) full.arrive_expecting(bytes);
    if (step == 0) after_first();
  }
}

// The same row by row, for pages that TMA cannot take or that must be upcast. With enough pipeline
// stages, one step is on its way while the one before is finished.
template <class H, class AfterFirst>
CK_INLINE void gather_pages(const PagedAttention& p, PageRing<H>& own, const Work& work,
                            AfterFirst after_first) {
  using Rows = Loader<typename H::P::K, typename H::T, H::kDim, 32, 32, false, H::kKeys>;
  constexpr int kRuns = H::kKeys / 64, kAhead = H::kStages > 2;
  const Arguments a = arguments_of(p);
  const Array& cache = own.of_keys ? a.k : a.v;
  const int end = end_of<H>(work);
  const auto place = [&](int stage, int run) {
    return static_cast<char*>(
        __cvta_shared_to_generic(own.tile(stage) + (2 * run + own.half) * 32 * 128));
  };
  const int own_key = 32 * own.half + threadIdx.x % 32;
  int key = key_or_end<H>(a, work, 0) + own_key;
  Slot<typename H::P> slot(a, work.tile.sequence, key, end);
  Cursor<H::kStages> ahead = own.at;
  CK_LOOP
  for (int step = -kAhead; step < work.steps; ++step) {
    if (step + kAhead < work.steps) {
      own.ring.await_empty(ahead);
      CK_LOOP
      for (int run = 0; run < kRuns; ++run) {
        const RowSource row = slot.in(a, cache, own.of_keys, work.kv_head);
        const bool leaps = H::P::kListed && run == kRuns - 1;
        key = leaps ? key_or_end<H>(a, work, step + kAhead + 1) + own_key : key + 64;
        slot = Slot<typename H::P>(a, work.tile.sequence, key, end);
        Rows::start_scattered(place(ahead.stage, run), cache,
                              own.of_keys ? a.sizes.dim : a.sizes.v_dim, row);
      }
      ahead.advance();
    }
    commit_copies();
    if (step == -kAhead) after_first();
    if (step < 0) continue;
    await_copies<kAhead>();
    CK_LOOP
    for (int run = 0; run < kRuns; ++run)
      Rows::settle(place(own.at.stage, run), place(own.at.stage, run));
    publish_shared();
    arrive_as_warp(own.ring.full(own.at.stage));
    own.at.advance();
  }
}

}  // namespace ck::attention
