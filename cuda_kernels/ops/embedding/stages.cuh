#pragma once

#include "ck/row/engine.cuh"

namespace ck {

template <class R, class Table, class Ids>
CK_INLINE auto embedding(const R& row, const Table& table, const Ids& ids) {
  const Pick chosen = row.pick(table, ids);
  auto tile = row.load(table, chosen);
  if (!chosen.valid) {
    tile = rounded_to<typename Table::Element>(filled<typename R::Shape>(not_a_number()));
  }
  return tile;
}

}  // namespace ck
