// Few queries for each sequence of a paged cache, where reading the cache is all the cost.
//
// A block takes one range of keys (shares.cuh) for up to `Slabs` times 16 rows, which are queries
// with heads that share a key head. A team has a warp for each slab, and a ring of two pipeline
// stages that they fill together. The teams take turns along the keys; parts.cuh joins their sums.
#include "attention/parts.cuh"
#include "attention/products.cuh"
#include "attention/results.cuh"
#include "attention/shares.cuh"
#include "ck/lookahead.cuh"

namespace ck::kernels {

// `Keys` is what each warp loads of a step.
template <class P, class T, int Dim, int Warps, int Keys, int Slabs>
__global__ __launch_bounds__(32 * Warps, 1) void attention_decode(const __grid_constant__
                                                                  typename P::Params p) {
  using namespace attention;
  constexpr int kTeams = Warps / Slabs, kKeys = Slabs * Keys, kStride = Warps * Keys;
  using QLoader = Loader<typename P::Q, T, Dim, 16 * Slabs, 32 * Warps>;
  using KLoader = Loader<typename P::K, T, Dim, Keys, 32, true>;
  using VLoader = Loader<typename P::V, T, Dim, Keys, 32, true>;
  using Own = Part<Dim>;
  constexpr int kStageBytes = decode_stage_bytes(Keys, Dim, KLoader::kUpcasts, VLoader::kUpcasts);
  constexpr int kRingBytes = decode_ring_bytes(Keys, Dim, KLoader::kUpcasts, VLoader::kUpcasts);
  static_assert(sizeof(Own) == decode_part_bytes(Dim) && kStageBytes + sizeof(Own) <= kRingBytes);
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / 32, 0), lane = threadIdx.x % 32;
  const int team = u32(warp) % kTeams, slab = Slabs > 1 ? u32(warp) / kTeams : 0;
  char* const queries = &dynamic_shared<char>();
  char* const rings = queries + QLoader::kTileBytes;
  char *const ring = rings + team * Slabs * kRingBytes, *const spare =
                                                            ring + 2 * Slabs * kStageBytes;
  const auto await_team = [&] {
    Slabs == 1    ? __syncwarp()
    : kTeams == 1 ? __syncthreads()
                  : await_numbered(1 + team, 32 * Slabs);
  };

  const Arguments a = arguments_of(p);
  const Heads& sizes = a.sizes;
  // Neighbouring blocks read the same pages, for different heads.
  const int lanes = sizes.kv_heads << sizes.tile_bits;
  const int run = __shfl_sync(kAllLanes, blockIdx.x / lanes, 0), own = blockIdx.x - run * lanes;
  const int kv_head = own >> sizes.tile_bits, tile = own - (kv_head << sizes.tile_bits);
  // The first keys wait on these, one after another.
  const auto prefetch = [](const Array& array) {
    const i64 at = array.begin + (i64{threadIdx.x} * gridDim.x + blockIdx.x) * 128;
    if (at < array.end) prefetch_line(array.data + at);
  };
  prefetch(a.key_places), prefetch(a.table), prefetch(a.q);
  if (P::kPacked) prefetch(a.query_start);
  const bool early = await_early_operands(p.lookahead);
  prefetch_lookups<P>(a);

  const auto row_at = [&](const Share& share, int row) {
    const u32 index = share.top + min(row, share.rows - 1);
    const u32 query = P::kPacked ? divided(index, sizes.by_group) : 0;
    return Row{int(query), int((kv_head - query) * sizes.group + index), row < share.rows};
  };
  const auto look_up = [&](const Share& share, int key) {
    return Slot<P>(a, share.sequence, key + slab * Keys + lane % Keys, share.end);
  };
  // Each page is looked up a turn before it is needed.
  const auto fetch = [&](const Share& share, Slot<P>& slot, int stage, int key) {
    char* const keys = ring + stage * Slabs * kStageBytes;
    char* const values = keys + Slabs * KLoader::kLandingBytes;
    if (key < share.end) {
      const RowSource k = slot.in(a, a.k, true, kv_head), v = slot.in(a, a.v, false, kv_head);
      slot = look_up(share, key + kStride);
      KLoader::start_scattered(keys + slab * KLoader::kLandingBytes, a.k, sizes.dim, k);
      VLoader::start_scattered(values + slab * VLoader::kLandingBytes, a.v, sizes.v_dim, v);
    }
    commit_copies();
  };
  const auto start = [&](const Share& share, Slot<P>& slot) {
    const Row row = row_at(share, QLoader::own_row());
    QLoader::start_scattered(queries, a.q, sizes.dim,
                             {row_start(a.q, share.sequence, row), row.exists});
    commit_copies();
    fetch(share, slot, 0, share.first + team * kKeys);
  };
  // Return the team's tile, once this warp's rows are in it.
  const auto settle = [&](auto loader, char* landing) {
    loader.settle(landing + slab * loader.kLandingBytes, spare + slab * loader.kTileBytes);
    return loader.kUpcasts ? spare : landing;
  };

  // A range waits only for later ones, so those come first in the grid.
  Shares<P, 16 * Slabs> shares(a, sizes.ranges - 1 - run, tile);
  Share next = shares.next();
  Slot<P> next_slot = look_up(next, next.first + team * kKeys);
  if (early) {
    // The caches may still be being written, so their first rows come only as far as the L2 cache.
    const auto prefetch_row = [&](const Array& cache, int dim) {
      const RowSource row = next_slot.in(a, cache, false, kv_head);
      CK_LOOP
      for (int at = 0; at < row.present * dim; at += 128 / sizeof(typename P::K::Element))
        prefetch_line(row.start + at * cache.step);
    };
    if (lane < Keys) prefetch_row(a.k, sizes.dim), prefetch_row(a.v, sizes.v_dim);
    await_earlier_kernels();
  }
  if (!next.rows) return;
  start(next, next_slot);
  CK_LOOP
  while (next.rows) {
    const Share share = next;
    Slot<P> slot = next_slot;
    fetch(share, slot, 1, share.first + team * kKeys + kStride);
    const Row rows[2] = {row_at(share, 16 * slab + lane / 4),
                         row_at(share, 16 * slab + lane / 4 + 8)};
    Softmax<P, T, kKeys> softmax(a, share.sequence, rows, kv_head);
    next = shares.next();
    next_slot = look_up(next, next.first + team * kKeys);
    await_copies<2>();
    __syncthreads();
    const Products<T, Dim, 1, kKeys> products(queries + 16 * slab * kPitch<T, Dim>);

    const bool works = Slabs == 1 || 16 * slab < share.rows;  // or else it only helps to load
    float acc[1][Dim / 2] = {};
    CK_LOOP
    for (int key = share.first + team * kKeys, stage = 0; key < share.end;
         key += kStride, stage ^= 1) {
      char* const landing = ring + stage * Slabs * kStageBytes;
      await_copies<1>();
      const char* const keys = settle(KLoader{}, landing);
      await_team();
      float scores[1][kKeys / 2] = {};
      if (works) {
        softmax.look_ahead(key);
        products.score(scores, keys);
        rescale_rows(acc[0], softmax.weigh(scores[0], key));
      }
      if (VLoader::kUpcasts) await_team();
      const char* const values = settle(VLoader{}, landing + Slabs * KLoader::kLandingBytes);
      if (VLoader::kUpcasts) await_team();
      if (works) products.add_values(acc, scores, values);
      await_team();
      fetch(share, slot, stage, key + 2 * kStride);
    }

    // The teams' parts pass through their second pipeline stages, so the first can be filled again.
    const auto part_of = [&](int which) -> Own& {
      return reinterpret_cast<Own*>(rings + Slabs * (which * kRingBytes + kStageBytes))[slab];
    };
    if (kTeams > 1 && rows[0].exists) part_of(team).put(softmax, acc[0]);
    if (Slabs > 1 && kTeams > 1) await_team();  // or racecheck reports a race across the next line
    __syncthreads();
    if (next.rows) start(next, next_slot);

    // From here on each team has a slice of the columns.
    constexpr int kCount = most(Dim / 2 / kTeams, 4);
    const int first = 2 * kCount * team;
    const bool has_some = rows[0].exists && first < Dim;
    float slice[kCount] = {};
    if constexpr (kTeams == 1) {
      CK_UNROLL
      for (int i = 0; i < kCount; ++i) slice[i] = acc[0][i];
    } else if (has_some) {
      join_parts<kTeams>(softmax, slice, first, part_of);
    }
    const auto finish = [&] {
      if (works && first < Dim)
        store_rows<P, (kTeams > 1)>(a, share.sequence, rows, kv_head, softmax, slice, 0, first);
    };
    // The workspaces hold a counter for each block, and a part for each of its slabs.
    u32* const counter = reinterpret_cast<u32*>(p.counters) + blockIdx.x;
    Own* const kept = reinterpret_cast<Own*>(p.parts) + blockIdx.x * Slabs + slab;
    if (share.later) {  // it is the range's last
      await_parts(counter, Warps * share.later);
      if (has_some)
        add_parts(softmax, slice, first, kept - lanes * Slabs, -lanes * Slabs, share.later);
      return finish();
    }
    if (share.earlier) {
      if (has_some) kept->put(softmax, slice, first);
      announce_part(counter + share.earlier * lanes);
    } else {
      finish();
    }
    if (kTeams > 1 && next.rows) __syncthreads();
  }
}

}  // namespace ck::kernels
