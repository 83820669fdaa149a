// The frame of attention with score and mask functions. Python's string.Template fills it.
// clang-format off
#include "attention/survey.cuh"
#include "ck/math.cuh"
$includes

namespace ck::attention {

struct Params : $base {
  $fields
};

// attention/survey.cuh makes the lists and the tables.
template <bool Listed, bool Tabled>
struct Mods {
  static constexpr bool kScores = $scores, kMasks = $masks, kListed = Listed;
  static constexpr int kTables = Tabled * $tables, kKeyWords = $key_words;
  static constexpr int kRowRanges = $row_ranges, kKeyRanges = $key_ranges;

  struct Row {
    int batch, head, query;
    const float2* table;  // its entry for key 0
    $kept
  };

  static CK_INLINE Row of_row(const Params& p, int batch, int head, int query) {
    const Survey& survey = p.sizes.survey;
    const i64 entry = i64{$table} * survey.width + survey.origin - query;
    Row row{batch, head, query, reinterpret_cast<const float2*>(survey.diagonals) + entry * kTables};
    $of_row
    return row;
  }

  // For a row whose query is 0.
  static CK_INLINE void of_distance(const Params& p, const Row& row, int key, float* values) {
    $of_distance
  }

  static CK_INLINE float score(const Params& p, const Row& row, int key, float score,
                               const float* tabled) {
    if constexpr (Tabled) {
    $tabled_score
    } else {
    $score
    }
  }

  // The derivative of that by the score, in a backward pass.
  static CK_INLINE float slope(const Params& p, const Row& row, int key, float score) {
    $slope
  }

  // What the mask needs of a key, whatever the query.
  static CK_INLINE void of_key(const Params& p, int batch, int key, float* words) {
    const Row row{batch};
    $of_key
  }

  static CK_INLINE bool mask(const Params& p, const Row& row, int key, const float* words) {
    $mask
  }

  static CK_INLINE void add_row(const Params& p, const Row& row, Range* ranges) {
    $add_row
  }

  static CK_INLINE void add_key(const Params& p, int batch, int key, Range* ranges) {
    const Row row{batch};
    $add_key
  }

  static CK_INLINE Range bound(const Range* rows, const Range* keys) {
    $bound
  }
};

}  // namespace ck::attention
