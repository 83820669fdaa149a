// The launch before attention with score or mask functions. Its first blocks each list the steps
// that a tile's mask leaves anything of. The others fill tables with the parts of the score
// function that depend on a key and a query only through their distance.
#pragma once

#include "attention/ranges.cuh"
#include "attention/steps.cuh"

namespace ck::attention {

constexpr int kSurveyThreads = 1024;

template <class P, int Keys>
class TileSurvey {
  using Mods = typename P::Mods;

 public:
  enum Seen : u8 { kNone, kAll, kSome };

  // The whole warp must call these.
  CK_INLINE TileSurvey(const Arguments& a, const Sequence& sequence, int head, int first, int last)
      : p_(a.params<P>()),
        sequence_(sequence),
        head_(head * a.sizes.survey.pack),
        first_(first + sequence.keys - sequence.queries),
        count_((last - first + 1) * a.sizes.survey.pack) {
    CK_UNROLL
    for (Range& each : rows_) each = Range::none();
    CK_LOOP
    for (int i = threadIdx.x % 32; i < count_; i += 32) Mods::add_row(p_, row(i), rows_);
    CK_UNROLL
    for (Range& each : rows_) each.join_lanes();
  }

  CK_INLINE Seen seen(int first_key) const {
    const auto key = [&](int i) {
      return min(first_key + min(32 * i + int(threadIdx.x % 32), Keys - 1), sequence_.keys - 1);
    };
    Range keys[most(Mods::kKeyRanges, 1)];
    CK_UNROLL
    for (Range& each : keys) each = Range::none();
    CK_UNROLL
    for (int i = 0; i < kEach; ++i) Mods::add_key(p_, sequence_.index, key(i), keys);
    CK_UNROLL
    for (Range& each : keys) each.join_lanes();
    const Range bound = Mods::bound(rows_, keys);
    if (bound.low == bound.high) return bound.low ? kAll : kNone;

    float words[kEach][most(Mods::kKeyWords, 1)];
    CK_UNROLL
    for (int i = 0; i < kEach; ++i) Mods::of_key(p_, sequence_.index, key(i), words[i]);
    bool some = false, all = true;
    CK_LOOP
    for (int i = 0; i < count_; ++i) {  // from both ends, which differ most
      const auto own = row(i % 2 ? count_ - 1 - i / 2 : i / 2);
      CK_UNROLL
      for (int j = 0; j < kEach; ++j) {
        const bool attends = Mods::mask(p_, own, key(j), words[j]);
        some |= attends, all &= attends;
      }
      some = __any_sync(kAllLanes, some), all = __all_sync(kAllLanes, all);
      if (some && !all) return kSome;
    }
    return some ? kAll : kNone;
  }

 private:
  static constexpr int kEach = (Keys + 31) / 32;

  CK_INLINE auto row(u32 i) const {
    const u32 pack = p_.sizes.survey.pack, query = pack > 1 ? i / pack : i;
    return Mods::of_row(p_, sequence_.index, head_ + i - query * pack, first_ + query);
  }

  const typename P::Params& p_;
  const Sequence& sequence_;
  const int head_, first_, count_;
  Range rows_[most(Mods::kRowRanges, 1)];
};

template <class P, int Keys>
CK_INLINE void list_steps(const Arguments& a) {
  using Own = TileSurvey<P, Keys>;
  using List = Steps<P, Keys>;
  constexpr int kWarps = kSurveyThreads / 32;
  __shared__ u8 found[kSurveyThreads];
  const Survey& survey = a.sizes.survey;
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, start = blockIdx.x * survey.pitch;
  const u32 index = blockIdx.x / survey.heads, head = blockIdx.x - index * survey.heads;
  const Tile tile =
      find_tile<P>(a, index / a.sizes.tiles, index % a.sizes.tiles, survey.rows, survey.group);
  const Sequence& sequence = tile.sequence;
  const int rows = min(sequence.queries * survey.group - tile.top, survey.rows);
  int count = 0;
  if (rows > 0) {
    const int first = tile.top / survey.group, last = (tile.top + rows - 1) / survey.group;
    KeyRange<P> range(a.sizes, sequence, first, last);
    range.first &= -survey.alignment;
    const Own own(a, sequence, head, first, last);
    CK_LOOP
    for (int key = range.first; key < range.end; key += kSurveyThreads * Keys) {
      const int steps = min((range.end - key + Keys - 1) / Keys, kSurveyThreads);
      CK_LOOP
      for (int step = warp; step < steps; step += kWarps) {
        const auto seen = own.seen(key + step * Keys);
        if (lane == 0) found[step] = seen;
      }
      __syncthreads();
      CK_LOOP
      for (int step = lane; warp == 0 && step - lane < steps; step += 32) {
        const int seen = step < steps ? found[step] : Own::kNone;
        const u32 taken = __ballot_sync(kAllLanes, seen);
        const int place = start + 1 + count + __popc(taken & (1u << lane) - 1);
        if (seen) List::word(a.sizes, place) = 2 * (key + step * Keys) + (seen == Own::kSome);
        count += __popc(taken);
      }
      __syncthreads();
    }
  }
  if (threadIdx.x == 0) List::word(a.sizes, start) = count;
}

// An entry has the value for its distance and for the next, which a lane needs together.
template <class P>
CK_INLINE void fill_tables(const Arguments& a, u32 block) {
  constexpr int kTables = P::Mods::kTables;
  const Survey& survey = a.sizes.survey;
  const u32 blocks = survey.width / kSurveyThreads, table = block / blocks;
  const int at = (block - table * blocks) * kSurveyThreads + threadIdx.x;
  const auto row =
      P::Mods::of_row(a.params<P>(), table / survey.table_heads, table % survey.table_heads, 0);
  float values[kTables];
  P::Mods::of_distance(a.params<P>(), row, at - survey.origin, values);
  float2* const entry =
      reinterpret_cast<float2*>(survey.diagonals) + (i64{table} * survey.width + at) * kTables;
  CK_UNROLL
  for (int i = 0; i < kTables; ++i) {
    entry[i].x = values[i];
    if (at) entry[i - kTables].y = values[i];
  }
}

}  // namespace ck::attention

namespace ck::kernels {

template <class P, int Keys>
__global__ __launch_bounds__(attention::kSurveyThreads,
                             1) void attention_survey(const __grid_constant__
                                                      typename P::Params p) {
  using namespace attention;
  const Arguments a = arguments_of(p);
  await_earlier_kernels();
  if (blockIdx.x < a.sizes.survey.lists) {
    if constexpr (P::kListed) list_steps<P, Keys>(a);
  } else if constexpr (P::Mods::kTables > 0) {
    fill_tables<P>(a, blockIdx.x - a.sizes.survey.lists);
  }
}

}  // namespace ck::kernels
