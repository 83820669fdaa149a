#include "activation/contract.h"
#include "activation/stages.cuh"

namespace ck::kernels {

template <class S, class Gate, class Up, class Y>
CK_ROW_KERNEL(swiglu, SwiGlu) {
  for_each_row<S>(p.rows, Y{p.y}, [&](auto& row) {
    const auto gate = row.load(Gate{p.gate});
    const auto up = row.load(Up{p.up});
    row.store(Y{p.y}, ck::silu(gate) * up);
  });
}

}  // namespace ck::kernels
