// A block takes a row, or some lanes take a narrow one. With a small top-k a block reads the row
// about once, and goes on with a short list.
#include "ck/cache.cuh"
#include "ck/operand.cuh"
#include "sample/contract.h"
#include "sample/lanes.cuh"
#include "sample/random.cuh"
#include "sample/select.cuh"

namespace ck {

struct Greatest {
  using State = float;
  static CK_INLINE float identity() { return -infinity(); }
  static CK_INLINE float combine(float a, float b) { return fmaxf(a, b); }
};

// Vectors are the same whatever the layout, so that a view draws as its copy does.
template <class O>
struct LogitRow {
  static constexpr int kLength = 16 / sizeof(typename O::Element);
  static constexpr int kAtOnce = (O::kAccess == Access::kPacked ? 28 : 16) / kLength;
  using Logits = Pack<typename O::Element, kLength>;

  O operand;
  const char* start;
  int width;

  CK_INLINE int packs() const { return (width + kLength - 1) / kLength; }

  CK_INLINE int whole_packs() const { return width / kLength; }

  CK_INLINE Logits load_whole(int index) const {
    return load_run<kLength>(operand, start, index * kLength, kLength);
  }

  CK_INLINE Logits load(int index) const {
    const int count = min(width - index * kLength, kLength);
    Logits pack = load_run<kLength>(operand, start, index * kLength, count);
    pack.keep(0, count, Logits::of([](int) { return -infinity(); }));
    return pack;
  }
};

// The best logits of a row in the order of their ids, in shared memory.
template <int Capacity>
struct ShortList {
  static constexpr int kLength = 1, kAtOnce = 1;

  int count, ids[Capacity];
  float logits[Capacity];
  u32 measures[Capacity];

  CK_INLINE int packs() const { return count; }
  CK_INLINE int whole_packs() const { return count; }
  CK_INLINE Pack<float, 1> load(int index) const { return {{__float_as_uint(logits[index])}}; }
  CK_INLINE Pack<float, 1> load_whole(int index) const { return load(index); }

  // As `Selector::edge`, by comparing each with each.
  template <class Measure, class Goal>
  CK_INLINE float edge(Measure measure, Goal goal, BlockReducer& reducer) {
    const bool holds = threadIdx.x < count;
    const float own = holds ? logits[threadIdx.x] : 0.0f;
    if (holds) measures[threadIdx.x] = measure(own);
    __syncthreads();
    u32 from_own = 0, total = 0;
    for (int i = 0; i < (holds ? count : 0); ++i)
      total += measures[i], from_own += logits[i] >= own ? measures[i] : 0;
    return reducer.reduce(Greatest{}, holds && from_own >= goal(total) ? own : -infinity());
  }

  // Take the logits from `least` up, if they fit. `own_peak` is the largest of this thread's.
  template <class Row>
  CK_INLINE bool gather(const Row& row, float least, float own_max) {
    if (threadIdx.x == 0) count = 0;
    __syncthreads();
    if (own_max >= least) {
      for_each_logit(row, threadIdx.x, row.packs(), Capacity, [&](int id, float logit) {
        if (logit < least || logit == -infinity()) return;
        const int place = atomicAdd(&count, 1);
        if (place < Capacity) ids[place] = id, logits[place] = logit;
      });
    }
    __syncthreads();
    if (count > Capacity) return false;
    const bool holds = threadIdx.x < count;
    const int id = holds ? ids[threadIdx.x] : 0;
    const float logit = holds ? logits[threadIdx.x] : 0.0f;
    int place = 0;
    for (int i = 0; i < (holds ? count : 0); ++i) place += ids[i] < id;
    __syncthreads();
    if (holds) ids[place] = id, logits[place] = logit;
    __syncthreads();
    return true;
  }
};

// What `choose` needs of a block that has a row, or a list.
template <int Threads, class Source>
struct InBlock {
  Source& source;
  Selector<Threads>& selector;
  BlockReducer& reducer;

  template <class Visit>
  CK_INLINE void each(Visit visit) const {
    for_each_logit(source, threadIdx.x, source.packs(), Threads,
                   [&](int, float logit) { visit(logit); });
  }

  template <class Weight>
  CK_INLINE float sum(Weight weight) const {
    float own = 0.0f;
    each([&](float logit) { own += weight(logit); });
    return reducer.reduce(Sum{}, own);
  }

  template <class Measure, class Goal>
  CK_INLINE float edge(Measure measure, Goal goal) const {
    if constexpr (kSame<Source, ShortList<Threads>>) {
      return source.edge(measure, goal, reducer);
    } else {
      return selector.edge(
          [&](auto take) { each([&](float logit) { take(logit, measure(logit)); }); }, goal);
    }
  }

  template <class Weight>
  CK_INLINE int draw(Weight weight, double part) const {
    return selector.draw(source, weight, part);
  }
};

struct Settings {
  float row_max, temperature, top_p, min_p;
  int top_k;  // 0 keeps all
  double random;
};

template <class Temperature, class TopK, class TopP, class MinP>
CK_INLINE Settings settings_of(const Sample& p, i64 index) {
  const auto offset = [&](const Array& array) { return row_offset(p.leading, array, index); };
  const float top_k = read_value<TopK>(p.top_k, offset(p.top_k), 0.0f);
  return {0.0f, read_value<Temperature>(p.temperature, offset(p.temperature), 1.0f),
          read_value<TopP>(p.top_p, offset(p.top_p), 1.0f),
          read_value<MinP>(p.min_p, offset(p.min_p), 0.0f),
          top_k > 0 && top_k < int(p.logits.columns) ? int(top_k) : 0};
}

// The seeds, their steps and the log-probabilities.
template <class Seed_, class Step_, class Logprobs_>
struct Extras {
  using Seed = Seed_;
  using Step = Step_;
  using Logprobs = Logprobs_;
};
using NoExtras = Extras<Operand<int, Access::kAbsent>, Operand<int, Access::kAbsent>,
                        Operand<float, Access::kAbsent>>;

template <class E>
CK_INLINE double draw_for(const Sample& p, const GeneratorState& state, i64 index) {
  if constexpr (kPresent<typename E::Seed>) {
    const i64 seed = E::Seed::read(p.seed.data + row_offset(p.leading, p.seed, index));
    const i64 step = E::Step::read(p.step.data + row_offset(p.leading, p.step, index));
    if (seed >= 0) return uniform(seed, step, 0);
  }
  return uniform(state.seed, state.calls, index);
}

// All of the team must call this, and the one that `writes` stores it.
template <class E, class Logits, class Team>
CK_INLINE void write_logprob(const Sample& p, const Team& team, i64 index, int id, float row_max,
                             bool writes) {
  if constexpr (kPresent<typename E::Logprobs>) {
    const auto below = [&](float logit) { return logit == row_max ? 0.0f : logit - row_max; };
    const float sum = team.sum([&](float logit) { return expf(below(logit)); });
    const char* const row = p.logits.data + row_offset(p.leading, p.logits, index);
    if (!writes) return;
    E::Logprobs::write(
        p.logprobs.data + row_offset(p.leading, p.logprobs, index),
        id < 0 ? not_a_number() : below(widen(Logits::read(row + id * p.logits.step))) - logf(sum));
  }
}

template <class Team>
CK_INLINE int choose(const Team& team, const Settings& settings) {
  const float rate = fmaxf(fminf(kLog2E / settings.temperature, 3e38f), 1e-37f);
  float least = -3.4028235e38f, lightest = 0.0f;  // the logit and the weight that are still kept
  const auto weight = [&](float logit) {
    const float w =
        logit == settings.row_max ? 1.0f : quick_exp2((logit - settings.row_max) * rate);
    return logit >= least && w >= lightest ? w : 0.0f;
  };
  if (settings.top_k) {
    least = team.edge([&](float logit) { return logit >= least; },
                      [&](u32 total) { return min(u32(settings.top_k), total); });
  }
  if (settings.top_p < 1.0f) {
    const float units = 0x1p31f / team.sum(weight);
    const auto mass = [&](float logit) { return __float2uint_rn(weight(logit) * units); };
    least = team.edge(
        mass, [&](u32 total) { return max(__double2uint_ru(double{settings.top_p} * total), 1u); });
  }
  lightest = settings.min_p > 0.0f ? fminf(settings.min_p, 1.0f) : 0.0f;
  return team.draw(weight, settings.random);
}

}  // namespace ck

namespace ck::kernels {

template <int Threads, class Logits, class Temperature, class TopK, class TopP, class MinP,
          class Ids, class E = NoExtras>
__global__ __launch_bounds__(Threads, 1) void sample(const __grid_constant__ Sample p) {
  __shared__ Selector<Threads> selector;
  __shared__ ShortList<Threads> list;
  __shared__ GeneratorState state;
  BlockReducer reducer;
  // One multiprocessor cannot keep enough loads on their way, so few rows are asked for whole.
  if (gridDim.x <= 32 && p.logits.step == sizeof(typename Logits::Element)) {
    const char* start = p.logits.data + row_offset(p.leading, p.logits, blockIdx.x);
    for (int at = 128 * threadIdx.x; at < p.logits.columns * p.logits.step; at += 128 * Threads)
      prefetch_line(start + at);
  }
  await_earlier_kernels();
  if (threadIdx.x == 0) state = read_and_advance(reinterpret_cast<GeneratorState*>(p.rng.data));

  CK_LOOP
  for (i64 index = blockIdx.x; index < p.leading.count; index += gridDim.x) {
    const auto offset = [&](const Array& array) { return row_offset(p.leading, array, index); };
    const LogitRow<Logits> row{{p.logits}, p.logits.data + offset(p.logits), int(p.logits.columns)};
    Settings settings = settings_of<Temperature, TopK, TopP, MinP>(p, index);

    float own_max = -infinity();
    int own_id = 0;  // of the first such
    bool has_nan = false;
    for_each_logit(row, threadIdx.x, row.packs(), Threads, [&](int id, float logit) {
      own_id = logit > own_max ? id : own_id;
      own_max = fmaxf(own_max, logit);
      has_nan |= logit != logit;
    });
    has_nan = __syncthreads_or(has_nan);
    settings.row_max = reducer.reduce(Greatest{}, own_max);
    bool has_finite = fabsf(settings.row_max) < infinity();
    if (settings.row_max == infinity()) {
      for_each_logit(row, threadIdx.x, row.packs(), Threads,
                     [&](int, float logit) { has_finite |= fabsf(logit) < infinity(); });
      has_finite = __syncthreads_or(has_finite);
    }
    settings.random = draw_for<E>(p, state, index);

    int id = -1;
    if (has_nan || !has_finite || !(settings.temperature >= 0.0f)) {
    } else if (settings.temperature == 0.0f) {
      // float32 holds every id.
      id = -reducer.reduce(Greatest{}, own_max == settings.row_max ? -float(own_id) : -infinity());
    } else {
      // The k-th best of the threads' row maxima is no better than the k-th best logit.
      const bool listed = kPresent<TopK> && settings.top_k && settings.top_k <= Threads / 2 &&
                          list.gather(row,
                                      selector.edge([&](auto take) { take(own_max, 1); },
                                                    [&](u32) { return settings.top_k; }, 2),
                                      own_max);
      if (!kPresent<TopK>) settings.top_k = 0;
      id = listed
               ? list.ids[choose(InBlock<Threads, ShortList<Threads>>{list, selector, reducer},
                                 settings)]
               : choose(InBlock<Threads, const LogitRow<Logits>>{row, selector, reducer}, settings);
    }
    if (threadIdx.x == 0) Ids::write(p.ids.data + offset(p.ids), id);
    write_logprob<E, Logits>(p, InBlock<Threads, const LogitRow<Logits>>{row, selector, reducer},
                             index, id, settings.row_max, threadIdx.x == 0);
  }
}

template <int Threads, class Logits, class Temperature, class TopK, class TopP, class MinP,
          class Ids, int Lanes, class E = NoExtras>
__global__ __launch_bounds__(Threads) void sample_narrow(const __grid_constant__ Sample p) {
  __shared__ GeneratorState state;
  await_earlier_kernels();
  if (threadIdx.x == 0) state = read_and_advance(reinterpret_cast<GeneratorState*>(p.rng.data));
  __syncthreads();

  CK_LOOP
  for (i64 index = (blockIdx.x * Threads + threadIdx.x) / Lanes; index < p.leading.count;
       index += gridDim.x * (Threads / Lanes)) {
    const auto start = [&](const Array& of) { return of.data + row_offset(p.leading, of, index); };
    const InLanes<Lanes> row(LogitRow<Logits>{{p.logits}, start(p.logits), int(p.logits.columns)});
    Settings settings = settings_of<Temperature, TopK, TopP, MinP>(p, index);
    settings.row_max = row.greatest();
    int id = -1;
    if (!row.is_usable(settings.row_max) || !(settings.temperature >= 0.0f)) {
    } else if (settings.temperature == 0.0f) {
      id = row.first(settings.row_max);
    } else {
      settings.random = draw_for<E>(p, state, index);
      id = choose(row, settings);
    }
    if (threadIdx.x % Lanes == 0) Ids::write(start(p.ids), id);
    write_logprob<E, Logits>(p, row, index, id, settings.row_max, threadIdx.x % Lanes == 0);
  }
}

}  // namespace ck::kernels
