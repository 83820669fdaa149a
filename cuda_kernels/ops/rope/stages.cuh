#pragma once

#include "ck/row/engine.cuh"

namespace ck {

// A thread's share of the tables, loaded. Half-split rows have paired slots, so that in both forms
// an element's partner is in the same thread.
template <class S, bool Interleaved, bool PerChannel, class Cos, class Sin>
class Rotation {
 public:
  static_assert(S::kPaired != Interleaved);

  template <class R, class Positions>
  CK_INLINE Rotation(const R& row, const Cos& cos, const Sin& sin, const Positions& positions) {
    const Pick cosines = row.pick(cos, positions), sines = row.pick(sin, positions);
    valid_ = cosines.valid;
    const i64 origin = kHalved ? row.origin() / 2 : row.origin();
    const int room = valid_ ? min(max(cos.array.columns - origin, 0ll), 1ll << 30) : 0;
    const auto span_of = [&](int slot) -> Span<kLength, S::kRagged> {
      const auto place = row.span(kShared ? 2 * slot : slot);
      const int offset = kHalved ? place.offset / 2 : place.offset;
      return {offset, 0, min(kHalved ? place.high / 2 : place.high, room - offset)};
    };
    load_packs<Interleaved>(cos_, cos, cosines.start + origin * cos.step(), span_of);
    load_packs<Interleaved>(sin_, sin, sines.start + origin * sin.step(), span_of);
    hold_loads_here();
    CK_UNROLL
    for (int slot = 0; slot < kSlots; ++slot) turning_[slot] = span_of(slot).high;
  }

  // The backward pass takes the `Transposed` rotation.
  template <bool Transposed = false, class X>
  CK_INLINE auto operator()(const X& x) const {
    return nan_unless(
        valid_, generate<S>([&](int slot, int i) -> float {
          const int pack = kShared ? slot / 2 : slot, at = kHalved ? i / 2 : i;
          const float partner = Interleaved ? x(slot, i ^ 1) : x(slot ^ 1, i);
          constexpr int kOther = Transposed && PerChannel;
          const float own =
              sin_[Interleaved ? pack : pack ^ kOther][Interleaved ? at ^ kOther : at];
          const float sine = (Interleaved ? i : slot) % 2 != Transposed ? own : -own;
          const float turned = fmaf(x(slot, i), cos_[pack][at], partner * sine);
          return PerChannel || turning_[pack] > (S::kRagged ? at : 0) ? turned : x(slot, i);
        }));
  }

 private:
  static constexpr bool kHalved = Interleaved && !PerChannel;   // two elements share a value
  static constexpr bool kShared = !Interleaved && !PerChannel;  // two slots share a vector
  static constexpr int kLength = S::kVector >> kHalved, kSlots = S::kPacks >> kShared;

  Pack<typename Cos::Element, kLength> cos_[kSlots] = {};
  Pack<typename Sin::Element, kLength> sin_[kSlots] = {};
  int turning_[kSlots];  // how many of each vector's values exist
  bool valid_;
};

template <bool Interleaved, bool PerChannel, class R, class Cos, class Sin, class Positions>
CK_INLINE auto load_rotation(const R& row, const Cos& cos, const Sin& sin,
                             const Positions& positions) {
  return Rotation<typename R::Shape, Interleaved, PerChannel, Cos, Sin>(row, cos, sin, positions);
}

}  // namespace ck
