// The shape of the Hopper kernel, and its shared memory.
//
// One warp loads, three more help with pages or transpose 8-bit values, and each further warpgroup
// has 64 rows. A row is a query with one of the heads that share a key head.
#pragma once

#include "attention/sizes.h"
#include "attention/steps.cuh"
#include "ck/shared.cuh"
#include "ck/tma.cuh"
#include "ck/wgmma.cuh"

namespace ck::attention {

struct Work {
  Tile tile;
  int head, kv_head;  // the first of the tile's heads
  int first, steps;   // as in `Steps`
  int part;
};

// With `Gathers`, pages come row by row and not by TMA.
template <class Problem, int Dim, int Groups, int Keys, int Stages, bool Packs = false,
          bool Gathers = false, int ValueDim = Dim>
struct HopperTile {
  using P = Problem;
  using T = typename P::Q::Element;
  static constexpr int kDim = Dim, kGroups = Groups, kKeys = Keys, kStages = Stages;
  static constexpr int kRows = 64 * Groups, kThreads = 128 * (Groups + 1);
  static constexpr bool kEightBits = sizeof(T) == 1, kPacks = Packs, kGathers = Gathers;
  static constexpr int kPanelColumns = 128 / sizeof(T), kPanels = panels(Dim, sizeof(T));
  static constexpr int kValueDim = ValueDim, kValuePanels = panels(ValueDim, sizeof(T));
  static_assert(!Gathers || ValueDim == Dim);
  static_assert(!kEightBits || Keys == 128);
  static constexpr bool kDraws = P::kPacked || P::kListed;  // tiles, since they may have any cost
  // A thread's, in the first warpgroup and in the others.
  static constexpr int kFewRegisters = Groups == 3 ? 32 : Gathers ? 72 : kDraws ? 40 : 24;
  static constexpr int kManyRegisters = Groups == 3 ? 160 : (504 - kFewRegisters) / 2;

  struct Storage {
    char q[kPanels][kRows * 128];
    char k[Stages][kPanels][Keys * 128];
    // With 8 bits, the first `Stages` are as they were loaded and the others transposed.
    char v[value_tiles(Stages, sizeof(T))][kValuePanels][Keys * 128];
    Ring<1> q_ring;
    Ring<Stages> k_ring, v_ring, transposed_ring;
    Ring<2> work_ring;
    Work works[2];
    int order[2];  // an Order
  };

  static CK_INLINE Steps<P, Keys> steps_of(const Work& work) { return {work.first, work.steps}; }

  // The heads and the queries of a tile.
  static CK_INLINE int pack(const Heads& sizes) { return Packs ? sizes.group : 1; }
  static CK_INLINE int span(const Heads& sizes) { return Packs ? sizes.span : kRows; }
  static CK_INLINE int heads(const Heads& sizes) { return Packs ? sizes.kv_heads : sizes.heads; }
};

}  // namespace ck::attention
