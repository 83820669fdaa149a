// The frame of a GEMM with a fused function, whose form gemm/functions.cuh explains.
// Python's string.Template fills it.
// clang-format off
#include "ck/math.cuh"
$includes

namespace ck::linear {

struct Params : Linear {
  $fields
};

struct Fused {
  struct Batches : Kind<> {
    static constexpr bool kBatched = $batched;
  };
  static constexpr int kRowWords = $row_words, kColumnWords = $column_words;
  static constexpr int kResults = $results, kArrays = $count;

  static CK_INLINE const Array& array(const Params& p, int i) { return ${arrays}p.y; }

  template <class Visit>
  static CK_INLINE void for_each_other(const Params& p, Visit visit) {
    $others
  }

  static CK_INLINE Words<kColumnWords> of_column(const Params& p, i64 weight_row, i64 batch) {
    const bool up = $gated && weight_row >= p.product.n;
    const i64 column = weight_row - up * p.product.n;
    $of_column
  }

  static CK_INLINE Words<kRowWords> of_row(const Params& p, i64 row, i64 batch) {
    $of_row
  }

  template <class Element>
  static CK_INLINE Words<kResults> apply(const Params& p, const Element& e) {
    const i64 column = e.column;
    $apply
  }
};

}  // namespace ck::linear
