#include "quantize/contract.h"
#include "quantize/stages.cuh"

namespace ck::kernels {

// The plan makes each group a row of its own.
template <class S, class X, class Scale, class Q, class Scales>
CK_ROW_KERNEL(quantize, Quantize) {
  using Element = typename Q::Element;
  for_each_row<S>(p.rows, Q{p.q}, [&](auto& row) {
    const auto x = row.load(X{p.x});
    if constexpr (Scale::kAccess == Access::kAbsent) {
      const auto scales = scales_for<Element, kWholeRow>(row, x);
      row.store(Q{p.q}, quantize_fitted<Element>(x, scales));
      row.template store_groups<kWholeRow>(Scales{p.scales}, scales);
    } else {
      row.store(Q{p.q}, quantize_saturating<Element>(x, row.load(Scale{p.scale})));
    }
  });
}

template <class S, class Q, class Scale, class Y>
CK_ROW_KERNEL(dequantize, Dequantize) {
  for_each_row<S>(p.rows, Y{p.y}, [&](auto& row) {
    const auto q = row.load(Q{p.q});
    const auto scale = row.load(Scale{p.scale});
    row.store(Y{p.y}, q * scale);
  });
}

}  // namespace ck::kernels
