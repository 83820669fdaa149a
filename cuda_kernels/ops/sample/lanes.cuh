// What a few lanes do with a narrow row, which they hold in registers in the order of its ids.
#pragma once

#include "sample/select.cuh"

namespace ck {

template <int Lanes>
class InLanes {
 public:
  template <class Row>
  CK_INLINE explicit InLanes(const Row& row) {
    CK_UNROLL
    for (int first = 0; first < kEach; first += Row::kLength) {
      const auto pack = row.load(id(first) / Row::kLength);
      CK_UNROLL
      for (int i = 0; i < Row::kLength; ++i) logits_[first + i] = widen(pack.element(i));
    }
  }

  CK_INLINE float greatest() const {
    return all([&](int i) { return logits_[i]; }, [](float a, float b) { return fmaxf(a, b); });
  }

  // Whether it has a finite logit and no NaN.
  CK_INLINE bool is_usable(float greatest) const {
    if (count([&](int i) { return logits_[i] != logits_[i]; })) return false;
    if (greatest < infinity()) return greatest > -infinity();
    return count([&](int i) { return fabsf(logits_[i]) < infinity(); });
  }

  CK_INLINE int first(float logit) const {
    return lowest([&](int i) { return logits_[i] == logit ? id(i) : kNoId; });
  }

  template <class Weight>
  CK_INLINE float sum(Weight weight) const {
    return all([&](int i) { return weight(logits_[i]); }, [](float a, float b) { return a + b; });
  }

  // As `Selector::edge`, a bit of the key at a time.
  template <class Measure, class Goal>
  CK_INLINE float edge(Measure measure, Goal goal) const {
    u32 keys[kEach], measures[kEach], found = 0;
    CK_UNROLL
    for (int i = 0; i < kEach; ++i) keys[i] = key_of(logits_[i]), measures[i] = measure(logits_[i]);
    const u32 wanted = goal(count([&](int i) { return measures[i]; }));
    CK_LOOP
    for (u32 bit = 1u << 31; bit; bit >>= 1) {
      if (count([&](int i) { return keys[i] >= (found | bit) ? measures[i] : 0; }) >= wanted)
        found |= bit;
    }
    return float_of(found);
  }

  // As `Selector::draw`. Whatever the rounding, the id has weight.
  template <class Weight>
  CK_INLINE int draw(Weight weight, double part) const {
    float weights[kEach], sums[kEach];
    CK_UNROLL
    for (int i = 0; i < kEach; ++i)
      weights[i] = weight(logits_[i]), sums[i] = weights[i] + (i ? sums[i - 1] : 0.0f);
    float through = sums[kEach - 1];
    CK_UNROLL
    for (int distance = 1; distance < Lanes; distance *= 2) {
      const float earlier = __shfl_up_sync(team(), through, distance, Lanes);
      if (threadIdx.x % Lanes >= distance) through += earlier;
    }
    const float earlier = __shfl_up_sync(team(), through, 1, Lanes);
    const double point = part * __shfl_sync(team(), through, Lanes - 1, Lanes);
    const float own = __double2float_rd(point - (threadIdx.x % Lanes ? earlier : 0.0f));
    const int last = -lowest([&](int i) { return weights[i] > 0.0f ? -id(i) : 0; });
    return lowest([&](int i) { return weights[i] > 0.0f && sums[i] > own ? id(i) : last; });
  }

 private:
  static constexpr int kEach = 16, kNoId = kEach * Lanes;

  static CK_INLINE int id(int i) { return threadIdx.x % Lanes * kEach + i; }

  // Rows that share a warp may go different ways.
  static CK_INLINE u32 team() { return kAllLanes >> 32 - Lanes << (threadIdx.x % 32 & -Lanes); }

  template <class Value, class Combine>
  static CK_INLINE auto all(Value value, Combine combine) {
    auto total = value(0);
    CK_UNROLL
    for (int i = 1; i < kEach; ++i) total = combine(total, value(i));
    CK_UNROLL
    for (int distance = 1; distance < Lanes; distance *= 2)
      total = combine(total, __shfl_xor_sync(team(), total, distance));
    return total;
  }

  template <class Value>
  static CK_INLINE u32 count(Value value) {
    return all([&](int i) -> u32 { return value(i); }, [](u32 a, u32 b) { return a + b; });
  }

  template <class Value>
  static CK_INLINE int lowest(Value value) {
    return all(value, [](int a, int b) { return min(a, b); });
  }

  float logits_[kEach];
};

}  // namespace ck
