// Heads of 512 and 576 on wgmma (sm_90a), above all for decoding over a latent cache.
//
// A block takes 64 rows, which are queries with heads that share a key head. One warpgroup loads.
// The second makes the scores and the first 256 columns of the results, and hands its weights to
// the third, which makes the others. If the values are a view of the keys, they are loaded once.
#include "attention/loader.cuh"
#include "attention/results.cuh"
#include "ck/tma.cuh"
#include "ck/wgmma.cuh"

namespace ck::attention {

constexpr int kWideRows = 64, kWideKeys = 64, kWidePanel = 64 * 128, kWideSlice = 256;
constexpr int kEarlyPanels = 5;

template <int Dim>
struct WideStorage {
  char q[Dim / 64 * kWidePanel];
  char tiles[2][Dim / 64 * kWidePanel];  // of keys, or of keys and of values in turn
  uint4 weights[4][128];                 // as the lanes hold them
  float2 factors[32];
  Ring<2> ring;
  Ring<1> handed;
  u64 earlies[2];

  // Passed once a tile's first `kEarlyPanels` have landed.
  CK_INLINE Barrier early(int stage) const { return {shared_address(earlies + stage)}; }
};

// A block's part of the work.
template <class P>
struct WideWork {
  const Arguments& a;
  Tile tile;
  int kv_head, part, count;  // of rows, from the tile's first on
  bool shares;               // the values are the keys' first columns

  CK_INLINE explicit WideWork(const Arguments& given) : a(given) {
    const Heads& sizes = a.sizes;
    // Neighbouring blocks read the same keys. Late tiles see the most, so they start first.
    const u32 splits = P::kSplits ? sizes.splits : 1, tiles = sizes.tiles;
    const u32 item = blockIdx.x / tiles, head_index = item / splits;
    part = item - head_index * splits, kv_head = head_index % sizes.kv_heads;
    tile = find_tile<P>(a, head_index / sizes.kv_heads, tiles - 1 - blockIdx.x % tiles, kWideRows,
                        sizes.group);
    count = tile.sequence.queries * sizes.group - tile.top;
    shares = a.v.data == a.k.data;
    CK_UNROLL
    for (int i = 0; i < 3; ++i) shares &= a.v.strides[i] == a.k.strides[i];
  }

  CK_INLINE Row row_at(int row) const {
    const u32 index = tile.top + min(row, count - 1), query = divided(index, a.sizes.by_group);
    return {int(query), int((kv_head - query) * a.sizes.group + index), row < count};
  }
};

// As `WideLoader::start_scattered`, for rows of whole panels and no broken page. It calls
// `after(panel)` for each.
template <int Dim, class After>
CK_INLINE void start_panels(char* tile, RowSource own, After after) {
  const int lane = threadIdx.x % 32;
  const u32 present = __ballot_sync(kAllLanes, own.present) >> lane / 8;
  const u32 to = shared_address(tile) + swizzled<128>(threadIdx.x % 128 / 8, lane % 8);
  const char* starts[4];
  CK_UNROLL
  for (int i = 0; i < 4; ++i)
    starts[i] =
        reinterpret_cast<const char*>(__shfl_sync(kAllLanes, u64(own.start), 4 * i + lane / 8)) +
        lane % 8 * 16;
  CK_UNROLL
  for (int panel = 0; panel < Dim / 64; ++panel) {
    CK_UNROLL
    for (int i = 0; i < 4; ++i) {
      copy_whole_chunk<false>(to + panel * kWidePanel + i * 16 * 128, starts[i] + 128 * panel,
                              present & 1u << 4 * i);
    }
    after(panel);
  }
}

template <class P, int Dim, int Parts>
CK_INLINE void load_wide(const WideWork<P>& work, WideStorage<Dim>& shared,
                         Steps<P, kWideKeys> steps, int end) {
  using T = typename P::Q::Element;
  using Keys = WideLoader<typename P::K, T, Dim, kWideKeys, 128, kWideKeys>;
  using Values = WideLoader<typename P::V, T, 2 * kWideSlice, kWideKeys, 128, kWideKeys>;
  const Arguments& a = work.a;
  const Sequence& sequence = work.tile.sequence;
  if (!steps.count) return;
  // Each page is looked up a step before it is needed.
  const auto look_up = [&](int step) {
    const int key = step < steps.count ? steps.key(a.sizes, step) + Keys::own_row() : end;
    if constexpr (P::kPaged) {
      return Slot<P>(a, sequence, key, end);
    } else {
      return key;
    }
  };
  const auto source = [&](auto slot, const Array& array, bool is_key) -> RowSource {
    if constexpr (P::kPaged) {
      return slot.in(a, array, is_key, work.kv_head);
    } else {
      return {
          array.data + offset_of(array, sequence.first_key + slot, work.kv_head, sequence.index),
          slot < end};
    }
  };
  auto next = look_up(0);
  const Row row = work.row_at(Keys::own_row());
  Keys::start_scattered(shared.q, a.q, a.sizes.dim, {row_start(a.q, sequence, row), row.exists});
  Cursor<2> at;
  const auto fill = [&](auto loader, const Array& array, int dim, RowSource own) {
    constexpr int kDim = kSame<decltype(loader), Keys> ? Dim : 2 * kWideSlice;
    const bool whole = dim == kDim && !__any_sync(kAllLanes, own.broken);
    const auto after = [&](int panel) {
      if (Parts > 1 && panel + 1 == kEarlyPanels) shared.early(at.stage).arrive_after_copies();
    };
    shared.ring.await_empty(at);
    if (whole) {
      start_panels<kDim>(shared.tiles[at.stage], own, after);
    } else {
      loader.start_scattered(shared.tiles[at.stage], array, dim, own);
      after(kEarlyPanels - 1);
    }
    shared.ring.full(at.stage).arrive_after_copies();
    at.advance();
  };
  CK_LOOP
  for (int step = 0; step < steps.count; ++step) {
    const auto slot = next;
    next = look_up(step + 1);
    fill(Keys{}, a.k, a.sizes.dim, source(slot, a.k, true));
    if (!work.shares) fill(Values{}, a.v, a.sizes.v_dim, source(slot, a.v, false));
  }
  commit_copies();
  await_copies<0>();
}

template <class P, int Dim, int Parts, bool Scores>
CK_INLINE void attend_wide(const WideWork<P>& work, WideStorage<Dim>& shared,
                           Steps<P, kWideKeys> steps) {
  using T = typename P::Q::Element;
  const Arguments& a = work.a;
  const int thread = threadIdx.x % 128, top = thread / 32 * 16 + thread % 32 / 4;
  const Row rows[2] = {work.row_at(top), work.row_at(top + 8)};
  Softmax<P, T, kWideKeys> softmax(a, work.tile.sequence, rows, work.kv_head);
  float acc[kWideSlice / 2] = {};
  Cursor<2> at;
  Cursor<1> turn;
  const auto await_tile = [&] {
    shared.ring.await_full(at);
    publish_shared();  // cp.async wrote it
  };
  const auto release = [&] {
    arrive_as_warp(shared.ring.empty(at.stage));
    at.advance();
  };
  // Pass some words of each lane from the one warpgroup to the other.
  const auto hand_over = [&](auto put, auto take) {
    if constexpr (Scores) {
      shared.handed.await_empty(turn);
      put();
      shared.handed.full(0).arrive();
    } else {
      shared.handed.await_full(turn);
      take();
      shared.handed.empty(0).arrive();
    }
    turn.advance();
  };

  CK_LOOP
  for (int step = 0; step < steps.count; ++step) {
    u32 weights[kWideKeys / 4];
    float2 factors;
    if (!Scores) await_tile();
    if constexpr (Scores) {
      float scores[kWideKeys / 2];
      const SharedMatrix q(shared_address(shared.q)), k(shared_address(shared.tiles[at.stage]));
      CK_UNROLL
      for (int part = 0; part < Parts; ++part) {
        const bool last = part + 1 == Parts;
        (last ? shared.ring.full(at.stage) : shared.early(at.stage)).wait(at.lap);
        publish_shared();
        begin_products();
        CK_UNROLL
        for (int i = 4 * kEarlyPanels * part; i < (last ? Dim / 16 : 4 * kEarlyPanels); ++i) {
          const int place = i / 4 * kWidePanel + i % 4 * 32;
          wgmma<T, T>(scores, q + place, k + place, i > 0);
        }
        commit_products();
      }
      const int key = steps.key(a.sizes, step);
      softmax.look_ahead(key, steps.hides(a.sizes, step));
      await_products<0>();
      pin(scores);
      if (!work.shares) release();
      factors = softmax.weigh(scores, key);
      CK_UNROLL
      for (int i = 0; i < kWideKeys / 4; ++i)
        weights[i] = narrow_pair<T>(scores[2 * i], scores[2 * i + 1]);
    } else if (!work.shares) {
      release();
    }
    hand_over(
        [&] {
          CK_UNROLL
          for (int i = 0; i < 4; ++i)
            store_shared(shared_address(shared.weights[i] + thread), weights + 4 * i);
          if (thread % 4 == 0) shared.factors[thread / 4] = factors;
        },
        [&] {
          CK_UNROLL
          for (int i = 0; i < 4; ++i)
            load_chunk<16>(weights + 4 * i, reinterpret_cast<char*>(shared.weights[i] + thread));
          factors = shared.factors[thread / 4];
        });
    rescale_rows(acc, factors);
    if (!work.shares) await_tile();
    const SharedMatrix values(shared_address(shared.tiles[at.stage]) + !Scores * 4 * kWidePanel,
                              kWidePanel);
    pin(acc), pin(weights);
    begin_products();
    CK_UNROLL
    for (int i = 0; i < 4; ++i) wgmma_held<T>(acc, weights + 4 * i, values + i * 16 * 128, true);
    commit_products();
    await_products<0>();
    pin(acc), pin(weights);
    release();
  }

  float4& totals = reinterpret_cast<float4&>(shared.weights[0][thread]);
  hand_over(
      [&] {
        totals = {softmax.row_maxes[0], softmax.row_maxes[1], softmax.sums[0], softmax.sums[1]};
      },
      [&] {
        softmax.row_maxes[0] = totals.x, softmax.row_maxes[1] = totals.y;
        softmax.sums[0] = totals.z, softmax.sums[1] = totals.w;
      });
  store_rows<P, true>(a, work.tile.sequence, rows, work.kv_head, softmax, acc, work.part,
                      !Scores * kWideSlice);
}

}  // namespace ck::attention

namespace ck::kernels {

// Where memory is the limit, a tile lands in two `Parts`, so that its scores can start early.
template <class P, int Dim, int Parts>
__global__ __launch_bounds__(384,
                             1) void attention_wide(const __grid_constant__ typename P::Params p) {
  using namespace attention;
  static_assert(sizeof(WideStorage<Dim>) <= wide_attention_bytes(Dim));
  auto& shared = dynamic_shared<WideStorage<Dim>>();
  const int group = __shfl_sync(kAllLanes, threadIdx.x / 128, 0);  // so that it is known as uniform
  if (threadIdx.x == 0) {
    shared.ring.init(128, 8);
    shared.early(0).init(128), shared.early(1).init(128);
    shared.handed.init(128, 128);
  }
  __syncthreads();
  const Arguments a = arguments_of(p);
  await_earlier_kernels();
  prefetch_lookups<P>(a);

  const WideWork<P> work(a);
  if (work.count <= 0) return;
  KeyRange<P> range(a.sizes, work.tile.sequence, work.row_at(0).query,
                    work.row_at(kWideRows - 1).query);
  const auto steps = Steps<P, kWideKeys>::of(a.sizes, work.tile, work.kv_head, range, work.part);
  if (group == 0) {
    lower_registers<56>();
    load_wide<P, Dim, Parts>(work, shared, steps, range.end);
  } else {
    raise_registers<224>();
    group == 1 ? attend_wide<P, Dim, Parts, true>(work, shared, steps)
               : attend_wide<P, Dim, Parts, false>(work, shared, steps);
  }
}

}  // namespace ck::kernels
