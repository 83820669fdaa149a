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

template <class S, class Gate, class Up, class Y, bool Approximate>
CK_ROW_KERNEL(geglu, GeGlu) {
  for_each_row<S>(p.rows, Y{p.y}, [&](auto& row) {
    const auto gate = row.load(Gate{p.gate});
    const auto up = row.load(Up{p.up});
    row.store(Y{p.y}, ck::gelu<Approximate>(gate) * up);
  });
}

template <class S, class X, class Y>
CK_ROW_KERNEL(silu, Silu) {
  for_each_row<S>(p.rows, Y{p.y},
                  [&](auto& row) { row.store(Y{p.y}, ck::silu(row.load(X{p.x}))); });
}

template <class S, class X, class Y, bool Approximate>
CK_ROW_KERNEL(gelu, Gelu) {
  for_each_row<S>(p.rows, Y{p.y},
                  [&](auto& row) { row.store(Y{p.y}, ck::gelu<Approximate>(row.load(X{p.x}))); });
}

}  // namespace ck::kernels
