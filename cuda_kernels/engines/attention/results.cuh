// Normalising and storing a warp's 16 rows of weighted values.
#pragma once

#include "attention/sizes.h"
#include "attention/softmax.cuh"

namespace ck::attention {

// Lane `t` of each four gives its word `j` to lane `j`, and takes that lane's word `t`.
CK_INLINE void transpose_in_fours(u32* words) {
  CK_UNROLL
  for (int i = 0; i < 4; ++i) {
    const int distance = 1 + i / 2, low = i % 2 * (3 - distance), high = low + distance;
    const bool upper = threadIdx.x & distance;
    const u32 taken = __shfl_xor_sync(kAllLanes, either(upper, words[low], words[high]), distance);
    words[low] = either(upper, taken, words[low]), words[high] = either(upper, words[high], taken);
  }
}

template <class P>
CK_INLINE float value_scale(const Arguments& a, const Sequence& sequence, int kv_head) {
  const i64 offset = offset_of(a.v_scale, 0, kv_head, sequence.index);
  return read_value<typename P::VScale>(a.v_scale, offset, 1.0f);
}

CK_INLINE char* row_start(const Array& array, const Sequence& sequence, Row row) {
  return array.data + offset_of(array, sequence.first_query + row.query, row.head, sequence.index);
}

// Let a head's sink join a row's sum, whose weights are `raised` times too large. Return what the
// weighted values must be multiplied by.
template <class Sinks>
CK_INLINE float add_sink(const Array& sinks, int head, float& row_max, float& sum, float raised) {
  const float sink = widen(Sinks::read(sinks.data + offset_of(sinks, 0, head, 0)));
  const float highest = fmaxf(row_max, sink), base = highest == -infinity() ? 0.0f : highest;
  const float factor = expf(row_max - base);
  sum = sum * factor + raised * expf(sink - base), row_max = highest;
  return factor;
}

// Under split-KV each part leaves, for each row, its unnormalised values and then its row max and
// sum. merge.cu joins them.
CK_INLINE float* part_row(const Arguments& a, int part, i64 row) {
  return reinterpret_cast<float*>(a.parts) +
         (i64{part} * a.sizes.rows + row) * part_floats(a.sizes.v_dim);
}

template <class S, int Count>
CK_INLINE void store_part(const Arguments& a, const Sequence& sequence, const Row* rows, int part,
                          const S& softmax, const float (&values)[Count], float scale, int first) {
  const int t = threadIdx.x % 4, padded = part_floats(a.sizes.v_dim) - 4;
  constexpr float kLowered = S::kRaised ? 1.0f / 256 : 1.0f;
  static_assert(S::kRaised == 0 || S::kRaised == 8);
  CK_UNROLL
  for (int r = 0; r < 2; ++r) {
    if (!rows[r].exists) continue;
    const int token =
        sequence.index * a.sizes.sequence_tokens + sequence.first_query + rows[r].query;
    float* const to = part_row(a, part, token * a.sizes.heads + rows[r].head);
    if (t == 0 && first == 0)
      *reinterpret_cast<float2*>(to + padded) = {softmax.row_maxes[r], softmax.sums[r] * kLowered};
    CK_UNROLL
    for (int j = 0; j < Count / 4; ++j) {
      const float* pair = values + 4 * j + 2 * r;
      const float2 scaled{pair[0] * (scale * kLowered), pair[1] * (scale * kLowered)};
      if (first + 8 * j < padded) *reinterpret_cast<float2*>(to + first + 8 * j + 2 * t) = scaled;
    }
  }
}

// The first `dim` columns of the lane's row `r`, of two.
template <class Y, int Count>
CK_INLINE void store_row(const Y& to, char* start, int dim, const float (&values)[Count], int r) {
  const int t = threadIdx.x % 4;
  if constexpr (Y::kAccess == Access::kPacked && sizeof(typename Y::Element) == 2) {
    CK_UNROLL
    for (int column = 0; column < 2 * Count; column += 32) {
      u32 words[4];
      CK_UNROLL
      for (int j = 0; j < 4; ++j) {
        const float* pair = values + column / 2 + 4 * j + 2 * r;
        words[j] =
            column / 2 + 4 * j < Count ? narrow_pair<typename Y::Element>(pair[0], pair[1]) : 0;
      }
      transpose_in_fours(words);
      if (column + 8 * t < dim) store_chunk<16>(start + 16 * t + 2 * column, words);
    }
  } else {
    CK_UNROLL
    for (int j = 0; j < Count / 4; ++j) {
      store_run<2>(to, start, 8 * j + 2 * t, dim - 8 * j - 2 * t,
                   [&](int i) { return values[4 * j + 2 * r + i]; });
    }
  }
}

// `Sliced` values are only some of the columns, from `first` on.
template <class P, bool Sliced = false, class S, int Count>
CK_INLINE void store_rows(const Arguments& a, const Sequence& sequence, const Row* rows,
                          int kv_head, S& softmax, float (&values)[Count], int part,
                          int first = 0) {
  using Y = typename P::Y;
  const int t = threadIdx.x % 4;
  const float scale = value_scale<P>(a, sequence, kv_head);
  softmax.close();
  if (P::kSplits) return store_part(a, sequence, rows, part, softmax, values, scale, first);
  float scales[2] = {scale, scale};
  if constexpr (kPresent<typename P::Sinks>) {
    CK_UNROLL
    for (int r = 0; r < 2; ++r) {
      scales[r] *=
          add_sink<typename P::Sinks>(a.params<P>().sinks, rows[r].head, softmax.row_maxes[r],
                                      softmax.sums[r], exp2f(S::kRaised));
    }
  }
  multiply_rows(values, {scales[0] * quick_inverse(softmax.sums[0]),
                         scales[1] * quick_inverse(softmax.sums[1])});
  if (__any_sync(kAllLanes, softmax.sums[0] == 0.0f || softmax.sums[1] == 0.0f)) {
    CK_UNROLL
    for (int i = 0; i < Count; ++i) values[i] = softmax.sums[i / 2 % 2] == 0.0f ? 0.0f : values[i];
  }
  CK_UNROLL
  for (int r = 0; r < 2; ++r) {
    if (a.lse.data && t == 0 && first == 0 && rows[r].exists) {
      P::Lse::write(row_start(a.lse, sequence, rows[r]),
                    S::log_sum(softmax.row_maxes[r], softmax.sums[r]));
    }
    char* start = row_start(a.y, sequence, rows[r]) + first * Y{a.y}.step();
    const int columns = Sliced ? min(a.sizes.v_dim - first, 2 * Count) : a.sizes.v_dim;
    store_row(Y{a.y}, start, rows[r].exists ? columns : 0, values, r);
  }
}

}  // namespace ck::attention
