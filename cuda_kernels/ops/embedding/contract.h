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

// The sizes of `embedding_backward`; see backward.cu.
struct Scatter {
  int count, rows;  // of the ids, and of the table
  int warps, span;  // that sort, and the ids of each
  int shift;        // the lowest bit of this pass's digit
  int chunk_bits;   // 2^bits sorted rows with one id are summed beforehand
  long long width;
  Divisor vectors;  // in a row
};

/// The gradient of `embedding`: each row of the table gets the sum of the rows of `dy` that name
/// it.
///
/// The order of each sum is fixed. An id out of range adds nothing. There must be under 2^31 ids,
/// and as few rows.
struct CK_OP(name="embedding_backward") EmbeddingBackward {
  Leading leading;
  Scatter sizes;
  char *unsorted, *sorted, *counts, *starts, *partials;
  /// The table, of which only the shape and dtype count.
  In table CK(shape="v n", dtype="floats float64");
  /// The row numbers.
  In ids CK(shape="...", dtype="indices");
  /// The gradient of the chosen rows.
  In dy CK(shape="... n", dtype="floats float64");
  /// The gradient of the table.
  Out dtable CK(shape="v n", dtype="table");
};

}  // namespace ck
