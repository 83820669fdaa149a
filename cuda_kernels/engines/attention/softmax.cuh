// Masking and the online softmax, for every regime. A lane has two rows of scores, laid out as the
// accumulators of mma.cuh, and four lanes share those rows.
#pragma once

#include "attention/steps.cuh"

namespace ck::attention {

template <class Element>
CK_INLINE float mask_addend(Element element) {
  if constexpr (kSame<Element, boolean>) {
    return element.bits ? 0.0f : -infinity();
  } else if constexpr (!kSame<Element, float> && !kSmallFloat<Element>) {
    return element ? 0.0f : -infinity();
  } else {
    return widen(element);
  }
}

// For weights that are rounded to T.
template <class T>
CK_INLINE float hyperbolic_tangent(float x) {
  return kSame<T, float> ? tanhf(x) : quick_tanh(x);
}

// Weights are rounded to T, and `Keys` scores of each row come at a time.
template <class P, class T, int Keys>
class Softmax {
  using Mask = typename P::Mask;
  using Mods = typename P::Mods;
  static constexpr int kCount = Keys / 2;

 public:
  // Weights are this power of two too large, so that a narrow type keeps more of the small ones.
  static constexpr float kRaised = kSame<T, f16> || kSame<T, e4m3> ? 8.0f : 0.0f;

  // The largest score so far, and this lane's part of the sum of the weights relative to that.
  float row_maxes[2], sums[2];

  CK_INLINE Softmax(const Arguments& a, const Sequence& sequence, const Row* rows, int kv_head)
      : a_(a), last_key_(sequence.keys - 1) {
    const i64 of_keys = offset_of(a.k_scale, 0, kv_head, sequence.index);
    const float scale = (a.scale == a.scale ? a.scale : 1.0f / sqrtf(a.sizes.dim)) *
                        read_value<typename P::KScale>(a.k_scale, of_keys, 1.0f);
    CK_UNROLL
    for (int r = 0; r < 2; ++r) {
      const i64 own =
          offset_of(a.q_scale, sequence.first_query + rows[r].query, rows[r].head, sequence.index);
      scales_[r] = scale * read_value<typename P::QScale>(a.q_scale, own, 1.0f);
      causal_limits_[r] = max(sequence.causal_limit<P>(a.sizes, rows[r].query), 0);
      masks_[r] = a.mask.data + offset_of(a.mask, rows[r].query, rows[r].head, sequence.index);
      if constexpr (Mods::kScores || Mods::kMasks) {
        // Queries outside all sequences see no key, so any batch serves them.
        const int batch = u32(sequence.index) < a.sizes.batch ? sequence.index : 0;
        mods_[r] = Mods::of_row(a.params<P>(), batch, rows[r].head,
                                sequence.keys - sequence.queries + rows[r].query);
      }
      row_maxes[r] = -infinity();
      sums[r] = sequence.broken ? not_a_number() : 0.0f;
    }
    // Causal limits never fall from one row to the next.
    all_see_ = {__shfl_sync(kAllLanes, causal_limits_[1], 31) - a.sizes.window,
                __shfl_sync(kAllLanes, causal_limits_[0], 0)};
    if (P::kTwoSided) all_see_.y = min(all_see_.y, sequence.keys);
    const bool positive = scales_[0] > 0.0f && scales_[1] > 0.0f;
    plain_ = __all_sync(kAllLanes, positive) && a.softcap != a.softcap &&
             (P::kKeysAlone || !kPresent<Mask>) && !Mods::kScores;
  }

  // Do what `weigh` needs no scores for, while they are being made. See `Steps::hides`.
  CK_INLINE void look_ahead(int first_key, bool hides = true) {
    hides_ = Mods::kMasks && hides;
    if constexpr (Mods::kKeyWords > 0) {
      CK_UNROLL
      for (int i = 0; i < kMaskWords; ++i) {
        const int key = first_key + 32 * i + threadIdx.x % 32;
        if (hides) Mods::of_key(a_.params<P>(), mods_[0].batch, key, key_words_[i]);
      }
    }
    CK_UNROLL
    for (int i = 0; i < P::kKeysAlone * kMaskWords; ++i)
      key_mask_[i] = read_mask(0, first_key + 32 * i + threadIdx.x % 32);
    if constexpr (kTiled) load_mask_tile(first_key);
    const bool not_negative = __all_sync(kAllLanes, fminf(row_maxes[0], row_maxes[1]) >= 0.0f);
    usual_ = plain_ & !at_edge(first_key) & not_negative;
  }

  // Turn dot products into weights, and return what the earlier weights must be multiplied by.
  CK_INLINE float2 weigh(float (&scores)[kCount], int first_key) {
    const int own_key = first_key + threadIdx.x % 4 * 2;
    float scales[2] = {scales_[0], scales_[1]};  // that the scores still lack
    bool masked = false;
    CK_UNROLL
    for (int i = 0; i < P::kKeysAlone * kMaskWords; ++i)
      masked |= mask_addend(key_mask_[i]) != 0.0f;
    if (P::kKeysAlone) masked = __any_sync(kAllLanes, masked);
    masked |= hides_;
    float best[2];
    if (usual_ && !masked) {
      // Negative scores cannot raise the row max, and the others are in the order of their bits.
      // From sm_90 one instruction takes the largest of three integers.
      fold_rows(scores, best, [](float a, float b, float c) {
        return __int_as_float(max(max(__float_as_int(a), __float_as_int(b)), __float_as_int(c)));
      });
    } else {
      if (!plain_ || masked) {
        transform(scores, own_key);
        scales[0] = scales[1] = 1.0f;
      }
      if (at_edge(first_key)) {
        CK_UNROLL
        for (int i = 0; i < kCount; ++i) {
          const u32 behind = causal_limits_[row(i)] - 1 - own_key - key(i);
          const bool beyond = P::kTwoSided && own_key + key(i) > last_key_;
          if (behind >= a_.sizes.window || beyond) scores[i] = -infinity();
        }
      }
      fold_rows(scores, best, [](float a, float b, float c) { return fmaxf(fmaxf(a, b), c); });
    }

    float factors[2], bases[2];
    CK_UNROLL
    for (int r = 0; r < 2; ++r) {
      float row_max = fmaxf(__fmul_rn(best[r], scales[r]), row_maxes[r]);
      row_max = fmaxf(row_max, __shfl_xor_sync(kAllLanes, row_max, 1));
      row_max = fmaxf(row_max, __shfl_xor_sync(kAllLanes, row_max, 2));
      bases[r] = row_max == -infinity() ? 0.0f : row_max;
      factors[r] = quick_exp2((row_maxes[r] - bases[r]) * kLog2E);
      row_maxes[r] = row_max;
    }
    // One multiply-add takes the row max off and changes the base, unless the row max is too large
    // for that.
    if (__any_sync(kAllLanes, fmaxf(fabsf(bases[0]), fabsf(bases[1])) > 256.0f)) {
      CK_UNROLL
      for (int i = 0; i < kCount; ++i)
        scores[i] = __fmul_rn(scores[i], scales[row(i)]) - bases[row(i)];
      scales[0] = scales[1] = 1.0f, bases[0] = bases[1] = 0.0f;
    }
    float added[2][2] = {{sums[0] * factors[0]}, {sums[1] * factors[1]}};
    CK_UNROLL
    for (int i = 0; i < kCount; ++i) {
      const float start = fmaf(bases[row(i)], -kLog2E, kRaised);
      scores[i] = quick_exp2(fmaf(scores[i], scales[row(i)] * kLog2E, start));
      added[row(i)][i % 2] = i < 4 && i % 2 ? scores[i] : added[row(i)][i % 2] + scores[i];
    }
    sums[0] = added[0][0] + added[0][1], sums[1] = added[1][0] + added[1][1];
    return {factors[0], factors[1]};
  }

  // Give each lane its rows' whole sums.
  CK_INLINE void close() {
    CK_UNROLL
    for (float& sum : sums) {
      sum += __shfl_xor_sync(kAllLanes, sum, 1);
      sum += __shfl_xor_sync(kAllLanes, sum, 2);
    }
  }

  static CK_INLINE float log_sum(float row_max, float sum) {
    return sum == 0.0f ? -infinity() : row_max + logf(sum * exp2f(-kRaised));
  }

 private:
  static constexpr int kMaskWords = (Keys + 31) / 32;
  using MaskElement = typename Mask::Element;
  // A mask with contiguous keys comes a tile at a time, into registers. kPacked means aligned
  // pairs.
  static constexpr bool kTiled = Mask::kContiguous && !P::kKeysAlone;
  static constexpr int kTiledCount = kTiled ? kCount : 4;

  static constexpr int row(int i) { return i / 2 % 2; }
  static constexpr int key(int i) { return i / 4 * 8 + i % 2; }  // from the lane's first

  CK_INLINE bool at_edge(int first_key) const {
    return (first_key < all_see_.x) | (first_key + Keys > all_see_.y);
  }

  // Combine each row's scores, two at a time, along two chains that do not wait for each other.
  template <class Combine>
  static CK_INLINE void fold_rows(const float (&scores)[kCount], float* totals, Combine combine) {
    CK_UNROLL
    for (int r = 0; r < 2; ++r) {
      float chains[2] = {scores[2 * r], scores[2 * r + 1]};
      CK_UNROLL
      for (int i = 4 + 2 * r; i < kCount; i += 4)
        chains[i / 4 % 2] = combine(chains[i / 4 % 2], scores[i], scores[i + 1]);
      totals[r] = combine(chains[0], chains[1], chains[1]);
    }
  }

  CK_INLINE MaskElement read_mask(int r, int key) const {
    return Mask::read(masks_[r] + min(key, last_key_) * a_.mask.step);
  }

  CK_INLINE void load_mask_tile(int first_key) {
    using Pair = Either<sizeof(MaskElement) == 1, u16, u32>;
    const int own_key = first_key + threadIdx.x % 4 * 2, left = last_key_ - own_key;
    mask_tile_ = {};
    CK_UNROLL
    for (int i = 0; i < kCount; i += 2) {
      const auto* from = reinterpret_cast<const MaskElement*>(masks_[row(i)]) + own_key + key(i);
      if constexpr (Mask::kAccess == Access::kPacked && sizeof(MaskElement) <= 2) {
        const u32 pair = key(i) <= left ? *reinterpret_cast<const Pair*>(from) : 0;
        mask_tile_.words[i * sizeof(MaskElement) / 4] |= pair << i * sizeof(MaskElement) % 4 * 8;
      } else {
        if (key(i) <= left) mask_tile_.insert(i, from[0]);
        if (key(i) < left) mask_tile_.insert(i + 1, from[1]);
      }
    }
  }

  CK_INLINE void transform(float (&scores)[kCount], int own_key) const {
    // A score function takes the scale with it, where it may join a multiply-add.
    const bool capped = a_.softcap == a_.softcap;
    CK_UNROLL
    for (int i = 0; i < !Mods::kScores * kCount; ++i) scores[i] *= scales_[row(i)];
    if (capped) {
      const float inverse = quick_inverse(a_.softcap);
      CK_UNROLL
      for (int i = 0; i < kCount; ++i) {
        const float score = Mods::kScores ? scores[i] * scales_[row(i)] : scores[i];
        scores[i] = a_.softcap * hyperbolic_tangent<T>(score * inverse);
      }
    }
    if constexpr (Mods::kScores)
      modify(scores, own_key, capped ? float2{1.0f, 1.0f} : float2{scales_[0], scales_[1]});
    CK_UNROLL
    for (int i = 0; i < kPresent<Mask> * kCount; ++i) {
      if (P::kKeysAlone && row(i)) continue;
      const int lane = key(i) % 32 + threadIdx.x % 4 * 2;
      const float added = P::kKeysAlone
                              ? __shfl_sync(kAllLanes, mask_addend(key_mask_[key(i) / 32]), lane)
                          : kTiled ? mask_addend(mask_tile_.element(i % kTiledCount))
                                   : mask_addend(read_mask(row(i), own_key + key(i)));
      CK_UNROLL
      for (int j = i; j <= i + 2 * P::kKeysAlone; j += 2)
        scores[j] = added == -infinity() ? added : scores[j] + added;
    }
    if constexpr (Mods::kMasks) {
      if (!hides_) return;
      CK_UNROLL
      for (int i = 0; i < kCount; ++i) {
        if (row(i)) continue;
        float words[most(Mods::kKeyWords, 1)];
        CK_UNROLL
        for (int w = 0; w < Mods::kKeyWords; ++w) {
          const int lane = key(i) % 32 + threadIdx.x % 4 * 2;
          words[w] = __shfl_sync(kAllLanes, key_words_[key(i) / 32][w], lane);
        }
        CK_UNROLL
        for (int r = 0; r < 2; ++r) {
          if (!Mods::mask(a_.params<P>(), mods_[r], own_key + key(i), words))
            scores[i + 2 * r] = -infinity();
        }
      }
    }
  }

  CK_INLINE void modify(float (&scores)[kCount], int own_key, float2 scales) const {
    CK_UNROLL
    for (int i = 0; i < kCount; i += 2) {
      float tabled[2][most(Mods::kTables, 1)];
      CK_UNROLL
      for (int t = 0; t < Mods::kTables; ++t) {
        const float2* const table = mods_[row(i)].table + i64{own_key} * Mods::kTables;
        __builtin_assume(__isGlobal(table));
        const float2 two = table[key(i) * Mods::kTables + t];
        tabled[0][t] = two.x, tabled[1][t] = two.y;
      }
      CK_UNROLL
      for (int j = i; j < i + 2; ++j) {
        scores[j] = Mods::score(a_.params<P>(), mods_[row(j)], own_key + key(j),
                                scores[j] * (row(j) ? scales.y : scales.x), tabled[j - i]);
      }
    }
  }

  const Arguments& a_;
  float scales_[2];
  int causal_limits_[2], last_key_;
  int2 all_see_;  // the keys that every row of the warp sees
  bool plain_;    // scores need nothing but a positive scale, short of a key mask
  bool usual_;    // and this step's are all seen, by rows whose row maxima are not negative
  bool hides_;    // the mask function may hide some of this step's
  typename Mods::Row mods_[2];
  float key_words_[kMaskWords][most(Mods::kKeyWords, 1)];  // of the lane's share of the keys
  const char* masks_[2];
  MaskElement key_mask_[kMaskWords];
  Pack<MaskElement, kTiledCount> mask_tile_;
};

template <int Count>
CK_INLINE void multiply_rows(float (&values)[Count], float2 factors) {
  CK_UNROLL
  for (int i = 0; i < Count; ++i) values[i] *= i / 2 % 2 ? factors.y : factors.x;
}

// After the first few steps, most leave all of a warp's row maxima as they were.
template <int Count>
CK_INLINE void rescale_rows(float (&values)[Count], float2 factors) {
  if (__any_sync(kAllLanes, factors.x != 1.0f || factors.y != 1.0f)) multiply_rows(values, factors);
}

}  // namespace ck::attention
