// Few queries for each sequence of a paged cache, where reading the cache is all the cost.
//
// A block takes one range of keys (shares.cuh) for up to 16 rows, which are queries with heads that
// share a key head. Its warps take turns along the keys, each through a ring of its own. Where
// ranges split a sequence, each leaves its part in a workspace, and the last to finish merges them
// in a fixed order.
#include "attention/products.cuh"
#include "attention/results.cuh"
#include "attention/shares.cuh"
#include "ck/cache.cuh"

namespace ck::attention {

// Four columns of a row's weighted values over some of its keys.
struct Part {
  float4 values = {};
  float row_max = -infinity(), sum = 0.0f;

  CK_INLINE void add(const Part& other) {
    const float higher = fmaxf(row_max, other.row_max),
                base = higher == -infinity() ? 0.0f : higher;
    const float own = quick_exp2((row_max - base) * kLog2E);
    const float theirs = quick_exp2((other.row_max - base) * kLog2E);
    values = {values.x * own + other.values.x * theirs, values.y * own + other.values.y * theirs,
              values.z * own + other.values.z * theirs, values.w * own + other.values.w * theirs};
    row_max = higher, sum = sum * own + other.sum * theirs;
  }
};

// A row's part as it is kept, in shared memory and in the workspace.
template <int Dim>
struct StoredPart {
  float4 values[Dim / 4];
  float2 max_and_sum;
};

}  // namespace ck::attention

namespace ck::kernels {

template <class P, class T, int Dim, int Warps, int Keys, int Stages>
__global__ __launch_bounds__(32 * Warps,
                             1) void attention_decode(const __grid_constant__ PagedAttention p) {
  using namespace attention;
  using QLoader = Loader<typename P::Q, T, Dim, 16, 32 * Warps>;
  using KLoader = Loader<typename P::K, T, Dim, Keys, 32, true>;
  using VLoader = Loader<typename P::V, T, Dim, Keys, 32, true>;
  using OwnSoftmax = Softmax<P, T, Keys>;
  using Stored = StoredPart<Dim>;
  constexpr int kStageBytes = decode_stage_bytes(Keys, Dim, KLoader::kUpcasts, VLoader::kUpcasts);
  constexpr int kRingBytes =
      decode_ring_bytes(Keys, Stages, Dim, KLoader::kUpcasts, VLoader::kUpcasts);
  constexpr int kStride = Warps * Keys;
  constexpr bool kPacked = Shares<P>::kPacked;
  static_assert(16 * sizeof(Stored) <= kRingBytes);
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / 32, 0), lane = threadIdx.x % 32;
  char* const queries = &dynamic_shared<char>();
  const auto ring_of = [&](int which) {
    return queries + QLoader::kTileBytes + which * kRingBytes;
  };
  char *const ring = ring_of(warp), *const spare = ring + Stages * kStageBytes;

  const Arguments a = arguments_of(p);
  const Heads& sizes = a.sizes;
  // Neighbouring blocks read the same pages, for different heads.
  const int lanes = sizes.kv_heads * sizes.tiles, range = blockIdx.x / lanes,
            own = blockIdx.x % lanes;
  const int kv_head = own / sizes.tiles;
  // The workspaces hold a counter and two parts for each block.
  u32* const counters = reinterpret_cast<u32*>(p.counters);
  const auto part_of = [&](int which_range, bool starts) {
    const i64 slot = (i64{which_range} * lanes + own) * 2 + starts;
    return reinterpret_cast<Stored*>(p.parts) + slot * (kPacked ? 16 : min(sizes.group, 16));
  };
  // The first keys wait on these, one after another.
  const auto prefetch = [](const Array& array) {
    const i64 at = array.begin + (i64{threadIdx.x} * gridDim.x + blockIdx.x) * 128;
    if (at < array.end) prefetch_line(array.data + at);
  };
  prefetch(a.key_places), prefetch(a.table), prefetch(a.q);
  if (kPacked) prefetch(a.query_start);
  await_earlier_kernels();
  prefetch_lookups<P>(a);

  Shares<P> shares(a, range);
  CK_LOOP
  for (int unit = shares.begin; unit < shares.end;) {
    const Sequence sequence = shares.sequence(shares.index);
    const int units = shares.units(sequence), passes = shares.passes(sequence);
    if (passes == 0) {
      ++shares.index;
      continue;
    }
    const int pass = kPacked ? (unit - shares.at) / u32(units) : 0,
              start = shares.at + pass * units;
    const int seen = shares.first_key(sequence);
    const int first = seen + (unit - start) * sizes.unit + warp * Keys;
    const int end = min(seen + min(units, shares.end - start) * sizes.unit, sequence.keys);
    unit = start + units;
    if (pass + 1 == passes) shares.at = unit, ++shares.index;

    const int skipped = 16 * (pass * sizes.tiles + own % sizes.tiles);
    const int rows = min(sequence.queries * sizes.group - skipped, 16);
    if (kPacked && rows <= 0) continue;
    const auto row_at = [&](int row) {
      const u32 index = skipped + min(row, rows - 1), query = kPacked ? index / sizes.group : 0;
      return Row{int(query), int((kv_head - query) * sizes.group + index), row < rows};
    };
    // Each page is looked up a turn before it is needed.
    Slot<P> slot(a, sequence, first + lane % Keys, end);
    const auto fetch = [&](int stage, int key) {
      char* landing = ring + stage * kStageBytes;
      if (key < end) {
        const RowSource k = slot.in(a, a.k, true, kv_head), v = slot.in(a, a.v, false, kv_head);
        slot = Slot<P>(a, sequence, key + kStride + lane % Keys, end);
        KLoader::start_scattered(landing, a.k, sizes.dim, k);
        VLoader::start_scattered(landing + KLoader::kLandingBytes, a.v, sizes.dim, v);
      }
      commit_copies();
    };

    QLoader::start(queries, a.q, sizes.dim, [&](int, int row) {
      return RowSource{row_start(a.q, sequence, row_at(row)), row < rows};
    });
    commit_copies();
    CK_LOOP
    for (int stage = 0; stage < Stages; ++stage) fetch(stage, first + stage * kStride);
    const Row own_rows[2] = {row_at(lane / 4), row_at(lane / 4 + 8)};
    const float scale = value_scale<P>(a, sequence, kv_head);
    OwnSoftmax softmax(a, sequence, own_rows, kv_head);
    await_copies<Stages>();
    __syncthreads();
    const Products<T, Dim, 1, Keys> products(queries);

    float acc[1][Dim / 2] = {};
    int stage = 0;
    CK_LOOP
    for (int key = first; key < end; key += kStride) {
      char* landing = ring + stage * kStageBytes;
      await_copies<Stages - 1>();
      const char* keys = KLoader::settle(landing, spare);
      __syncwarp();
      float scores[1][Keys / 2] = {};
      softmax.look_ahead(key);
      products.score(scores, keys);
      rescale_rows(acc[0], softmax.weigh(scores[0], key));
      __syncwarp();
      const char* values = VLoader::settle(landing + KLoader::kLandingBytes, spare);
      __syncwarp();
      products.add_values(acc, scores, values);
      __syncwarp();
      fetch(stage, key + Stages * kStride);
      stage = stage + 1 < Stages ? stage + 1 : 0;
    }

    softmax.close();
    CK_UNROLL
    for (int r = 0; r < 2; ++r) {
      Stored& stored = reinterpret_cast<Stored*>(ring)[lane / 4 + 8 * r];
      if (!own_rows[r].exists) continue;
      if (lane % 4 == 0) stored.max_and_sum = {softmax.row_maxes[r], softmax.sums[r]};
      CK_UNROLL
      for (int j = 0; j < Dim / 8; ++j) {
        const float* pair = acc[0] + 4 * j + 2 * r;
        reinterpret_cast<float2*>(stored.values)[4 * j + lane % 4] = {pair[0], pair[1]};
      }
    }
    __syncthreads();

    const auto for_each_item = [&](auto visit) {
      CK_LOOP
      for (int i = threadIdx.x; i < rows * Dim / 4; i += 32 * Warps)
        visit(i / (Dim / 4), i % (Dim / 4));
    };
    const auto finish = [&](int row, int four, const Part& part) {
      const float factor = scale * quick_inverse(part.sum);
      const float all[4] = {part.values.x, part.values.y, part.values.z, part.values.w};
      store_run<4>(typename P::Y{a.y}, row_start(a.y, sequence, row_at(row)), 4 * four,
                   sizes.dim - 4 * four,
                   [&](int i) { return part.sum == 0.0f ? 0.0f : all[i] * factor; });
      if (a.lse.data && four == 0)
        P::Lse::write(row_start(a.lse, sequence, row_at(row)),
                      OwnSoftmax::log_sum(part.row_max, part.sum));
    };
    const int first_range = start / shares.quota, last_range = (unit - 1) / shares.quota;
    for_each_item([&](int row, int four) {
      Part part;
      CK_UNROLL
      for (int w = 0; w < Warps; ++w) {
        const Stored& stored = reinterpret_cast<const Stored*>(ring_of(w))[row];
        part.add({stored.values[four], stored.max_and_sum.x, stored.max_and_sum.y});
      }
      if (first_range == last_range) return finish(row, four, part);
      Stored& kept = part_of(range, range == first_range)[row];
      kept.values[four] = part.values;
      if (four == 0) kept.max_and_sum = {part.row_max, part.sum};
    });
    __syncthreads();
    if (first_range == last_range) continue;

    bool is_last = false;
    if (threadIdx.x == 0) {
      // The counter wraps to zero with the last arrival.
      const u32 others = last_range - first_range;
      __threadfence();
      is_last = atomicInc(counters + first_range * lanes + own, others) == others;
      __threadfence();
    }
    if (!__syncthreads_or(is_last)) continue;
    for_each_item([&](int row, int four) {
      Part part;
      CK_LOOP
      for (int base = first_range; base <= last_range; base += 16) {
        Part parts[16];
        CK_UNROLL
        for (int i = 0; i < 16; ++i) {
          if (base + i > last_range) continue;
          const Stored& kept = part_of(base + i, base + i == first_range)[row];
          const float2 max_and_sum = __ldcg(&kept.max_and_sum);
          parts[i] = {__ldcg(kept.values + four), max_and_sum.x, max_and_sum.y};
        }
        CK_UNROLL
        for (const Part& each : parts) part.add(each);
      }
      finish(row, four, part);
    });
  }
}

}  // namespace ck::kernels
