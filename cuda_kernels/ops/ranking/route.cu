// A warp takes a token.
#include "activation/functions.cuh"
#include "ck/operand.cuh"
#include "ranking/best.cuh"
#include "ranking/contract.h"

namespace ck {

constexpr float kLeastSum = 1e-20f;  // added to that of the chosen scores, as DeepSeek does

// A token's logits, of which a lane holds those that a `Ranking` gives it.
template <class Logits, int Each, bool Softmax>
class Scores {
 public:
  float logits[Each];

  CK_INLINE Scores(const Array& array, const char* start) : array_(array), start_(start) {
    CK_UNROLL
    for (int i = 0; i < Each; ++i)
      logits[i] = exists(i) ? logit(Ranking<Each>::index(i)) : -infinity();
    if constexpr (Softmax) {
      u32 best = 0;
      float sum = 0.0f;
      CK_UNROLL
      for (int i = 0; i < Each; ++i) best = max(best, key_of(logits[i]));
      row_max_ = float_of(warp_max(best));
      CK_UNROLL
      for (int i = 0; i < Each; ++i) sum += expf(logits[i] - row_max_);
      inverse_ = quick_inverse(reduce_lanes(Sum{}, sum));
    }
  }

  CK_INLINE bool exists(int i) const { return Ranking<Each>::index(i) < array_.columns; }
  CK_INLINE float logit(int id) const { return widen(Logits::read(start_ + id * array_.step)); }
  CK_INLINE float of(float logit) const {
    return Softmax ? expf(logit - row_max_) * inverse_ : times_sigmoid(1.0f, logit);
  }

 private:
  const Array& array_;
  const char* start_;
  float row_max_ = 0.0f, inverse_ = 0.0f;
};

// Drop the experts outside the best groups.
template <int Each>
CK_INLINE void keep_groups(Ranking<Each>& experts, int count, int size, int kept) {
  const auto is_in = [&](int i, int group) { return u32(experts.index(i) - group * size) < size; };
  Ranking<1> best{};
  CK_LOOP
  for (int group = 0; group < count; ++group) {
    Ranking<Each> own;
    CK_UNROLL
    for (int i = 0; i < Each; ++i) own.keys[i] = is_in(i, group) ? experts.keys[i] : 0;
    float score = float_of(own.take().x);
    if (size > 1) score += float_of(own.take().x);
    if (group == threadIdx.x % 32) best.keys[0] = key_of(score);
  }
  best.take_each(kept);
  CK_LOOP
  for (u32 left = __ballot_sync(kAllLanes, best.keys[0]); left; left &= left - 1) {
    CK_UNROLL
    for (int i = 0; i < Each; ++i)
      experts.keys[i] = is_in(i, __ffs(left) - 1) ? 0 : experts.keys[i];
  }
}

}  // namespace ck

namespace ck::kernels {

template <int Threads, class Logits, class Bias, class Weights, class Ids, int Each, bool Softmax,
          bool Normalizes>
__global__ __launch_bounds__(Threads) void route(const __grid_constant__ Route p) {
  const i64 row = (i64{blockIdx.x} * Threads + threadIdx.x) / 32;
  const auto start = [&](const Array& array) {
    return array.data + row_offset(p.leading, array, row);
  };
  await_earlier_kernels();
  if (row >= p.leading.count) return;
  const Scores<Logits, Each, Softmax> scores(p.logits, start(p.logits));
  // The logits are in the order of the scores, which may round to ties.
  const bool by_scores = kPresent<Bias> || p.kept_groups;
  Ranking<Each> ranking{};
  CK_UNROLL
  for (int i = 0; i < Each; ++i) {
    if (!scores.exists(i)) continue;
    const float bias = read_value<Bias>(p.bias, ranking.index(i) * p.bias.step, 0.0f);
    ranking.keys[i] = key_of(by_scores ? scores.of(scores.logits[i]) + bias : scores.logits[i]);
  }
  if (p.kept_groups)
    keep_groups(ranking, int(p.logits.columns) / p.group_size, p.group_size, p.kept_groups);

  const int rank = threadIdx.x % 32, k = p.ids.columns, id = ranking.take_each(k);
  float weight = rank < k ? scores.of(scores.logit(id)) : 0.0f;
  if (Normalizes) weight /= reduce_lanes(Sum{}, weight) + kLeastSum;
  if (rank >= k) return;
  Weights::write(start(p.weights) + rank * p.weights.step, weight * p.scale);
  Ids::write(start(p.ids) + rank * p.ids.step, id);
}

template <int Threads, class Logits, class Ids, class DWeights, class DLogits, int Each,
          bool Softmax, bool Normalizes>
__global__ __launch_bounds__(Threads) void route_backward(const __grid_constant__ RouteBackward p) {
  const i64 row = (i64{blockIdx.x} * Threads + threadIdx.x) / 32;
  const auto start = [&](const Array& array) {
    return array.data + row_offset(p.leading, array, row);
  };
  await_earlier_kernels();
  if (row >= p.leading.count) return;
  const Scores<Logits, Each, Softmax> scores(p.logits, start(p.logits));
  const int rank = threadIdx.x % 32, k = p.ids.columns;
  const int id = rank < k ? Ids::read(start(p.ids) + rank * p.ids.step) : 0;
  const bool broken = __any_sync(kAllLanes, u32(id) >= p.logits.columns);
  const float logit = scores.logit(broken ? 0 : id), score = rank < k ? scores.of(logit) : 0.0f;
  float slope =
      rank < k ? p.scale * DWeights::read(start(p.dweights) + rank * p.dweights.step) : 0.0f;
  if constexpr (Normalizes) {
    const float sum = reduce_lanes(Sum{}, score) + kLeastSum;
    slope = (slope - reduce_lanes(Sum{}, slope * (score / sum))) * (score / sum);
  } else {
    slope *= score;
  }
  if (!Softmax) slope *= times_sigmoid(1.0f, -logit);
  const float shared = Softmax ? reduce_lanes(Sum{}, slope) : 0.0f;

  float gradients[Each];
  CK_UNROLL
  for (int i = 0; i < Each; ++i)
    gradients[i] = Softmax ? -shared * scores.of(scores.logits[i]) : 0.0f;
  CK_LOOP
  for (int j = 0; j < k; ++j) {
    const int its_id = __shfl_sync(kAllLanes, id, j);
    const float its_slope = __shfl_sync(kAllLanes, slope, j);
    CK_UNROLL
    for (int i = 0; i < Each; ++i)
      gradients[i] += Ranking<Each>::index(i) == its_id ? its_slope : 0.0f;
  }
  CK_UNROLL
  for (int i = 0; i < Each; ++i) {
    const auto gradient = narrow<typename DLogits::Element>(broken ? not_a_number() : gradients[i]);
    if (scores.exists(i))
      DLogits::write(start(p.dlogits) + Ranking<Each>::index(i) * p.dlogits.step, gradient);
  }
}

}  // namespace ck::kernels
