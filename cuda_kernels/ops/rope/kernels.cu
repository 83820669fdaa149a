#include "norm/stages.cuh"
#include "rope/contract.h"
#include "rope/stages.cuh"

namespace ck::kernels {

template <class S, class X, class Cos, class Sin, class Positions, class Y, bool Interleaved,
          bool PerChannel>
CK_ROW_KERNEL(rope, Rope) {
  for_each_row<S>(p.rows, Y{p.y}, [&](auto& row) {
    const auto x = row.load(X{p.x});
    const auto rotate =
        load_rotation<Interleaved, PerChannel>(row, Cos{p.cos}, Sin{p.sin}, Positions{p.positions});
    row.store(Y{p.y}, rotate(x));
  });
}

template <class S, class X, class Weight, class Cos, class Sin, class Positions, class Y,
          bool Interleaved, bool PerChannel>
CK_ROW_KERNEL(rms_norm_rope, RmsNormRope) {
  for_each_row<S>(p.rows, Y{p.y}, [&](auto& row) {
    const auto x = row.load(X{p.x});
    const auto weight = row.load_weight(Weight{p.weight});
    const auto rotate =
        load_rotation<Interleaved, PerChannel>(row, Cos{p.cos}, Sin{p.sin}, Positions{p.positions});
    row.store(Y{p.y}, rotate(ck::rms_norm(row, x, weight, p.eps, p.weight_offset)));
  });
}

}  // namespace ck::kernels
