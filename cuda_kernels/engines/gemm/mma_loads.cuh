// How the mma regime's operands reach shared memory, as lines of 128 swizzled bytes.
#pragma once

#include "ck/shared.cuh"
#include "gemm/problem.cuh"

namespace ck::linear {

// Fills `Rows` rows of 128 bytes with elements of type T, a chunk of 16 bytes at a time.
template <class O, class T, int Rows, int Threads>
class Filler {
 public:
  // Rows from `rows` on are zeros, and are not read.
  template <class OffsetOf>
  CK_INLINE Filler(const Array& array, OffsetOf offset_of, int rows = Rows)
      : operand_{array}, rows_(rows) {
    // Neighbouring lanes go whichever way the elements are nearer.
    across_ = !kPacked && llabs(array.strides[0]) < llabs(array.step);
    CK_UNROLL
    for (int i = 0; i < kChunks; ++i) offsets_[i] = offset_of(row(i)) / kUnit;
  }

  // Take the elements from `start` on, of the `k` in a row.
  CK_INLINE void fill(u32 tile, int start, int k) const {
    if (!kCopied && start >= k) return;  // nothing multiplies this pipeline stage
    Pack<Stored, kLength> packs[kChunks];
    CK_UNROLL
    for (int i = 0; i < kChunks; ++i) {
      const int first = start + chunk(i) * kLength;
      const int count = rows_ == Rows || row(i) < rows_ ? min(max(k - first, 0), kLength) : 0;
      const char* from = operand_.array.data + (count ? first : 0) * operand_.step();
      if constexpr (kPacked) {
        // Were the unit a constant here, whole addresses would be kept in registers.
        const int unit = operand_.array.step * (kUnit / sizeof(Stored));
        asm volatile("mad.wide.s32 %0, %1, %2, %0;" : "+l"(from) : "r"(offsets_[i]), "r"(unit));
      } else {
        from += offsets_[i];
      }
      if constexpr (kCopied) {
        const u32 to = tile + swizzled<128>(row(0), chunk(0)) + i * Threads * 16;
        copy_chunk(to, from, count * sizeof(T));
      } else if (kPacked && count == kLength) {
        packs[i].load(from);
      } else {
        packs[i] = {};
        CK_UNROLL
        for (int j = 0; j < kLength; ++j) {
          if (j < count) packs[i].insert(j, O::read(from + j * operand_.step()));
        }
      }
    }
    CK_UNROLL
    for (int i = 0; i < (kCopied ? 0 : kChunks); ++i) {
      u32 wide[4];
      if constexpr (!kSame<T, Stored>) widen_eight<T, Stored>(wide, packs[i].words);
      store_shared(tile + swizzled<128>(row(i), chunk(i)),
                   kSame<T, Stored> ? packs[i].words : wide);
    }
  }

 private:
  using Stored = typename O::Element;
  static constexpr bool kPacked = O::kAccess == Access::kPacked;
  static constexpr bool kCopied = kPacked && kSame<T, Stored>;
  static constexpr int kChunks = Rows * 8 / Threads, kLength = 16 / sizeof(T);
  // The plan sees to it that packed rows lie within 2^31 of these units.
  static constexpr int kUnit = kPacked ? 16 : 1;

  CK_INLINE int item(int i) const { return threadIdx.x + i * Threads; }
  CK_INLINE int row(int i) const {
    return across_ ? item(i) % Rows : threadIdx.x / 8 + i * (Threads / 8);
  }
  CK_INLINE int chunk(int i) const { return across_ ? item(i) / Rows : threadIdx.x % 8; }

  O operand_;
  int rows_;
  bool across_;
  Either<kPacked, int, i64> offsets_[kChunks];
};

// What the plan says of an operand of 16 bits whose rows are evenly spaced.
enum Copies {
  kFilled = 0,     // it is left to `Filler`
  kInWords = 1,    // its lines start at multiples of 4 bytes, not of 16
  kRowsAlong = 2,  // M- or N-major: a line has 64 rows for one k, and 64 lines make a panel
};

// Copies such an operand as it lies. The tile's second half starts `half` rows after its first, and
// of each half `counts` rows exist.
template <int Rows, int Threads, int How>
class Copier {
 public:
  CK_INLINE Copier(const Array& array, const char* first, i64 half, int2 counts)
      : array_(array), first_(first), half_(half), counts_(counts) {}

  // A thread's lines are evenly spaced within each run: a panel, or else a half of the tile.
  CK_INLINE void fill(u32 tile, int start, int k) const {
    constexpr int kRun = kAlong ? 64 : Rows / 2, kAtOnce = Threads / kInLine;
    const int along = threadIdx.x % kInLine * kBytes / 2, own = threadIdx.x / kInLine;
    const i64 pitch = kAlong ? array_.step : array_.strides[0];
    CK_UNROLL
    for (int run = 0; run < Rows; run += kRun) {
      const int row = run + (kAlong ? along : own), depth = start + (kAlong ? own : along);
      const bool second = (kAlong ? row : run) >= Rows / 2;
      const int within = row - second * Rows / 2, rows = (second ? counts_.y : counts_.x) - within;
      const int lines = kAlong ? k - depth : rows, elements = kAlong ? rows : k - depth;
      const int bytes = 2 * min(max(elements, 0), kBytes / 2);
      const i64 down = within + second * half_;
      const char* from = first_ + (kAlong ? 2 * down + depth * pitch : down * pitch + 2 * depth);
      CK_UNROLL
      for (int i = 0; i < kRun; i += kAtOnce, from += kAtOnce * pitch) {
        // The swizzle repeats every 8 lines.
        const u32 to = tile + swizzled<128>(own + i % 8, along / 8) + along % 8 * 2;
        const u32 further = (run + i / 8 * 8) * 128;
        const int present = i < lines ? bytes : 0;
        kBytes == 4 ? copy_word(to + further, from, present)
                    : copy_chunk(to + further, from, present);
      }
    }
  }

 private:
  static constexpr bool kAlong = How & kRowsAlong;
  static constexpr int kBytes = How & kInWords ? 4 : 16, kInLine = 128 / kBytes;

  const Array& array_;
  const char* first_;
  i64 half_;
  int2 counts_;
};

// Load 16 rows by 16 of k from panels. The lane's `later` half of k and `lower` half of the rows
// set the order of the four matrices.
CK_INLINE void load_from_panels(u32* words, u32 tile, int row, int step, bool later, bool lower) {
  const int line = 16 * step + 8 * later + threadIdx.x % 8;
  load_transposed(words, tile + row / 64 * 64 * 128 + swizzled<128>(line, row % 64 / 8 + lower));
}

}  // namespace ck::linear
