// The frame of a fused row kernel. Python's string.Template fills it.
// clang-format off
#include "ck/row/windows.cuh"
$includes

namespace ck::kernels {

struct Params {
  $fields
};

template <$parameters>
CK_ROW_KERNEL($name, Params) {
  const Rows& rows = Plan::of(p.rows);
  for_each_row<S>(rows, $anchor, [&](auto& row) {
    $body
  });
}

}  // namespace ck::kernels
