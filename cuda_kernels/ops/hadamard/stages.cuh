#pragma once

#include "ck/row/engine.cuh"
#include "rows/sizes.h"

namespace ck {

constexpr int log2_of(int n) { return n > 1 ? 1 + log2_of(n / 2) : 0; }

CK_INLINE void butterfly(float& a, float& b) {
  const float sum = a + b;
  b = a - b;
  a = sum;
}

// Sylvester's transform of order `Order` over each run of that many values.
template <int Order, int Count>
CK_INLINE void sylvester(float (&values)[Count]) {
  CK_UNROLL
  for (int distance = 1; distance < Order; distance *= 2) {
    CK_UNROLL
    for (int i = 0; i < Count; ++i) {
      if (!(i & distance)) butterfly(values[i], values[i + distance]);
    }
  }
}

// An entry of the conference matrix over the field of Q elements: a border of ones around the
// signs that say whether a difference is a square. The element a + 3b of GF(9) is a + b·sqrt(-1).
template <int Q>
constexpr int conference(int row, int column) {
  if (row == column) return 0;
  if (row == 0 || column == 0) return 1;
  const int a = row - 1, b = column - 1;
  if (Q == 9) return a % 3 == b % 3 || a / 3 == b / 3 ? 1 : -1;
  constexpr u32 kSquares = Q == 5 ? 0b10010 : 0b1011000011010;
  return kSquares >> (b - a + Q) % Q & 1 ? 1 : -1;
}

// In place, on the elements `value(0)` to `value(Order - 1)`.
template <int Order, class Values>
CK_INLINE void paley(Values value) {
  float mixed[Order];
  CK_UNROLL
  for (int i = 0; i < Order; i += 2) {
    mixed[i] = value(i) + value(i + 1);
    mixed[i + 1] = value(i) - value(i + 1);
  }
  CK_UNROLL
  for (int i = 0; i < Order; ++i) {
    float sum = i % 2 ? -mixed[i - 1] : mixed[i + 1];
    CK_UNROLL
    for (int j = 0; j < Order / 2; ++j) {
      const int sign = conference<Order / 2 - 1>(i / 2, j);
      if (sign != 0) sum += sign > 0 ? mixed[2 * j + i % 2] : -mixed[2 * j + i % 2];
    }
    value(i) = sum;
  }
}

// The part of a transform of order Odd · Power that crosses threads, done in shared memory.
//
// The row lies there in units of `Unit` floats. The elements of a vector are independent by now, so
// each unit of a vector goes to a plane of its own; with `Unit` 1 the planes take turns, for GPUs
// with little shared memory. Padding after every 32 units spreads the passes over the banks.
template <class S, int Odd, int Power, int Unit>
class SharedTransform {
 public:
  static constexpr int V = S::kVector, P = S::kPacks;
  // Where a warp's slots are neighbours, the butterflies between them need no exchange.
  static constexpr int kSlots = S::kTeam == Team::kBlock && !S::kPaired && Power >= 64 * V
                                    ? least(P & -P, Power / (32 * V))
                                    : 1;

  template <class R>
  static CK_INLINE void apply(const R& row, Tile<S>& tile) {
    static_assert(S::kTeam == Team::kBlock || S::kTeam == Team::kLanes);
    static_assert(Unit > 1 || Power >= V, "the elements of a pack are not independent");
    extern __shared__ float4 dynamic_shared[];
    const int threads = S::kTeam == Team::kLanes ? row.rows.lanes : blockDim.x;
    const int thread = S::kTeam == Team::kLanes ? threadIdx.x & (threads - 1) : threadIdx.x;
    float* memory = reinterpret_cast<float*>(dynamic_shared);
    if (S::kTeam == Team::kLanes) memory += (threadIdx.x - thread) * lane_floats(P * V);
    const int packs = static_cast<int>(row.rows.width) / V;

    CK_UNROLL
    for (int first = 0; first < V; first += kPlanes * Unit) {
      move<true>(row, tile, memory, packs, first);
      sync();
      passes<kFirstBit>(memory, packs * kPlanes * Unit, thread, threads);
      move<false>(row, tile, memory, packs, first);  // its own units, which it writes next
    }
  }

 private:
  static constexpr int kPlanes = Unit == 1 ? 1 : V / Unit;  // at once
  static constexpr int kFirstBit = log2_of(Unit);
  static constexpr int kRun = Power < V ? Power : Power / V * Unit;  // floats under one `Odd` index
  static constexpr int kRadix = Unit == 1 ? 3 : log2_of(P * V);

  // Whether a bit of the index still needs its butterflies.
  static constexpr bool is_open(int bit) {
    const int of_slots = bit - kFirstBit - 5;
    return 1 << bit < kRun && (of_slots < 0 || 1 << of_slots >= kSlots);
  }
  // The mask of the next `count` open bits from `bit` on.
  static constexpr u32 take(int bit, int count) {
    if (count == 0 || 1 << bit >= kRun) return 0;
    return is_open(bit) ? 1u << bit | take(bit + 1, count - 1) : take(bit + 1, count);
  }
  static constexpr int ones(u32 mask) { return mask ? (mask & 1) + ones(mask >> 1) : 0; }
  static constexpr int padded(int index) { return index + index / (32 * Unit) * Unit; }

  // Put the bits of `number` at the ones of `Mask`, lowest first.
  template <u32 Mask>
  static CK_INLINE int deposit(int number) {
    if constexpr (Mask == 0) {
      return 0;
    } else {
      constexpr u32 kLowest = Mask & -Mask, kField = Mask & ~(Mask + kLowest);
      constexpr int kWidth = ones(kField);
      return (number * kLowest & kField) | deposit<Mask ^ kField>(number >> kWidth);
    }
  }

  static CK_INLINE void sync() { S::kTeam == Team::kLanes ? __syncwarp() : __syncthreads(); }

  template <bool Write, class R>
  static CK_INLINE void move(const R& row, Tile<S>& tile, float* memory, int packs, int first) {
    CK_UNROLL
    for (int slot = 0; slot < P; ++slot) {
      // Reading whether or not the vector exists frees the tile's registers during the passes.
      if (Write && !row.span(slot).any()) continue;
      // Where a thread's vectors are 32 apart, their addresses differ by constants.
      constexpr bool kRegular = S::kTeam == Team::kBlock && !S::kPaired;
      const auto span = row.span(kRegular ? 0 : slot);
      const u32 pack = S::kPaired && !span.any() ? 0 : static_cast<u32>(span.offset) / V;
      CK_UNROLL
      for (int plane = 0; plane < kPlanes; ++plane) {
        const u32 unit = plane * packs + pack;
        float* place = memory + padded_place(unit) * Unit + (kRegular ? slot * 33 * Unit : 0);
        float* v = tile.values[slot] + first + plane * Unit;
        if constexpr (Unit == 1) {
          if (Write) *place = *v;
          if (!Write) *v = *place;
        } else if constexpr (Write) {
          *reinterpret_cast<float4*>(place) = {v[0], v[1], v[2], v[3]};
        } else {
          const float4 four = *reinterpret_cast<float4*>(place);
          v[0] = four.x, v[1] = four.y, v[2] = four.z, v[3] = four.w;
        }
      }
    }
  }

  template <int Bit>
  static CK_INLINE void passes(float* memory, int count, int thread, int threads) {
    constexpr u32 kMask = take(Bit, kRadix);
    if constexpr (kMask != 0) {
      constexpr int kCount = 1 << ones(kMask);
      CK_LOOP
      for (int task = thread; task < count / kCount; task += threads) {
        const u32 index = deposit<~kMask & 0xfffff>(task);
        float* base = memory + index + index / (32 * Unit) * Unit;
        float values[kCount];
        CK_UNROLL
        for (int i = 0; i < kCount; ++i) values[i] = base[padded(deposit<kMask>(i))];
        sylvester<kCount>(values);
        CK_UNROLL
        for (int i = 0; i < kCount; ++i) base[padded(deposit<kMask>(i))] = values[i];
      }
      sync();
      passes<log2_of(kMask) + 1>(memory, count, thread, threads);
    } else if constexpr (Odd > 1) {
      CK_LOOP
      for (int task = thread; task < count / Odd; task += threads) {
        const int index = task / kRun * kRun * Odd + task % kRun;
        // Padding adds up over runs of 32 units.
        paley<Odd>([&](int i) -> float& {
          constexpr bool kAdds = kRun % (32 * Unit) == 0;
          return memory[kAdds ? padded(index) + padded(i * kRun) : padded(index + i * kRun)];
        });
      }
      sync();
    }
  }
};

// The transform of order Odd · Power, where Odd is 1, 12, 20 or 28. With `Unit` 0 a block lies
// within one slot of the team's lanes, and shuffles are enough.
template <int Odd, int Power, int Unit, class R, class X>
CK_INLINE auto hadamard(const R& row, const X& x, float scale) {
  using S = typename R::Shape;
  constexpr int V = S::kVector;
  // Scaling first keeps the sums from overflowing where the result does not.
  Tile<S> tile = x * (scale == scale ? scale : 1.0f / sqrtf(Odd * Power));
  CK_UNROLL
  for (int slot = 0; slot < S::kPacks; ++slot) sylvester<least(Power, V)>(tile.values[slot]);

  if constexpr (Unit == 0) {
    CK_UNROLL
    for (int distance = 1; distance < Power / V; distance *= 2) {
      const float sign = threadIdx.x & distance ? -1.0f : 1.0f;
      tile = map([=](float v) { return fmaf(v, sign, exchange(v, distance)); }, tile);
    }
  } else {
    using Shared = SharedTransform<S, Odd, Power, Unit>;
    CK_UNROLL
    for (int distance = 1; distance < Shared::kSlots; distance *= 2) {
      CK_UNROLL
      for (int slot = 0; slot < S::kPacks; ++slot) {
        CK_UNROLL
        for (int i = 0; i < V; ++i) {
          if (!(slot & distance)) butterfly(tile.values[slot][i], tile.values[slot + distance][i]);
        }
      }
    }
    Shared::apply(row, tile);
  }
  return tile;
}

}  // namespace ck
