// The shape of the Hopper kernel, its shared memory, and which tiles a block takes.
//
// One thread loads operands, and a few warps help with the rest that comes in. Two or three
// warpgroups multiply: all on one tile, or if it has only 64 rows, each on every other tile.
#pragma once

#include "ck/shared.cuh"
#include "ck/tma.cuh"
#include "ck/wgmma.cuh"
#include "gemm/epilogue.cuh"
#include "gemm/sizes.h"
#include "gemm/terms.cuh"

namespace ck::linear {

constexpr int kBufferBytes = buffer_bytes();

// The blocks of a cluster lie `Down` by `Across`, and each loads a part of what they share. A warp
// stores through `Buffers` buffers, or with none straight from its registers, and `Held` batches of
// results wait in registers. A gate or a residual that is `Boxed` follows a tile's operands through
// their ring. An M- or N-major operand lies in panels of 64 rows, with a line for each step of k.
// `LooseResults` have rows that TMA cannot write, so the warp copies its buffer out.
template <class Problem, int Rows, int Columns, int Down, int Across, int Stages, int Buffers,
          int Held, bool BoxedGate, bool BoxedResidual, bool Splits = false, bool MMajor = false,
          bool NMajor = false, bool LooseResults = false>
struct HopperTile : TileColumns<Problem, Columns> {
  using P = Problem;
  using Params = typename P::Params;
  static constexpr int kRows = Rows, kColumns = Columns, kStages = Stages;
  static constexpr int kDown = Down, kAcross = Across, kCluster = Down * Across;
  static constexpr int kBuffers = Buffers, kHeld = Held;
  static constexpr bool kMMajor = MMajor, kNMajor = NMajor, kLooseResults = LooseResults;
  static constexpr int kPanelBytes = 64 * 128;
  static constexpr bool kAlternate = hopper_turns(Rows) == 2;
  // The pipeline stages whose weights a graph may have loaded before the wait for PDL.
  static constexpr int kEarly =
      Rows <= 128 && Down * Across == 1 && !P::kBatched ? least(Stages, 8) : 0;
  static constexpr int kHelperWarps = P::kUpcasts ? 7 : 3;
  static constexpr int kThreads = 32 * (1 + kHelperWarps + hopper_warps(Rows));
  static constexpr int kTurns = hopper_turns(Rows);
  static constexpr int kWarps = hopper_warps(Rows) / kTurns;               // that multiply one tile
  static constexpr int kReaders = kWarps + P::kNormalizes * kHelperWarps;  // of each pipeline stage
  static constexpr int kSlabs = Rows / kWarps / 16;  // of 64 rows, for each warpgroup
  static constexpr int kDepth = 128 / sizeof(typename P::XElement);  // of a pipeline stage
  static constexpr int kColumnWords = FunctionOf<P>::kColumnWords;
  static constexpr int kRowWords = FunctionOf<P>::kRowWords;
  static constexpr bool kHasTerms = kColumnWords + kRowWords > 0;
  static_assert(kCluster <= 2 && kSlabs * kWarps * 16 == Rows && Columns % 16 == 0);

  // Results are finished in batches of up to 64 columns. Each has a box of all the tile's rows from
  // each boxed array, and a pipeline stage takes as many boxes as fit.
  static constexpr bool kBoxedGate = BoxedGate, kBoxedResidual = BoxedResidual;
  static constexpr int kBatches = (HopperTile::kResults + 63) / 64;
  static constexpr int kBoxed = BoxedGate + BoxedResidual, kBoxes = kBatches * kBoxed;
  static constexpr int kBoxesInStage = (Rows + Columns) / Rows;
  // Helpers prepare each pipeline stage: they upcast its weights, or bring its block scales.
  static constexpr bool kPrepared = P::kUpcasts || P::kScalesBlocks;
  static constexpr int kExtraBytes =
      P::kUpcasts ? narrow_bytes(Columns) : kPrepared * factor_bytes(Rows);
  static_assert(!kBoxed || !(kAlternate || kPrepared));
  static_assert(!P::kGroupsDepth || (MMajor && NMajor && !kAlternate));
  static constexpr bool kHelped =
      kHasTerms || kPresent<typename P::Gate> || kPresent<typename P::Residual>;

  // A tile's `Words`, such as scales and biases. A lane's four of each 16 columns lie together.
  struct alignas(16) Terms {
    float4 columns[most(kColumnWords, 2)][Columns / 4];
    float rows[most(kRowWords, 1)][Rows];
  };

  // A step's block scales. Each run of columns lies within one block of the weight's.
  static constexpr int kRuns = 128 % Columns ? Columns / 16 : 2;
  struct alignas(16) Factors {
    float runs[16], rows[Rows];
  };

  struct Storage {
    struct {
      char x[Rows * 128], weight[Columns * 128];
    } stages[Stages];
    // What helpers need for each pipeline stage, and then the buffers.
    char rest[hopper_rest_bytes(Rows, Stages, Buffers, kExtraBytes)];
    Terms terms[kTurns];
    Ring<Stages> operands, prepared;
    Ring<kTurns> terms_ring, turns;

    // Each warp that reads operands gives a pipeline stage back to every block that fills it.
    CK_INLINE void release(int stage) const {
      const int lane = threadIdx.x % 32;
      if constexpr (kCluster > 1) {
        if (lane < kCluster) operands.empty(stage).arrive_in(lane);
      } else {
        if (lane == 0) operands.empty(stage).arrive();
      }
    }

    CK_INLINE u32 box(int stage, int index) const {
      return shared_address(stages[stage].x) + index % kBoxesInStage * Rows * 128;
    }
    CK_INLINE char* narrow_weights(int stage) { return rest + stage * kExtraBytes; }
    // A pipeline stage has those of the `next` step, since reading them is slow beside MMAs. A
    // tile's first has its own too.
    CK_INLINE Factors& factors(int stage, bool next) {
      return reinterpret_cast<Factors*>(narrow_weights(stage))[next];
    }
    CK_INLINE char* buffers(int warp) {
      return narrow_weights(Stages) + warp * Buffers * kBufferBytes;
    }
  };

  static CK_INLINE int rank() { return blockIdx.x % kCluster; }
  static CK_INLINE int steps(const Product& product) {
    return ((int(product.k) - 1) / kDepth + 1) * kProducts<P>;
  }

  static CK_INLINE Work work(const Product& product, u32 item) {
    return work_of<Splits>(product, item, steps(product));
  }

  struct Corner {
    int top, first;  // the first row and column of the result
    int batch, bottom;
  };

  static CK_INLINE Corner corner(Spot spot) {
    return {spot.top + rank() % Down * Rows,
            int(spot.column * Across + rank() % Across) * HopperTile::kResults, int(spot.batch),
            spot.bottom};
  }

  // Call `visit(work, corner)` for this block's items: every `stride`-th, from its `start`-th on.
  // The plan counts tiles by clusters, so a block's own may lie outside the result.
  template <class Visit>
  static CK_INLINE void for_each(const Linear& p, int start, int stride, Visit visit) {
    const u32 clusters = gridDim.x / kCluster;
    for_each_item<P, Rows * Down, kDepth, Splits>(
        p, steps(p.product), blockIdx.x / kCluster + start * clusters, stride * clusters,
        [&](const Work& work, auto spot) { visit(work, [&] { return corner(spot()); }); });
  }

  // A batch's coordinates in an array's tensor map, where a broadcast axis has size 1.
  static CK_INLINE int2 batch_place(const Product& product, const Array& array, int batch) {
    if constexpr (!P::kBatched) return {};
    const Leading& batches = product.batches;
    const int outer = batches.axes > 1 ? quotient(batch, batches.sizes[0]) : 0;
    const int inner = batch - outer * int(batches.sizes[0].value);
    return {array.strides[1] ? inner : 0, array.strides[2] ? outer : 0};
  }
};

}  // namespace ck::linear
