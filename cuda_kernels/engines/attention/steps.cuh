// The steps of keys that a tile takes: all within its range, or those that survey.cuh has listed.
#pragma once

#include "attention/problem.cuh"

namespace ck::attention {

// A list has its length, and then for each step twice its first key, plus 1 unless all are seen.
template <class P, int Keys>
struct Steps {
  int first;  // key, or else place in the lists
  int count;

  // Where a tile's list starts. `head` counts tiles' heads.
  static CK_INLINE int place(const Heads& sizes, const Tile& tile, int head) {
    const Survey& survey = sizes.survey;
    const Sequence& own = tile.sequence;
    const int before = P::kPacked
                           ? u32(own.first_query * survey.group) / survey.rows + own.index + 1
                       : survey.sequences > 1 ? own.index * sizes.tiles
                                              : 0;
    const int index = before + u32(tile.top) / survey.rows;
    return (index * survey.heads + (survey.heads > 1 ? head : 0)) * survey.pitch;
  }

  static CK_INLINE u32& word(const Heads& sizes, int place) {
    u32* const words = reinterpret_cast<u32*>(sizes.survey.steps);
    __builtin_assume(__isGlobal(words));
    return words[place];
  }

  // Under split-KV, those of one part, to which an unlisted `range` is cut too.
  static CK_INLINE Steps of(const Heads& sizes, const Tile& tile, int head, KeyRange<P>& range,
                            int part) {
    if constexpr (P::kListed) {
      const int start = place(sizes, tile, head), all = word(sizes, start);
      const int each = P::kSplits ? u32(all + sizes.splits - 1) / sizes.splits : all;
      const int skipped = min(part * each, all);
      return {start + 1 + skipped, min(each, all - skipped)};
    } else {
      range.template keep_part<Keys>(sizes, part);
      return {range.first, (range.end - range.first + Keys - 1) / Keys};
    }
  }

  CK_INLINE int key(const Heads& sizes, int step) const {
    return P::kListed ? word(sizes, first + step) >> 1 : first + step * Keys;
  }

  // Whether the mask function may hide any of a step's scores.
  CK_INLINE bool hides(const Heads& sizes, int step) const {
    return P::kListed ? word(sizes, first + step) & 1 : true;
  }
};

}  // namespace ck::attention
