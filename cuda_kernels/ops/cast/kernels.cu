#include "cast/contract.h"
#include "ck/row/engine.cuh"

namespace ck::kernels {

template <class S, class X, class Y>
CK_ROW_KERNEL(cast, Cast) {
  for_each_row<S>(p.rows, Y{p.y}, [&](auto& row) { row.store(Y{p.y}, row.load(X{p.x})); });
}

}  // namespace ck::kernels
