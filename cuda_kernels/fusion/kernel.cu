// The frame of a fused kernel. Python's string.Template fills it.
#include "activation/stages.cuh"
#include "embedding/stages.cuh"
#include "hadamard/stages.cuh"
#include "norm/stages.cuh"
#include "quantize/stages.cuh"
#include "rope/stages.cuh"
#include "softmax/stages.cuh"

// clang-format off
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
