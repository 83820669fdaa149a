#include "hadamard/contract.h"
#include "hadamard/stages.cuh"

namespace ck::kernels {

template <class S, class X, class Y, int Odd, int Power, int Unit>
CK_ROW_KERNEL(hadamard, Hadamard) {
  for_each_row<S>(p.rows, Y{p.y}, [&](auto& row) {
    row.store(Y{p.y}, ck::hadamard<Odd, Power, Unit>(row, row.load(X{p.x}), p.scale));
  });
}

}  // namespace ck::kernels
