// The frame of a fused kernel. Python's string.Template fills it.
// clang-format off
#include "ck/row/engine.cuh"
$includes

namespace ck::kernels {

struct Params {
  $fields
};

template <$parameters>
CK_ROW_KERNEL($name, Params) {
  for_each_row<S>(p.rows, $anchor, [&](auto& row) {
    $body
  });
}

}  // namespace ck::kernels
