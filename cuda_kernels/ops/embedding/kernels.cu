#include "embedding/contract.h"
#include "embedding/stages.cuh"

namespace ck::kernels {

template <class S, class Table, class Ids, class Y>
CK_ROW_KERNEL(embedding, Embedding) {
  for_each_row<S>(p.rows, Y{p.y}, [&](auto& row) {
    row.store(Y{p.y}, ck::embedding(row, Table{p.table}, Ids{p.ids}));
  });
}

}  // namespace ck::kernels
