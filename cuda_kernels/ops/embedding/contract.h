#pragma once

#include "ck/rows.h"

namespace ck {

/// Look up rows of a table.
///
/// `y = table[ids]`. An id that is negative or too large gives a row of NaN.
struct CK_OP(name="embedding", error=0, of="element") Embedding {
  Rows rows;
  /// The rows to choose from.
  In table CK(shape="v n", dtype="floats");
  /// The row numbers.
  In ids CK(shape="...", dtype="indices");
  /// The chosen rows.
  Out y CK(shape="... n", dtype="table");
};

}  // namespace ck
